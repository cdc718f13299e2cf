"""A warp's scores for a tile of keys, from its dots and whatever else they need."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.fusion.attention import FIRST_DOT
from fusewright.fusion.held import held, held_in
from fusewright.fusion.normal import ONE
from fusewright.fusion.rewrite import rewrite
from fusewright.schedule.gpu.epilogue import TileStore
from fusewright.schedule.gpu.score_parts import ScoreParts, contracted
from fusewright.schedule.gpu.softmax import in_any_lane, own_rows
from fusewright.schedule.loops import evaluate, hoist
from fusewright.schedule.vectors import vector_index

# Gives two neighbouring elements of an accumulator, by the number of the first.
_Pairs = Callable[[int], lang.Value]


def line_bytes(parts: ScoreParts, rows: int, keys: int, lanes: int) -> int:
    """The shared memory of a warp with so many rows."""
    return sum(
        lang.cdiv(keys + slope * rows, lanes) * lanes * _stored(part).bytes
        for part, slope in parts.lines.items()
    )


def spanned_rows(rows: int, warps: int, height: int) -> int:
    """From a warp's first row to its last. The warps take bands of that height in turn."""
    return rows - (warps - 1) * height


def _stored(part: e.Expr) -> DType:
    return DType.I32 if part.dtype.bits < 32 and not part.dtype.is_float else part.dtype.wide


class Scores:
    """Of one tile of queries. The `staged` loads come through shared memory.

    A warp works out each of the `lines` once for each tile of keys. It applies masks only in the
    tiles where they hide something.
    """

    def __init__(
        self,
        parts: ScoreParts,
        staged: Sequence[e.Expr],
        results: TileStore,
        mma: lang.TiledMma,
        shape: tuple[int, int],
    ) -> None:
        self._parts, self._staged, self._results, self._mma = parts, staged, results, mma
        self._found, self._emitter, self._keys = parts.attention, results.emitter, shape[1]
        self.tile, height = mma.make_fragment_C(shape), mma.atom.warp.m
        self._warp = self._emitter.thread // lang.chip().lanes
        self._top, self._rows = self._warp * height, spanned_rows(shape[0], mma.warps.size, height)
        self._first_row = results.corner[0] + self._top
        self._arrays = {
            part: lang.shared(
                f"line{number}",
                _stored(part),
                self._length(part) * (self._warp.bounds[1] + 1),
                per_warp=True,
                disjoint=True,
            )
            for number, part in enumerate(parts.lines)
        }
        first, axes = FIRST_DOT + len(self._found.dots), (self._found.row, self._found.key)
        numbered = enumerate([*staged, *parts.lines], first)
        stand_ins: dict[e.Expr, e.Expr] = {x: held(n, x.dtype, axes) for n, x in numbered}
        self._is_usual = lang.Variable(lang.literal(True, DType.BOOL))  # of the lines
        self._edge, self._inner, self._gate = (
            rewrite(each, replaced=stand_ins)
            for each in (parts.anywhere.value, parts.inside.value, self._found.gate)
        )
        if self._found.rate:
            self._edge, self._inner = contracted(self._edge), contracted(self._inner)
        self._places = {x for part in parts.places for x in held_in(stand_ins[part]).values()}
        loads = [x for x in e.walk(self._edge, self._inner, self._gate) if isinstance(x, e.Element)]
        loads = [x for x in loads if x not in held_in(x)]
        self._ragged = {axis for load in loads for axis in axes if axis in load.free}
        self._direct = [x for x in parts.dense if x not in staged]
        # What a row loads is the same for all its keys.
        for row in own_rows(mma, self.tile):
            point = self._point(row, self._found.key.index)
            by_row = (x for x in loads if x.free <= {self._found.batch, self._found.row})
            hoist(self._emitter, [e.substitute(x, point) for x in by_row if not held_in(x)])

    def load_lines(self, first_key: Index) -> None:
        """Starts the loads that a tile's lines need."""
        for part in self._arrays:
            for own in self._line(part, first_key):
                nodes = e.walk(own, enter=lambda node: isinstance(node, e.Apply))
                hoist(self._emitter, [node for node in nodes if isinstance(node, e.Element)])

    def pass_on(self, first_key: Index) -> None:
        """Writes the next tile's lines, whose loads have had this tile's softmax to arrive."""
        self._write_lines(first_key + self._keys)

    def prepare(self, first_key: Index, *, is_first: bool) -> None:
        """Loads from global memory, while the dots are under way."""
        if is_first:
            self._write_lines(first_key)
        self.load_lines(first_key + self._keys)
        for number in range(0, self.tile.size, 2):
            row, key = self._pair(number)
            for load in self._direct:
                self._emitter.value(e.substitute(load, self._point(row, first_key + key)))

    def of(
        self, dots: Sequence[lang.Tensor], tiles: Sequence[Any], first_key: Index
    ) -> tuple[lang.Value, lang.Value]:
        """The scores without their scale, and that. Past the last key they have no weight."""
        emitter, found, parts = self._emitter, self._found, self._parts
        sources = self._read(tiles)
        sources |= {n: partial(_two_of, each.load()) for n, each in enumerate(dots, FIRST_DOT)}
        scores, scale = (lang.Variable.unset(DType.F32, n) for n in (self.tile.size, 1))
        is_inside = lang.all_of(
            emitter.below(first_key + self._keys - 1, found.key.size),
            *(self._holds(part, value, first_key) for part, value in parts.usual.items()),
        )
        if is_inside is not False:
            with lang.when(is_inside):
                scores.set(self._tile(self._inner, sources, first_key, None))
                scale.set(parts.inside.scale)
        if is_inside is not True:
            with lang.when(True) if is_inside is False else lang.otherwise():
                scores.set(
                    self._tile(self._edge, sources, first_key, -math.inf if found.rate else 0)
                )
                scale.set(parts.anywhere.scale)
        return scores.get(), scale.get()

    def gates(self, tiles: Sequence[Any], first_key: Index) -> lang.Value | None:
        if self._found.gate is ONE:
            return None
        return self._tile(self._gate, self._read(tiles), first_key, 0)

    def _holds(self, test: e.Expr, value: e.Expr, first_key: Index) -> lang.Value | bool:
        """Whether a line or a test has this value at every place of the warp's."""
        if test in self._arrays:
            return self._is_usual.get()
        assert isinstance(test, e.Negative) and isinstance(value, e.Const)
        row, key, is_so = self._found.row, self._found.key, value.number
        rest, by_key = (test.index if is_so else -1 - test.index).separate(key)
        rest, by_row = rest.separate(row)
        if by_row in (row.index, -row.index):
            rest += by_row.substitute({row: self._first_row + (by_row is row.index) * self._last})
        else:
            rest += by_row.bounds[1]
        rest += by_key.substitute({key: first_key + (by_key is key.index) * (self._keys - 1)})
        found = e.negative(rest.substitute(self._results.point))
        return bool(found.number) if isinstance(found, e.Const) else evaluate(self._emitter, found)

    @property
    def _last(self) -> int:
        return self._rows - 1

    def _tile(
        self, value: e.Expr, sources: Mapping[int, _Pairs], first_key: Index, fill: float | None
    ) -> lang.Value:
        """A function of the sources at each place, or else `fill` past the last key."""
        emitter, width, pairs = self._emitter, self.tile.size, []
        with emitter.scope():
            left = self._keys_left(first_key) if fill is not None else None
            for n in range(0, width, 2):
                row, key = self._pair(n)
                own: dict[e.Expr, e.Expr] = {}
                for load, number in held_in(value).items():
                    own[load] = held(number * width + n, load.dtype, vector_index(2).free)
                    emitter.known[own[load]] = sources[number](n)
                placed = e.substitute(
                    rewrite(value, replaced=own), self._point(row, first_key + key)
                )
                checked = {own[x] for x, at in held_in(value).items() if at in self._places}
                for lookup in (x for x in e.lookups(placed) if x.value in checked):
                    emitter.known[lookup] = emitter.known[lookup.value].to(DType.I32)
                pair = lang.spread(evaluate(emitter, placed), DType.F32, 2)
                if fill is not None and left is not None:
                    pair = lang.select(emitter.below(key, left), pair, fill)
                pairs.append(pair)
        return lang.join(pairs)

    def _keys_left(self, first_key: Index) -> Index | None:
        """In a tile that may be ragged.

        A shuffle hides the number from LLVM: constant scores would take registers of their own.
        """
        emitter, keys = self._emitter, self._found.key.size
        if emitter.below(first_key + self._keys - 1, keys) is True:
            return None
        left = lang.lane_read(emitter.least(keys - first_key, self._keys), 0)
        return emitter.bind("left", left, self._keys + 1)

    def _pair(self, number: int) -> tuple[Index, Index]:
        """The row in the block's tile, and the two keys there."""
        (row, key), (_, other) = (self._mma.place(self.tile, number + n) for n in range(2))
        return row, key + vector_index(2) * int(other - key)

    def _point(self, row: Index, key: Index) -> Mapping[Any, Index]:
        """It may lie past an end, which matters only along an axis that moves a load."""
        found = self._found
        sides = (found.row, self._results.corner[0] + row), (found.key, key)
        own = {x: clamped(at, x.extent) if x in self._ragged else at for x, at in sides}
        return {**self._results.point, **own}

    def _read(self, tiles: Sequence[Any]) -> dict[int, _Pairs]:
        """By the number of each one's stand-in."""
        lines = (partial(self._from_line, part) for part in self._arrays)
        first = FIRST_DOT + len(self._found.dots)
        return dict(enumerate([*map(self._tile_reader, tiles), *lines], first))

    def _tile_reader(self, tile: Any) -> _Pairs:
        atom, mma = self._mma.atom.warp, self._mma
        is_in_order = atom.feeds_itself and (self.tile.shape[1] == 1 or atom.k == atom.n)
        if is_in_order and tile.dtype.bits == atom.operand.bits:
            whole = mma.load_A(tile)  # by ldmatrix, in an accumulator's order
            return lambda n: whole[n : n + 2].to(tile.dtype.wide)

        def pair(number: int) -> lang.Value:
            (row, key), (_, other) = (mma.place(self.tile, number + n) for n in range(2))
            parts = [(key, 2)] if other is key + 1 else [(key, 1), (other, 1)]
            return lang.join([tile.read(row, *part) for part in parts]).to(tile.dtype.wide)

        return pair

    def _length(self, part: e.Expr) -> int:
        lanes = lang.chip().lanes
        return lang.cdiv(self._keys + self._parts.lines[part] * self._rows, lanes) * lanes

    def _line(self, part: e.Expr, first_key: Index) -> list[e.Expr]:
        """A lane's share. A diagonal is met in the first row, or at the first key."""
        emitter, found, lanes = self._emitter, self._found, lang.chip().lanes
        if (key := (self, part, first_key)) not in emitter.known:
            shares = emitter.known[key] = []
            for done in range(0, self._length(part), lanes):
                at = first_key + emitter.thread % lanes + done
                point = {found.key: clamped(at, found.key.extent)}
                if self._parts.lines[part]:
                    gap = at - self._first_row - self._last
                    point = {found.key: self._within(gap, found.key)}
                    point[found.row] = self._within(-gap, found.row)
                shares.append(e.substitute(part, {**self._results.point, **point}))
        line: list[e.Expr] = emitter.known[key]
        return line

    def _within(self, at: Index, axis: Axis) -> Index:
        nearest = lang.maximum(self._emitter.least(at, axis.size - 1).to(DType.I32), 0)
        return self._emitter.bind(axis.name, nearest, axis.size)

    def _write_lines(self, first_key: Index) -> None:
        emitter, lanes, unusual = self._emitter, lang.chip().lanes, []
        for part, array in self._arrays.items():
            start = self._warp * self._length(part) + emitter.thread % lanes
            for number, own in enumerate(self._line(part, first_key)):
                if lookup := self._parts.places.get(part):
                    own = e.index_value(e.lookup(own, lookup.extent))
                value = evaluate(emitter, own).to(array.dtype)
                array.store(emitter.index(start + number * lanes), value)
                if part in self._parts.usual:
                    usual = emitter.value(self._parts.usual[part]).to(array.dtype)
                    unusual.append(~value.eq(usual))
        if unusual:
            self._is_usual.set(~in_any_lane(lang.join(unusual)))

    def _from_line(self, part: e.Expr, number: int) -> lang.Value:
        (row, key), (_, other) = (self._mma.place(self.tile, number + n) for n in range(2))
        start = self._warp * self._length(part)
        start += (self._last - row + self._top) * self._parts.lines[part]
        runs = [(key, 2)] if other is key + 1 else [(key, 1), (other, 1)]
        pair = lang.join([self._emitter.load(self._arrays[part], start + at, n) for at, n in runs])
        if part in self._parts.places:
            return pair
        return pair > 0 if part.dtype is DType.BOOL else pair.to(part.dtype.wide)


def _two_of(values: lang.Value, number: int) -> lang.Value:
    return values[number : number + 2]
