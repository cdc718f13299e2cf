"""Pooling over regions of interest, first down the rows and then along them.

A region's size is data, and loops are not. So where the size decides how much is read, the loop is
over the whole axis, and a mask leaves out the rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.resampling import LINEAR, clamped, neighbours

_NEAR_AN_ELEMENT = 6  # samples that are more than half an element apart, and one to spare


@dataclass(frozen=True)
class _Taps:
    """What the bins read along one axis. Each is [regions, bins, taps]."""

    live: Proxy
    weights: Proxy | None = None
    places: Proxy | None = None  # without them, the taps are the whole axis


def _pool_axis(op: Op, x: Proxy, axis: int, taps: _Taps, dead: float) -> Proxy:
    shape = [*x.shape, taps.live.shape[2]]
    shape[axis], along = taps.live.shape[1], [0, axis, 4]
    at: list[Index | Proxy] = [*b.indices_of(shape)]
    tap = at.pop()
    at[axis] = tap if taps.places is None else b.arrange(taps.places, shape, along)
    values = b.read(x, shape, at)
    if taps.weights is not None:
        values *= b.arrange(taps.weights, shape, along)
    return b.reduce(op, b.where(b.arrange(taps.live, shape, along), values, dead), -1)


@dataclass(frozen=True)
class _Samples:
    """Evenly spaced points in each bin. The tensors broadcast to [regions, bins, 1]."""

    start: Proxy
    size: Proxy
    count: Proxy
    extent: int

    def at(self, number: Proxy) -> Proxy:
        return self.start + (number + 0.5) * self.size / self.count

    def last_before(self, place: Proxy | float) -> Proxy:
        """The number of the last that is short of a place, or else of the first."""
        number = b.floor((place - self.start) * self.count / self.size - 0.5)
        return b.where(self.count > 1, b.clip(number, 0, self.count - 1), 0)

    def counts(self, at: Proxy) -> Proxy:
        """Whether a point is near enough to the image not to read as zero."""
        return (at >= -1) & (at <= self.extent) & (self.count > 0)

    def listed(self, numbers: Proxy) -> _Taps:
        """The two elements around each of these."""
        at = self.at(numbers)
        places, weights = neighbours(b.clip(at, 0, self.extent - 1), LINEAR)
        live = b.arrange(self.counts(at), places.shape, range(3))
        parts = live, weights, clamped(places, self.extent)
        return _Taps(*(b.reshape(each, (*at.shape[:2], 2 * at.shape[2])) for each in parts))

    def summed(self) -> _Taps:
        """Each element's weights in all of them together."""
        elements = b.arange(self.extent, self.start.dtype)
        first, terms = self.last_before(elements - 1), []
        for number in (first + step for step in range(_NEAR_AN_ELEMENT)):
            at = self.at(number)
            weight = LINEAR.weight(abs(b.clip(at, 0, self.extent - 1) - elements))
            terms.append(b.where(self.counts(at) & (number < self.count), weight, 0))
        weights = sum(terms[1:], terms[0])
        return _Taps(weights > 0, weights)


def roi_align(
    images: Proxy,
    starts: Sequence[Proxy],
    sizes: Sequence[Proxy],
    bins: Sequence[int],
    ratio: int,
    op: Op,
) -> Proxy:
    """The mean (by ADD) of bilinear samples, or the MAX of their weighted corners.

    There is an image for each region, and a vector of starts and sizes for each of its two axes.
    A bin has `ratio` samples along each, or for 0 as many as it has elements.
    """
    dtype, divisor = images.dtype, b.full((), 1, images.dtype)
    for axis, start, size, count in zip((2, 3), starts, sizes, bins, strict=True):
        size, extent = b.unsqueeze(size, 1, 2) / count, images.shape[axis]
        start = b.unsqueeze(start, 1, 2) + b.unsqueeze(b.arange(count, dtype), 1) * size
        samples = _Samples(start, size, b.full((), ratio, dtype) if ratio else b.ceil(size), extent)
        if ratio:
            taps = samples.listed(b.arange(ratio, dtype))
        elif op is Op.ADD:
            taps = samples.summed()
        else:  # from the last before the image to the first after it; repeats change no maximum
            numbers = b.maximum(samples.last_before(-1) - 1, 0) + b.arange(2 * extent + 6, dtype)
            taps = samples.listed(b.minimum(numbers, samples.count - 1))
        images = _pool_axis(op, images, axis, taps, 0)
        divisor *= b.maximum(samples.count, 1)
    return images / b.unsqueeze(divisor, -1) if op is Op.ADD else images


def max_roi_pool(
    images: Proxy, starts: Sequence[Proxy], sizes: Sequence[Proxy], bins: Sequence[int]
) -> Proxy:
    """Like `roi_align`, over the whole elements that each bin touches. An empty bin gives 0."""
    filled = []
    for axis, start, size, count in zip((2, 3), starts, sizes, bins, strict=True):
        start, size, extent = b.unsqueeze(start, 1, 2), b.unsqueeze(size, 1, 2), images.shape[axis]
        number, elements = b.unsqueeze(b.arange(count, size.dtype), 1), b.arange(extent, size.dtype)
        low = b.clip(b.floor(number * (size / count)) + start, 0, extent)
        high = b.clip(b.ceil((number + 1) * (size / count)) + start, 0, extent)
        taps = _Taps((elements >= low) & (elements < high))
        images = _pool_axis(Op.MAX, images, axis, taps, -math.inf)
        filled.append(b.reshape(low < high, low.shape[:2]))
    rows, columns = (b.arrange(filled[at], images.shape, [0, 2 + at]) for at in range(2))
    return b.where(rows & columns, images, 0)
