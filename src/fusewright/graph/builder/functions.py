"""Activations and elementary functions that are not scalar operations of their own."""

import math
from collections.abc import Callable
from functools import wraps

from fusewright.dtypes import DType
from fusewright.errors import ModelError
from fusewright.graph.builder.shapes import common_shape
from fusewright.graph.builder.tensor import (
    Operand,
    Tensor,
    apply,
    broadcast_to,
    full,
    maximum,
    minimum,
    where,
)
from fusewright.graph.nodes import Constant
from fusewright.scalar import Op

Unary = Callable[[Tensor], Tensor]

_LARGEST_UNROLLED_POWER = 16


def exp(x: Tensor) -> Tensor:
    return apply(Op.EXP, x)


def log(x: Tensor) -> Tensor:
    return apply(Op.LOG, x)


def sqrt(x: Tensor) -> Tensor:
    return apply(Op.SQRT, x)


def tanh(x: Tensor) -> Tensor:
    return apply(Op.TANH, x)


def clip(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x * sigmoid(x if alpha == 1 else x * alpha)


def gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (apply(Op.ERF, x * math.sqrt(0.5)) + 1)


def gelu_tanh(x: Tensor) -> Tensor:
    return x * 0.5 * (tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def sign(x: Tensor) -> Tensor:
    """NaN and zeros are their own sign."""
    if not (x.dtype.is_float or x.dtype.is_signed):
        return minimum(x, 1)
    return where(x > 0, 1, where(x < 0, -1, x))


def modulo(a: Tensor, b: Tensor) -> Tensor:
    """The remainder that takes the divisor's sign."""
    rest = apply(Op.REM, a, b)
    if not (a.dtype.is_float or a.dtype.is_signed):
        return rest
    moved = where((rest < 0) ^ (b < 0), rest + b, rest)
    zero = where(b < 0, -abs(rest), abs(rest)) if a.dtype.is_float else rest
    return where(rest.equals(0), zero, moved)


def _whole_power(x: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return x if exponent else full(x.shape, 1, x.dtype)
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def power(x: Tensor, exponent: Tensor) -> Tensor:
    """The result has the type of `x`, whatever the exponent's is."""
    if isinstance(exponent.node, Constant) and exponent.size == 1:
        x = broadcast_to(x, common_shape(x.shape, exponent.shape))
        value = float(exponent.node.value.item())
        if value.is_integer() and 0 <= value <= _LARGEST_UNROLLED_POWER:
            return _whole_power(x, int(value))
        if x.dtype.is_float and value.is_integer() and -_LARGEST_UNROLLED_POWER <= value < 0:
            return _whole_power(1 / x, -int(value))
        if x.dtype.is_float and value == 0.5:  # unlike sqrt, pow is positive at -0 and -inf
            return where(x.equals(-math.inf), math.inf, abs(sqrt(x)))
    if x.dtype.is_float:
        dtype = x.dtype if exponent.dtype is x.dtype else x.dtype.wide
        return apply(Op.POW, x.cast(dtype), exponent.cast(dtype)).cast(x.dtype)
    real = apply(Op.POW, x.cast(DType.F64), exponent.cast(DType.F64))
    if exponent.dtype.is_integer:  # an inexact pow may fall just short of the whole number
        real = where(exponent < 0, real, apply(Op.ROUND, real))
    return real.cast(x.dtype)


def _in_wide_type(function: Unary) -> Unary:
    """For formulas whose constants or intermediate values need more than 16 bits."""

    @wraps(function)
    def widened(x: Tensor) -> Tensor:
        if not x.dtype.is_float:
            raise ModelError(f"{function.__name__} is not defined for {x.dtype}")
        return function(x.widened()).cast(x.dtype)

    return widened


def _odd_series(t: Tensor, ratio: Tensor) -> Tensor:
    """The sum of `t * ratio**n / (2n + 1)`, to the type's precision if `|ratio| <= 1/25`."""
    terms = math.ceil(t.dtype.mantissa_bits / math.log2(25))
    total = ratio * (1 / (2 * terms + 1))
    for n in range(terms - 1, 0, -1):
        total = (total + 1 / (2 * n + 1)) * ratio
    return t * (total + 1)


def _with_sign_of(x: Tensor, magnitude: Tensor) -> Tensor:
    return where(x < 0, -magnitude, magnitude)


@_in_wide_type
def log1p(x: Tensor) -> Tensor:
    t = x / (x + 2)  # log(1 + x) = 2 atanh(t)
    return where(abs(x) < 1 / 3, _odd_series(t, t * t) * 2, log(x + 1))


@_in_wide_type
def expm1(x: Tensor) -> Tensor:
    t = tanh(x * 0.5)
    return where(abs(x) < 0.5, 2 * t / (1 - t), exp(x) - 1)


def softplus(x: Tensor) -> Tensor:
    return relu(x) + log1p(exp(-abs(x)))


@_in_wide_type
def tan(x: Tensor) -> Tensor:
    return apply(Op.SIN, x) / apply(Op.COS, x)


@_in_wide_type
def atan(x: Tensor) -> Tensor:
    steep = abs(x) > 1
    t = where(steep, 1 / x, x)
    for _ in range(2):  # halves the angle, which leaves |t| < 1/5
        t = t / (1 + sqrt(1 + t * t))
    angle = _odd_series(t, -(t * t)) * 4
    return where(steep, sign(x) * (math.pi / 2) - angle, angle)


@_in_wide_type
def asin(x: Tensor) -> Tensor:
    return atan(x / sqrt((1 - x) * (1 + x)))


@_in_wide_type
def acos(x: Tensor) -> Tensor:
    return atan(sqrt((1 - x) / (1 + x))) * 2


@_in_wide_type
def cosh(x: Tensor) -> Tensor:
    root = exp(abs(x) * 0.5)  # exp(x) itself overflows before cosh(x) does
    return root * 0.5 * root + 0.5 / root / root


@_in_wide_type
def sinh(x: Tensor) -> Tensor:
    return tanh(x) * cosh(x)


def _log_of_double(x: Tensor, otherwise: Tensor) -> Tensor:
    """The inverse hyperbolic functions tend to log(2x), and get there before x * x overflows."""
    return where(x > 2.0**28, log(x) + math.log(2), otherwise)


@_in_wide_type
def asinh(x: Tensor) -> Tensor:
    size, square = abs(x), x * x
    return _with_sign_of(x, _log_of_double(size, log1p(size + square / (1 + sqrt(1 + square)))))


@_in_wide_type
def acosh(x: Tensor) -> Tensor:
    return _log_of_double(x, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@_in_wide_type
def atanh(x: Tensor) -> Tensor:
    return (log1p(x) - log1p(-x)) * 0.5
