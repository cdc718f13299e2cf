"""Staged results: each warp turns its accumulators around in shared memory, a patch at a time,
so that the epilogue loads and stores whole vectors along the output's contiguous axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.index import Axis, Index
from fusewright.core.swizzle import xor
from fusewright.fusion import expr as e
from fusewright.fusion.held import held_in
from fusewright.schedule.gpu.engines import Engine
from fusewright.schedule.gpu.swizzle import flipped
from fusewright.schedule.loops import evaluate, hoist
from fusewright.schedule.vectors import pattern, vector_axis, vector_index

_PATCH_COLUMNS, _WIDEST, _UNIT = 32, 8, 4
_LOOKAHEAD = 2  # patches whose own loads are under way before they are needed


def staging_bytes(rows: int, element_bytes: int) -> int:
    """What one warp needs for each held matrix."""
    return rows * _PATCH_COLUMNS * element_bytes


@dataclass(frozen=True)
class _Turn:
    """One lane's share of a patch at one time."""

    row: Index  # within the patch
    column: Index
    value: e.Expr
    place: Index
    limits: tuple[Index, ...]  # it is stored if they are all negative


@dataclass(frozen=True)
class _Patch:
    band: int
    first: int
    columns: int
    counter: Axis | None  # if its turns are a loop
    turns: tuple[_Turn, ...]


class TileStore:
    """Stores `value` at `place`, for the tile at `corner` of the axes `row` and `column`."""

    def __init__(
        self,
        engine: Engine,
        value: e.Expr,
        place: Index,
        axes: tuple[Axis, Axis],
        corner: tuple[Index, Index],
        point: Mapping[Axis, Index],
    ) -> None:
        self.engine, self.emitter, self.axes, self.corner = engine, engine.emitter, axes, corner
        self.value, self.place = e.substitute(value, point), place.substitute(point)
        widest = min(
            _WIDEST, self.emitter.chip.vector_bytes // self.emitter.frame.nest.value.dtype.bytes
        )
        runs = [_run(place, axis, widest) for axis in axes]
        steps = [
            abs(place.substitute(dict.fromkeys(place.free, 0) | {a: 1}).constant) for a in axes
        ]
        self.along_rows = runs[0] > runs[1] or (runs[0] == runs[1] and 0 < steps[0] < steps[1])
        self.width = runs[0 if self.along_rows else 1]
        self.area = engine.atom.m * _PATCH_COLUMNS
        self.patches = [
            self._patch(band, first, count)
            for band in range(engine.bands)
            for first, count in _cuts(engine.columns)
        ]

    def prefetch(self, done: int = 0) -> None:
        """Starts the loads that the next patches need."""
        ahead = (p for p in self.patches[done : done + _LOOKAHEAD] if p.counter is None)
        hoist(self.emitter, [turn.value for patch in ahead for turn in patch.turns])

    def store(
        self,
        matrices: Mapping[int, Sequence[lang.Value]],
        vectors: Mapping[int, Mapping[Index, lang.Value]] | None = None,
    ) -> None:
        """By the held tensor's number: accumulators, and values for each of a lane's rows."""
        engine, emitter = self.engine, self.emitter
        warps, rows = engine.warp.bounds[1] + 1, engine.atom.m
        needed = set(held_in(self.value).values())

        def board(number: int, size: int) -> lang.Array:
            dtype = engine.atom.accumulator
            return lang.shared(f"held{number}", dtype, warps * size, per_warp=True, disjoint=True)

        boards = {number: board(number, self.area) for number in matrices if number in needed}
        lists = {number: board(number, rows) for number in vectors or () if number in needed}
        with emitter.when(emitter.below(engine.place(0)[1], 1)):
            for number, array in lists.items():
                for row, value in (vectors or {})[number].items():
                    emitter.write(array, engine.warp * rows + row, value)
        for done, patch in enumerate(self.patches):
            self.prefetch(done)
            first, count = (
                n // engine.atom.n * engine.values for n in (patch.first, patch.columns)
            )
            for number, array in boards.items():
                for n in range(0, count, 2):
                    pair = matrices[number][patch.band][first + n : first + n + 2]
                    emitter.write(array, self._offset(*engine.place(vector_index(2) + n)), pair)
            with emitter.loop(patch.counter or Axis.of("once", 1), unroll=4), emitter.scope():
                for turn in patch.turns:
                    for load, number in held_in(turn.value).items():
                        if number in boards:
                            value = self._read(boards[number], turn)
                        else:
                            value = emitter.read(lists[number], engine.warp * rows + turn.row)
                        emitter.known[load] = value.to(load.dtype.wide)
                    evaluate(emitter, turn.value)
                    with emitter.when(*(emitter.below(limit, 0) for limit in turn.limits)):
                        emitter.store(turn.place, turn.value)

    def _offset(self, row: Index, column: Index) -> Index:
        line, along = flipped(self.along_rows, row, column)
        length = self.engine.atom.m if self.along_rows else _PATCH_COLUMNS
        # Units are swizzled so that neither a fragment's stores nor a vector's loads share a bank.
        turn = line // (_PATCH_COLUMNS // length) % (length // (2 * _UNIT))
        unit: Index = xor(along // _UNIT, turn * 2 + turn % 2)
        return self.engine.warp * self.area + line * length + unit * _UNIT + along % _UNIT

    def _read(self, board: lang.Array, turn: _Turn) -> lang.Value:
        axis, count = vector_axis(turn.row.free | turn.column.free), min(self.width, _UNIT)
        pieces: list[dict[Axis, Index]] = [
            {axis: vector_index(count) + n} for n in range(0, self.width, count) if axis
        ]
        places = ((turn.row.substitute(at), turn.column.substitute(at)) for at in pieces or [{}])
        return lang.join([self.emitter.read(board, self._offset(*place)) for place in places])

    def _patch(self, band: int, first: int, columns: int) -> _Patch:
        engine, lanes = self.engine, self.emitter.chip.lanes
        lines, length = flipped(self.along_rows, engine.atom.m, columns)
        in_line, corner = length // self.width, self.corner
        corner = corner[0] + engine.first_row(band), corner[1] + engine.first_column + first

        def turn(count: Index | int) -> _Turn:
            number = engine.lane + count * lanes
            start = number // in_line % lines, number % in_line * self.width
            within = flipped(self.along_rows, start[0], start[1] + vector_index(self.width))
            sides = list(
                zip(self.axes, corner, within, flipped(self.along_rows, *start), strict=True)
            )
            point = {axis: (base + at) % axis.size for axis, base, at, _ in sides}
            limits = (number - lines * in_line, *(base + at - a.size for a, base, _, at in sides))
            value, place = e.substitute(self.value, point), self.place.substitute(point)
            return _Turn(*within, value, place, limits)

        turns = -(-lines * in_line // lanes)
        if turns <= 4:
            return _Patch(band, first, columns, None, tuple(map(turn, range(turns))))
        counter = self.emitter.axis("turn", turns)
        return _Patch(band, first, columns, counter, (turn(counter.index),))


def _cuts(columns: int) -> list[tuple[int, int]]:
    """The first column and the width of each patch. Widths are powers of two."""
    cuts, first, width = [], 0, _PATCH_COLUMNS
    while first < columns:
        if first + width <= columns:
            cuts.append((first, width))
            first += width
        else:
            width //= 2
    return cuts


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
