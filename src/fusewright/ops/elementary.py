"""Elementary functions that are not scalar operations of their own."""

import math

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import Constant

_LARGEST_UNROLLED_POWER = 16


def sign(x: Proxy) -> Proxy:
    """NaN and zeros are their own sign."""
    if not (x.dtype.is_float or x.dtype.is_signed):
        return b.minimum(x, 1)
    return b.where(x > 0, 1, b.where(x < 0, -1, x))


def is_negative(x: Proxy) -> Proxy:
    """By the sign bit, so -0 is."""
    return x.bitcast(DType(f"int{x.dtype.bits}")) < 0


def copysign(x: Proxy, like: Proxy) -> Proxy:
    return b.where(is_negative(like), -abs(x), abs(x))


def trunc(x: Proxy) -> Proxy:
    return b.where(x < 0, b.ceil(x), b.floor(x))


def floor_divide(x: Proxy, divisor: Proxy) -> Proxy:
    """From the remainder, because the rounded quotient may reach a whole number too soon."""
    rest = b.apply(Op.REM, x, divisor)
    whole = (x - rest if x.dtype.is_float else x) / divisor
    whole = b.where(b.is_opposed(rest, divisor), whole - 1, whole)
    if not x.dtype.is_float:
        return whole
    return b.where(divisor.equals(0), x / divisor, copysign(b.apply(Op.ROUND, whole), x / divisor))


def scaled(x: Proxy, factor: float) -> Proxy:
    """In a type that holds the factor, which would be rounded as a constant of the type of `x`."""
    if factor == 1:
        return x
    return (x.cast(x.dtype.wide if x.dtype.is_float else DType.F64) * factor).cast(x.dtype)


def _whole_power(x: Proxy, exponent: int) -> Proxy:
    if exponent < 2:
        return x if exponent else b.full(x.shape, 1, x.dtype)
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _power_by_bits(x: Proxy, exponent: Proxy, bits: int) -> tuple[Proxy, Proxy]:
    """`x` to the power of the exponent's lowest bits, and `x ** 2 ** bits`."""
    product = b.where((exponent & 1).equals(0), 1, x)
    for bit in range(1, bits):
        x = x * x
        product = b.where(((exponent >> bit) & 1).equals(0), product, product * x)
    return product, x * x


def _integer_power(x: Proxy, exponent: Proxy) -> Proxy:
    """It wraps, as repeated multiplication does. Only 1 and -1 have a reciprocal that is not 0."""
    # After this many squarings an even number is 0, and an odd one is 1 + d with d ** 3 == 0.
    bits = max(x.dtype.bits // 3 - 1, x.dtype.bits.bit_length() - 1)
    low, square = _power_by_bits(x, exponent, bits)
    d, n = square - 1, (exponent >> bits).cast(x.dtype)
    binomial = 1 + n * d + (n * (n - 1) >> 1) * d * d
    result = b.where(
        (exponent >> bits).equals(0), low, b.where(square.equals(0), 0, low * binomial)
    )
    return b.where((exponent < 0) & ~abs(x).equals(1), 0, result)


def _double_power(x: Proxy, exponent: Proxy) -> Proxy:
    """A float64 POW is some units off in the last place, so whole powers that can be exact are."""
    is_power_of_two = (x.bitcast(DType.I64) & 2**52 - 1).equals(0)
    count, is_negative = abs(exponent), exponent < 0
    base = b.where(is_negative & is_power_of_two, 1 / x, x)
    product, _ = _power_by_bits(base, count.cast(DType.I32), 11)
    is_ordinary = (count < 64) & (abs(product) > 1e-300) & (abs(product) < 1e300)
    is_exact = b.floor(count).equals(count) & (is_ordinary | (is_power_of_two & (count < 2**11)))
    whole = b.where(is_negative & ~is_power_of_two, 1 / product, product)
    return b.where(is_exact, whole, b.apply(Op.POW, x, exponent))


def power(x: Proxy, exponent: Proxy) -> Proxy:
    """The result has the type of `x`, whatever the exponent's is."""
    if isinstance(exponent.node, Constant) and exponent.size == 1:
        x = b.broadcast_to(x, b.common_shape(x.shape, exponent.shape))
        value = exponent.node.value.item()
        if x.dtype.is_integer and exponent.dtype.is_integer and value >= 0:
            return _whole_power(x, value)
        value = float(value)
        if value.is_integer() and 0 <= value <= _LARGEST_UNROLLED_POWER:
            return _whole_power(x, int(value))
        if x.dtype.is_float and value.is_integer() and -_LARGEST_UNROLLED_POWER <= value < 0:
            return _whole_power(1 / x, -int(value))
        if x.dtype.is_float and value == 0.5:  # unlike sqrt, pow is positive at -0 and -inf
            return b.where(x.equals(-math.inf), math.inf, abs(b.sqrt(x)))
    if x.dtype is DType.F64:
        return _double_power(x, exponent.cast(DType.F64))
    if x.dtype.is_float:
        dtype = x.dtype if exponent.dtype is x.dtype else x.dtype.wide
        return b.apply(Op.POW, x.cast(dtype), exponent.cast(dtype)).cast(x.dtype)
    if exponent.dtype.is_integer:
        return _integer_power(x, exponent)
    real = _double_power(x.cast(DType.F64), exponent.cast(DType.F64))
    whole = b.apply(Op.ROUND, real)  # a root such as 9 ** 0.5 may fall just short of it
    return b.where(abs(real - whole) <= abs(whole) * 2**-50, whole, real).cast(x.dtype)


@b.in_wide_type
def expm1(x: Proxy) -> Proxy:
    t = b.tanh(x * 0.5)
    return b.where(abs(x) < 0.5, 2 * t / (1 - t), b.exp(x) - 1)


def _binary_parts(x: Proxy) -> tuple[Proxy, Proxy]:
    """`e` and `m`, near 1, with `x == 2**e * m`. What has no logarithm is its own `m`."""
    places, whole = x.dtype.mantissa_bits, DType(f"int{x.dtype.bits}")
    is_small = x < 2.0**-100  # and so may be subnormal
    bits = b.where(is_small, x * 2.0**places, x).bitcast(whole)
    e = bits - int(np.array(math.sqrt(0.5), x.dtype.numpy).view(whole.numpy)) >> places
    m = (bits - b.apply(Op.SHL, e, places)).bitcast(x.dtype)
    e = b.where(is_small, e - places, e).cast(DType.I32).cast(x.dtype)
    return e, b.where((x > 0) & (x < math.inf), m, x)


@b.in_wide_type
def log2(x: Proxy) -> Proxy:
    e, m = _binary_parts(x)
    return e + b.log(m) * (1 / math.log(2))


@b.in_wide_type
def log10(x: Proxy) -> Proxy:
    """Only the last sum rounds by much, so a power of ten gives its exponent."""
    e, m = _binary_parts(x)
    leading, rest = 1233 / 4096, 4.6050389811952137e-06  # log10(2), so that `e * leading` is exact
    return e * leading + (e * rest + b.log(m) * (1 / math.log(10)))


@b.in_wide_type
def tan(x: Proxy) -> Proxy:
    return b.apply(Op.SIN, x) / b.apply(Op.COS, x)


@b.in_wide_type
def atan(x: Proxy) -> Proxy:
    steep = abs(x) > 1
    t = b.where(steep, 1 / x, x)
    for _ in range(2):  # halves the angle, which leaves |t| < 1/5
        t = t / (1 + b.sqrt(1 + t * t))
    angle = b.odd_series(t, -(t * t)) * 4
    return b.where(steep, sign(x) * (math.pi / 2) - angle, angle)


def atan2(y: Proxy, x: Proxy) -> Proxy:
    slope = b.where(y.equals(0) & x.equals(0), 0, b.where(abs(y).equals(abs(x)), 1, abs(y / x)))
    angle = b.where(is_negative(x), math.pi - atan(slope), atan(slope))
    return b.where(is_negative(y), -angle, angle)


def hypot(x: Proxy, y: Proxy) -> Proxy:
    """Scaled by the longer side, whose square may overflow."""
    longer, shorter = b.maximum(abs(x), abs(y)), b.minimum(abs(x), abs(y))
    ratio = b.where(longer.equals(0), 0, shorter / longer)
    is_infinite = abs(x).equals(math.inf) | abs(y).equals(math.inf)
    return b.where(is_infinite, math.inf, longer * b.sqrt(1 + ratio * ratio))


@b.in_wide_type
def asin(x: Proxy) -> Proxy:
    return atan(x / b.sqrt((1 - x) * (1 + x)))


@b.in_wide_type
def acos(x: Proxy) -> Proxy:
    return atan(b.sqrt((1 - x) / (1 + x))) * 2


@b.in_wide_type
def cosh(x: Proxy) -> Proxy:
    root = b.exp(abs(x) * 0.5)  # exp(x) itself overflows before cosh(x) does
    return root * 0.5 * root + 0.5 / root / root


@b.in_wide_type
def sinh(x: Proxy) -> Proxy:
    return b.tanh(x) * cosh(x)


def _log_of_double(x: Proxy, otherwise: Proxy) -> Proxy:
    """The inverse hyperbolic functions tend to log(2x), and get there before x * x overflows."""
    return b.where(x > 2.0**28, b.log(x) + math.log(2), otherwise)


@b.in_wide_type
def asinh(x: Proxy) -> Proxy:
    size, square = abs(x), x * x
    return copysign(_log_of_double(size, b.log1p(size + square / (1 + b.sqrt(1 + square)))), x)


@b.in_wide_type
def acosh(x: Proxy) -> Proxy:
    return _log_of_double(x, b.log1p(x - 1 + b.sqrt(x - 1) * b.sqrt(x + 1)))


@b.in_wide_type
def atanh(x: Proxy) -> Proxy:
    return (b.log1p(x) - b.log1p(-x)) * 0.5
