"""The transpose schedule: pointwise work whose operands turn around in shared memory.

A block takes a box of the nest's points. It reads each crosswise operand in the order in which that
lies, and then makes its results in theirs, so that both sides move whole lines of the cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fusewright import language as lang
from fusewright.core.extents import divides, is_dynamic, likely
from fusewright.core.index import Axis, Index, flatten, unflatten
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import position_of, size_of
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.generic.crosswise import Crosswise, crosswise, moved_loads, step_of
from fusewright.schedule.spans import ceiling, rounded_up
from fusewright.schedule.vectors import pattern, vector_axis, vector_index
from fusewright.target.chip import Chip

_THREADS = 256
_LEAST_ELEMENTS = 1 << 12  # of an operand. A smaller one stays in the nearest cache
_LEAST_SHARE = 256  # elements for each processor. With fewer, all can be read at once
_BOX_BYTES, _LEAST_BOX = 16 << 10, 1 << 10
_MOST_OPERANDS = 8

Box = Mapping[Axis, int]


@dataclass(frozen=True)
class TiledTranspose:
    box: tuple[int, ...]  # a block's extent along each axis
    threads: int
    operands: tuple[Crosswise, ...] = field(repr=False)

    @staticmethod
    def choose(nest: Nest, chip: Chip) -> TiledTranspose | None:
        if chip.lanes == 1 or nest.loops or likely(nest.size) < _LEAST_SHARE * chip.processors:
            return None
        large = (x for x in crosswise(nest) if likely(size_of(x.order)) >= _LEAST_ELEMENTS)
        if not (operands := tuple(large)[:_MOST_OPERANDS]):
            return None
        room = _BOX_BYTES // sum(each.value.dtype.bytes for each in operands)
        share = max(_LEAST_BOX, likely(nest.size) // (2 * chip.processors))
        box = _box([nest.axes, *(each.order for each in operands)], min(room, share))
        vectors = math.prod(box.values()) // _width(box, nest.axes, _written(nest, chip))
        threads = min(_THREADS, rounded_up(vectors, chip.lanes))
        return TiledTranspose(tuple(box.values()), threads, operands)

    def _grid(self, nest: Nest) -> list[int]:
        return [ceiling(axis.size, side) for axis, side in zip(nest.axes, self.box, strict=True)]

    def blocks(self, nest: Nest) -> int:
        return math.prod(self._grid(nest))

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        box = dict(zip(nest.axes, self.box, strict=True))
        block = emitter.bind("block", lang.block(), self.blocks(nest))
        grid, corner = self._grid(nest), {}
        for axis, count, at in zip(nest.axes, grid, unflatten(block, grid), strict=True):
            number = emitter.bind("box", emitter.index(at), count) if at.terms else at
            corner[axis] = number * box[axis]
        walk = _Walk(emitter, box, corner)
        width = _width(box, nest.axes, _written(nest, emitter.chip))
        emitter.frame.wait()
        tiles = [_Tile(walk, each, nest.axes[-1], width) for each in self.operands]
        for tile, loaded in [(tile, tile.fetch()) for tile in tiles]:
            tile.fill(loaded)
        lang.barrier()
        for within, point, exists in walk.vectors(nest.axes, width):
            with emitter.when(exists):
                for tile in tiles:
                    tile.supply(within, point)
                value = e.substitute(nest.value, point)
                emitter.value(value)
                emitter.store(position_of(nest.axes).substitute(point), value)


@dataclass(frozen=True)
class _Walk:
    emitter: Emitter
    box: Box
    corner: Mapping[Axis, Index]

    def vectors(
        self, order: Sequence[Axis], width: int
    ) -> Iterator[tuple[dict[Axis, Index], dict[Axis, Index], lang.Value | bool]]:
        """Each of a thread's vectors: its place in the box and in the nest, and if it is due."""
        emitter, sides = self.emitter, [self.box[axis] for axis in order]
        count = math.prod(sides) // width
        for first in range(0, count, lang.threads_per_block()):
            number = emitter.thread + first
            start = number % count * width
            tests = [emitter.below(number, count)]
            tests += [
                emitter.below(self.corner[axis] + at, axis.extent)
                for axis, at in zip(order, unflatten(start, sides), strict=True)
                if not divides(self.box[axis], axis.size)
            ]
            within = dict(zip(order, unflatten(start + vector_index(width), sides), strict=True))
            point = {axis: self.corner[axis] + at for axis, at in within.items()}
            yield within, point, lang.all_of(*tests)


class _Tile:
    """An operand's part of the box, in shared memory."""

    def __init__(self, walk: _Walk, operand: Crosswise, last: Axis, taken: int) -> None:
        """Neighbouring lanes will take it `taken` steps apart along `last`."""
        self.walk, self.operand, dtype = walk, operand, operand.value.dtype
        order, widest = operand.order, walk.emitter.chip.vector_bytes // dtype.bytes
        self.sides = [walk.box[axis] for axis in order]
        loads = moved_loads(operand.value)
        self.width = min(_read_width(walk.box, order, load, widest) for load in loads)
        # One vector of padding between those lanes' elements spreads them over the banks.
        inner = self.sides[order.index(last) + 1 :] if last in order else []
        self.apart, unit = taken * math.prod(inner), max(self.width, 4 // dtype.bytes)
        self.padding = unit if self.apart % (2 * unit) == 0 else 0
        size = math.prod(self.sides)
        self.array = lang.shared(
            "turned", dtype, size + size // self.apart * self.padding, disjoint=True
        )

    def _place(self, within: Mapping[Axis, Index]) -> Index:
        at = flatten([within[axis] for axis in self.operand.order], self.sides)
        return at + at // self.apart * self.padding

    def fetch(self) -> list[tuple[Index, lang.Variable, lang.Value | bool]]:
        """No load waits for another, since none is used yet."""
        emitter, dtype, loaded = self.walk.emitter, self.array.dtype, []
        for within, point, exists in self.walk.vectors(self.operand.order, self.width):
            blank = emitter.narrow(e.const(0, dtype))
            held = lang.Variable(lang.spread(blank, dtype, self.width))
            with emitter.when(exists):
                value = emitter.narrow(e.substitute(self.operand.value, point))
                held.set(lang.spread(value, dtype, self.width))
            place = self._place(within)
            loaded.append((place.substitute(_first_element(place)), held, exists))
        return loaded

    def fill(self, loaded: Sequence[tuple[Index, lang.Variable, lang.Value | bool]]) -> None:
        emitter = self.walk.emitter
        for place, held, exists in loaded:
            with emitter.when(exists):
                self.array.store(emitter.index(place), held.get(), alignment=self.width)

    def supply(self, within: Mapping[Axis, Index], point: Mapping[Axis, Index]) -> None:
        emitter, place = self.walk.emitter, self._place(within)
        wanted, axis = e.substitute(self.operand.value, point), vector_axis(place.free)
        if axis is not vector_axis(wanted.free):
            return  # it is one element after all, which may as well be read where it lies
        if found := pattern(place, axis) if axis else (place, [0]):
            value = lang.join([emitter.load(self.array, found[0] + step) for step in found[1]])
        else:
            value = self.array.load(emitter.index(place))
        emitter.known[wanted] = value.to(wanted.dtype.wide)


def _first_element(index: Index) -> dict[Axis, int]:
    axis = vector_axis(index.free)
    return {axis: 0} if axis else {}


def _written(nest: Nest, chip: Chip) -> int:
    """How many results fill the widest store."""
    return chip.vector_bytes // max(value.dtype.bytes for value in e.apart(nest.value))


def _box(orders: Sequence[Sequence[Axis]], most: int) -> dict[Axis, int]:
    """Doubles the run of each order in turn, while the box has at most so many points."""
    box = dict.fromkeys(orders[0], 1)
    for doublings in range(1, most.bit_length()):
        for order in orders:
            grown, run = dict(box), 1 << doublings
            for axis in reversed(order):
                if is_dynamic(axis.size) or 2 * axis.size > 3 * run:
                    side = 1 << (min(run, likely(axis.size)) - 1).bit_length()
                    grown[axis] = max(grown[axis], side)
                    if side >= run:
                        break
                else:
                    grown[axis] = axis.size
                run = ceiling(run, grown[axis])
            if 2 * math.prod(grown.values()) <= 3 * most:
                box = grown
    return box


def _width(box: Box, order: Sequence[Axis], widest: int) -> int:
    """Of vectors that cross neither a side of the box nor the end of an axis."""
    run = 1
    for axis in reversed(order):
        if is_dynamic(axis.size) or box[axis] != axis.size:
            return math.gcd(widest, run * math.gcd(box[axis], axis.extent.alignment))
        run *= box[axis]
    return math.gcd(widest, run)


def _read_width(box: Box, order: Sequence[Axis], load: e.Element, widest: int) -> int:
    """Of vectors that are also contiguous and aligned. Lanes side by side read any others best."""
    run: list[Axis] = []
    for axis in reversed(order):
        if is_dynamic(size_of(run)) or step_of(load, axis) != size_of(run):
            break
        run.insert(0, axis)
    start = load.offset.substitute(dict.fromkeys(run, 0))
    return math.gcd(_width(box, run, widest), start.alignment)
