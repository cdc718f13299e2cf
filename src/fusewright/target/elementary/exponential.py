"""The exponential, the logarithm and the power, in f32 and f64."""

from __future__ import annotations

import math

from fusewright.core.dtypes import DType
from fusewright.target.elementary import polynomials
from fusewright.target.elementary.constants import LN2, split
from fusewright.target.elementary.primitives import (
    EXPONENT_BIAS,
    Primitives,
    nearest_multiple,
    polynomial,
)
from fusewright.target.llvm.builder import SIGNED, LlvmValue

_LN2_PARTS = {DType.F32: split(LN2, 15), DType.F64: split(LN2, 40)}
_EXP_RANGE = {DType.F32: (-104.0, 89.0), DType.F64: (-746.0, 710.0)}  # beyond are 0 and infinity
_HUGE_EXPONENT = 2.0**70  # even, and overflows or underflows with any base but 1


def exp(unit: Primitives, x: LlvmValue, tail: LlvmValue | None = None) -> LlvmValue:
    """`exp(x + tail)` for a tiny `tail`, within 1.5 ulp."""
    dtype = x.dtype
    lowest, highest = _EXP_RANGE[dtype]
    vanishes = x < lowest  # computing an underflow is slow on x86, and masks are full of them
    x = vanishes.select(0, x.at_most(highest))
    doublings, count = nearest_multiple(unit, x, math.log2(math.e))
    for part in _LN2_PARTS[dtype]:
        x = unit.multiply_add(doublings, -part, x)
    if tail is not None:
        x = x + tail
    result = polynomial(unit, x, (1, 1, *polynomials.EXP[dtype]))
    return vanishes.select(0, unit.doubled(result, doublings, count))


def exp2(unit: Primitives, x: LlvmValue) -> LlvmValue:
    """Within 1.5 ulp, but a result below the normal range is zero."""
    bias = EXPONENT_BIAS[x.dtype]
    vanishes = x < 1 - bias
    x = vanishes.select(0, x.at_most(bias + 1))
    doublings, count = nearest_multiple(unit, x, 1)
    series = (1, 1, *polynomials.EXP[x.dtype])
    result = polynomial(unit, x - doublings, [c * math.log(2) ** n for n, c in enumerate(series)])
    return vanishes.select(0, unit.doubled(result, doublings, count))


def log(unit: Primitives, x: LlvmValue) -> LlvmValue:
    """Within 1.5 ulp, or 3 in f32 on NVIDIA GPUs."""
    exponent, significand = _decompose(x)
    # log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2 s = f - s f keeps the large term exact.
    f = significand - 1
    s = unit.quick_divide(f, f + 2)
    square = s * s
    correction = unit.multiply_add(square, polynomial(unit, square, polynomials.LOG[x.dtype]), -f)
    high, low = _LN2_PARTS[x.dtype]
    small = unit.multiply_add(s, correction, exponent * low) + f
    return _is_ordinary(x).select(unit.multiply_add(exponent, high, small), _special_log(x))


def power(unit: Primitives, x: LlvmValue, y: LlvmValue) -> LlvmValue:
    """C's `pow`, within 1 ulp in f32 and about 1e-14 in f64."""
    y = y.at_most(_HUGE_EXPONENT).at_least(-_HUGE_EXPONENT)
    if x.dtype is DType.F32:
        logarithm = log(unit, abs(x).convert(DType.F64))
        magnitude = exp(unit, y.convert(DType.F64) * logarithm).convert(DType.F32)
    else:
        magnitude = _wide_power(unit, abs(x), y)
    is_whole = unit.round(y).equals(y)
    is_odd = is_whole & unit.round(y * 0.5).differs(y * 0.5)
    result = is_odd.select(magnitude.intrinsic("copysign", x), magnitude)
    result = (_is_ordinary(-x) & ~is_whole).select(math.nan, result)
    return (x.equals(1) | y.equals(0)).select(1, result)


def _wide_power(unit: Primitives, x: LlvmValue, y: LlvmValue) -> LlvmValue:
    """The exponential magnifies its argument's error 700 times, so that is kept in two parts."""
    high, low = _wide_log(unit, x)
    y_high = _shorten(y)
    large, small = y_high * high, (y - y_high) * high + y * low
    product = _is_ordinary(x).select(large + small, y * _special_log(x))
    tail = (abs(product) < 1000).select((large - product) + small, 0)
    return exp(unit, product, tail)


def _wide_log(unit: Primitives, x: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    """An f64's logarithm to about 58 bits, as a short number and the rest."""
    exponent, significand = _decompose(x)
    f, divisor = significand - 1, significand + 1
    s = f / divisor
    s_high, divisor_high = _shorten(s), _shorten(divisor)
    divisor_low = significand - (divisor_high - 1)
    s_low = ((f - s_high * divisor_high) - s_high * divisor_low) / divisor
    square = s * s
    series = s * square * polynomial(unit, square, polynomials.LOG[DType.F64])
    ln2_high, ln2_low = _LN2_PARTS[DType.F64]
    whole, leading = exponent * ln2_high, s_high * 2
    rest = series + (s_low * 2 + exponent * ln2_low)
    high = _shorten(whole + leading + rest)
    return high, ((whole - high) + leading) + rest


def _shorten(x: LlvmValue) -> LlvmValue:
    """The leading 26 bits of an f64, so that a product of two is exact."""
    return (x.bits() & -(1 << 27)).view(DType.F64)


def _decompose(x: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    """`e` and `m` with `x = 2**e * m` and `m` between the square roots of 1/2 and 2."""
    dtype, places = x.dtype, x.dtype.mantissa_bits
    is_subnormal = x < 2.0 ** (1 - EXPONENT_BIAS[dtype])
    bits = is_subnormal.select(x * 2.0**places, x).view(SIGNED[dtype.bits])
    exponent = (bits - x.like(math.sqrt(0.5)).bits()) >> places
    significand = (bits - (exponent << places)).view(dtype)
    counted = exponent.convert(DType.I32).convert(dtype)
    return is_subnormal.select(counted - places, counted), significand


def _is_ordinary(x: LlvmValue) -> LlvmValue:
    return (x > 0) & (x < math.inf)


def _special_log(x: LlvmValue) -> LlvmValue:
    return x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
