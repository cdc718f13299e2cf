"""Narrow weights as a matmul's register operand.

Codes and scales are staged apart. A lane loads 16 bytes of codes at a time, and widens and scales
them into its fragments. Constants are in the layout that the matvec reads too. Codes that arrive at
run time, or that other kernels read, stay where they lie, at the cost of a few shifts.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import Contraction, Term
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.sums import factors
from fusewright.kernel.atom import MmaAtom
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.matvec.forms import Form, form_of, plain_codes, shared_by
from fusewright.schedule.gpu.matvec.packing import (
    ACCESS_BYTES,
    Packing,
    Stream,
    TableStream,
    field_bits,
    high_place,
    pack,
)
from fusewright.schedule.gpu.matvec.reader import entry_value
from fusewright.schedule.gpu.matvec.tiling import TILE_ROWS
from fusewright.schedule.gpu.matvec.widening import shortfall, widen, widen_floats, widen_planes
from fusewright.schedule.gpu.operands import Operand
from fusewright.target.chip import Chip

_GROUPS = (16, 32, 64, 128)  # columns that share a scale
_WORDS = ACCESS_BYTES // 4

Read = Callable[[Index, Index, int], lang.Value]  # so many elements of a staged tile's line


def picked(values: lang.Value, first: Index, count: int = 1) -> lang.Value:
    """Some elements, whose place may depend on the lane."""
    low, high = first.bounds
    found = values[low : low + count]
    for other in range(low + count, high + 1, count):
        is_earlier = Emitter.current().below(first, other)
        found = lang.select(is_earlier, found, values[other : other + count])
    return found


@dataclass(unsafe_hash=True)
class Lines(Operand):
    """Codes or scales as a matrix, of which `length` elements of a line serve `chunk` columns."""

    chunk: int
    length: int
    is_swizzled = False

    def scaled(self, outer: Any, depth: Any) -> tuple[Any, Any]:
        return outer, depth // self.chunk * self.length

    def word(self, read: Read, row: Index, column: Index, bits: int) -> tuple[lang.Value, Index]:
        """A word for `widen`, and where in its result the pair at a column is."""
        start, fields = column // self.chunk, 32 // bits
        size = 4 if (column // fields % _WORDS).terms else ACCESS_BYTES
        word = read(row, start // size * size, size).view(DType.U32)[int(start % size // 4)]
        word >>= Emitter.current().index(column % fields * bits).to(DType.U32)
        return word & 0xFFFF | word << 16 - bits & 0xFFFF0000, Index.of(0)

    def entry(self, read: Read, row: Index, column: Index, dtype: DType) -> lang.Value:
        count = _GROUPS[-1] // self.chunk
        return picked(read(row, Index.of(0), count), column // self.chunk).to(dtype)


@dataclass(unsafe_hash=True)
class _PackedLines(Lines):
    """A line is a tile of rows."""

    packing: Packing
    table: TableStream | None

    @staticmethod
    def of(
        packing: Packing, stream: Stream | e.Expr | None, table: TableStream | None = None
    ) -> _PackedLines:
        assert isinstance(stream, Stream)
        tile, along = map(
            Axis.of, ("tile", "along"), (packing.tiles, packing.chunks * stream.per_chunk)
        )
        load = e.load(
            stream.tensor, (stream.matrix * tile.size + tile.index) * along.size + along.index
        )
        return _PackedLines(load, tile, along, packing.chunk, stream.per_chunk, packing, table)

    def scaled(self, outer: Any, depth: Any) -> tuple[Any, Any]:
        return super().scaled(outer // TILE_ROWS, depth)

    def word(self, read: Read, row: Index, column: Index, bits: int) -> tuple[lang.Value, Index]:
        tiling, fields = self.packing.tiling, 32 // bits
        lane, number = tiling.holder(row % TILE_ROWS, column)
        word = number // fields
        start = (word // _WORDS * tiling.lanes + lane) * _WORDS + word % _WORDS
        if number.terms:  # lanes hold rows in another order than the matvec's instruction does
            return read(row // TILE_ROWS, start, 1), number % fields
        words = read(row // TILE_ROWS, start - word % _WORDS, _WORDS)
        return words[int(word % _WORDS)], number % fields

    def high(self, read: Read, row: Index, column: Index, bits: int) -> tuple[lang.Value, int]:
        """The word with the high bits of a word's codes, and where in it they start."""
        tiling, extra = self.packing.tiling, bits - 4
        lane, number = tiling.holder(row % TILE_ROWS, column)
        word = number // 8
        start, (which, place) = (
            word // _WORDS * tiling.lanes + lane,
            high_place(word % _WORDS, bits),
        )
        if number.terms:
            loaded = read(row // TILE_ROWS, start * extra + which, 1)
            return loaded >> Emitter.current().index(place).to(DType.U32), 0
        return read(row // TILE_ROWS, start * extra, extra)[int(which)], int(place)

    def entry(self, read: Read, row: Index, column: Index, dtype: DType) -> lang.Value:
        assert self.table is not None
        count = self.chunk // self.table.columns
        start = (column // self.chunk * TILE_ROWS + row % TILE_ROWS) * count
        values = entry_value(
            Emitter.current(), self.table, read(row // TILE_ROWS, start, count), dtype
        )
        return picked(values, column // self.table.columns % count)


@dataclass(frozen=True)
class NarrowOperand:
    """`(code - zero) * scales - offsets`, worked in its own type."""

    dtype: DType
    bits: int
    floats: DType | None  # the codes are the bits of such numbers
    codes: Lines
    zero: Lines | int
    scales: tuple[Lines, ...]
    offsets: tuple[Lines, ...]
    high: _PackedLines | None = None

    @property
    def parts(self) -> list[Operand]:
        found = self.codes, self.high, self.zero, *self.scales, *self.offsets
        return [each for each in found if isinstance(each, Lines)]

    @property
    def depth(self) -> int:
        """Of a step."""
        return max(self.codes.chunk, _GROUPS[-1])

    def tile(self, staged: Mapping[Operand, Any], extents: tuple[int, int]) -> lang.LazyTile:
        """One step's weights, from the tiles of its parts. Each word is loaded once."""
        reads = {part: functools.cache(staged[part].read) for part in self.parts}

        def read(row: Index, column: Index, width: int) -> lang.Value:
            return lang.join([self._pair(reads, row, column + n) for n in range(0, width, 2)])

        return lang.LazyTile(self.dtype, extents, read)

    def _pair(self, reads: Mapping[Operand, Read], row: Index, column: Index) -> lang.Value:
        dtype, bits = self.dtype, self.bits
        word, first = self.codes.word(reads[self.codes], row, column, field_bits(bits))

        def entries(tables: Sequence[Lines]) -> list[lang.Value]:
            """Factors in bfloat16, which has the range of their product, are rounded as one."""
            own = DType.F32 if dtype is DType.BF16 and len(tables) > 1 else dtype
            found = [each.entry(reads[each], row, column, own) for each in tables]
            return found if own is dtype else [functools.reduce(operator.mul, found).to(dtype)]

        (zero,) = entries([self.zero]) if isinstance(self.zero, Lines) else [self.zero]
        zeros = lang.spread(zero, dtype, 32 // field_bits(bits))
        if floats := self.floats:
            values = widen_floats(word, floats, dtype, isinstance(self.codes, _PackedLines))
        elif self.high:
            high = self.high.high(reads[self.high], row, column, bits)
            values = widen_planes(word, *high, bits, zeros, dtype)
        else:
            values = widen(word, bits, zeros, dtype)
        pair = picked(values, first, 2)
        scales, offsets = entries(self.scales), entries(self.offsets)
        if (gain := shortfall(bits, self.floats, dtype)) > 1:
            scales = [math.prod(scales, start=lang.literal(gain, dtype))]
        if not offsets:
            return math.prod(scales, start=pair)
        *others, last = scales or [lang.literal(1, dtype)]
        offset = lang.spread(-functools.reduce(operator.mul, offsets), dtype, 2)
        return lang.fma(math.prod(others, start=pair), lang.spread(last, dtype, 2), offset)


def narrow_operands(
    matmul: Matmul, atom: MmaAtom, chip: Chip, kept: frozenset[e.Source]
) -> list[NarrowOperand]:
    """Each dot's left side, or nothing unless all are codes of 8 bits or fewer."""
    dtype, lefts = atom.operand, [dot.left for dot in matmul.dots]
    if is_dynamic(matmul.row.size, matmul.depth.size) or atom.operands != (dtype, dtype):
        return []
    if any(each.dtype is not dtype for each in lefts):
        return []
    if any(not each.free <= {matmul.batch} for each in e.lookups(*lefts)):
        return []
    found = [form_of(factors(each), matmul.depth, dtype, _GROUPS[0]) for each in lefts]
    forms = [form for form in found if form and form.bits <= 8]
    if len(forms) < len(lefts):
        return []
    in_place = [each for form in forms if (each := _in_place(form, matmul, dtype))]
    in_place = in_place if len(in_place) == len(forms) else []
    if in_place and not kept.isdisjoint(e.tensors(*(form.code for form in forms))):
        return in_place
    return packed_operands([*map(factors, lefts)], matmul, dtype, chip) or in_place


def packed_operands(
    matrices: Sequence[Sequence[e.Expr]],
    matmul: Matmul,
    dtype: DType,
    chip: Chip,
    in_bytes: bool = False,
) -> list[NarrowOperand]:
    """From the factors of each dot's left side, as the matvec has them for vectors of `dtype`."""
    pairs = zip(matmul.dots, matrices, strict=True)
    terms = tuple(Term(dot.left, tuple(matrix), dot.right, ()) for dot, matrix in pairs)
    sides = (matmul.row,), (matmul.column,), (matmul.batch,)
    contraction = Contraction(*sides, Axis.of("slice", 1), matmul.depth, terms)
    chosen = e.lookups(*(factor for matrix in matrices for factor in matrix))
    if not contraction.is_constant or any(not each.free <= {matmul.batch} for each in chosen):
        return []
    packing = pack(contraction, dtype, chip, frozenset(), in_bytes)
    if packing is None or bool(packing.tiling.byte_run) != in_bytes:
        return []
    lines = functools.partial(_PackedLines.of, packing)
    return [
        NarrowOperand(
            *(dtype, each.bits, each.floats, lines(each.codes)),
            zero=lines(each.zero.stream, each.zero)
            if isinstance(each.zero, TableStream)
            else each.zero,
            scales=tuple(lines(table.stream, table) for table in each.scales),
            offsets=tuple(lines(table.stream, table) for table in each.offsets),
            high=lines(each.high) if each.high else None,
        )
        for each in packing.terms
    ]


def _in_place(form: Form, matmul: Matmul, dtype: DType) -> NarrowOperand | None:
    depth = matmul.depth

    def lines(value: e.Expr, columns: int) -> Lines:
        along = Axis.of("along", -(-depth.size // columns))
        return Lines(
            e.substitute(value, {depth: along.index * columns}), matmul.row, along, columns, 1
        )

    def table(value: e.Expr) -> Lines:
        return lines(e.cast(value, dtype), max(n for n in _GROUPS if shared_by(value, depth, n)))

    load = plain_codes(form, depth)
    if load is None or not (codes := lines(load, 8 // form.bits)).fetches[0].has_runs(
        codes.depth, 4
    ):
        return None
    lowest = e.const(form.lowest, DType.F32)
    zero = form.zero and e.apply(Op.SUB, e.cast(form.zero, DType.F32), lowest)
    zero = zero if form.lowest else form.zero
    scales, offsets = (tuple(map(table, each)) for each in (form.scales, form.offsets))
    zeros = table(zero) if zero else -form.lowest
    return NarrowOperand(dtype, form.bits, form.floats, codes, zeros, scales, offsets)
