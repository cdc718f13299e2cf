"""The part of a window's operand that one block reads, and how it lies in shared memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import likely
from fusewright.core.index import Atom, Axis, Index, unflatten, weighted_sum
from fusewright.core.scalar import Op
from fusewright.core.strides import terms_of
from fusewright.fusion import expr as e
from fusewright.fusion.cost import operations
from fusewright.fusion.sums import unwidened
from fusewright.fusion.window import OperandAxis, WindowOperand
from fusewright.schedule.gpu.sliding.tiling import BlockTiling
from fusewright.schedule.spans import ceiling, rounded_up
from fusewright.target.chip import Chip

_READS_PER_WRITE = 4
_STAGE, _DIVIDE = 8, 14  # instructions for each vector, and for each of its divisions


@dataclass(frozen=True)
class PatchSide:
    """Place `n` of `extent` holds the operand at `origin + step * n` along an axis of its own."""

    axis: Axis
    origin: Index  # over the block's coordinates
    step: int
    extent: int
    read: Index  # the place that a result's local coordinates and the digits read
    unit: int  # its share of a vector that is staged


@dataclass(frozen=True)
class Patch:
    operand: WindowOperand
    tiling: BlockTiling
    threads: int
    chip: Chip

    @cached_property
    def dtype(self) -> DType:
        return staged_type(self.operand)

    @cached_property
    def sides(self) -> tuple[PatchSide, ...]:
        """In the order of the operand's memory, in which it is staged."""
        sides: list[PatchSide] = []
        room = staged_width(self.operand, self.chip)
        for each in reversed(in_memory_order(self.operand)):
            sides.append(side := self._side(each, room))
            is_whole = side.axis.extent is Index.of(side.unit) and side.extent == side.unit
            room = room // side.unit if is_whole else 1
        return tuple(reversed(sides))

    def _side(self, own: OperandAxis, room: int) -> PatchSide:
        axes = self.tiling.axes
        corner = dict.fromkeys(own.index.free, Index.of(0)) | {x.axis: x.origin for x in axes}
        origin = own.index.substitute(corner)
        placed = {x.axis: x.origin + x.local.index * x.spacing for x in axes}
        read = own.index.substitute(placed) - origin
        step = read.alignment or 1
        moving = origin - origin.constant
        unit = math.gcd(room, moving.alignment, own.axis.extent.alignment) if step == 1 else 1
        slack = origin.constant % unit  # vectors start where memory is aligned
        read = read // step + slack
        extent = rounded_up(read.bounds[1] + 1, unit)
        return PatchSide(own.axis, origin - slack, step, extent, read, unit)

    @property
    def width(self) -> int:
        return math.prod(side.unit for side in self.sides)

    @property
    def vectors(self) -> int:
        return math.prod(side.extent // side.unit for side in self.sides)

    @cached_property
    def stagers(self) -> int:
        """How many threads stage. If they take whole rows at a time, a vector needs no division."""
        counts = [side.extent // side.unit for side in self.sides if side.extent > side.unit]
        options = []
        for outer in range(len(counts) + 1):
            if (row := math.prod(counts[outer:])) <= self.threads:
                threads = min(self.threads // row * row, self.vectors)
                each = (
                    _STAGE
                    + _DIVIDE * max(outer - 1, 0)
                    + self.width * operations(self.operand.value)
                )
                options.append((ceiling(self.vectors, threads) * each, threads))
        return min(options)[1]

    def starts(self, number: Index) -> list[Index]:
        """The place along each side at which the nth vector starts."""
        digits = unflatten(number, [side.extent // side.unit for side in self.sides])
        return [digit * side.unit for digit, side in zip(digits, self.sides, strict=True)]

    def offset(self, places: Sequence[Index]) -> Index:
        pitches = (self._pitches[side] for side in self.sides)
        return weighted_sum(list(zip(places, pitches, strict=True)))

    @property
    def read(self) -> Index:
        return self.offset([side.read for side in self.sides])

    @property
    def size(self) -> int:
        return sum((side.extent - 1) * pitch for side, pitch in self._pitches.items()) + 1

    @cached_property
    def _layout(self) -> list[PatchSide]:
        """A thread's vector is contiguous, though weights keep their channels far apart."""
        places = {each.local: place for place, each in enumerate(self.tiling.axes)}
        last = self.tiling.last.local
        if all(last not in side.read.free for side in self.sides[:-1]):
            return list(self.sides)
        return sorted(
            self.sides, key=lambda x: max((places.get(a, -1) for a in x.read.free), default=-1)
        )

    @cached_property
    def _pitches(self) -> dict[PatchSide, int]:
        """From the innermost on, each gets the padding that leaves the fewest bank conflicts."""
        grain = self.chip.vector_bytes // self.dtype.bytes
        thread = Axis.of("thread", min(self.threads, 2 * self.chip.lanes))
        firsts = self.tiling.firsts(thread.index)
        lanes: dict[Atom, Array] = {thread: np.arange(thread.size)}

        def visited(places: Sequence[Index]) -> Array:
            at = (x.substitute(dict.fromkeys(x.free - {thread}, 0)).evaluate(lanes) for x in places)
            return np.stack([np.broadcast_to(each, thread.size) for each in at], axis=1)

        reads = visited([side.read.substitute(firsts) for side in self.sides])
        writes = visited(self.starts(thread.index))
        is_vector = self.tiling.last.local in self._layout[-1].read.free
        read_bytes = self.dtype.bytes * (self.tiling.width if is_vector else 1)
        write_bytes = self.dtype.bytes * self._layout[-1].unit

        def conflicts(padding: Mapping[PatchSide, int]) -> int:
            pitches = _padded(self._layout, padding, grain)
            steps = np.array([pitches[side] for side in self.sides]) * self.dtype.bytes
            count = _READS_PER_WRITE * _wavefronts(reads @ steps, read_bytes, self.chip)
            return count + _wavefronts(writes @ steps, write_bytes, self.chip)

        padding: dict[PatchSide, int] = {}
        for side in reversed(self._layout):
            most = min(_padded(self._layout, padding, grain)[side] // 2, 7 * grain)
            options = [padding | {side: extra} for extra in range(0, most + 1, grain)]
            padding = min(options, key=conflicts) if side.extent > 1 else padding
        return _padded(self._layout, padding, grain)


def _padded(
    layout: Sequence[PatchSide], padding: Mapping[PatchSide, int], grain: int
) -> dict[PatchSide, int]:
    pitches, inside = {}, 1
    for side in reversed(layout):
        is_long = inside > grain and side.extent > 1
        pitches[side] = (rounded_up(inside, grain) if is_long else inside) + padding.get(side, 0)
        inside = pitches[side] * side.extent
    return pitches


def _wavefronts(addresses: Array, size: int, chip: Chip) -> int:
    """The passes that shared memory takes for threads that each access `size` bytes."""
    together, total = chip.banks * 4 // min(max(size, 4), chip.vector_bytes), 0
    for first in range(0, len(addresses), together):
        words = np.unique(addresses[first : first + together] // 4)
        total += int(np.bincount(words % chip.banks).max())
    return total


def staged_type(operand: WindowOperand) -> DType:
    """An image of 16-bit floats stays narrow if it is loaded or cast, so that nothing is rounded.

    Weights are few, and are widened once.
    """
    core, fill, wide = unwidened(operand.value), operand.fill, operand.value.dtype.wide
    is_cast = isinstance(core, e.Apply) and core.op is Op.CAST
    if core.dtype.bits != 16 or not operand.slides or not (is_cast or isinstance(core, e.Element)):
        return wide
    is_exact = fill is None or e.cast(e.cast(fill, core.dtype), fill.dtype) is fill
    return core.dtype if is_exact else wide


def main_load(operand: WindowOperand) -> e.Element:
    loads = (node for node in e.walk(operand.value) if isinstance(node, e.Element))
    return max(loads, key=lambda load: len(load.free))


def staged_width(operand: WindowOperand, chip: Chip) -> int:
    """The most elements that a thread stages at once."""
    return chip.vector_bytes // max(main_load(operand).dtype.bytes, 2)


def in_memory_order(operand: WindowOperand) -> list[OperandAxis]:
    """The outermost first."""
    terms = list(terms_of(main_load(operand).offset))

    def stride(own: OperandAxis) -> float:
        found = (abs(likely(each.extent)) for core, each in terms if own.axis in core.free)
        return min(found, default=math.inf)

    return sorted(operand.axes, key=stride, reverse=True)
