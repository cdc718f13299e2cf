"""Mathematical functions of values, elementwise, and the scope in which they may be quick."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from fusewright.lang.tracer import current
from fusewright.lang.values import Value, compute
from fusewright.scalar import Op


class _Function(Protocol):
    def __call__(self, x: Value, /) -> Value: ...


def _function(op: Op) -> _Function:
    return lambda x: compute(op, x)


exp, exp2, log, sqrt = map(_function, (Op.EXP, Op.EXP2, Op.LOG, Op.SQRT))
sin, cos, tanh, erf = map(_function, (Op.SIN, Op.COS, Op.TANH, Op.ERF))
floor, ceil, rint = map(_function, (Op.FLOOR, Op.CEIL, Op.ROUND))


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


@contextmanager
def fast_math(enabled: bool = True) -> Iterator[None]:
    """Every float operation traced inside, in helpers too, may be fused or approximated."""
    trace = current()
    before, trace.fast_math = trace.fast_math, enabled
    try:
        yield
    finally:
        trace.fast_math = before
