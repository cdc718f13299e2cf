"""Windows that write where a convolution's would read: transposed convolution, and overlap-add.

Input `i` and tap `k` meet at `i * stride + k * dilation`. So only every `phases`-th tap reaches any
one result, and each such class of taps is an ordinary convolution. No zeros are inserted.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.core.index import Index, unflatten
from fusewright.core.scalar import Op
from fusewright.core.strides import clamped
from fusewright.errors import ModelError
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.windows import Window, convolve


@dataclass(frozen=True)
class Spread:
    """How a kernel spreads its input along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int  # results that are cropped from the front; if negative, zeros are added
    extent: int  # of the result

    @property
    def gap(self) -> int:
        """Only multiples of this are reached."""
        return math.gcd(self.stride, self.dilation)

    @property
    def phases(self) -> int:
        return self.stride // self.gap

    @property
    def step(self) -> int:
        """Between the inputs that successive taps of one phase read."""
        return self.dilation // self.gap

    @property
    def first(self) -> int:
        """No result has its phase's first tap on an earlier input."""
        return (self.before // self.gap - (self.phases - 1) * (self.step - 1)) // self.phases

    @property
    def count(self) -> int:
        """How many inputs, from `first`, some result has its phase's first tap on."""
        return (self.before + self.extent - 1) // self.stride + 1 - self.first

    def source(self, result: Index) -> tuple[Index, Index]:
        """The first tap that reaches a result, and that tap's input, counted from `first`."""
        place = (result + self.before) // self.gap
        phase = place * pow(self.step, -1, self.phases) % self.phases
        return phase, (place - phase * self.step) // self.phases - self.first

    def masked(self, y: Proxy, axis: int) -> Proxy:
        if self.gap == 1:
            return y
        rest = b.iota(y.shape, (b.indices_of(y.shape)[axis] + self.before) % self.gap)
        return b.where(rest.equals(0), y, 0)


def _convolve_phases(
    x: Proxy, weights: Proxy, spreads: Sequence[Spread], groups: int, phases: Sequence[range]
) -> Proxy:
    """[batch, filters, *phases, *inputs], for phases that have equally many taps."""
    pairs = list(zip(spreads, phases, strict=True))
    taps = [len(range(each.start, spread.taps, spread.phases)) for spread, each in pairs]
    channels, filters = weights.shape[0] // groups, weights.shape[1]
    # A phase's filters stay together, as its results do when channels lie last.
    outer, counts = (groups, *map(len, phases), filters), [spread.count for spread in spreads]
    shape = (x.shape[0], groups * filters, *outer[1:-1], *counts)
    if 0 in taps:
        return b.full(shape, 0, x.dtype)
    kernel = (math.prod(outer), channels, *taps)
    row, channel, *steps = b.indices_of(kernel)
    group, *phase, filter_ = unflatten(row, outer)
    at, windows = [group * channels + channel, filter_], []
    for (spread, each), count, offset, step in zip(pairs, taps, phase, steps, strict=True):
        at.append(offset + each.start + (count - 1 - step) * spread.phases)
        before = (count - 1) * spread.step - spread.first
        windows.append(Window(count, 1, spread.step, before, 0, spread.count))
    y = convolve(x, b.read(weights, kernel, at), windows, groups)
    y = b.reshape(y, (x.shape[0], *outer, *counts))
    return b.reshape(b.move_axis(y, len(outer), 2), shape)


def convolve_transposed(
    x: Proxy, weights: Proxy, spreads: Sequence[Spread], groups: int = 1
) -> Proxy:
    """The weights are [channels, filters in a group, *kernel]."""
    if groups < 1 or weights.shape[0] != x.shape[1] or x.shape[1] % groups:
        raise ModelError(f"the weights {weights} do not fit {x} in {groups} groups")
    shape = (x.shape[0], groups * weights.shape[1], *(spread.extent for spread in spreads))
    if 0 in shape or not x.size:
        return b.full(shape, 0, x.dtype)

    def joined(chosen: Sequence[range]) -> Proxy:
        if len(chosen) == len(spreads):
            return _convolve_phases(x, weights, spreads, groups, chosen)
        spread = spreads[len(chosen)]
        longer = spread.taps % spread.phases  # this many phases have one more tap
        parts = filter(None, (range(longer), range(longer, spread.phases)))
        return b.concat([joined([*chosen, part]) for part in parts], 2 + len(chosen))

    image, filter_, *results = b.indices_of(shape)
    phases, inputs = zip(*map(Spread.source, spreads, results), strict=True)
    # As data, they make this a gather, which placement keeps from taking a product apart.
    places = (b.iota(shape, clamped(at, s.count)) for at, s in zip(inputs, spreads, strict=True))
    y = b.read(joined([]), shape, [image, filter_, *phases, *places])
    for axis, spread in enumerate(spreads, 2):
        y = spread.masked(y, axis)
    return y


def overlap_add(x: Proxy, taps_axis: int, axis: int, spread: Spread) -> Proxy:
    """Adds up the blocks that lie along `axis`. The earlier `taps_axis`, within each, goes away."""
    count = -(-spread.taps // spread.phases)
    before = (count - 1) * spread.step
    x = b.pad(x, taps_axis, 0, count * spread.phases - spread.taps)
    x = b.pad(x, axis, before - spread.first, spread.first + spread.count - x.shape[axis])
    shape = list(x.shape)
    shape[taps_axis], shape[axis] = count, spread.extent
    at = b.indices_of(shape)
    tap, (phase, block) = at[taps_axis], spread.source(at[axis])
    at[taps_axis], at[axis] = phase + tap * spread.phases, block + before - tap * spread.step
    return spread.masked(b.reduce(Op.ADD, b.read(x, shape, at), taps_axis), axis - 1)
