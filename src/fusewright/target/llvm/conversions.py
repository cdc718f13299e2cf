"""Conversions between element types that need no instruction beyond f32, f64 and integers."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel.ir import Type
from fusewright.target.llvm.builder import UNSIGNED, LlvmValue, Raw, spell, vector_of

_NATIVE = {DType.F16: "half", DType.BF16: "bfloat"}
_F32_INFINITY = 0x7F800000
_F32_BIAS, _F32_PLACES = 127, 23
# The bits of the least magnitude that is not finite, and of a NaN.
_SPECIALS = {DType.F16: (0x7C00, 0x7E00), DType.F8E5M2: (0x7C, 0x7E), DType.F8E4M3: (0x7F, 0x7F)}
_FNUZ_NAN = 0x80
_SPECIALS |= {dtype: (_FNUZ_NAN, _FNUZ_NAN) for dtype in DType if dtype.is_fnuz}


def native_spelling(type: Type) -> str:
    """LLVM's floating-point type for f16 or bf16, which only chips that have it may see."""
    return vector_of(_NATIVE[type.dtype], type.width)


def to_native(x: LlvmValue) -> Raw:
    spelling = native_spelling(x.type)
    return x.builder.raw(spelling, f"bitcast {x.typed} to {spelling}")


def from_native(model: LlvmValue, dtype: DType, instruction: str) -> LlvmValue:
    """The result of an instruction that gives a native f16 or bf16, as wide as `model`."""
    result = Type(dtype, model.width)
    native = model.builder.raw(native_spelling(result), instruction)
    return model.builder.define(result, f"bitcast {native.typed} to {spell(result)}")


def to_stored(x: LlvmValue) -> LlvmValue:
    """A bool is a byte in memory."""
    return x.convert(DType.U8) if x.dtype is DType.BOOL else x


def from_stored(x: LlvmValue, dtype: DType) -> LlvmValue:
    return x.view(DType.U8).differs(0) if dtype is DType.BOOL else x.view(dtype)


def stored_type(dtype: DType) -> DType:
    return DType.U8 if dtype is DType.BOOL else dtype


def saturate(x: LlvmValue, dtype: DType) -> LlvmValue:
    """Truncates an f32 or f64 to the nearest integer that `dtype` holds. NaN gives 0."""
    lowest, highest = dtype.limits
    truncated = (x > float(lowest)).select(x.convert(dtype), lowest)
    return x.is_nan().select(0, (x >= float(highest)).select(highest, truncated))


def bf16_to_f32(x: LlvmValue) -> LlvmValue:
    return (x.bits().convert(DType.U32) << 16).view(DType.F32)


def f32_to_bf16(x: LlvmValue) -> LlvmValue:
    rounded = x.is_nan().select(0x7FC0, _shift_to_nearest_even(x.bits(), 16))
    return rounded.convert(DType.U16).view(DType.BF16)


def small_float_to_f32(x: LlvmValue) -> LlvmValue:
    """From f16 or an 8-bit float."""
    places, bias, sign = x.dtype.mantissa_bits, _bias(x.dtype), 1 << x.dtype.bits - 1
    bits = x.bits().convert(DType.U32)
    magnitude = bits & sign - 1
    normal = (magnitude << _F32_PLACES - places) + (_F32_BIAS - bias << _F32_PLACES)
    subnormal = (magnitude.view(DType.I32).convert(DType.F32) * 2.0 ** (1 - bias - places)).bits()
    finite = (magnitude < 1 << places).select(subnormal, normal)
    unsigned = (magnitude < _SPECIALS[x.dtype][0]).select(finite, normal | _F32_INFINITY)
    if x.dtype.is_fnuz:
        unsigned = bits.differs(_FNUZ_NAN).select(finite, _F32_INFINITY | 1 << _F32_PLACES - 1)
    return (unsigned | (bits & sign) << 32 - x.dtype.bits).view(DType.F32)


def f32_to_small_float(x: LlvmValue, dtype: DType) -> LlvmValue:
    """To f16 or an 8-bit float."""
    places, bias, (overflow, nan) = dtype.mantissa_bits, _bias(dtype), _SPECIALS[dtype]
    magnitude, rebias = abs(x).bits(), _F32_BIAS - bias << _F32_PLACES
    normal = _shift_to_nearest_even(magnitude - rebias, _F32_PLACES - places).at_most(overflow)
    # Floats of this size are as far apart as the subnormals, so the addition rounds to one.
    subnormal = (abs(x) + 2.0 ** (_F32_PLACES + 1 - bias - places)).bits() & (2 << places) - 1
    number = (magnitude < rebias + (1 << _F32_PLACES)).select(subnormal, normal)
    sign = (x.bits() >> 32 - dtype.bits) & 1 << dtype.bits - 1
    if dtype.is_fnuz:
        sign = number.differs(0).select(sign, 0)
    return (x.is_nan().select(nan, number) | sign).convert(UNSIGNED[dtype.bits]).view(dtype)


def _bias(dtype: DType) -> int:
    return (1 << dtype.bits - dtype.mantissa_bits - 2) - (0 if dtype.is_fnuz else 1)


def to_odd_f32(x: LlvmValue) -> LlvmValue:
    """An inexact result gets an odd significand, so that rounding it again is not wrong."""
    if x.dtype.is_integer and x.dtype.bits == 64:
        sticky = (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF
        x = (abs(x).bits() < 2**53).select(x, sticky)
    x = x.convert(DType.F64)
    nearest = x.convert(DType.F32)
    back = nearest.convert(DType.F64)
    towards_zero = nearest.bits() - (abs(back) > abs(x)).convert(DType.U32)
    return (towards_zero | back.differs(x).convert(DType.U32)).view(DType.F32)


def _shift_to_nearest_even(bits: LlvmValue, count: int) -> LlvmValue:
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count
