"""What a matrix is made of: codes, a zero point, scales and offsets.

Nothing here knows how a model spells quantisation. A factor that takes few values is a code, and
one that is the same along a group is a scale, a zero point or an offset.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.index import Axis, in_runs
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.ranges import integer_range, outcomes
from fusewright.fusion.sums import factors, product

_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).reshape(-1)


@dataclass(frozen=True)
class Form:
    """`(code - zero) * scales - offsets`, of which the last two are products, or absent.

    The code takes `bits` bits once `lowest` is taken off it.
    """

    code: e.Expr
    bits: int
    lowest: int
    zero: e.Expr | None
    scales: tuple[e.Expr, ...]
    floats: DType | None = None  # the code is the bits of such a number
    offsets: tuple[e.Expr, ...] = ()

    @property
    def shared(self) -> list[e.Expr]:
        """All that a group of columns shares."""
        return [each for each in (self.zero, *self.scales, *self.offsets) if each]


@dataclass(frozen=True)
class Fields:
    """A value that is a function of the bit fields of loaded bytes, lowest field first."""

    load: e.Element
    bits: int
    values: Array  # for each field

    def holds(self, values: Array) -> bool:
        return bool(np.array_equal(self.values, values))

    def code(self, column: Axis) -> e.Expr:
        shift = e.index_value(column.index % (8 // self.bits) * self.bits, DType.U8)
        mask = e.const((1 << self.bits) - 1, DType.U8)
        return e.apply(Op.AND, e.apply(Op.SHR, self.load, shift), mask)


def fields_of(value: e.Expr, column: Axis) -> Fields | None:
    """Tries every byte at every place within it."""
    nodes = e.walk(value, enter=lambda node: isinstance(node, e.Apply))
    loads = [node for node in nodes if isinstance(node, e.Element)]
    if len(loads) != 1 or loads[0].dtype is not DType.U8:
        return None
    count = next((n for n in (4, 2) if shared_by(loads[0], column, n)), 1)
    byte, bits, every = Axis.of("byte", -(-column.size // count)), 8 // count, np.arange(256)
    found = []
    for place in range(count):
        at = {column: byte.index * count + place}
        known = {e.substitute(loads[0], at): every.astype(np.uint8)}
        results = outcomes(e.substitute(value, at), known)
        if results is None or results.size != every.size:
            return None
        found.append(results.astype(np.float64))
    values = found[0][: 1 << bits]
    fields = (every >> place * bits & (1 << bits) - 1 for place in range(count))
    alike = all(map(np.array_equal, found, (values[each] for each in fields)))
    return Fields(loads[0], bits, values) if alike else None


def plain_codes(form: Form, column: Axis) -> e.Element | None:
    """The load of which a form's codes are the bit fields, in order and unchanged."""
    fields = fields_of(form.code, column)
    in_order = form.lowest + np.arange(1 << form.bits)
    is_whole = fields and fields.bits == form.bits and column.size % (8 // form.bits) == 0
    return fields.load if fields and is_whole and fields.holds(in_order) else None


def e2m1_in(value: e.Expr, column: Axis) -> tuple[e.Expr, float] | None:
    """Four bits and a power of two, if a value is that multiple of the E2M1 with those bits."""
    if fields := fields_of(value, column):
        code, values = fields.code(column), fields.values
    if not fields or fields.bits != 4:  # they lie one in a byte, or along another axis
        nodes = e.walk(value, enter=lambda node: not _is_nibble(node))
        code = next(filter(_is_nibble, nodes), value)
        found = (
            outcomes(value, {code: np.arange(16, dtype=np.uint8)}) if code is not value else None
        )
        values = np.zeros(1) if found is None else found.astype(np.float64)
    gain = float(values[2]) if values.size == _E2M1.size else 0
    is_e2m1 = math.frexp(gain)[0] == 0.5 and np.array_equal(values, _E2M1 * gain)
    return (code, gain) if is_e2m1 else None


def _is_nibble(value: e.Expr) -> bool:
    match value:
        case e.Apply(DType.U8, Op.AND, (_, e.Const(number=15))):
            return True
    return False


def shared_by(value: e.Expr, column: Axis, columns: int) -> bool:
    """Whether a value is the same along each run of so many columns."""
    point, within = in_runs(column, columns)
    return within not in e.substitute(value, point).free


def form_of(matrix: Sequence[e.Expr], column: Axis, operand: DType, group: int) -> Form | None:
    """From a matrix's factors. At least `group` columns share a scale."""
    scales = tuple(factor for factor in matrix if shared_by(factor, column, group))
    fine = [factor for factor in matrix if factor not in scales]
    if not fine:
        return None
    numbers = [each.number for each in scales if isinstance(each, e.Const)]
    if (
        len(fine) == 1
        and (found := e2m1_in(fine[0], column))
        and math.prod(numbers) * found[1] == 1
    ):
        others = tuple(each for each in scales if not isinstance(each, e.Const))
        return Form(found[0], 4, 0, None, others, DType.F4E2M1)
    if len(fine) == 1 and (form := _coded(fine[0], column, operand, group)):
        offsets = form.offsets and (*form.offsets, *scales)
        return replace(form, scales=(*form.scales, *scales), offsets=offsets)
    dense = all(factor.dtype is operand for factor in fine)
    return Form(product(fine, operand), operand.bits, 0, None, scales) if dense else None


def _coded(value: e.Expr, column: Axis, operand: DType, group: int) -> Form | None:
    if (found := e2m1_in(value, column)) and found[1] == 1:
        return Form(found[0], 4, 0, None, (), DType.F4E2M1)
    if _is_float8(value):
        match value:
            case e.Apply(_, Op.BITCAST, (bits,)) if bits.dtype is DType.U8:
                pass
            case _:
                bits = e.apply(Op.BITCAST, value, dtype=DType.U8)
        return Form(bits, 8, 0, None, (), value.dtype)
    whole = integer_range(value)
    if whole and max(map(abs, whole)) <= 2 << operand.mantissa_bits:
        return _integers(value, whole, column, operand, group)

    def within(part: e.Expr) -> Form | None:
        form = form_of(factors(part), column, operand, group)
        return form if form and form.bits < operand.bits else None

    match value:
        # Rounding weights to bfloat16 may be left out, or be done to their scales, since it has
        # float32's range.
        case e.Apply(dtype, Op.CAST, (source,)) if dtype is operand and (
            dtype is DType.BF16 or _is_float8(source)
        ):
            return within(source) if source.dtype.wide is DType.F32 else None
        # One product by a float16 is the same in either type.
        case e.Apply(DType.F16, Op.CAST, (source,)) if operand is DType.F16:
            form = within(source) if source.dtype is DType.F32 else None
            is_same = form and not form.offsets and [x.dtype for x in form.scales] == [operand]
            return form if is_same else None
        case e.Apply(dtype, Op.SUB | Op.ADD, (scaled, offset)) if dtype.is_float:
            form = within(scaled) if shared_by(offset, column, group) else None
            first, *others = factors(offset)
            first = first if value.op is Op.SUB else e.apply(Op.NEG, first)
            return replace(form, offsets=(first, *others)) if form and not form.offsets else None
    return None


def _is_float8(value: e.Expr) -> bool:
    return value.dtype.is_float and value.dtype.bits == 8


def _integers(
    value: e.Expr, whole: tuple[int, int], column: Axis, operand: DType, group: int
) -> Form | None:
    exact = 2 << operand.mantissa_bits
    code, zero, (low, high) = _without_zero(value, whole, column, group) or (value, None, whole)
    bits = next((bits for bits in (2, 4, 5, 6, 8) if high - low < 1 << bits), None)
    shift = max(abs(each - low) for each in (integer_range(zero) if zero else None) or (0,))
    if bits is None or (bits <= operand.mantissa_bits and shift > exact // 2):
        return None
    return Form(code, bits, low, zero, ())


def _without_zero(
    value: e.Expr, whole: tuple[int, int], column: Axis, group: int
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
            return (code, zero, codes) if unwrapped and shared_by(zero, column, group) else None
    return None
