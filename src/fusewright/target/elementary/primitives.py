"""What the elementary functions are built from, beyond an operand's own operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from fusewright.core.dtypes import DType
from fusewright.target.llvm.builder import LlvmValue, Term

EXPONENT_BIAS = {DType.F32: 127, DType.F64: 1023}


class Primitives(Protocol):
    def multiply_add(self, a: LlvmValue, b: Term, c: Term) -> LlvmValue:
        """Fused only on chips that can, so nothing may count on that."""

    def quick_divide(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        """Within 2 ulp for operands of moderate size. A huge or infinite `b` may give zero."""

    def exp(self, x: LlvmValue) -> LlvmValue: ...

    def doubled(self, x: LlvmValue, times: LlvmValue, count: LlvmValue) -> LlvmValue:
        """`x * 2**times`, with one rounding. `count` is `times` as an integer."""

    def round(self, x: LlvmValue) -> LlvmValue:
        """To the nearest integer."""


def polynomial(unit: Primitives, x: LlvmValue, coefficients: Sequence[float]) -> LlvmValue:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = unit.multiply_add(total, x, coefficient)
    return total


def nearest_multiple(unit: Primitives, x: LlvmValue, scale: float) -> tuple[LlvmValue, LlvmValue]:
    """The integer nearest to a moderate `x * scale`, as a float and as an unsigned integer."""
    shift = x.like(1.5 * 2.0**x.dtype.mantissa_bits)  # a sum of this size has no fraction
    shifted = unit.multiply_add(x, scale, shift)
    return shifted - shift, shifted.bits() - shift.bits()


def power_of_two(exponent: LlvmValue, dtype: DType) -> LlvmValue:
    """For an integer in the range of normal numbers."""
    return ((exponent + EXPONENT_BIAS[dtype]) << dtype.mantissa_bits).view(dtype)
