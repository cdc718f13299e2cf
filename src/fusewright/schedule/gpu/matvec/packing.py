"""Where a product finds its weights.

Constants are repacked at load time, into the order in which lanes consume them. The matmul reads
the same layout of narrow codes, so decoding and prompts share one copy. Codes that arrive
at run time, or that other kernels read too, stay where they lie. TMA brings those if it can, which
is a little slower than packed ones. Else each lane loads its own.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import Contraction, is_constant
from fusewright.fusion.held import held
from fusewright.fusion.nest import Nest
from fusewright.fusion.ranges import integer_range
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.sums import product
from fusewright.schedule.frame import Packed
from fusewright.schedule.gpu.matvec.forms import Form, form_of, plain_codes, shared_by
from fusewright.schedule.gpu.matvec.tiling import (
    GROUP,
    SHORT_GROUP,
    TILE_ROWS,
    DotTiling,
    Tiling,
    tiling_for,
)
from fusewright.schedule.gpu.operands import Operand
from fusewright.schedule.vectors import contiguous_bytes
from fusewright.target.chip import Chip

ACCESS_BYTES = 16  # of a lane's load, and the unit of a bulk copy
_LONGEST_GROUP = 128
_MOST_GROWTH, _FREE_BYTES = 1.5, 1 << 16
# Where the four bits of each of a word's E2M1 codes go, such that few steps make bfloat16 of them.
SPREAD_BITS = (
    *((6, 7, 8, 15), (22, 23, 24, 31), (3, 4, 5, 12), (19, 20, 21, 28)),
    *((0, 1, 2, 9), (16, 17, 18, 25), (30, 26, 27, 29), (14, 10, 11, 13)),
)


@dataclass(frozen=True)
class Stream:
    """A tensor's lines, of which `per_chunk` elements make one chunk of a tile.

    They are the matrix's own rows. Or the tensor is packed, as [matrix, tile, chunk, `per_chunk`],
    and a line runs on from the start of any chunk.
    """

    tensor: e.Source
    line: Axis
    start: Index  # of a line
    per_chunk: int
    matrix: Index  # which one, by the contraction's axes and lookups
    length: int = 0  # of its own rows

    @property
    def is_packed(self) -> bool:
        return isinstance(self.tensor, Packed)

    def staging(self, chunks: int, chip: Chip) -> lang.Staging:
        lines = 1 if self.is_packed else TILE_ROWS
        extents = lines, chunks * self.per_chunk // lines
        along = Axis.of("along", self.length or extents[1])
        source = Operand(e.load(self.tensor, self.start + along.index), self.line, along)
        return lang.Staging(source, extents, chip, transposes=False)


@dataclass(frozen=True)
class TableStream:
    """A chunk is [rows of the tile, groups of `columns`]."""

    stream: Stream | None  # None if it is read where it lies
    columns: int
    value: e.Expr  # of an entry, which is a held tensor; or with no stream, of the contraction


@dataclass(frozen=True)
class Weights:
    """`(code - zero) * scales - offsets`. A packed chunk is [loads, lanes, one load's worth].

    Codes narrower than the operand are fields of uint32 words, packed in `field_order`. Those of 5
    or 6 bits have four there, and the rest in `high`, where `high_place` says.
    """

    codes: Stream | e.Expr
    bits: int
    zero: TableStream | int = 0
    scales: tuple[TableStream, ...] = ()
    offsets: tuple[TableStream, ...] = ()
    floats: DType | None = None
    high: Stream | None = None

    @property
    def streams(self) -> list[Stream]:
        tables = (self.zero, *self.scales, *self.offsets)
        found = self.codes, self.high, *(x.stream for x in tables if isinstance(x, TableStream))
        return [each for each in found if isinstance(each, Stream)]


@dataclass(frozen=True)
class Packing:
    tiling: Tiling
    chunk: int  # columns; a row is padded to a whole number of them
    chunks: int
    tiles: int
    terms: tuple[Weights, ...]

    @property
    def streams(self) -> list[Stream]:
        return list(dict.fromkeys(stream for term in self.terms for stream in term.streams))

    @property
    def choices(self) -> list[e.Expr]:
        """These hold the lookups that choose the matrices."""
        in_place = (term.codes for term in self.terms if isinstance(term.codes, e.Expr))
        return [*(e.index_value(stream.matrix) for stream in self.streams), *in_place]

    @property
    def prerequisites(self) -> list[e.Source]:
        """What must be complete before weights travel: they, and all that chooses them."""
        choices = e.tensors(*(e.index_value(stream.matrix) for stream in self.streams))
        weights = (stream.tensor for stream in self.streams)
        return [tensor for tensor in (*choices, *weights) if not tensor.is_constant]

    @property
    def chunk_bytes(self) -> int:
        loaded = sum(term.bits for term in self.terms if isinstance(term.codes, e.Expr))
        staged = sum(stream.per_chunk * stream.tensor.dtype.bytes for stream in self.streams)
        return staged + loaded * self.chunk * TILE_ROWS // 8


def field_order(bits: int) -> list[int]:
    """Which element each field of a word holds, such that one mask takes out two neighbours."""
    half = 16 // bits
    return [2 * (field % half) + field // half for field in range(2 * half)]


def field_bits(bits: int) -> int:
    return 4 if bits in (5, 6) else bits


def high_place(word: Any, bits: int) -> tuple[Any, Any]:
    """Which of a load's words of high bits serves one of its words of codes, and from which bit.

    In each byte, those of the same byte's first code start there, and those of its second follow.
    """
    place = word * 2 * (bits - 4)
    return place // 8, place % 8


def pack(
    contraction: Contraction,
    operand: DType,
    chip: Chip,
    kept: frozenset[e.Source],
    in_bytes: bool = False,
) -> Packing | None:
    """None if the matrices would grow, as they would where they had to be dequantised.

    Codes lie `in_bytes` if the vectors are codes too, for which a matmul takes 8-bit instructions.
    """
    column, terms = contraction.column, contraction.terms
    is_fed = not contraction.is_constant
    least = GROUP if is_fed else SHORT_GROUP
    forms = [form for term in terms if (form := form_of(term.matrix, column, operand, least))]
    shared = [each for form in forms for each in form.shared]
    group = GROUP if all(shared_by(each, column, GROUP) for each in shared) else SHORT_GROUP
    if len(forms) < len(terms) or not (tiling := tiling_for(operand, chip, group)):
        return None
    bits = min(field_bits(form.bits) for form in forms)
    products = -(-8 * ACCESS_BYTES // (bits * tiling.matrix_values))
    chunk = max(products * tiling.stacked * group, _LONGEST_GROUP if shared else 0)
    boxed = max(chunk, 8 * lang.Staging.ROW_BYTES // bits)
    lines = [_lines(form, contraction, boxed, chip) for form in forms]
    stays = group == GROUP and all(each and (is_fed or each.tensor in kept) for each in lines)
    if isinstance(tiling, DotTiling) or not stays:
        if is_fed:
            return _in_place(contraction, tiling, forms)
        lines = [None] * len(forms)
        tiling = tiling.natural(in_bytes) if any(form.bits < 16 for form in forms) else tiling
    packer = _Packer(contraction, tiling, boxed if all(lines) else chunk)
    packing = packer.packing(map(packer.weights, forms, lines))
    made = {each.tensor for each in packing.streams if each.is_packed}
    sources = e.tensors(*(factor for term in contraction.terms for factor in term.matrix))
    before, after = (
        sum(t.size * t.dtype.bytes for t in each if t.is_constant) for each in (sources, made)
    )
    return packing if after <= _MOST_GROWTH * before + _FREE_BYTES else None


def _in_place(contraction: Contraction, tiling: Tiling, forms: list[Form]) -> Packing | None:
    """Lanes work the operand out themselves. None unless their runs of a row are runs in memory."""
    # With one vector, the generic schedule's wider loads of narrow codes are faster.
    run = tiling.vector_values * min(form.bits for form in forms) // 8
    if 2 * run < ACCESS_BYTES and size_of(contraction.vectors) == 1:
        return None
    terms = []
    for term in contraction.terms:
        scales = [each for each in term.matrix if shared_by(each, contraction.column, GROUP)]
        codes = product([each for each in term.matrix if each not in scales], tiling.operand)
        if None in contiguous_bytes(codes, contraction.column).values():
            return None
        tables = tuple(TableStream(None, GROUP, each) for each in scales)
        terms.append(Weights(codes, tiling.operand.bits, scales=tables))
    return _Packer(contraction, tiling, tiling.unit * GROUP).packing(terms)


def _lines(form: Form, contraction: Contraction, chunk: int, chip: Chip) -> Stream | None:
    """The codes where they lie, if they are plain numbers or bit fields in aligned rows."""
    column = contraction.column
    load = plain_codes(form, column) if form.bits < 16 else form.code
    if not (chip.bulk_copy and isinstance(load, e.Element)) or form.bits == 2:
        return None
    sharing = load.dtype.bits // form.bits
    row, along = Axis.of("row", size_of(contraction.rows)), Axis.of("along", column.size // sharing)
    point = point_at(row.index, contraction.rows) | {column: along.index * sharing}
    start = load.offset.substitute(point) - along.index
    if along in start.free:
        return None
    per_chunk, matrix = TILE_ROWS * chunk // sharing, start.substitute({row: 0})
    lines = Stream(load.tensor, row, start, per_chunk, matrix, along.size)
    return lines if any(leaf.box for leaf in lines.staging(1, chip).leaves) else None


def as_stored(value: e.Expr) -> tuple[e.Expr, e.Expr]:
    """What a table holds, and its value from that. One narrower load is held as it is."""
    nodes = e.walk(value, enter=lambda node: isinstance(node, e.Apply))
    leaves = [node for node in nodes if not isinstance(node, e.Apply | e.Const)]
    stored = leaves[0] if len(leaves) == 1 and leaves[0].dtype.bits < value.dtype.bits else value
    return stored, rewrite(value, replaced={stored: held(0, stored.dtype, ())})


def enumerated(value: e.Expr) -> tuple[e.Expr, dict[Axis, Index]]:
    """The value over an axis for each index that it looks up, and those indices."""
    chosen: dict[Axis, Index] = {}
    replaced: dict[e.Lookup, Index] = {}
    nodes = e.walk(value, enter=lambda node: isinstance(node, e.Apply))
    for index in (part for node in nodes for part in node.parts if isinstance(part, Index)):
        for atom in index.atoms():
            if isinstance(atom, e.Lookup) and atom not in replaced:
                axis = Axis.of(f"choice{len(chosen)}", atom.extent)
                chosen[axis], replaced[atom] = atom.index, axis.index
    return rewrite(value, atoms=replaced), chosen


def _above(value: e.Expr, lowest: int, dtype: DType) -> e.Expr:
    shifted = e.apply(Op.SUB, e.cast(value, DType.I32), e.const(lowest, DType.I32))
    return e.cast(shifted, dtype)


def _shifted(word: e.Expr, places: int) -> e.Expr:
    op = Op.SHL if places > 0 else Op.SHR
    return e.apply(op, word, e.const(abs(places), DType.U32)) if places else word


def _spread(code: e.Expr, places: Sequence[int]) -> e.Expr:
    masks = Counter[int]()
    for bit, place in enumerate(places):
        masks[place - bit] |= 1 << bit
    runs = (_shifted(e.apply(Op.AND, code, e.const(m, DType.U32)), n) for n, m in masks.items())
    return functools.reduce(functools.partial(e.apply, Op.OR), runs)


class _Packer:
    def __init__(self, contraction: Contraction, tiling: Tiling, chunk_columns: int) -> None:
        self.contraction, self.tiling, self.chunk_columns = contraction, tiling, chunk_columns
        self.tile = Axis.of("tile", -(-size_of(contraction.rows) // TILE_ROWS))
        self.chunk = Axis.of("chunk", -(-contraction.column.size // chunk_columns))

    def packing(self, terms: Iterable[Weights]) -> Packing:
        return Packing(
            self.tiling, self.chunk_columns, self.chunk.size, self.tile.size, tuple(terms)
        )

    def weights(self, form: Form, lines: Stream | None) -> Weights:
        codes, high = (lines, None) if lines else self._codes(form)
        scales, offsets = (tuple(map(self._table, each)) for each in (form.scales, form.offsets))
        return Weights(codes, form.bits, self._zero(form), scales, offsets, form.floats, high)

    def _zero(self, form: Form) -> TableStream | int:
        if not (form.zero and (zeros := integer_range(form.zero))):
            return -form.lowest
        operand, column = self.tiling.operand, self.contraction.column
        # A chunk's bytes would be too few for a copy, so they have room to be ready for use.
        if is_constant(form.zero) and shared_by(form.zero, column, _LONGEST_GROUP):
            return self._held(_above(form.zero, form.lowest, operand), held(0, operand, ()))
        table = self._table(_above(form.zero, zeros[0], DType.U8))
        return replace(table, value=_above(table.value, form.lowest - zeros[0], DType.I32))

    def _codes(self, form: Form) -> tuple[Stream, Stream | None]:
        bits = field_bits(form.bits)
        lanes, per_load = self.tiling.lanes, 8 * ACCESS_BYTES // bits
        dense = bits == self.tiling.operand.bits
        order = [0] if dense else field_order(bits)
        load = Axis.of("load", self.chunk_columns * TILE_ROWS // lanes // per_load)
        lane, word = Axis.of("lane", lanes), Axis.of("word", per_load // len(order))
        code, matrices, matrix = self._enumerated(form.code)
        code = code if dense else _above(code, form.lowest, DType.U32)

        def fields(word: Index) -> list[e.Expr]:
            first = load.index * per_load + word * len(order)
            places = (self.tiling.matrix_element(lane.index, first + n) for n in order)
            return [self._at(code, *place) for place in places]

        def stream(parts: Iterable[e.Expr], word: Axis) -> Stream:
            value = functools.reduce(functools.partial(e.apply, Op.OR), parts)
            return self._stream(value, matrices, matrix, (load, lane, word))

        own = fields(word.index)
        if form.floats is DType.F4E2M1 and self.tiling.operand is DType.BF16:
            return stream(map(_spread, own, (SPREAD_BITS[n] for n in order)), word), None
        if not (extra := form.bits - bits):
            return stream((_shifted(x, n * bits) for n, x in enumerate(own)), word), None
        upper, sharing = Axis.of("word", extra), word.size // extra
        low = (_spread(x, range(n * bits, (n + 1) * bits)) for n, x in enumerate(own))
        high = (
            _shifted(_shifted(x, -bits), high_place(at, form.bits)[1] + n // 2 * 8 + n % 2 * extra)
            for at in range(sharing)
            for n, x in enumerate(fields(upper.index * sharing + at))
        )
        return stream(low, word), stream(high, upper)

    def _table(self, value: e.Expr) -> TableStream:
        return (
            self._held(*as_stored(value)) if is_constant(value) else TableStream(None, GROUP, value)
        )

    def _held(self, value: e.Expr, made: e.Expr) -> TableStream:
        most = self.chunk_columns * TILE_ROWS * value.dtype.bytes // ACCESS_BYTES
        doublings = int(math.log2(min(most, self.chunk_columns) // self.tiling.group))
        sizes = (self.tiling.group << n for n in range(doublings + 1))
        columns = max(n for n in sizes if shared_by(value, self.contraction.column, n))
        group, row = Axis.of("group", self.chunk_columns // columns), Axis.of("row", TILE_ROWS)
        value, matrices, matrix = self._enumerated(value)
        value = self._at(value, row.index, group.index * columns)
        return TableStream(self._stream(value, matrices, matrix, (row, group)), columns, made)

    def _enumerated(self, value: e.Expr) -> tuple[e.Expr, list[Axis], Index]:
        """The value over an axis for each thing that chooses a matrix, and the choice made."""
        value, chosen = enumerated(value)
        direct = (*self.contraction.batch, self.contraction.slice)
        chosen |= {axis: axis.index for axis in direct if axis in value.free}
        return value, list(chosen), position_of(list(chosen)).substitute(chosen)

    def _at(self, value: e.Expr, row: Index, column: Index) -> e.Expr:
        """The value at a place within the current tile and chunk, and zero past a row's end."""
        rows, columns = self.contraction.rows, self.contraction.column
        column = self.chunk.index * self.chunk_columns + column
        point = point_at(self.tile.index * TILE_ROWS + row, rows) | {columns: column % columns.size}
        inside = e.negative(column - columns.size)
        return e.apply(Op.SELECT, inside, e.substitute(value, point), e.const(0, value.dtype))

    def _stream(
        self, value: e.Expr, matrices: list[Axis], matrix: Index, inner: tuple[Axis, ...]
    ) -> Stream:
        outer, per_chunk = [*matrices, self.tile, self.chunk], size_of(inner)
        packed, line = Packed(Nest.over([*outer, *inner], value)), Axis.of("line", size_of(outer))
        return Stream(packed, line, line.index * per_chunk, per_chunk, matrix)
