"""The CPU's attention for a few queries, which is bound by reading the keys and the values.

Both are read where they lie, in vectors along a head. Only the scores' vectors lie along the keys.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.index import ZERO, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.attention import FIRST_DOT, PV, ROW_MAX, ROW_SUM, Attention
from fusewright.fusion.held import held_in
from fusewright.fusion.nest import Nest
from fusewright.schedule.bands import visible_tiles
from fusewright.schedule.cpu.attention import final_maximum
from fusewright.schedule.cpu.epilogue import CpuEpilogue
from fusewright.schedule.cpu.matrix import Matrix
from fusewright.schedule.cpu.panel import Panel, copy, lane_sums, lanes_of, padded
from fusewright.schedule.cpu.prefetch import prefetch_line
from fusewright.schedule.cpu.staging import in_place, look_up
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate, finite_or_zero
from fusewright.schedule.spans import Span, block_coordinates, ceiling
from fusewright.schedule.vectors import vector_index
from fusewright.target.chip import Chip

_F32 = DType.F32
_FEWEST_KEYS = 64
_CHUNK_ELEMENTS = 4096  # of keys, so that they stay in the nearest cache from row to row
_SUMS = 8  # registers, which keep the multiply-adds busy


@dataclass(frozen=True)
class CpuAttentionStep:
    """A block has `rows` queries, and takes `chunk` keys at a time."""

    rows: int
    chunk: int
    attention: Attention = field(repr=False)
    threads = 1

    @staticmethod
    def choose(found: Attention, chip: Chip) -> CpuAttentionStep | None:
        lanes, (batch, rows, keys) = lanes_of(_F32, chip), _sizes(found)
        if is_dynamic(batch, rows, keys) or not found.rate or found.band.least_max is not None:
            return None
        if rows > lanes or keys < _FEWEST_KEYS or keys % lanes:
            return None
        if not all(each.has_whole_lines for each in _operands(found)):
            return None
        chunk = max(_CHUNK_ELEMENTS // found.depth // lanes, 2) * lanes
        return CpuAttentionStep(ceiling(rows, ceiling(chip.processors, batch)), chunk, found)

    def blocks(self, nest: Nest) -> int:
        return self.attention.batch.size * ceiling(self.attention.row.size, self.rows)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        emitter.frame.wait()
        found = self.attention
        grid = found.batch.size, ceiling(found.row.size, self.rows)
        batch, down = block_coordinates(emitter, *grid)
        emitter.known[found.batch] = emitter.index(batch)
        _Queries(self, emitter, Span.of(found.row.size).piece(emitter, self.rows, down)).emit()


def _sizes(found: Attention) -> tuple[int, int, int]:
    return found.batch.size, found.row.size, found.key.size


def _operands(found: Attention) -> list[Matrix]:
    """With a line for each key: the keys of each dot, and then the values."""
    keys = [Matrix(dot.right, found.key, depth) for depth, dot in found.dots]
    return [*keys, Matrix(found.values, found.key, found.column)]


class _Queries:
    def __init__(self, config: CpuAttentionStep, emitter: Emitter, rows: Span) -> None:
        self.found, self.chunk = found, _ = config.attention, config.chunk
        self.emitter, self.rows, self.lanes = emitter, rows, lanes_of(_F32, emitter.chip)
        *self.keys, self.values = _operands(found)
        self.row_max, self.row_sum = (
            Panel.new(emitter, name, _F32, 1, rows.most).at(ZERO, rows.first)
            for name in ("row_max", "row_sum")
        )
        *self.queries, self.pv = (
            Panel.new(emitter, "heads", _F32, rows.most, each.depth.size).at(rows.first, ZERO)
            for each in (*self.keys, self.values)
        )
        self.scores = Panel.new(emitter, "scores", _F32, 1, self.chunk)

    def emit(self) -> None:
        emitter, found, rows, lanes = self.emitter, self.found, self.rows, self.lanes
        columns = Span.of(found.column.size)
        for (depth, dot), panel in zip(found.dots, self.queries, strict=True):
            read = in_place(emitter, Matrix(dot.left, depth, found.row), _F32)
            copy(emitter, rows, Span.of(depth.size), lanes, read, panel.write)
        copy(emitter, rows, columns, lanes, lambda *at: lang.spread(0, _F32, at[2]), self.pv.write)
        with rows.positions(emitter) as row:
            self.row_max.write(ZERO, row, lang.literal(-math.inf, _F32))
            self.row_sum.write(ZERO, row, lang.literal(0, _F32))
        ends = rows.first, rows.first + rows.count - 1
        first, last = visible_tiles(emitter, found.band, found.key.size, {}, ends, lanes)
        step, tiles = self.chunk // lanes, found.key.size // lanes
        with lang.loop(first, last + 1, step) as start, rows.positions(emitter) as row:
            keys = Span.between(
                emitter,
                emitter.bind("tile", start, tiles) * lanes,
                lang.minimum(last + 1 - start, step) * lanes,
                self.chunk,
                lanes,
            )
            scores = self.scores.at(ZERO, keys.first)
            fading = self._weigh(row, keys, scores, last)
            self._mix(row, keys, scores, fading, last)
        with rows.positions(emitter) as row:
            state = (each.read(ZERO, row, 1) for each in (self.row_max, self.row_sum))
            self.row_max.write(ZERO, row, final_maximum(*state))
        per_row = {ROW_MAX: self.row_max, ROW_SUM: self.row_sum}
        epilogue = CpuEpilogue(emitter, found.value, found.place, found.row, found.column, per_row)
        epilogue.store(rows, columns, {PV: self.pv})

    def _weigh(self, row: Index, keys: Span, scores: Panel, last: lang.Value) -> lang.Value:
        """Leaves a row's weights in `scores`, and gives what its earlier sums are multiplied by."""
        emitter, found, lanes = self.emitter, self.found, self.lanes
        assert found.rate

        def placed(value: e.Expr, tile: Span) -> e.Expr:
            point = {found.row: row, found.key: tile.first + vector_index(lanes)}
            return e.substitute(value, point)

        before = self.row_max.read(ZERO, row, 1)
        most = lang.Variable(lang.spread(before, _F32, lanes))
        with keys.pieces(emitter, lanes) as tile, emitter.scope():
            for each in self.keys:
                self._enter(each, row, tile.first, last, ZERO, each.depth.size)
            for load, number in held_in(score := placed(found.score, tile)).items():
                emitter.known[load] = self._dots(number - FIRST_DOT, row, tile.first)
            scores.write(
                ZERO,
                tile.first,
                value := lang.spread(evaluate(emitter, score).to(_F32), _F32, lanes),
            )
            # A NaN is passed over here, and reaches the row sum through its weight.
            most.set(lang.select(value > most.get(), value, most.get()))
        self.row_max.write(ZERO, row, greatest := lang.fold(Op.MAX, most.get()))
        base, total = finite_or_zero(greatest), lang.Variable(lang.spread(0, _F32, lanes))
        with keys.pieces(emitter, lanes) as tile, emitter.scope():
            weights = lang.exp((scores.read(ZERO, tile.first, lanes) - base) * found.rate)
            scores.write(ZERO, tile.first, weights * evaluate(emitter, placed(found.gate, tile)))
            total.set(total.get() + weights)
        fading = lang.exp((before - base) * found.rate)
        earlier = self.row_sum.read(ZERO, row, 1) * fading
        self.row_sum.write(ZERO, row, earlier + lang.fold(Op.ADD, total.get()))
        return fading

    def _dots(self, number: int, row: Index, first: Index) -> lang.Value:
        """Of a query and a vector's worth of keys."""
        emitter, lanes, keys = self.emitter, self.lanes, self.keys[number]
        read = in_place(emitter, keys.crosswise, _F32)
        totals = [lang.Variable(lang.spread(0, _F32, lanes)) for _ in range(lanes)]
        for depth, width in Span.of(keys.depth.size).vectors(emitter, lanes):
            query = padded(self.queries[number].read(row, depth, width), lanes)
            for key, total in enumerate(totals):
                total.set(
                    lang.fma(padded(read(first + key, depth, width), lanes), query, total.get())
                )
        return lane_sums([each.get() for each in totals])

    def _mix(
        self, row: Index, keys: Span, weights: Panel, fading: lang.Value, last: lang.Value
    ) -> None:
        emitter, lanes, size = self.emitter, self.lanes, self.found.column.size
        read = in_place(emitter, self.values.crosswise, _F32)
        for start, count in Span.of(size).vectors(emitter, _SUMS * lanes, 1):
            parts = [(start + n, min(lanes, count - n)) for n in range(0, count, lanes)]
            totals = [lang.Variable(lang.spread(0, _F32, width)) for _, width in parts]
            with keys.pieces(emitter, lanes) as tile, emitter.scope():
                self._enter(self.values, row, tile.first, last, start, count)
                with tile.positions(emitter, 4) as key:
                    weight = weights.read(ZERO, key, 1)
                    for part, total in zip(parts, totals, strict=True):
                        total.set(lang.fma(weight, read(key, *part), total.get()))
            for part, total in zip(parts, totals, strict=True):
                self.pv.write(row, part[0], lang.fma(self.pv.read(row, *part), fading, total.get()))

    def _enter(
        self, matrix: Matrix, row: Index, first: Index, last: lang.Value, start: Index, count: int
    ) -> None:
        """Finds a tile's page, and asks for a row's share of the same tile in the next chunk."""
        emitter, lanes = self.emitter, self.lanes
        look_up(emitter, matrix, first)
        following = lang.minimum(emitter.index((first + self.chunk) // lanes).to(last.dtype), last)
        tile = emitter.bind("ahead", following, self.found.key.size // lanes) * lanes
        look_up(emitter, matrix, tile)
        share = ceiling(lanes, self.rows.most)
        skipped = emitter.least((row - self.rows.first) * share, lanes - share)
        keys = Span.of(share, emitter.bind("share", skipped, lanes - share + 1))
        with keys.positions(emitter) as key:
            prefetch_line(emitter, matrix, tile + key, start, count)
