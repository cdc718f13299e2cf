"""Reads a lane's weights from the piece that has arrived, and makes operands of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.held import held_in
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.matvec.packing import (
    ACCESS_BYTES,
    Packing,
    Stream,
    Table,
    Weights,
    field_order,
)
from fusewright.schedule.gpu.matvec.tiling import GROUP, TILE_ROWS
from fusewright.schedule.gpu.matvec.widening import widen, widen_minifloats
from fusewright.schedule.vectors import vector_index

LineColumn = tuple[Index, Index]  # a row of the tile, and a column of the piece
Part = tuple[Stream, int]  # a stream, and one of the block's tiles
Starts = dict[Part, tuple[Mapping[Axis, Index], Index, Index]]  # a point, and a corner
Load = Callable[[e.Expr, Index, Index], lang.Value]  # at a block's row and a piece's column


def entry_value(emitter: Emitter, table: Table, stored: lang.Value, dtype: DType) -> lang.Value:
    """A scale or a zero point, from what its table holds."""
    if isinstance(table.value, e.Element):
        return stored.to(dtype)
    with emitter.scope():
        emitter.known.update(dict.fromkeys(held_in(table.value), stored.to(stored.dtype.wide)))
        match table.value:
            case e.Apply(own, Op.BITCAST, (bits,)):  # which need not go through float32
                return emitter.narrow(bits).view(own).to(dtype)
        return emitter.value(table.value).to(dtype)


class Reader:
    def __init__(self, emitter: Emitter, packing: Packing, lane: Index) -> None:
        tiling, self.chunk = packing.tiling, packing.chunk
        self.emitter, self.tiling, self.lane = emitter, tiling, lane
        numbers = map(Index.of, range(tiling.matrix_values))
        self._places = [tiling.matrix_element(lane, n) for n in numbers]  # in the first product

    def receive(self, starts: Starts, tiles: Sequence[Any], load: Load) -> None:
        """Makes this the piece that is read: from `tiles` if it was staged, else where it lies."""
        self._starts, self._tiles, self.load = starts, dict(zip(starts, tiles, strict=False)), load

    def vector_order(self, weights: Weights) -> list[int]:
        """Widening deals out fields that lie in their own order, so the vector is dealt alike."""
        is_dealt = isinstance(weights.codes, Stream) and not weights.codes.is_packed
        order = field_order(weights.bits) if is_dealt and weights.bits < 16 else [0]
        count = len(order)
        return [
            n // count * count + order.index(n % count) for n in range(self.tiling.vector_values)
        ]

    def matrix(self, weights: Weights, tile: int, product: int) -> lang.Value:
        """This lane's weights for one product of the piece."""
        tiling, start = self.tiling, product * self.tiling.matrix_values
        numbers = range(start, start + tiling.matrix_values)
        places = [(row, column + product * tiling.stacked * GROUP) for row, column in self._places]
        if isinstance(weights.codes, e.Expr) or not weights.codes.is_packed:
            return self._from_rows(weights, tile, places)
        per_load = 8 * ACCESS_BYTES // weights.bits
        words = ACCESS_BYTES // weights.codes.tensor.dtype.bytes
        count, parts = min(per_load, len(places)), []
        for first in numbers[::count]:
            at = (self.lane + first // per_load * tiling.lanes) * words
            word = first % per_load * words // per_load
            codes = self._read((weights.codes, tile), at, words)
            codes = codes[word : word + count * words // per_load]
            parts.append(self._widened(weights, tile, codes, places[first - start :][:count]))
        return lang.join(parts)

    def entry(self, table: Table, tile: int, row: Index, group: Index) -> lang.Value:
        if table.stream is None:
            return self.load(table.value, tile * TILE_ROWS + row, group * GROUP).to(DType.F32)
        entries = self.chunk // table.columns  # of a row, in a chunk
        number = group // (table.columns // GROUP)
        at = (number // entries * TILE_ROWS + row) * entries + number % entries
        return entry_value(self.emitter, table, self._read((table.stream, tile), at), DType.F32)

    def _read(self, part: Part, offset: Index, count: int = 1, row: Index | int = 0) -> lang.Value:
        key, known, stream = (self, part, row, offset, count), self.emitter.known, part[0]
        if key not in known and self._tiles:
            known[key] = self._tiles[part].read(Index.of(row), offset, count)
        elif key not in known:
            start = self._starts[part][1] * stream.per_chunk + offset
            array = self.emitter.frame.array(stream.tensor)
            cache = lang.Cache.STREAM if count > 1 else lang.Cache.DEFAULT
            known[key] = self.emitter.load(array, start, count, cache=cache)
        value: lang.Value = known[key]
        return value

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
            sharing = lines.tensor.dtype.bits // weights.bits
            codes = self._read((lines, tile), column // sharing, run // sharing, row)
            words = codes if lines.tensor.dtype.is_float else codes.view(DType.U32)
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
            return widen_minifloats(
                codes, operand, isinstance(weights.codes, Stream) and weights.codes.is_packed
            )
        if weights.zero is None:
            offsets = lang.spread(weights.offset, operand, len(places))
            return widen(codes, weights.bits, offsets, operand)
        groups = [(row, column // GROUP) for row, column in places]
        zeros = {
            group: (self.entry(weights.zero, tile, *group) + weights.offset).to(operand)
            for group in dict.fromkeys(groups)
        }
        offsets = lang.permute(list(zeros.values()), map(list(zeros).index, groups))
        return widen(codes, weights.bits, offsets, operand)
