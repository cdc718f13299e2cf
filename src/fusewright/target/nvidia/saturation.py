"""Casts to 8 bits. The instructions clip, round and pack, so the steps before them are left out."""

from __future__ import annotations

import math
from collections.abc import Mapping

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.target.llvm.builder import LlvmValue
from fusewright.target.llvm.makers import Makers
from fusewright.target.nvidia.arithmetic import NvidiaArithmetic, saturated

_NO_FRACTION = 1.5 * 2.0**23  # a sum of this size is rounded to a whole number


class ByteCasts:
    def __init__(
        self, body: ir.Body, arithmetic: NvidiaArithmetic, values: Mapping[ir.Ssa, LlvmValue]
    ) -> None:
        self._arithmetic, self._values, self._makers = arithmetic, values, Makers(body)

    def shortened(self, cast: ir.Compute) -> LlvmValue | None:
        """Its value, if it is a cast that has a shorter way."""
        source, dtype = cast.operands[0], cast.result.type.dtype
        if cast.op is not Op.CAST or source.type.dtype is not DType.F32 or dtype.bits != 8:
            return None
        for first in self._makers.operands(source, Op.CAST):
            return self._values[first] if first.type.dtype is dtype else None
        source, low, high = self._unclipped(source)
        if dtype.is_integer:
            return self._integers(source, low, high, dtype)
        if self._arithmetic.converts_float8(dtype) and max(-low, high) <= dtype.largest_finite:
            most = dtype.largest_finite
            return saturated(self._clipped(self._values[source], low, high, (-most, most)), dtype)
        return None

    def _integers(self, source: ir.Ssa, low: float, high: float, dtype: DType) -> LlvmValue:
        """A rounding on its own is for the conversion unit, at an eighth of the adder's speed."""
        is_whole = all(math.isinf(each) or each % 1 == 0 for each in (low, high))
        if is_whole and (unrounded := self._makers.operands(source, Op.ROUND)):
            inside = self._clipped(self._values[unrounded[0]], low, high, dtype.limits)
            return saturated(self._arithmetic.round(inside), dtype)
        value = self._values[source]
        if steps := self._makers.steps(source):  # whatever this rounds wrongly still saturates
            value = self._values[steps[0]] + _NO_FRACTION + (self._values[steps[1]] - _NO_FRACTION)
        return saturated(self._clipped(value, low, high, dtype.limits), dtype)

    def _unclipped(self, value: ir.Ssa) -> tuple[ir.Ssa, float, float]:
        """What it clips, and to which bounds."""
        if not (clip := self._makers.clip(value)) or math.isnan(number := clip[2]):
            return value, -math.inf, math.inf
        pick, (source, low, high) = max if clip[0] is Op.MAX else min, self._unclipped(clip[1])
        return source, pick(low, number), pick(high, number)

    def _clipped(
        self, x: LlvmValue, low: float, high: float, limits: tuple[float, float]
    ) -> LlvmValue:
        """As far as a cast with these limits will not do it."""
        x = self._arithmetic.maximum(x, x.like(low)) if low > limits[0] else x
        return self._arithmetic.minimum(x, x.like(high)) if high < limits[1] else x
