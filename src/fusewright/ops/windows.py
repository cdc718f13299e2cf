"""Convolutions and pools: one reduction over a read of the padded input, which is never unfolded.

An image is [batch, channels, *space].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusewright.core.dtypes import DType
from fusewright.core.extents import ceiling_of, greatest, is_dynamic, larger
from fusewright.core.index import Index, flatten, unflatten
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.norms import lp_norm


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int  # padding
    after: int
    count: int  # of positions; the last may hang over the padding

    @property
    def reach(self) -> int:
        """How many elements, padding included, all positions span together."""
        return max((self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1, 0)

    @property
    def front(self) -> int:
        """The padding that is made. It is a constant, of which some sizes may skip a part."""
        return greatest(self.before)


def _padded(x: Proxy, windows: Sequence[Window], fill: b.Operand) -> Proxy:
    for axis, window in enumerate(windows, 2):
        after = max(ceiling_of(window.reach - window.before - x.shape[axis]), 0)
        x = b.pad(x, axis, window.front, after, fill=fill)
    return x


def _covered(
    windows: Sequence[Window], positions: Sequence[Index], taps: Sequence[Index]
) -> list[Index]:
    steps = zip(windows, positions, taps, strict=True)
    return [at * w.stride + tap * w.dilation + (w.front - w.before) for w, at, tap in steps]


def convolve(x: Proxy, weights: Proxy, windows: Sequence[Window], groups: int = 1) -> Proxy:
    """Its depth is in the order of the weights."""
    filters, *depth = weights.shape
    if groups < 1 or filters % groups or depth[0] * groups != x.shape[1]:
        raise ModelError(f"the weights {weights} do not fit {x} in {groups} groups")
    shape = (x.shape[0], filters, *(window.count for window in windows), math.prod(depth))
    image, filter_, *positions, summed = b.indices_of(shape)
    channel, *taps = unflatten(summed, depth)
    first_channel = filter_ // larger(filters // groups, 1) * depth[0]
    at = [image, first_channel + channel, *_covered(windows, positions, taps)]
    patches = b.read(_padded(x, windows, 0), shape, at)
    return b.reduce(Op.ADD, patches * b.read(weights, shape, [filter_, channel, *taps]), -1)


def _trimmed(window: Window, size: int) -> Window:
    """Without the taps that hang over the end at every position, as an outsize pool's do."""
    if is_dynamic(size, window.taps, window.before):
        return window
    return replace(
        window, taps=min(window.taps, max(-(-(window.before + size) // window.dilation), 1))
    )


def _patches(x: Proxy, windows: Sequence[Window], fill: b.Operand) -> Proxy:
    """[batch, channels, *positions, taps]"""
    windows = [*map(_trimmed, windows, x.shape[2:])]
    kernel = [window.taps for window in windows]
    shape = (*x.shape[:2], *(window.count for window in windows), math.prod(kernel))
    image, channel, *positions, tap = b.indices_of(shape)
    at = _covered(windows, positions, unflatten(tap, kernel))
    return b.read(_padded(x, windows, fill), shape, [image, channel, *at])


def max_pool(x: Proxy, windows: Sequence[Window]) -> Proxy:
    return b.reduce(Op.MAX, _patches(x, windows, x.dtype.limits[0]), -1)


def max_pool_with_places(x: Proxy, windows: Sequence[Window]) -> tuple[Proxy, Proxy]:
    """Also each first maximum's row-major position in its own channel of its own image."""
    peaks, values, space = max_pool(x, windows), _patches(x, windows, 0), x.shape[2:]
    nowhere = b.constant(math.prod(space), DType.I64)
    places = _patches(b.iota(x.shape, flatten(b.indices_of(x.shape)[2:], space)), windows, nowhere)
    wins = values.equals(b.unsqueeze(peaks, -1)) | ~values.equals(values)
    return peaks, b.reduce(Op.MIN, b.where(wins, places, nowhere), -1)


def sum_pool(x: Proxy, windows: Sequence[Window]) -> Proxy:
    """The result is in the wide type of `x`."""
    return b.reduce(Op.ADD, _patches(x, windows, 0).widened(), -1)


def lp_pool(x: Proxy, windows: Sequence[Window], p: int) -> Proxy:
    return lp_norm(_patches(x, windows, 0), -1, p).cast(x.dtype)


def _taps_within(window: Window, start: int, stop: int, dtype: DType) -> Proxy | int:
    """For each position, how many taps fall in this range of the padded axis."""
    if greatest(start) <= 0 and ceiling_of(window.reach - stop) <= 0:
        return window.taps
    shape = [window.count]
    corner = b.indices_of(shape)[0] * window.stride

    def taps_below(edge: int) -> Proxy:
        count = b.iota(shape, (edge - 1 - corner) // window.dilation + 1)
        return b.minimum(b.maximum(count, 0), window.taps)

    return (taps_below(stop) - taps_below(start)).cast(dtype)


def average_pool(x: Proxy, windows: Sequence[Window], count_padding: bool) -> Proxy:
    """What hangs over the end of the padding is never counted."""
    total = sum_pool(x, windows)
    divisor = b.full(total.shape, 1, total.dtype)
    for axis, window in enumerate(windows, 2):
        start, stop = window.before, window.before + x.shape[axis]
        if count_padding:
            start, stop = 0, stop + window.after
        taps = _taps_within(window, start, stop, total.dtype)
        divisor *= b.arrange(taps, total.shape, [axis]) if isinstance(taps, Proxy) else taps
    return (total / divisor).cast(x.dtype)
