"""What the elementary functions are built from, beyond an operand's own operators."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.target.llvm.builder import SIGNED, LlvmValue, Term

EXPONENT_BIAS = {DType.F32: 127, DType.F64: 1023}
_ROUNDINGS = {Op.FLOOR: "floor", Op.CEIL: "ceil", Op.ROUND: "roundeven"}


class Primitives(ABC):
    """A target says what its chip has, and overrides what the chip does better."""

    has_fma = has_rounding = True

    def multiply_add(self, a: LlvmValue, b: Term, c: Term) -> LlvmValue:
        """Fused only on chips that can, so nothing may count on that."""
        return a.intrinsic("fma", b, c) if self.has_fma else a * b + c

    def quick_divide(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        """Within 2 ulp for operands of moderate size. A huge or infinite `b` may give zero."""
        return a / b

    @abstractmethod
    def exp(self, x: LlvmValue) -> LlvmValue: ...

    def doubled(self, x: LlvmValue, times: LlvmValue, count: LlvmValue) -> LlvmValue:
        """`x * 2**times`, with one rounding. `count` is `times` as an integer."""
        # Two factors, since one would be out of range near overflow and for subnormal results.
        count = count.view(SIGNED[x.dtype.bits])
        half = count >> 1
        return x * _power_of_two(half, x.dtype) * _power_of_two(count - half, x.dtype)

    def round(self, x: LlvmValue, direction: Op = Op.ROUND) -> LlvmValue:
        if self.has_rounding:
            return x.intrinsic(_ROUNDINGS[direction])
        whole = 2.0**x.dtype.mantissa_bits  # from here up there are only integers
        nearest = ((abs(x) + whole) - whole).intrinsic("copysign", x)
        if direction is Op.FLOOR:
            nearest = (nearest > x).select(nearest - 1, nearest)
        elif direction is Op.CEIL:
            nearest = (nearest < x).select(nearest + 1, nearest)
        return (abs(x) < whole).select(nearest.intrinsic("copysign", x), x)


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


def _power_of_two(exponent: LlvmValue, dtype: DType) -> LlvmValue:
    """For an integer in the range of normal numbers."""
    return ((exponent + EXPONENT_BIAS[dtype]) << dtype.mantissa_bits).view(dtype)
