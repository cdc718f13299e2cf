"""An operand of a product as a matrix: how it lies in memory, and its layout if it is constant."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, is_dynamic
from fusewright.core.index import ONE, Axis, Index
from fusewright.core.scalar import Op
from fusewright.core.strides import is_symbolic
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import periods, position_of, size_of
from fusewright.schedule.frame import Packed
from fusewright.schedule.spans import ceiling, rounded_up
from fusewright.schedule.vectors import contiguous_bytes, typical_steps

QUAD, OCTET = 4, 8  # depths of bytes that a lane multiplies at once, and that a step takes at most
_NEAR = 4  # elements between neighbours that one wide load and a shuffle still serve
_SHORTEST_RUN, _MOST_TAPS = 4, 11
_MOST_GROWTH = 1.25


@dataclass(frozen=True)
class Matrix:
    """`value` at each line, which is a row or a column of the product, and each depth."""

    value: e.Expr
    line: Axis
    depth: Axis

    def at(self, depth: Index, line: Index) -> e.Expr:
        return e.substitute(self.value, {self.depth: depth, self.line: line})

    def or_zero(self, depth: Index, line: Index) -> e.Expr:
        """Zero past the last depth."""
        value, exists = self.at(depth % self.depth.size, line), e.negative(depth - self.depth.size)
        return e.apply(Op.SELECT, exists, value, e.const(0, value.dtype))

    @property
    def crosswise(self) -> Matrix:
        return Matrix(self.value, self.depth, self.line)

    @cached_property
    def loads(self) -> list[e.Element]:
        """Those that move along both axes."""
        loads = (node for node in e.walk(self.value) if isinstance(node, e.Element))
        return [load for load in loads if {self.line, self.depth} <= load.free]

    @cached_property
    def lies_along_depth(self) -> bool:
        return jumps(self.value, self.depth) < jumps(self.value, self.line)

    @property
    def has_whole_lines(self) -> bool:
        """Whether a vector along the depth takes plain loads, with no padding and no pieces."""
        steps = contiguous_bytes(self.value, self.depth).values()
        is_tested = any(isinstance(node, e.Negative) for node in e.walk(self.value))
        return self.lies_along_depth and None not in steps and not is_tested

    @cached_property
    def run(self) -> int | None:
        """The length of an image's rows, if lines are pixels that do not follow on in memory."""
        if self.lies_along_depth:
            return None
        every = periods(self.line, e.indices(self.value))
        found = (p for p in every if greatest(p) >= _SHORTEST_RUN)
        return next(found, self.line.size if tests_on(self.value, self.line) else None)

    @cached_property
    def taps(self) -> int:
        """How many consecutive depths slide along a run, and so meet its padding apart."""
        found = periods(self.depth, tests_on(self.value, self.line))
        is_few = found and not is_dynamic(found[0]) and found[0] <= _MOST_TAPS
        return found[0] if self.run is not None and is_few else 1

    @cached_property
    def window(self) -> int:
        """How many consecutive depths read one channel, or else one row of it, if they are few."""
        found = periods(self.depth, e.indices(self.value))
        return max((n for n in found if not is_dynamic(n) and n <= _MOST_TAPS), default=1)

    @property
    def pitch(self) -> int | None:
        """The bytes from the first line of a plain load to the second."""
        if not isinstance(self.value, e.Element):
            return None
        steps = typical_steps(self.value.offset, self.line, 2)
        return None if steps is None else abs(int(steps[1] - steps[0])) * self.value.dtype.bytes

    def stretch(self, longest: int) -> int | None:
        """So many consecutive depths need no division, if all of them do: a tap's channels, say."""
        found = periods(self.depth, e.indices(self.value))
        if not found or is_dynamic(found[0], self.depth.size):
            return None
        return max(n for n in range(1, longest + 1) if found[0] % n == 0)

    def is_plain(self, dtype: DType) -> bool:
        """Whether an element takes only a load, at a line's offset plus a depth's.

        Lines that lie a run-time stride apart would each need a register.
        """
        if not isinstance(self.value, e.Element) or self.value.dtype is not dtype:
            return False
        both = {self.line, self.depth}
        return not any(
            both <= atom.free
            or (atom.is_strided and self.line in atom.free)
            or (isinstance(atom, e.Lookup) and both & atom.free)
            for atom in self.value.offset.atoms()
        )

    @property
    def is_packed(self) -> bool:
        return bool(self.loads) and all(isinstance(load.tensor, Packed) for load in self.loads)

    def packed(self, size: int, kept: frozenset[e.Source]) -> Matrix:
        """With constants laid out as [tile of `size` lines, depth, line].

        What is packed is the largest part that does not grow, so quantised weights stay narrow.
        """

        def repacked(node: e.Expr) -> e.Expr:
            if not {self.line, self.depth} <= node.free:
                return node
            if tiled := self._tiled(node, min(size, greatest(self.line.size)), kept):
                return tiled
            if isinstance(node, e.Apply):
                return e.apply(node.op, *map(repacked, node.operands), dtype=node.dtype)
            return node

        return replace(self, value=repacked(self.value))

    def in_quads(self, size: int, kept: frozenset[e.Source]) -> Matrix:
        """A constant's bytes as [tile of `size` lines, quad, line, depth], made up with zeros."""
        value, depth = self.value, self.depth
        if is_dynamic(self.line.size, depth.size) or not {self.line, depth} <= value.free:
            return self
        tiled = self._tiled(value, min(size, self.line.size), kept, QUAD)
        return replace(self, value=tiled or value)

    def _tiled(
        self, value: e.Expr, size: int, kept: frozenset[e.Source], together: int = 1
    ) -> e.Expr | None:
        """So many depths of a line stay `together`."""
        sources = e.tensors(value)
        if e.lookups(value) or not all(each.is_constant and each not in kept for each in sources):
            return None
        if any(map(is_symbolic, e.indices(value))):
            return None
        shared = self._depths_sharing(value) if together == 1 else 1
        batches = sorted(value.free - {self.line, self.depth}, key=str)
        group = Axis.of("group", ceiling(self.depth.size, shared))
        needed = size_of([*batches, group, self.line]) * value.dtype.bytes
        if needed > _MOST_GROWTH * sum(each.size * each.dtype.bytes for each in sources):
            return None
        tile, within = Axis.of("tile", ceiling(self.line.size, size)), Axis.of("within", size)
        wrapped = (tile.index * size + within.index) % self.line.size
        line, depth = self.line.index, self.depth.index
        point = {tile: line // size, within: line % size}
        if together == 1:
            axes = [*batches, tile, group, within]
            placed = e.substitute(value, {self.line: wrapped, self.depth: group.index * shared})
            point[group] = depth // shared
        else:
            group = Axis.of("group", rounded_up(self.depth.size, OCTET) // together)
            axes = [*batches, tile, group, within, member := Axis.of("member", together)]
            placed = self.or_zero(position_of([group, member]), wrapped)
            point |= {group: depth // together, member: depth % together}
        return e.load(Packed(Nest.over(axes, placed)), position_of(axes).substitute(point))

    def _depths_sharing(self, value: e.Expr) -> int:
        """How many consecutive depths have one value, as those of a byte or of a scale do."""
        for period in reversed(periods(self.depth, e.indices(value))):
            group, within = Axis.of("group", self.depth.size // period), Axis.of("within", period)
            split = e.substitute(value, {self.depth: group.index * period + within.index})
            if within not in split.free:
                return period
        return 1


def tests_on(value: e.Expr, axis: Axis) -> list[Index]:
    """The indices that move along an axis, and whose signs the value depends on."""
    return [n.index for n in e.walk(value) if isinstance(n, e.Negative) and axis in n.free]


def jumps(value: e.Expr, axis: Axis) -> float:
    """How many of a value's loads leap at an average step along an axis."""
    total = 0.0
    for load in e.walk(value):
        if not isinstance(load, e.Element) or axis not in load.free or axis.extent is ONE:
            continue
        steps = typical_steps(load.offset, axis, min(greatest(axis.size), 256), midway=True)
        total += 1 if steps is None else float(np.mean(np.abs(np.diff(steps)) > _NEAR))
    return total
