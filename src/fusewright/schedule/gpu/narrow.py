"""Narrow weights as a matmul's register operand.

Codes and scales are staged apart. A lane loads 16 bytes of codes at a time, and widens and scales
them into its fragments. Constants are in the layout that the matvec reads too. Codes that arrive at
run time, or that other kernels read, stay where they lie, at the cost of a few shifts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import Contraction, Term
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.sums import factors
from fusewright.kernel.atom import MmaAtom
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.matvec.forms import Form, form_of, plain_codes, shared_by
from fusewright.schedule.gpu.matvec.packing import ACCESS_BYTES, Packing, Stream, Table, pack
from fusewright.schedule.gpu.matvec.reader import entry_value
from fusewright.schedule.gpu.matvec.tiling import TILE_ROWS, tiling_for
from fusewright.schedule.gpu.matvec.widening import widen, widen_minifloats
from fusewright.schedule.gpu.operands import Operand
from fusewright.target.chip import Chip

_GROUPS = (16, 32, 64, 128)  # columns that share a scale
_WORDS = ACCESS_BYTES // 4

Read = Callable[[Index, Index, int], lang.Value]  # so many elements of a staged tile's line


@dataclass(unsafe_hash=True)
class _Lines(Operand):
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
        return read(row, Index.of(0), count)[int(column // self.chunk)]


@dataclass(unsafe_hash=True)
class _PackedLines(_Lines):
    """A line is a tile of rows."""

    packing: Packing
    table: Table | None

    @staticmethod
    def of(packing: Packing, stream: Stream | e.Expr | None, table: Table | None = None) -> _Lines:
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

    def entry(self, read: Read, row: Index, column: Index, dtype: DType) -> lang.Value:
        assert self.table is not None
        count = self.chunk // self.table.columns
        start = (column // self.chunk * TILE_ROWS + row % TILE_ROWS) * count
        stored = read(row // TILE_ROWS, start, count)[int(column // self.table.columns % count)]
        return entry_value(Emitter.current(), self.table, stored, dtype)


@dataclass(frozen=True)
class NarrowOperand:
    """`(code - offset - zero) * scales`, with each product rounded as the model rounds it."""

    dtype: DType
    form: Form
    offset: int
    codes: _Lines
    zero: _Lines | None
    scales: tuple[_Lines, ...]

    @property
    def parts(self) -> list[Operand]:
        return [each for each in (self.codes, self.zero, *self.scales) if each]

    @property
    def depth(self) -> int:
        """Of a step."""
        return max(self.codes.chunk, _GROUPS[-1])

    def tile(self, staged: Mapping[Operand, Any], rows: int) -> lang.LazyTile:
        """One step's weights, from the tiles of its parts. Each word is loaded once."""
        reads = {part: functools.cache(staged[part].read) for part in self.parts}

        def read(row: Index, column: Index, width: int) -> lang.Value:
            return lang.join([self._pair(reads, row, column + n) for n in range(0, width, 2)])

        return lang.LazyTile(self.dtype, (rows, self.depth), read)

    def _pair(self, reads: Mapping[Operand, Read], row: Index, column: Index) -> lang.Value:
        dtype, bits = self.dtype, self.form.bits
        word, first = self.codes.word(reads[self.codes], row, column, bits)
        if self.form.is_minifloat:
            values = widen_minifloats(word, dtype, isinstance(self.codes, _PackedLines))
        else:
            offset = lang.literal(self.offset, dtype)
            if self.zero:
                offset += self.zero.entry(reads[self.zero], row, column, dtype)
            values = widen(word, bits, lang.spread(offset, dtype, 32 // bits), dtype)
        scales = (each.entry(reads[each], row, column, dtype) for each in self.scales)
        low, high = first.bounds
        pair = values[low : low + 2]
        for other in range(low + 2, high + 1, 2):
            pair = lang.select(
                Emitter.current().below(first, other), pair, values[other : other + 2]
            )
        return math.prod(scales, start=pair)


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
    return _packed(forms, matmul, atom, chip) or in_place


def _packed(forms: list[Form], matmul: Matmul, atom: MmaAtom, chip: Chip) -> list[NarrowOperand]:
    terms = tuple(Term(d.left, tuple(factors(d.left)), d.right, ()) for d in matmul.dots)
    sides = (matmul.row,), (matmul.column,), (matmul.batch,)
    contraction = Contraction(*sides, Axis.of("slice", 1), matmul.depth, terms)
    tiling = tiling_for(atom.operand, chip) if contraction.is_constant else None
    packing = pack(contraction, tiling, chip, frozenset(), _GROUPS[0]) if tiling else None
    if packing is None or len({form.bits for form in forms}) > 1:
        return []
    lines = functools.partial(_PackedLines.of, packing)
    return [
        NarrowOperand(
            *(atom.operand, form, each.offset, lines(each.codes)),
            zero=lines(each.zero.stream, each.zero) if each.zero else None,
            scales=tuple(lines(table.stream, table) for table in each.scales),
        )
        for form, each in zip(forms, packing.terms, strict=True)
    ]


def _in_place(form: Form, matmul: Matmul, dtype: DType) -> NarrowOperand | None:
    depth = matmul.depth

    def lines(value: e.Expr, columns: int) -> _Lines:
        along = Axis.of("along", -(-depth.size // columns))
        return _Lines(
            e.substitute(value, {depth: along.index * columns}), matmul.row, along, columns, 1
        )

    def table(value: e.Expr) -> _Lines:
        return lines(e.cast(value, dtype), max(n for n in _GROUPS if shared_by(value, depth, n)))

    load = plain_codes(form, depth)
    if load is None or not (codes := lines(load, 8 // form.bits)).fetches[0].has_runs(
        codes.depth, 4
    ):
        return None
    zero = table(form.zero) if form.zero else None
    return NarrowOperand(dtype, form, -form.lowest, codes, zero, tuple(map(table, form.scales)))
