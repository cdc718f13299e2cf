"""The orders in which a stored tensor lies, and in which a convolution's sum takes its terms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.extents import is_dynamic, likely
from fusewright.core.index import Axis, Index, flatten, unflatten
from fusewright.core.scalar import Op
from fusewright.core.strides import terms_of
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import periods, point_at, position_of, size_of, split
from fusewright.graph.nodes import axes_of


class Digits(NamedTuple):
    """A tensor's axes, each cut into an outer part and inner ones of these `sizes`.

    A reshape may have merged channels with pixels, which a layout has to tell apart.
    """

    sizes: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(axes: Sequence[Axis], among: Sequence[Index]) -> Digits:
        """Those that some indices tell apart."""

        def sizes(axis: Axis) -> Iterator[int]:
            weight = 1
            for period in periods(axis, among):
                if not is_dynamic(period) and period % weight == 0:
                    yield period // weight
                    weight = period

        return Digits(tuple(tuple(sizes(axis))[::-1] for axis in axes))

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(size for each in self._shapes(shape) for size in each)

    def at(self, axes: Sequence[Axis]) -> list[Index]:
        pairs = zip(axes, self._shapes([axis.size for axis in axes]), strict=True)
        return [
            x
            for axis, own in pairs
            for x in (unflatten(axis.index, own) if own[1:] else [axis.index])
        ]

    def split(self, axes: Sequence[Axis], value: e.Expr) -> tuple[tuple[Axis, ...], e.Expr]:
        """An axis for each digit, and the value over those."""
        shape = [axis.size for axis in axes]
        digits = axes_of(self.shape(shape))
        left = iter(digits)
        parts = (position_of([next(left) for _ in own]) for own in self._shapes(shape))
        return digits, e.substitute(value, dict(zip(axes, parts, strict=True)))

    def _shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        return [(n // math.prod(own), *own) for n, own in zip(shape, self.sizes, strict=True)]


class AxisOrder(NamedTuple):
    """A tensor's digits from the outermost in memory. Zeros follow each run of the innermost."""

    digits: Digits
    places: tuple[int, ...]
    zeros: int = 0

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        *outer, last = map(self.digits.shape(shape).__getitem__, self.places)
        return *outer, last + self.zeros

    def offset(self, axes: Sequence[Axis]) -> Index:
        at = [*map(self.digits.at(axes).__getitem__, self.places)]
        return flatten(at, self.shape([axis.size for axis in axes]))

    def nest(self, axes: Sequence[Axis], value: e.Expr) -> Nest:
        """The one that stores a tensor in this order."""
        digits, value = self.digits.split(axes, value)
        *outer, last = (digits[place] for place in self.places)
        wide = Axis.of(last.name, last.size + self.zeros)
        return Nest.over([*outer, wide], zero_extended(value, last, wide))

    def restored(self, data: Array, shape: Sequence[int]) -> Array:
        """The tensor that a buffer holds."""
        laid = data.reshape(self.shape(shape))
        laid = laid[..., : laid.shape[-1] - self.zeros]
        return laid.transpose(np.argsort(self.places)).reshape(shape)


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


def in_memory_order(term: e.Expr, axis: Axis) -> e.Expr:
    """The same terms of a reduction over one axis, in the order in which its largest load lies."""
    if any(isinstance(each, e.Loop) for each in e.walk(term)):
        return term
    parted, digits = split(term, [axis])
    loads = (each for each in e.walk(parted) if isinstance(each, e.Element))
    if not (load := max(loads, key=lambda each: likely(size_of(each.free)), default=None)):
        return term
    strides = {core: abs(likely(stride.extent)) for core, stride in terms_of(load.offset)}
    ordered = sorted(digits, key=lambda each: -strides.get(each.index, math.inf))
    return term if tuple(ordered) == digits else e.substitute(parted, point_at(axis.index, ordered))
