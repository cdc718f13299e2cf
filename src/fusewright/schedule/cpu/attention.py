"""The CPU's attention: an online softmax between two products of the same micro-kernel.

Vectors lie along the queries throughout. So a row's peak and total are elementwise, and keys and
values are a tile's scalars, which are read where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.attention import MIXED, PEAK, TOTAL, Attention
from fusewright.fusion.held import Held, held_in
from fusewright.fusion.nest import Nest
from fusewright.schedule.bands import visible_tiles
from fusewright.schedule.cpu.epilogue import Epilogue
from fusewright.schedule.cpu.matrix import Matrix
from fusewright.schedule.cpu.panel import Panel, Read, copy, lanes_of
from fusewright.schedule.cpu.spans import Span, block_coordinates, ceiling, rounded_up
from fusewright.schedule.cpu.staging import in_place, staged
from fusewright.schedule.cpu.tile import Factors, RegisterTile, multiply
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.liveness import Box, leave_if_dead
from fusewright.schedule.loops import evaluate
from fusewright.schedule.vectors import vector_index
from fusewright.target.chip import Chip

_F32 = DType.F32
_SCORES = 6144  # in a chunk, so that they stay in the nearest cache
_SOFTMAX_CYCLES = 16  # for a vector of scores
_ONLY = Index.of(0)  # the line of a panel that has one


@dataclass(frozen=True)
class CpuAttention:
    """A block takes one tile's width of queries, and `chunk` keys at a time."""

    tile: RegisterTile
    chunk: int
    attention: Attention = field(repr=False)
    threads = 1

    @staticmethod
    def choose(found: Attention, chip: Chip) -> CpuAttention:
        rows, keys = found.row.size, found.key.size

        def cycles(tile: RegisterTile) -> float:
            total = found.depth.size * tile.cycles(keys, rows)
            total += keys * tile.cycles(found.column.size, rows)
            total += keys * ceiling(rows, tile.lanes) * _SOFTMAX_CYCLES
            # A wider block computes more of what the band masks.
            return total * (1 + tile.width / keys if found.band else 1)

        tile = min(RegisterTile.fitting(chip, lanes_of(_F32, chip)), key=cycles)
        chunks = ceiling(keys * tile.width, _SCORES)
        return CpuAttention(tile, rounded_up(ceiling(keys, chunks), tile.scalars), found)

    def blocks(self, nest: Nest) -> int:
        found = self.attention
        return found.batch.size * ceiling(found.row.size, self.tile.width)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        emitter.frame.wait()
        found, width = self.attention, self.tile.width
        batch, down = block_coordinates(emitter, found.batch.size, ceiling(found.row.size, width))
        emitter.known[found.batch] = emitter.index(batch)
        rows = Span.of(found.row.size).piece(emitter, width, down)
        box: Box = {found.row: (rows.first, rows.count), found.column: (0, found.column.size)}
        leave_if_dead(emitter, found.place, box)
        _Block(self, found, emitter, rows).emit()


class _Block:
    def __init__(
        self, config: CpuAttention, found: Attention, emitter: Emitter, rows: Span
    ) -> None:
        self.tile, self.found, self.emitter, self.rows = config.tile, found, emitter, rows
        self.chunk, self.columns = config.chunk, Span.of(found.column.size)
        self.peak, self.total, self.mixed, self.scores = (
            Panel.new(emitter, name, _F32, lines, rows.most).at(_ONLY, rows.first)
            for name, lines in (
                ("peak", 1),
                ("total", 1),
                ("mixed", found.column.size),
                ("scores", config.chunk),
            )
        )

    def emit(self) -> None:
        emitter, found, rows = self.emitter, self.found, self.rows
        depths = Span.of(found.depth.size)
        queries = Matrix(found.dot.left, found.row, found.depth)
        read_queries = staged(emitter, queries, _F32, (depths, rows), for_vectors=True)
        self._fill(self.peak, Span.of(1), -math.inf)
        self._fill(self.total, Span.of(1), 0)
        self._fill(self.mixed, self.columns, 0)
        with self._passes() as visited, visited.pieces(emitter, self.chunk) as keys:
            scores = self.scores.at(keys.first, rows.first)
            read_keys = self._scalars(Matrix(found.dot.right, found.key, found.depth), depths, keys)
            self._multiply(Factors(read_keys, read_queries), keys, depths, scores)
            self._weigh(keys, scores)
            values = Matrix(found.values, found.column, found.key)
            factors = Factors(self._scalars(values, keys, self.columns), scores.read)
            self._multiply(factors, self.columns, keys, self.mixed)
        self._finish()

    @contextmanager
    def _passes(self) -> Iterator[Span]:
        """The keys in the band; and then, if a row needs them, those behind a finite mask."""
        emitter, rows, band, size = self.emitter, self.rows, self.found.band, self.found.key.size
        if not band:
            yield Span.of(size)
            return
        ends, step = (rows.first, rows.first + rows.count - 1), self.tile.scalars
        first, last = visible_tiles(emitter, band, size, {}, ends, step)
        if band.least_peak is None:
            yield self._tiles(first if band.firsts else None, last)
            return
        _, final = visible_tiles(emitter, band.certain, size, {}, ends, step)
        with lang.loop(0, 2) as number, emitter.scope():
            is_first, is_low = number.eq(0), lang.Variable(lang.literal(False, DType.BOOL))
            for row, width in rows.vectors(emitter, self.tile.width):
                lows = self.peak.read(_ONLY, row, width) <= band.least_peak
                is_low.set(is_low.get() | lang.fold(Op.OR, lows))
            with emitter.when(is_first | (is_low.get() & (last < final))):
                yield self._tiles(
                    lang.select(is_first, first, last + 1), lang.select(is_first, last, final)
                )

    def _tiles(self, number: lang.Value | None, last: lang.Value) -> Span:
        """The keys of whole tiles, from that number or from the start."""
        emitter, size, step = self.emitter, self.found.key.size, self.tile.scalars
        first = Index.of(0)
        if number is not None:
            first = emitter.bind("first", number, ceiling(size, step)) * step
        end = lang.minimum((last + 1) * step, size)
        count = emitter.bind("keys", end - emitter.index(first), size + 1)
        counts = {*range(step, size + 1, step), *range(size, 0, -step)}
        return Span(first, count, frozenset(counts))

    def _scalars(self, matrix: Matrix, depths: Span, lines: Span) -> Read:
        if matrix.is_plain(_F32):
            return in_place(self.emitter, matrix, _F32)
        return staged(self.emitter, matrix, _F32, (depths, lines), for_vectors=False)

    def _multiply(self, factors: Factors, lines: Span, depths: Span, sums: Panel) -> None:
        with lines.pieces(self.emitter, self.tile.scalars) as scalars:
            spans = scalars, self.rows, depths
            multiply(self.emitter, factors, spans, sums, resumes=sums is self.mixed)

    def _fill(self, panel: Panel, lines: Span, number: float) -> None:
        def read(line: Index, row: Index, width: int) -> lang.Value:
            return lang.spread(number, _F32, width)

        copy(self.emitter, lines, self.rows, self.tile.lanes, read, panel.write)

    def _weigh(self, keys: Span, scores: Panel) -> None:
        """Turns dots into weights, and scales what came before to the new peak."""
        emitter, masks = self.emitter, self._masks(keys)
        for row, width in self.rows.vectors(emitter, self.tile.width):
            before = self.peak.read(_ONLY, row, width)
            peak = lang.Variable(before)
            with keys.positions(emitter, unroll=2) as key:
                point = {self.found.key: key, self.found.row: row + vector_index(width)}
                score = e.substitute(self.found.score, point)
                for load in held_in(score):
                    emitter.known[load] = scores.read(key, row, width)
                for mask, read in masks.items():
                    value = read(key, row, width)
                    emitter.known[e.substitute(mask, point)] = value
                value = lang.spread(evaluate(emitter, score), _F32, width)
                scores.write(key, row, value)
                # A NaN is passed over here, and reaches the total through its weight.
                peak.set(lang.select(value > peak.get(), value, peak.get()))
            self.peak.write(_ONLY, row, peak.get())
            base = lang.select(peak.get().eq(-math.inf), 0, peak.get())
            fading = lang.compute(Op.EXP, before - base)
            total = lang.Variable(lang.spread(0, _F32, width))
            with keys.positions(emitter, unroll=2) as key:
                weight = lang.compute(Op.EXP, scores.read(key, row, width) - base)
                scores.write(key, row, weight)
                total.set(total.get() + weight)
            earlier = self.total.read(_ONLY, row, width)
            self.total.write(_ONLY, row, lang.fma(earlier, fading, total.get()))
            with self.columns.positions(emitter, unroll=4) as column:
                self.mixed.write(column, row, self.mixed.read(column, row, width) * fading)

    def _masks(self, keys: Span) -> dict[e.Expr, Read]:
        """Stages the score's loads that lie along the keys, which would be gathers otherwise."""
        found = self.found
        loads = Matrix(found.score, found.row, found.key).loads
        matrices = (
            Matrix(load, found.row, found.key)
            for load in loads
            if not isinstance(load.tensor, Held)
            and load.free <= {found.batch, found.row, found.key}
        )
        return {
            each.value: staged(
                self.emitter, each, each.value.dtype.wide, (keys, self.rows), for_vectors=True
            )
            for each in matrices
            if each.lies_along_depth
        }

    def _finish(self) -> None:
        emitter, found = self.emitter, self.found
        for row, width in self.rows.vectors(emitter, self.tile.width):
            peak, total = (each.read(_ONLY, row, width) for each in (self.peak, self.total))
            peak = lang.select(total.eq(total) | peak.eq(math.inf), peak, math.nan)
            self.peak.write(_ONLY, row, peak)
            spoiled = peak - peak  # NaN unless the peak is finite
            self.total.write(_ONLY, row, total + spoiled)
            with self.columns.positions(emitter, unroll=4) as column:
                self.mixed.write(column, row, self.mixed.read(column, row, width) + spoiled)
        per_row = {PEAK: self.peak, TOTAL: self.total}
        epilogue = Epilogue(emitter, found.value, found.place, found.row, found.column, per_row)
        epilogue.store_turned(self.columns, self.rows, {MIXED: self.mixed})
