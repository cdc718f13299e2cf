"""Mathematical functions of values, elementwise, and the scope in which they may be quick."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, overload

import numpy as np

from fusewright.core.scalar import Op
from fusewright.language.tracer import current
from fusewright.language.values import Value, compute, select


def _function(op: Op) -> Callable[[Value], Value]:
    return lambda x: compute(op, x)


exp, exp2, log, sqrt = map(_function, (Op.EXP, Op.EXP2, Op.LOG, Op.SQRT))
sin, cos, tanh, erf = map(_function, (Op.SIN, Op.COS, Op.TANH, Op.ERF))
floor, ceil, rint = map(_function, (Op.FLOOR, Op.CEIL, Op.ROUND))


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def sigmoid(x: Value) -> Value:
    """In float32 at least, since a narrower exponential overflows while the result is not 0."""
    return (1 / (1 + exp(-x.to(x.dtype.wide)))).to(x.dtype)


@overload
def cdiv(dividend: int, divisor: int) -> int: ...
@overload
def cdiv(dividend: Value, divisor: Value | int) -> Value: ...
@overload
def cdiv(dividend: int, divisor: Value) -> Value: ...
def cdiv(dividend: Any, divisor: Any) -> Any:
    """The quotient rounded up. Of Python's integers it is one, outside a kernel too."""
    if isinstance(dividend, Value) or isinstance(divisor, Value):
        whole, rest = divmod(dividend, divisor)
        return select(rest != 0, whole + 1, whole)
    # NumPy's unsigned integers cannot be negated.
    a, b = (int(each) if isinstance(each, np.integer) else each for each in (dividend, divisor))
    return -(-a // b)


@contextmanager
def fast_math(enabled: bool = True) -> Iterator[None]:
    """Every float operation traced inside, in helpers too, may be fused or approximated."""
    trace = current()
    before, trace.fast_math = trace.fast_math, enabled
    try:
        yield
    finally:
        trace.fast_math = before
