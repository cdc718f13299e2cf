"""What the elementary functions are built from, beyond an operand's own operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from fusewright.core.dtypes import DType
from fusewright.target.llvm.builder import Operand, Term

EXPONENT_BIAS = {DType.F32: 127, DType.F64: 1023}


class Primitives(Protocol):
    def multiply_add(self, a: Operand, b: Term, c: Term) -> Operand:
        """Fused only on chips that can, so nothing may count on that."""

    def quick_divide(self, a: Operand, b: Operand) -> Operand:
        """Within 2 ulp for operands of moderate size. A huge or infinite `b` may give zero."""

    def exp(self, x: Operand) -> Operand: ...

    def doubled(self, x: Operand, times: Operand, count: Operand) -> Operand:
        """`x * 2**times`, with one rounding. `count` is `times` as an integer."""

    def round(self, x: Operand) -> Operand:
        """To the nearest integer."""


def polynomial(unit: Primitives, x: Operand, coefficients: Sequence[float]) -> Operand:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = unit.multiply_add(total, x, coefficient)
    return total


def nearest_multiple(unit: Primitives, x: Operand, scale: float) -> tuple[Operand, Operand]:
    """The integer nearest to a moderate `x * scale`, as a float and as an unsigned integer."""
    shift = x.like(1.5 * 2.0**x.dtype.mantissa_bits)  # a sum of this size has no fraction
    shifted = unit.multiply_add(x, scale, shift)
    return shifted - shift, shifted.bits() - shift.bits()


def power_of_two(exponent: Operand, dtype: DType) -> Operand:
    """For an integer in the range of normal numbers."""
    return ((exponent + EXPONENT_BIAS[dtype]) << dtype.mantissa_bits).view(dtype)
