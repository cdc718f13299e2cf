"""A nest's value as the epilogue of a tiled product."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from fusewright import language as lang
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.fusion.held import held_in
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate, hoist
from fusewright.schedule.vectors import pattern, vector_index

_WIDEST = 8


class TileStore(lang.Epilogue):
    """Stores `value` at `place`, for the tile at `corner` of the axes `row` and `column`."""

    def __init__(
        self,
        emitter: Emitter,
        value: e.Expr,
        place: Index,
        axes: tuple[Axis, Axis],
        corner: tuple[Index, Index],
        point: Mapping[Axis, Index],
    ) -> None:
        self.emitter, self.axes, self.corner = emitter, axes, corner
        self.value, self.place = e.substitute(value, point), place.substitute(point)
        widest = min(_WIDEST, emitter.chip.vector_bytes // emitter.frame.nest.value.dtype.bytes)
        runs = [_run(place, axis, widest) for axis in axes]
        steps = [
            abs(place.substitute(dict.fromkeys(place.free, 0) | {a: 1}).constant) for a in axes
        ]
        self.down = runs[0] > runs[1] or (runs[0] == runs[1] and 0 < steps[0] < steps[1])
        self.width = runs[0 if self.down else 1]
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
        mma.store(list(matrices.values()), self, rows=list(rows.values()))

    def prefetch(self, places: Sequence[tuple[Index, Index]]) -> None:
        hoist(self.emitter, [self._at(*place)[0] for place in places])

    def __call__(self, row: Index, column: Index, values: Sequence[lang.Value]) -> None:
        emitter, (value, place) = self.emitter, self._at(row, column)
        for load, number in held_in(value).items():
            emitter.known[load] = values[self._numbers.index(number)].to(load.dtype.wide)
        evaluate(emitter, value)
        sides = zip(self.axes, self.corner, (row, column), strict=True)
        with emitter.when(*(emitter.below(first + at, axis.size) for axis, first, at in sides)):
            emitter.store(place, value)

    def _vector_at(self, row: Index, column: Index) -> tuple[e.Expr, Index]:
        """Its value and its place. One that is past an end stands for another."""
        vector = vector_index(self.width)
        within = (row + vector, column) if self.down else (row, column + vector)
        sides = zip(self.axes, self.corner, within, strict=True)
        point = {axis: (first + at) % axis.size for axis, first, at in sides}
        return e.substitute(self.value, point), self.place.substitute(point)


def _run(place: Index, axis: Axis, widest: int) -> int:
    """The widest aligned vector that an output has along an axis."""
    width = widest
    while width > 1:
        if axis.size % width == 0:
            run, within = Axis.of("run", axis.size // width), Axis.of("within", width)
            found = pattern(place.substitute({axis: run.index * width + within.index}), within)
            if found and found[1] == list(range(width)) and found[0].alignment % width == 0:
                break
        width //= 2
    return width
