"""A nest's value as the epilogue of a tiled product."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright import language as lang
from fusewright.core.extents import likely
from fusewright.core.index import Index, has_runs
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.fusion.attention import Attention
from fusewright.fusion.cost import instructions
from fusewright.fusion.held import held_in
from fusewright.fusion.matmul import Matmul
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.frame import Own
from fusewright.schedule.gpu.line_values import LineValues
from fusewright.schedule.loops import evaluate, hoist
from fusewright.schedule.vectors import vector_index


class EpilogueCost(NamedTuple):
    """For each result."""

    operations: int
    loads: int
    bytes: int  # loaded and stored

    @staticmethod
    def of(matmul: Matmul) -> EpilogueCost:
        nodes = e.walk(matmul.value, enter=lambda node: isinstance(node, e.Apply | e.Several))
        own = [node for node in nodes if node.free >= {matmul.row, matmul.column}]
        loads = [node for node in own if isinstance(node, e.Element) and not held_in(node)]
        operations = sum(instructions(node) for node in own if isinstance(node, e.Apply))
        moved = sum(each.dtype.bytes for each in (*loads, *e.apart(matmul.value)))
        return EpilogueCost(operations, len(loads), moved)


class TileStore:
    """A block's tile of a product's results, at `corner` of one batch's rows and columns."""

    def __init__(
        self,
        emitter: Emitter,
        found: Matmul | Attention,
        batch: Index,
        corner: tuple[Index, Index],
        widest: int = 8,
        lane_width: int = 0,
    ) -> None:
        self.emitter, self.corner, self.point = emitter, corner, {found.batch: batch}
        self.axes = found.row, found.column
        self.value = e.substitute(found.value, self.point)
        self.place = found.place.substitute(self.point)
        widest = min(widest, emitter.chip.vector_bytes // emitter.frame.nest.value.dtype.bytes)
        widths = [1 << n for n in range(widest.bit_length())]
        runs = [max(n for n in widths if has_runs(found.place, axis, n)) for axis in self.axes]
        origin = dict.fromkeys(found.place.free, 0)
        steps = [abs(likely(found.place.substitute(origin | {axis: 1}))) for axis in self.axes]
        down = runs[0] > runs[1] or (runs[0] == runs[1] and 0 < steps[0] < steps[1])
        self.epilogue = lang.Epilogue(self._take, runs[0 if down else 1], down, self._prefetch)
        if lane_width:
            self.epilogue = replace(self.epilogue, width=lane_width, down=False, in_place=True)
        self._is_due: lang.Value | bool = True
        self._lines: LineValues | None = None
        self._at = functools.cache(self._vector_at)

    @functools.cached_property
    def _tiles(self) -> list[e.Element]:
        """The loads that have an element for each result, and can start before the product ends."""
        nodes = e.walk(self.value, enter=lambda node: isinstance(node, e.Apply | e.Several))
        loads = (n for n in nodes if isinstance(n, e.Element) and n.free >= {*self.axes})
        return [each for each in loads if not held_in(each) and not e.lookups(each)]

    def keep_lines(self, shape: tuple[int, int]) -> LineValues:
        """From now on, what the tile's lines have in common is read from shared memory."""
        side = not self.epilogue.down
        self._lines = LineValues(
            self.emitter,
            self.value,
            self.axes,
            self.axes[side],
            self.corner[side],
            shape[side],
            self.epilogue.in_place,
        )
        return self._lines

    def store_meanwhile(
        self,
        mma: lang.TiledMma,
        totals: Sequence[lang.Tensor],
        is_due: lang.Value,
        work: Callable[[int, int], None],
    ) -> None:
        """Stores them if that is due, and does the nth of so many parts of `work` in between."""
        self._is_due, self._numbers = is_due, [*range(len(totals))]
        mma.store(list(totals), replace(self.epilogue, meanwhile=work))

    def store(
        self,
        mma: lang.TiledMma,
        matrices: Mapping[int, lang.Tensor],
        rows: Mapping[int, lang.Value] | None = None,
    ) -> None:
        """By the held tensor's number: accumulators, and values for each of a lane's rows."""
        needed = held_in(self.value).values()
        rows = {number: each for number, each in (rows or {}).items() if number in needed}
        self._numbers = [*matrices, *rows]
        mma.store(list(matrices.values()), self.epilogue, rows=list(rows.values()))

    def take(self, row: Index, column: Index, held: Mapping[int, lang.Value]) -> None:
        """One vector of each held tensor, by its number."""
        self._numbers = list(held)
        self._take(row, column, list(held.values()))

    def _prefetch(self, places: Sequence[tuple[Index, Index]]) -> None:
        if self.epilogue.in_place:  # its long vectors would fill the registers if they were widened
            for place, load in itertools.product(places, self._tiles):
                self.emitter.narrow(self._at(*place, load)[0])
            return
        values = [self._at(*place)[0] for place in places]
        if self._lines and self._lines.parts:  # shared memory is near, and not yet written
            loads = e.walk(*values, enter=lambda node: isinstance(node, e.Apply | e.Several))
            values = [
                n for n in loads if isinstance(n, e.Element) and not isinstance(n.tensor, Own)
            ]
        hoist(self.emitter, values)

    def _take(self, row: Index, column: Index, values: Sequence[lang.Value]) -> None:
        emitter, (value, place) = self.emitter, self._at(row, column)
        for load, number in held_in(value).items():
            emitter.known[load] = values[self._numbers.index(number)].to(load.dtype.wide)
        evaluate(emitter, value)
        sides = zip(self.axes, self.corner, (row, column), strict=True)
        inside = (emitter.below(first + at, axis.size) for axis, first, at in sides)
        with emitter.when(self._is_due, *inside):
            emitter.store(place, value)

    def _vector_at(
        self, row: Index, column: Index, value: e.Expr | None = None
    ) -> tuple[e.Expr, Index]:
        """Its value and its place. One that is past an end stands for another."""
        vector = vector_index(self.epilogue.width)
        within = (row + vector, column) if self.epilogue.down else (row, column + vector)
        sides = zip(self.axes, self.corner, within, strict=True)
        point = {axis: clamped(first + at, axis.extent) for axis, first, at in sides}
        if value is None:
            value = self._lines.at(within[not self.epilogue.down]) if self._lines else self.value
        return e.substitute(value, point), self.place.substitute(point)
