"""The floating-point remainder, in f32 and f64."""

from __future__ import annotations

import math

from fusewright.core.dtypes import DType
from fusewright.target.llvm.builder import UNSIGNED, LlvmValue


def fmod(x: LlvmValue, y: LlvmValue) -> LlvmValue:
    """C's `fmod`, exactly: a long division of the significands."""
    builder, dtype, places = x.builder, x.dtype, x.dtype.mantissa_bits
    is_defined = (abs(x) < math.inf) & (abs(y) > 0)
    divides = is_defined & (abs(x) >= abs(y))
    dividend, upper = _as_integers(divides.select(abs(x), 1))
    divisor, lower = _as_integers(divides.select(abs(y), 1))
    rest, digits_left = builder.slot_holding(dividend), builder.slot_holding(upper - lower)

    top = builder.begin_loop()
    digits = digits_left.get().at_most(63 - places)
    rest.set((rest.get() << digits) % divisor)
    digits_left.set(digits_left.get() - digits)
    builder.repeat_if(digits_left.get().differs(0).any(), top)

    scale = (lower.convert(UNSIGNED[dtype.bits]) << places).view(dtype)
    size = rest.get().view(DType.I64).convert(dtype) * 2.0**-places * scale
    return divides.select(size.intrinsic("copysign", x), is_defined.select(x, math.nan))


def _as_integers(x: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    """The significand and the biased exponent of a positive number."""
    bits, places = x.bits().convert(DType.U64), x.dtype.mantissa_bits
    exponent = (bits >> places).at_least(1)
    return bits - ((exponent - 1) << places), exponent
