"""Reads a lane's weights from the piece that has arrived, and makes operands of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.fusion import expr as e
from fusewright.fusion.held import held_in
from fusewright.schedule.gpu.matvec.feed import Feed
from fusewright.schedule.gpu.matvec.packing import (
    ACCESS_BYTES,
    Lines,
    PackedStream,
    Table,
    Weights,
    field_order,
)
from fusewright.schedule.gpu.matvec.tiling import GROUP, TILE_ROWS, Tiling
from fusewright.schedule.gpu.matvec.widening import widen, widen_minifloats
from fusewright.schedule.vectors import vector_index

LineColumn = tuple[Index, Index]  # a row of the tile, and a column of the piece


@dataclass(frozen=True)
class Reader:
    feed: Feed
    tiling: Tiling
    lane: Index
    load: Callable[[e.Expr, Index, Index], lang.Value]  # at a block's row and a piece's column

    @cached_property
    def _places(self) -> list[LineColumn]:
        """Of this lane's weights in the first product."""
        numbers = map(Index.of, range(self.tiling.matrix_values))
        return [self.tiling.matrix_element(self.lane, number) for number in numbers]

    def vector_order(self, weights: Weights) -> list[int]:
        """Widening deals out fields that lie in their own order, so the vector is dealt alike."""
        is_dealt = isinstance(weights.codes, Lines) and weights.bits < self.tiling.operand.bits
        order = field_order(weights.bits) if is_dealt else [0]
        count = len(order)
        return [
            n // count * count + order.index(n % count) for n in range(self.tiling.vector_values)
        ]

    def matrix(self, weights: Weights, tile: int, product: int) -> lang.Value:
        """This lane's weights for one product of the piece."""
        tiling, start = self.tiling, product * self.tiling.matrix_values
        numbers = range(start, start + tiling.matrix_values)
        places = [(row, column + product * tiling.stacked * GROUP) for row, column in self._places]
        if not isinstance(weights.codes, PackedStream):
            return self._from_rows(weights, tile, places)
        per_load, words = (
            8 * ACCESS_BYTES // weights.bits,
            ACCESS_BYTES // weights.codes.dtype.bytes,
        )
        count, parts = min(per_load, len(places)), []
        for first in numbers[::count]:
            at = (self.lane + first // per_load * tiling.lanes) * words
            word = first % per_load * words // per_load
            codes = self.feed.read((weights.codes, tile), at, words)
            codes = codes[word : word + count * words // per_load]
            parts.append(self._widened(weights, tile, codes, places[first - start :][:count]))
        return lang.join(parts)

    def entry(self, table: Table, tile: int, row: Index, group: Index) -> lang.Value:
        if table.stream is None:
            return self.load(table.value, tile * TILE_ROWS + row, group * GROUP).to(DType.F32)
        at, emitter = group // (table.columns // GROUP) * TILE_ROWS + row, self.feed.emitter
        stored = self.feed.read((table.stream, tile), at)
        with emitter.scope():
            emitter.known.update(dict.fromkeys(held_in(table.value), stored.to(stored.dtype.wide)))
            return emitter.value(table.value).to(DType.F32)

    def _from_rows(self, weights: Weights, tile: int, places: list[LineColumn]) -> lang.Value:
        """A lane's weights are runs along rows, as long as its run of the vector."""
        run, lines = self.tiling.vector_values, weights.codes
        starts = [(row, column - column % run) for row, column in places]
        runs = {}
        for row, column in dict.fromkeys(starts):
            if isinstance(lines, e.Expr):
                along = column + vector_index(run)
                runs[row, column] = self.load(lines, tile * TILE_ROWS + row, along)
                continue
            sharing = lines.dtype.bits // weights.bits
            codes = self.feed.read((lines, tile), column // sharing, run // sharing, row)
            words = codes if lines.dtype.is_float else codes.view(DType.U32)
            runs[row, column] = self._widened(weights, tile, words, [(row, column)] * run)
        picks = (
            list(runs).index(start) * run + int(column % run)
            for start, (_, column) in zip(starts, places, strict=True)
        )
        return lang.permute(list(runs.values()), picks)

    def _widened(
        self, weights: Weights, tile: int, codes: lang.Value, places: Sequence[LineColumn]
    ) -> lang.Value:
        operand = self.tiling.operand
        if weights.bits == operand.bits:
            return codes
        if weights.is_minifloat:
            return widen_minifloats(codes, operand)
        if weights.zero is None:
            return widen(
                codes, weights.bits, lang.spread(weights.offset, operand, len(places)), operand
            )
        groups = [(row, column // GROUP) for row, column in places]
        zeros = {
            group: (self.entry(weights.zero, tile, *group) + weights.offset).to(operand)
            for group in dict.fromkeys(groups)
        }
        offsets = lang.permute(list(zeros.values()), map(list(zeros).index, groups))
        return widen(codes, weights.bits, offsets, operand)
