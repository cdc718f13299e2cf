"""Scalar operations by name, and the few composites of them that the graph's passes need."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.graph.builder.tensor import Operand, Proxy, apply, maximum, minimum, where

Unary = Callable[[Proxy], Proxy]
_Rest = ParamSpec("_Rest")


def exp(x: Proxy) -> Proxy:
    return apply(Op.EXP, x)


def log(x: Proxy) -> Proxy:
    return apply(Op.LOG, x)


def sqrt(x: Proxy) -> Proxy:
    return apply(Op.SQRT, x)


def tanh(x: Proxy) -> Proxy:
    return apply(Op.TANH, x)


def floor(x: Proxy) -> Proxy:
    return apply(Op.FLOOR, x)


def ceil(x: Proxy) -> Proxy:
    return apply(Op.CEIL, x)


def clip(x: Proxy, low: Operand | None, high: Operand | None) -> Proxy:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def modulo(a: Proxy, b: Proxy) -> Proxy:
    """The remainder that takes the divisor's sign, unless it is zero."""
    rest = apply(Op.REM, a, b)
    if not (a.dtype.is_float or a.dtype.is_signed):
        return rest
    return where(is_opposed(rest, b), rest + b, rest)


def is_opposed(rest: Proxy, divisor: Proxy) -> Proxy:
    """Whether a remainder is not 0, and lacks the divisor's sign."""
    return ~rest.equals(0) & ((rest < 0) ^ (divisor < 0))


def in_wide_type(
    function: Callable[Concatenate[Proxy, _Rest], Proxy],
) -> Callable[Concatenate[Proxy, _Rest], Proxy]:
    """For formulas whose constants or intermediate values need more than 16 bits."""

    @wraps(function)
    def widened(x: Proxy, /, *rest: _Rest.args, **named: _Rest.kwargs) -> Proxy:
        if not x.dtype.is_float:
            raise ModelError(f"{function.__name__} is not defined for {x.dtype}")
        return function(x.widened(), *rest, **named).cast(x.dtype)

    return widened


def odd_series(t: Proxy, ratio: Proxy) -> Proxy:
    """The sum of `t * ratio**n / (2n + 1)`, to the type's precision if `|ratio| <= 1/25`."""
    terms = math.ceil(t.dtype.mantissa_bits / math.log2(25))
    total = ratio * (1 / (2 * terms + 1))
    for n in range(terms - 1, 0, -1):
        total = (total + 1 / (2 * n + 1)) * ratio
    return t * (total + 1)


@in_wide_type
def log1p(x: Proxy) -> Proxy:
    t = x / (x + 2)  # log(1 + x) = 2 atanh(t)
    return where(abs(x) < 1 / 3, odd_series(t, t * t) * 2, log(x + 1))
