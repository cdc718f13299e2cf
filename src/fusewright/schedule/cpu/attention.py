"""The CPU's attention: an online softmax between two products of the same micro-kernel.

Vectors lie along the queries throughout. So the row max and the row sum are elementwise, and keys
and values are a tile's scalars, which are read where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, is_dynamic, likely
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.attention import FIRST_DOT, PV, ROW_MAX, ROW_SUM, Attention
from fusewright.fusion.held import Held, held_in
from fusewright.fusion.nest import Nest
from fusewright.schedule.bands import visible_tiles
from fusewright.schedule.cpu.epilogue import CpuEpilogue
from fusewright.schedule.cpu.matrix import Matrix
from fusewright.schedule.cpu.panel import Panel, Read, copy, lanes_of
from fusewright.schedule.cpu.staging import in_place, staged
from fusewright.schedule.cpu.tile import Factors, RegisterTile, multiply
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate, finite_or_zero
from fusewright.schedule.spans import Span, block_coordinates, ceiling, rounded_up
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
        rows, keys = likely(found.row.size), likely(found.key.size)

        def cycles(tile: RegisterTile) -> float:
            total = found.depth * tile.cycles(keys, rows)
            total += keys * tile.cycles(found.column.size, rows)
            total += keys * ceiling(rows, tile.lanes) * _SOFTMAX_CYCLES
            # A wider block computes more of what the band masks.
            return total * (1 + tile.width / keys if found.band else 1)

        tile = min(RegisterTile.fitting(chip, lanes_of(_F32, chip)), key=cycles)
        if is_dynamic(found.key.size):
            keys = min(greatest(found.key.size), _SCORES // tile.width)
        staged_bytes = keys * (found.depth + found.column.size) * _F32.bytes
        chunks = max(ceiling(keys * tile.width, _SCORES), ceiling(staged_bytes, chip.cache_bytes))
        return CpuAttention(tile, rounded_up(ceiling(keys, chunks), tile.scalars), found)

    def blocks(self, nest: Nest) -> int:
        found = self.attention
        return found.batch.size * ceiling(found.row.size, self.tile.width)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        emitter.frame.wait()
        found, width = self.attention, self.tile.width
        batch, down = block_coordinates(emitter, found.batch.size, ceiling(found.row.size, width))
        emitter.known[found.batch] = emitter.index(batch)
        rows = Span.of(found.row.size).piece(emitter, width, down).masked(self.tile.lanes)
        _Block(self, found, emitter, rows).emit()


def final_maximum(most: lang.Value, total: lang.Value) -> lang.Value:
    """A row max that passed over NaN, with the NaN that its row sum shows."""
    return lang.select(total.eq(total) | most.eq(math.inf), most, math.nan)


class _Block:
    def __init__(
        self, config: CpuAttention, found: Attention, emitter: Emitter, rows: Span
    ) -> None:
        self.tile, self.found, self.emitter, self.rows = config.tile, found, emitter, rows
        self.chunk, self.columns = config.chunk, Span.of(found.column.size)
        sizes = {"row_max": 1, "row_sum": 1, "pv": found.column.size}
        sizes |= {f"dot{number}": config.chunk for number in range(len(found.dots))}
        self.row_max, self.row_sum, self.pv, *self.dots = (
            Panel.new(emitter, name, _F32, lines, rows.most).at(_ONLY, rows.first)
            for name, lines in sizes.items()
        )

    def emit(self) -> None:
        emitter, found, rows = self.emitter, self.found, self.rows
        depths = [Span.of(depth.size) for depth, _ in found.dots]
        queries = [
            staged(
                emitter, Matrix(dot.left, found.row, depth), _F32, (span, rows), for_vectors=True
            )
            for (depth, dot), span in zip(found.dots, depths, strict=True)
        ]
        self._fill(self.row_max, Span.of(1), -math.inf)
        self._fill(self.row_sum, Span.of(1), 0)
        self._fill(self.pv, self.columns, 0)
        with self._passes() as visited, visited.pieces(emitter, self.chunk) as keys:
            dots = [panel.at(keys.first, rows.first) for panel in self.dots]
            for number, (depth, dot) in enumerate(found.dots):
                read_keys = self._scalars(Matrix(dot.right, found.key, depth), depths[number], keys)
                factors = Factors(read_keys, queries[number])
                self._multiply(factors, keys, depths[number], dots[number])
            self._weigh(keys, dots)
            values = Matrix(found.values, found.column, found.key)
            factors = Factors(self._scalars(values, keys, self.columns), dots[0].read_whole)
            self._multiply(factors, self.columns, keys, self.pv)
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
        if band.least_max is None:
            yield self._tiles(first if band.firsts else None, last)
            return
        _, final = visible_tiles(emitter, band.certain, size, {}, ends, step)
        with lang.loop(0, 2) as number, emitter.scope():
            is_first, is_low = number.eq(0), lang.Variable(lang.literal(False, DType.BOOL))
            for row, width in rows.vectors(emitter, self.tile.width):
                lows = self.row_max.read(_ONLY, row, width) <= band.least_max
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
        end = lang.minimum((last + 1) * step, emitter.index(Index.of(size)).to(DType.I32))
        if is_dynamic(size):
            keys = end - emitter.index(first).to(DType.I32)
            return Span.between(emitter, first, keys, greatest(size))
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
            multiply(self.emitter, factors, spans, sums, resumes=sums is self.pv)

    def _fill(self, panel: Panel, lines: Span, number: float) -> None:
        def read(line: Index, row: Index, width: int) -> lang.Value:
            return lang.spread(number, _F32, width)

        copy(self.emitter, lines, self.rows, self.tile.lanes, read, panel.write)

    def _weigh(self, keys: Span, dots: list[Panel]) -> None:
        """Turns the first dots into weights, and scales what came before to the new row max."""
        emitter, found, masks, scores = self.emitter, self.found, self._masks(keys), dots[0]

        def at(value: e.Expr, key: Index, row: Index, width: int) -> lang.Value:
            point = {found.key: key, found.row: row + vector_index(width)}
            placed = e.substitute(value, point)
            for load, number in held_in(placed).items():
                emitter.known[load] = dots[number - FIRST_DOT].read(key, row, width)
            for mask in filter(masks.__contains__, e.walk(value)):
                emitter.known[e.substitute(mask, point)] = masks[mask](key, row, width)
            return lang.spread(evaluate(emitter, placed), _F32, width)

        for row, width in self.rows.vectors(emitter, self.tile.width):
            earlier = self.row_sum.read(_ONLY, row, width)
            if found.rate:
                before = self.row_max.read(_ONLY, row, width)
                most = lang.Variable(before)
                with keys.positions(emitter, unroll=2) as key:
                    scores.write(key, row, value := at(found.score, key, row, width))
                    # A NaN is passed over here, and reaches the row sum through its weight.
                    most.set(lang.select(value > most.get(), value, most.get()))
                self.row_max.write(_ONLY, row, most.get())
                base = finite_or_zero(most.get())
                fading = lang.exp((before - base) * found.rate)
                earlier *= fading
                with self.columns.positions(emitter, unroll=4) as column:
                    self.pv.write(column, row, self.pv.read(column, row, width) * fading)
            total = lang.Variable(lang.spread(0, _F32, width))
            with keys.positions(emitter, unroll=2) as key:
                if found.rate:
                    weight = lang.exp((scores.read(key, row, width) - base) * found.rate)
                else:
                    weight = at(found.score, key, row, width)
                scores.write(key, row, weight * at(found.gate, key, row, width))
                total.set(total.get() + weight)
            self.row_sum.write(_ONLY, row, earlier + total.get())

    def _masks(self, keys: Span) -> dict[e.Expr, Read]:
        """Stages the score's loads that lie along the keys, which would be gathers otherwise."""
        found = self.found
        loads = Matrix(e.together([found.score, found.gate]), found.row, found.key).loads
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
            most, total = (each.read(_ONLY, row, width) for each in (self.row_max, self.row_sum))
            self.row_max.write(_ONLY, row, final_maximum(most, total))
        per_row = {ROW_MAX: self.row_max, ROW_SUM: self.row_sum}
        epilogue = CpuEpilogue(emitter, found.value, found.place, found.row, found.column, per_row)
        epilogue.store_turned(self.columns, self.rows, {PV: self.pv})
