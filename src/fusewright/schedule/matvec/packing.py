"""Constant matrices, repacked at load time into the order in which lanes consume them.

Nothing here knows how a model spells quantisation. A factor that takes few integer values is
stored in that many bits, and one that is the same along a group is stored once for each group.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from fusewright.dtypes import DType
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import Contraction, Term, is_constant
from fusewright.fusion.nest import Nest
from fusewright.fusion.ranges import integer_range
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.sums import product
from fusewright.index import Axis, Index
from fusewright.scalar import Op
from fusewright.schedule.frame import Packed
from fusewright.schedule.matvec.tiling import GROUP, TILE_ROWS, Tiling

ACCESS_BYTES = 16  # of a lane's load, and the unit of a bulk copy
_LONGEST_GROUP = 128
_MOST_GROWTH, _FREE_BYTES = 1.5, 1 << 16


@dataclass(frozen=True)
class Stream:
    """A packed constant, laid out as [matrix, tile, chunk of columns, `per_chunk` elements]."""

    packed: Packed
    matrix: Index  # of the contraction's axes and lookups
    per_chunk: int


@dataclass(frozen=True)
class Table:
    """A chunk is [groups of `columns`, rows of the tile]."""

    stream: Stream
    columns: int


@dataclass(frozen=True)
class Weights:
    """`(code - offset - zero) * scales`. A chunk of codes is [loads, lanes, one load's worth].

    Codes narrower than the atom's operand are fields of uint32 words, in `field_order`.
    """

    codes: Stream
    bits: int
    offset: int
    zero: Table | None
    scales: tuple[Table, ...]

    @property
    def streams(self) -> list[Stream]:
        tables = (self.zero, *self.scales)
        return [self.codes, *(table.stream for table in tables if table)]


@dataclass(frozen=True)
class Packing:
    chunk: int  # columns; a row is padded to a whole number of them
    chunks: int
    tiles: int
    terms: tuple[Weights, ...]

    @property
    def streams(self) -> list[Stream]:
        return list(dict.fromkeys(stream for term in self.terms for stream in term.streams))

    @property
    def chunk_bytes(self) -> int:
        return sum(stream.per_chunk * stream.packed.dtype.bytes for stream in self.streams)


def field_order(bits: int) -> list[int]:
    """Which element each field of a word holds, such that one mask takes out two neighbours."""
    half = 16 // bits
    return [2 * (field % half) + field // half for field in range(2 * half)]


@dataclass(frozen=True)
class _Form:
    code: e.Expr
    bits: int
    lowest: int
    zero: e.Expr | None
    scales: tuple[e.Expr, ...]


def pack(contraction: Contraction, tiling: Tiling) -> Packing | None:
    """None if the matrices would grow, as they would where they had to be dequantised."""
    column, operand = contraction.column, tiling.operand
    found = [_form(term, column, operand) for term in contraction.terms]
    forms = [form for form in found if form]
    if len(forms) < len(found):
        return None
    per_product = tiling.matrix_values
    products = max(-(-8 * ACCESS_BYTES // (form.bits * per_product)) for form in forms)
    grouped = any(form.zero or form.scales for form in forms)
    chunk = max(products * tiling.stacked * GROUP, _LONGEST_GROUP if grouped else 0)
    packer = _Packer(contraction, tiling, chunk)
    packing = Packing(chunk, packer.chunk.size, packer.tile.size, tuple(map(packer.weights, forms)))
    made = {stream.packed for stream in packing.streams}
    sources = e.tensors(*(packed.nest.value for packed in made))
    before, after = (sum(t.size * t.dtype.bytes for t in each) for each in (sources, made))
    return packing if after <= _MOST_GROWTH * before + _FREE_BYTES else None


def _shared_by(value: e.Expr, column: Axis, columns: int) -> bool:
    """Whether a value is the same along each run of so many columns."""
    run, within = Axis.of("run", -(-column.size // columns)), Axis.of("within", columns)
    return within not in e.substitute(value, {column: run.index * columns + within.index}).free


def _form(term: Term, column: Axis, operand: DType) -> _Form | None:
    scales = tuple(factor for factor in term.matrix if _shared_by(factor, column, GROUP))
    fine = [factor for factor in term.matrix if factor not in scales]
    if not fine or not all(map(is_constant, term.matrix)):
        return None
    exact = 1 << operand.mantissa_bits + 1
    whole = integer_range(fine[0]) if len(fine) == 1 else None
    if whole is None or max(map(abs, whole)) > exact:
        dense = all(factor.dtype is operand for factor in fine)
        return _Form(product(fine, operand), operand.bits, 0, None, scales) if dense else None
    code, zero, (low, high) = _without_zero(fine[0], whole, column) or (fine[0], None, whole)
    bits = next((bits for bits in (2, 4, 8) if high - low < 1 << bits), None)
    shift = max(abs(each - low) for each in (integer_range(zero) if zero else None) or (0,))
    if bits is None or (bits <= operand.mantissa_bits and shift > exact // 2):
        return None
    return _Form(code, bits, low, zero, scales)


def _without_zero(
    value: e.Expr, whole: tuple[int, int], column: Axis
) -> tuple[e.Expr, e.Expr, tuple[int, int]] | None:
    """Finds `value == code - zero`, where a group shares the zero; and the code's range."""
    while isinstance(value, e.Apply) and value.op is Op.CAST:
        value = value.operands[0]
    match value:
        case e.Apply(_, Op.SUB, (code, zero)) if e.tensors(zero):
            codes, zeros = integer_range(code), integer_range(zero)
            if not codes or not zeros or zeros[1] - zeros[0] > 255:
                return None
            unwrapped = whole == (codes[0] - zeros[1], codes[1] - zeros[0])
            return (code, zero, codes) if unwrapped and _shared_by(zero, column, GROUP) else None
    return None


def _above(value: e.Expr, lowest: int, dtype: DType) -> e.Expr:
    shifted = e.apply(Op.SUB, e.cast(value, DType.I32), e.const(lowest, DType.I32))
    return e.cast(shifted, dtype)


class _Packer:
    def __init__(self, contraction: Contraction, tiling: Tiling, chunk_columns: int) -> None:
        self.contraction, self.tiling, self.chunk_columns = contraction, tiling, chunk_columns
        self.tile = Axis.of("tile", -(-size_of(contraction.rows) // TILE_ROWS))
        self.chunk = Axis.of("chunk", -(-contraction.column.size // chunk_columns))

    def weights(self, form: _Form) -> Weights:
        zero, offset = None, -form.lowest
        if form.zero and (zeros := integer_range(form.zero)):
            zero, offset = self._table(_above(form.zero, zeros[0], DType.U8)), offset + zeros[0]
        scales = tuple(map(self._table, form.scales))
        return Weights(self._codes(form), form.bits, offset, zero, scales)

    def _codes(self, form: _Form) -> Stream:
        lanes, per_load = self.tiling.lanes, 8 * ACCESS_BYTES // form.bits
        dense = form.bits == self.tiling.operand.bits
        order = [0] if dense else field_order(form.bits)
        load = Axis.of("load", self.chunk_columns * TILE_ROWS // lanes // per_load)
        lane, word = Axis.of("lane", lanes), Axis.of("word", per_load // len(order))
        code, matrices, matrix = self._enumerated(form.code)
        code = code if dense else _above(code, form.lowest, DType.U32)
        first = load.index * per_load + word.index * len(order)
        fields = [self._at(code, *self.tiling.matrix_element(lane.index, first + n)) for n in order]
        shifted = (
            e.apply(Op.SHL, field, e.const(n * form.bits, DType.U32)) if n else field
            for n, field in enumerate(fields)
        )
        value = functools.reduce(lambda a, b: e.apply(Op.OR, a, b), shifted)
        return self._stream(value, matrices, matrix, (load, lane, word))

    def _table(self, value: e.Expr) -> Table:
        most = self.chunk_columns * TILE_ROWS * value.dtype.bytes // ACCESS_BYTES
        sizes = (
            GROUP << n for n in range(int(math.log2(min(most, self.chunk_columns) // GROUP)) + 1)
        )
        columns = max(n for n in sizes if _shared_by(value, self.contraction.column, n))
        group, row = Axis.of("group", self.chunk_columns // columns), Axis.of("row", TILE_ROWS)
        value, matrices, matrix = self._enumerated(value)
        value = self._at(value, row.index, group.index * columns)
        return Table(self._stream(value, matrices, matrix, (group, row)), columns)

    def _enumerated(self, value: e.Expr) -> tuple[e.Expr, list[Axis], Index]:
        """The value over an axis for each thing that chooses a matrix, and the choice made."""
        chosen: dict[Axis, Index] = {}
        replaced: dict[e.Lookup, Index] = {}
        for index in (
            part
            for node in e.walk(value, enter=lambda node: isinstance(node, e.Apply))
            for part in node.parts
            if isinstance(part, Index)
        ):
            for atom in index.atoms():
                if isinstance(atom, e.Lookup) and atom not in replaced:
                    axis = Axis.of(f"choice{len(chosen)}", atom.extent)
                    chosen[axis], replaced[atom] = atom.index, axis.index
        value = rewrite(value, atoms=replaced)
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
        nest = Nest.over([*matrices, self.tile, self.chunk, *inner], value)
        return Stream(Packed(nest), matrix, size_of(inner))
