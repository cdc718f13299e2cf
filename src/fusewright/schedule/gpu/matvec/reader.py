"""Reads a lane's weights from the piece that has arrived, and makes operands of them."""

from __future__ import annotations

import math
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
    TableStream,
    Weights,
    field_bits,
    field_order,
    high_place,
)
from fusewright.schedule.gpu.matvec.tiling import TILE_ROWS
from fusewright.schedule.gpu.matvec.widening import shortfall, widen, widen_floats, widen_planes
from fusewright.schedule.vectors import vector_index

LineColumn = tuple[Index, Index]  # a row of the tile, and a column of the piece
Part = tuple[Stream, int]  # a stream, and one of the block's tiles
Starts = dict[Part, tuple[Mapping[Axis, Index], Index, Index]]  # a point, and a corner
Load = Callable[[e.Expr, Index, Index], lang.Value]  # at a block's row and a piece's column


def entry_value(
    emitter: Emitter, table: TableStream, stored: lang.Value, dtype: DType
) -> lang.Value:
    """A scale or a zero point, from what its table holds."""
    if isinstance(table.value, e.Element):
        return (stored if stored.dtype is dtype else stored.to(stored.dtype.wide)).to(dtype)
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
        return [n // count * count + order.index(n % count) for n in self.tiling.vector_order]

    def matrix(self, weights: Weights, tile: int, product: int) -> lang.Value:
        """This lane's weights for one product of the piece."""
        tiling, start = self.tiling, product * self.tiling.matrix_values
        stop = start + tiling.matrix_values
        if isinstance(weights.codes, e.Expr) or not weights.codes.is_packed:
            return self._from_rows(weights, tile, [*map(self._place, range(start, stop))])
        bits, part = field_bits(weights.bits), (weights.codes, tile)
        fields = weights.codes.tensor.dtype.bits // bits  # in a word
        words = ACCESS_BYTES // weights.codes.tensor.dtype.bytes  # in a load
        count, parts = 1 if weights.high else min(words, -(-(stop - start) // fields)), []
        for first in range(start - start % fields, stop, count * fields):
            load, word = divmod(first // fields, words)
            at = self.lane + load * tiling.lanes
            codes = self._read(part, at * words, words)[word : word + count]
            places = [*map(self._place, range(first, first + count * fields))]
            if weights.high:
                extra, (which, place) = weights.bits - bits, high_place(word, weights.bits)
                high = self._read((weights.high, tile), at * extra, extra)[which]
                zeros = self._zeros(weights, tile, places)
                parts.append(widen_planes(codes, high, place, weights.bits, zeros, tiling.operand))
            else:
                parts.append(self._widened(weights, tile, codes, places))
        return lang.join(parts)[start % fields :][: stop - start]

    def _place(self, number: int) -> LineColumn:
        """Of this lane's nth weight."""
        product, within = divmod(number, self.tiling.matrix_values)
        row, column = self._places[within]
        return row, column + product * self.tiling.stacked * self.tiling.group

    def factors(
        self, weights: Weights, tile: int, row: Index, group: Index
    ) -> tuple[lang.Value, lang.Value]:
        """A group's scale for its widened codes, and its offset if it has one."""

        def product(tables: Sequence[TableStream], first: int) -> lang.Value:
            entries = (self._entry(table, tile, row, group, DType.F32) for table in tables)
            return math.prod(entries, start=lang.literal(first, DType.F32))

        gain = shortfall(weights.bits, weights.floats, self.tiling.operand)
        return product(weights.scales, gain), product(weights.offsets, 1)

    def _entry(
        self, table: TableStream, tile: int, row: Index, group: Index, dtype: DType
    ) -> lang.Value:
        if table.stream is None:
            return self.load(table.value, tile * TILE_ROWS + row, group * self.tiling.group).to(
                dtype
            )
        entries = self.chunk // table.columns  # of a row, in a chunk
        number = group // (table.columns // self.tiling.group)
        at = (number // entries * TILE_ROWS + row) * entries + number % entries
        return entry_value(self.emitter, table, self._read((table.stream, tile), at), dtype)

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
        if weights.floats:
            is_packed = isinstance(weights.codes, Stream) and weights.codes.is_packed
            return widen_floats(codes, weights.floats, operand, is_packed)
        return widen(codes, weights.bits, self._zeros(weights, tile, places), operand)

    def _zeros(self, weights: Weights, tile: int, places: Sequence[LineColumn]) -> lang.Value:
        operand, table = self.tiling.operand, weights.zero
        if not isinstance(table, TableStream):
            return lang.spread(table, operand, len(places))
        groups = [(row, column // self.tiling.group) for row, column in places]
        zeros = {x: self._entry(table, tile, *x, operand) for x in dict.fromkeys(groups)}
        return lang.permute(list(zeros.values()), map(list(zeros).index, groups))
