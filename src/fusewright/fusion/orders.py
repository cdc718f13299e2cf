"""The orders in which a stored tensor lies, and in which a convolution's sum takes its terms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.core.dtypes import Array
from fusewright.core.index import Axis, Index, flatten
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite


class AxisOrder(NamedTuple):
    """A tensor's axes from the outermost in memory. Zeros follow each run of the innermost."""

    places: tuple[int, ...]
    zeros: int = 0

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        *outer, last = (shape[place] for place in self.places)
        return *outer, last + self.zeros

    def offset(self, axes: Sequence[Axis]) -> Index:
        at = [axes[place].index for place in self.places]
        return flatten(at, self.shape([axis.size for axis in axes]))

    def nest(self, axes: Sequence[Axis], value: e.Expr) -> Nest:
        """The one that stores a tensor in this order."""
        *outer, last = (axes[place] for place in self.places)
        wide = Axis.of(last.name, last.size + self.zeros)
        return Nest.over([*outer, wide], zero_extended(value, last, wide))

    def restored(self, data: Array, shape: Sequence[int]) -> Array:
        """The tensor that a buffer holds."""
        laid = data.reshape(self.shape(shape))[..., : shape[self.places[-1]]]
        return laid.transpose([*map(self.places.index, range(len(shape)))])


class TapOrder(NamedTuple):
    """A sum over channels and their `taps` takes each tap's channels together, and some zeros."""

    taps: int
    zeros: int = 0

    def fold(self, total: e.Fold, padded: Mapping[e.Source, tuple[int, int]]) -> e.Expr:
        """Some tensors hold those zeros already: `padded` has their channels and their zeros."""
        channel, tap = Axis.of("channel", total.axis.size // self.taps), Axis.of("tap", self.taps)
        wide = Axis.of(channel.name, channel.size + self.zeros)

        def widened(node: e.Expr) -> e.Expr:
            if not isinstance(node, e.Element):
                return node
            is_ready = padded.get(node.tensor) == (channel.size, self.zeros)
            is_whole = is_ready and node.offset.separate(channel)[1] is channel.index
            return node if is_whole else zero_extended(node, channel, wide)

        body = rewrite(total.at(channel.index * self.taps + tap.index), widened)
        both = Axis.of("both", self.taps * wide.size)
        at, within = both.index // wide.size, both.index % wide.size
        body = e.substitute(body, {channel: within, wide: within, tap: at})
        return e.reduce(total.op, both, body, total.origin)


def zero_extended(value: e.Expr, axis: Axis, wide: Axis) -> e.Expr:
    """The value along a longer axis, with zeros past its own end."""
    if wide is axis:
        return value
    wrapped = e.substitute(value, {axis: wide.index % axis.size})
    return e.apply(Op.SELECT, e.negative(wide.index - axis.size), wrapped, e.const(0, value.dtype))
