"""A nest's value as the epilogue of a tiled product."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from fusewright import language as lang
from fusewright.core.extents import likely
from fusewright.core.index import Index, has_runs
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.fusion.attention import Attention
from fusewright.fusion.held import held_in
from fusewright.fusion.matmul import Matmul
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate, hoist
from fusewright.schedule.vectors import vector_index


class TileStore:
    """A block's tile of a product's results, at `corner` of one batch's rows and columns."""

    def __init__(
        self,
        emitter: Emitter,
        found: Matmul | Attention,
        batch: Index,
        corner: tuple[Index, Index],
        widest: int = 8,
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
        self._at = functools.cache(self._vector_at)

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
        hoist(self.emitter, [self._at(*place)[0] for place in places])

    def _take(self, row: Index, column: Index, values: Sequence[lang.Value]) -> None:
        emitter, (value, place) = self.emitter, self._at(row, column)
        for load, number in held_in(value).items():
            emitter.known[load] = values[self._numbers.index(number)].to(load.dtype.wide)
        evaluate(emitter, value)
        sides = zip(self.axes, self.corner, (row, column), strict=True)
        with emitter.when(*(emitter.below(first + at, axis.size) for axis, first, at in sides)):
            emitter.store(place, value)

    def _vector_at(self, row: Index, column: Index) -> tuple[e.Expr, Index]:
        """Its value and its place. One that is past an end stands for another."""
        vector = vector_index(self.epilogue.width)
        within = (row + vector, column) if self.epilogue.down else (row, column + vector)
        sides = zip(self.axes, self.corner, within, strict=True)
        point = {axis: clamped(first + at, axis.extent) for axis, first, at in sides}
        return e.substitute(self.value, point), self.place.substitute(point)
