"""Every scalar operation, with the meaning that `scalar` gives it and no undefined behaviour."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set

from fusewright.core.dtypes import DType
from fusewright.core.scalar import COMPARISONS, TRANSCENDENTALS, Op
from fusewright.errors import KernelError
from fusewright.kernel.ir import Type
from fusewright.target.elementary import exponential, remainder, sigmoidal, trigonometric
from fusewright.target.elementary.primitives import Primitives
from fusewright.target.llvm import conversions
from fusewright.target.llvm.builder import LlvmValue, listed, spell

_Rule = Callable[..., LlvmValue]


def _divide(a: LlvmValue, b: LlvmValue) -> LlvmValue:
    quotient = a / _safe_divisor(b)
    if a.dtype.is_signed:
        quotient = b.equals(-1).select(-a, quotient)
    return b.equals(0).select(0, quotient)


def _safe_divisor(b: LlvmValue) -> LlvmValue:
    traps = b.equals(0) | b.equals(-1) if b.dtype.is_signed else b.equals(0)
    return traps.select(1, b)


def _shift_left(a: LlvmValue, count: LlvmValue) -> LlvmValue:
    return (count.bits() < a.dtype.bits).select(a << count, 0)


def _shift_right(a: LlvmValue, count: LlvmValue) -> LlvmValue:
    if a.dtype.is_signed:
        return a >> count.bits().at_most(a.dtype.bits - 1)
    return (count < a.dtype.bits).select(a >> count, 0)


_COMMON: dict[Op, _Rule] = {
    Op.LT: LlvmValue.__lt__,
    Op.LE: LlvmValue.__le__,
    Op.EQ: LlvmValue.equals,
    Op.NE: LlvmValue.differs,
    Op.ABS: LlvmValue.__abs__,
}
_RING: dict[Op, _Rule] = {
    Op.ADD: LlvmValue.__add__,
    Op.SUB: LlvmValue.__sub__,
    Op.MUL: LlvmValue.__mul__,
    Op.NEG: LlvmValue.__neg__,
}
_BITWISE: dict[Op, _Rule] = {
    Op.AND: LlvmValue.__and__,
    Op.OR: LlvmValue.__or__,
    Op.XOR: LlvmValue.__xor__,
    Op.NOT: LlvmValue.__invert__,
}
_BOOL: dict[Op, _Rule] = {
    **_COMMON,
    **_BITWISE,
    Op.ADD: LlvmValue.__or__,
    Op.MAX: LlvmValue.__or__,
    Op.MUL: LlvmValue.__and__,
    Op.MIN: LlvmValue.__and__,
}
_INTEGER: dict[Op, _Rule] = {
    **_COMMON,
    **_RING,
    **_BITWISE,
    Op.DIV: _divide,
    Op.REM: lambda a, b: a % _safe_divisor(b),
    Op.MAX: LlvmValue.at_least,
    Op.MIN: LlvmValue.at_most,
    Op.SHL: _shift_left,
    Op.SHR: _shift_right,
}
_PACKED_INSTRUCTIONS = {Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul"}
_PACKED_INTRINSICS = {Op.FMA: "llvm.fma", Op.MAX: "llvm.maximum", Op.MIN: "llvm.minimum"}
_FAST_INSTRUCTIONS = {**_PACKED_INSTRUCTIONS, Op.DIV: "fdiv"}
_LOOSENED = {*_FAST_INSTRUCTIONS, *TRANSCENDENTALS, Op.SQRT}
FAST_FLAGS = "contract reassoc nsz arcp afn"  # infinities and NaNs still pass through
PACKED_OPERATIONS = frozenset({*_PACKED_INSTRUCTIONS, *_PACKED_INTRINSICS})


def _compute_packed(op: Op, operands: Sequence[LlvmValue], flags: str = "") -> LlvmValue:
    """In the operands' own 16-bit type, of which a GPU's instruction takes two at a time."""
    first, natives = operands[0], [conversions.to_native(operand) for operand in operands]
    if op in _PACKED_INSTRUCTIONS:
        instruction = f"{_PACKED_INSTRUCTIONS[op]} {flags} {natives[0].typed}, {natives[1].text}"
    else:
        instruction = f"call {natives[0].spelling} @{_PACKED_INTRINSICS[op]}({listed(natives)})"
    return conversions.from_native(first, first.dtype, instruction)


class Arithmetic(Primitives):
    has_max = True  # and min, in which a NaN wins

    def __init__(self, converts: Set[DType], packed: Set[tuple[DType, Op]] = frozenset()) -> None:
        self._converts = converts  # the 16-bit floats that it converts to and from f32
        self._packed = packed  # what it computes in such a type itself
        self._floating: dict[Op, _Rule] = {
            **_COMMON,
            **_RING,
            Op.DIV: LlvmValue.__truediv__,
            Op.REM: remainder.fmod,
            Op.MAX: self.maximum,
            Op.MIN: self.minimum,
            Op.FMA: self.multiply_add,
            Op.SQRT: lambda x: x.intrinsic("sqrt"),
            Op.EXP: self.exp,
            Op.EXP2: self.exp2,
            Op.LOG: lambda x: exponential.log(self, x),
            Op.POW: lambda x, y: exponential.power(self, x, y),
            Op.TANH: lambda x: sigmoidal.tanh(self, x),
            Op.ERF: lambda x: sigmoidal.erf(self, x),
            Op.SIN: lambda x: trigonometric.sin(self, x),
            Op.COS: lambda x: trigonometric.cos(self, x),
            Op.FLOOR: lambda x: self.round(x, Op.FLOOR),
            Op.CEIL: lambda x: self.round(x, Op.CEIL),
            Op.ROUND: self.round,
        }

    def compute(self, op: Op, operands: Sequence[LlvmValue], result: DType) -> LlvmValue:
        first = operands[0]
        dtype = first.dtype
        if op is Op.SELECT:
            return first.select(operands[1], operands[2])
        if op is Op.CAST:
            return self.cast(first, result)
        if op is Op.BITCAST:
            return conversions.from_stored(conversions.to_stored(first), result)
        rules = self._floating if dtype.is_float else _INTEGER if dtype.is_integer else _BOOL
        if op not in rules:
            raise KernelError(f"{op.value} is not defined on {dtype}")
        if dtype.wide is not dtype:
            return self._compute_narrow(op, operands)
        return rules[op](*operands)

    def fast(self, op: Op, operands: Sequence[LlvmValue]) -> LlvmValue:
        """An operation on floats that may be fused, reordered or approximated."""
        dtype = operands[-1].dtype
        if (dtype, op) in self._packed:
            return _compute_packed(op, operands, "contract")
        if dtype.wide is not dtype and op in _LOOSENED:
            wide = self.fast(op, [self.cast(operand, dtype.wide) for operand in operands])
            return self.cast(wide, dtype)
        if op in _FAST_INSTRUCTIONS:
            return operands[0].binary(f"{_FAST_INSTRUCTIONS[op]} {FAST_FLAGS}", operands[1])
        return self.compute(op, operands, dtype)

    def _compute_narrow(self, op: Op, operands: Sequence[LlvmValue]) -> LlvmValue:
        """An operation on narrow floats. f32 is wide enough that rounding twice does no harm."""
        first = operands[0]
        if (first.dtype, op) in self._packed:
            return _compute_packed(op, operands)
        sign = 1 << first.dtype.bits - 1
        has_sign_bit = not first.dtype.is_fnuz  # where it is all that tells NaN from zero
        if op is Op.NEG and has_sign_bit:
            return (first.bits() ^ sign).view(first.dtype)
        if op is Op.ABS and has_sign_bit:
            return (first.bits() & sign - 1).view(first.dtype)
        wide = DType.F64 if op is Op.FMA else DType.F32
        result = self._floating[op](*(self.cast(operand, wide) for operand in operands))
        return result if op in COMPARISONS else self.cast(result, first.dtype)

    def cast(self, x: LlvmValue, dtype: DType) -> LlvmValue:
        if x.dtype is dtype:
            return x
        if x.dtype.wide is not x.dtype:
            return self.cast(self.widen(x), dtype)
        if dtype is DType.BOOL:
            return x.differs(0)
        if dtype.wide is not dtype:
            # An integer that f32 would round overflows all of these but bf16 anyway.
            if x.dtype is DType.F64 or (dtype is DType.BF16 and x.dtype.is_integer):
                x = conversions.to_odd_f32(x) if x.dtype.bits >= 32 else x
            return self.narrow(self.cast(x, DType.F32), dtype)
        if x.dtype.is_float and dtype.is_integer:
            return conversions.saturate(x, dtype)
        return x.convert(dtype)

    def widen(self, x: LlvmValue) -> LlvmValue:
        """A narrow float as an f32."""
        if x.dtype is DType.BF16:
            return conversions.bf16_to_f32(x)
        if x.dtype not in self._converts:
            return conversions.small_float_to_f32(x)
        result = Type(DType.F32, x.width)
        return x.builder.define(
            result, f"fpext {conversions.to_native(x).typed} to {spell(result)}"
        )

    def narrow(self, x: LlvmValue, dtype: DType) -> LlvmValue:
        """An f32 as a narrow float."""
        if dtype in self._converts:
            native = conversions.native_spelling(Type(dtype, x.width))
            return conversions.from_native(x, dtype, f"fptrunc {x.typed} to {native}")
        if dtype is DType.BF16:
            return conversions.f32_to_bf16(x)
        return conversions.f32_to_small_float(x, dtype)

    def maximum(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        return a.intrinsic("maximum", b) if self.has_max else b.is_nan().select(b, a.at_least(b))

    def minimum(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        return a.intrinsic("minimum", b) if self.has_max else b.is_nan().select(b, a.at_most(b))

    def exp(self, x: LlvmValue) -> LlvmValue:
        return exponential.exp(self, x)

    def exp2(self, x: LlvmValue) -> LlvmValue:
        return exponential.exp2(self, x)
