"""Dots of small integers, which a CPU has instructions for."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, spread

_I16, _I32 = DType.I16, DType.I32


def integer_dot(a: Value, b: Value, c: Value) -> Value:
    """Adds to each element of `c` the products of the elements of `a` and `b` that share its bytes.

    So an int32 takes four bytes of each, of either sign, or two int16. An int16 takes two bytes,
    whose products' sum it must be able to hold.
    """
    count = c.dtype.bits // a.dtype.bits
    is_small = a.dtype.is_integer and b.dtype.is_integer and a.dtype.bits == b.dtype.bits
    if not is_small or c.dtype not in (_I16, _I32) or count < 2 or a.width != count * c.width:
        raise error(f"integer_dot cannot add products of {a.ir.type} and {b.dtype} to {c.ir.type}")
    trace, b = current(), spread(b, b.dtype, a.width)
    native = trace.chip.integer_dots
    for x, y in ((a, b), (b, a)):
        if (x.dtype, y.dtype, c.dtype) in native:
            return Value(trace.define(ir.IntegerDot, c.ir.type, x.ir, y.ir, c.ir))
    if count == 4 and (_I16, _I16, _I32) in native:
        for x, y in zip(even_and_odd(a), even_and_odd(b), strict=True):
            c = integer_dot(x, y, c)
        return c
    for first in range(count):
        c += a[first::count].to(c.dtype) * b[first::count].to(c.dtype)
    return c


def even_and_odd(x: Value) -> tuple[Value, Value]:
    """A vector's even bytes and its odd ones as int16, each made in the place of its pair."""
    pairs = x.view(_I16 if x.dtype.is_signed else DType.U16)
    return ((pairs << 8) >> 8).view(_I16), (pairs >> 8).view(_I16)
