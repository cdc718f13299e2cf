"""Casts to 8 bits. The instructions clip, round and pack, so the steps before them are left out."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.target.llvm.builder import LlvmValue
from fusewright.target.nvidia.arithmetic import NvidiaArithmetic, saturated

_NO_FRACTION = 1.5 * 2.0**23  # a sum of this size is rounded to a whole number
_LARGEST_ZERO = 1 << 16  # beside which whatever that rounds wrongly still saturates


class ByteCasts:
    def __init__(
        self, body: ir.Body, arithmetic: NvidiaArithmetic, values: Mapping[ir.Ssa, LlvmValue]
    ) -> None:
        self._arithmetic, self._values = arithmetic, values
        self._makers = {
            each.result: each for each in ir.walk(body) if isinstance(each, ir.Producer)
        }

    def shortened(self, cast: ir.Compute) -> LlvmValue | None:
        """Its value, if it is a cast that has a shorter way."""
        source, dtype = cast.operands[0], cast.result.type.dtype
        if cast.op is not Op.CAST or source.type.dtype is not DType.F32 or dtype.bits != 8:
            return None
        maker = self._makers.get(source)
        if isinstance(maker, ir.Compute) and maker.op is Op.CAST:
            (first,) = maker.operands
            return self._values[first] if first.type.dtype is dtype else None
        if dtype.is_integer:
            return self._arithmetic.cast(self._unclipped(source, *dtype.limits), dtype)
        if self._arithmetic.converts_float8(dtype):
            most, (low, high) = dtype.largest_finite, self._bounds(source)
            if -most <= low and high <= most:
                return saturated(self._unclipped(source, -most, most, is_whole=False), dtype)
        return None

    def _clip(self, value: ir.Ssa) -> tuple[Op, ir.Ssa, float] | None:
        """The maximum or minimum that makes it from another value and a number."""
        maker = self._makers.get(value)
        if isinstance(maker, ir.Compute) and maker.op in (Op.MAX, Op.MIN):
            for x, other in maker.operands, maker.operands[::-1]:
                if (number := self._number(other)) is not None:
                    return maker.op, x, number
        return None

    def _number(self, value: ir.Ssa) -> float | None:
        match self._makers.get(value):
            case ir.Literal(elements=(first, *others)) if set(others) <= {first}:
                return first
            case ir.Permute(sources=(source,)):
                return self._number(source)
        return None

    def _bounds(self, value: ir.Ssa) -> tuple[float, float]:
        match self._clip(value):
            case (op, x, number):
                pick, (low, high) = max if op is Op.MAX else min, self._bounds(x)
                return pick(low, number), pick(high, number)
        return -float("inf"), float("inf")

    def _unclipped(
        self, value: ir.Ssa, low: float, high: float, *, is_whole: bool = True
    ) -> LlvmValue:
        """What is equal to it, once both are clipped."""
        match self._clip(value):
            case (op, x, number):
                inner = self._unclipped(x, low, high, is_whole=is_whole)
                if number <= low if op is Op.MAX else number >= high:
                    return inner
                return self._arithmetic.compute(op, [inner, inner.like(number)], DType.F32)
        match self._makers.get(value):
            case ir.Compute(op=Op.ADD, operands=(steps, zero)) if is_whole and self._is_zero_point(
                zero
            ):
                if (
                    isinstance(maker := self._makers.get(steps), ir.Compute)
                    and maker.op is Op.ROUND
                ):
                    # Rounding by itself is for the conversion unit, at an eighth of the speed.
                    whole = self._values[maker.operands[0]] + _NO_FRACTION
                    return whole + (self._values[zero] - _NO_FRACTION)
        return self._values[value]

    def _is_zero_point(self, value: ir.Ssa) -> bool:
        """Whether it is a small whole number."""
        match self._makers.get(value):
            case ir.Permute(sources=(source,)):
                return self._is_zero_point(source)
            case ir.Compute(op=Op.CAST, operands=(source,)):
                return source.type.dtype.is_integer and source.type.dtype.bits <= 16
        number = self._number(value)
        return number is not None and abs(number) < _LARGEST_ZERO and number % 1 == 0
