"""Looks at how a kernel's values are made, for instructions that do several steps at once."""

from __future__ import annotations

from fusewright.core.scalar import Op
from fusewright.kernel import ir

_LARGEST_ZERO = 1 << 16


class Makers:
    def __init__(self, body: ir.Body) -> None:
        self._makers = {x.result: x for x in ir.walk(body) if isinstance(x, ir.Producer)}

    def operands(self, value: ir.Ssa, op: Op) -> tuple[ir.Ssa, ...]:
        """There are none, unless that operation makes it."""
        maker = self._makers.get(value)
        return maker.operands if isinstance(maker, ir.Compute) and maker.op is op else ()

    def clip(self, value: ir.Ssa) -> tuple[Op, ir.Ssa, float] | None:
        """The maximum or minimum that makes it from another value and a number."""
        for op in (Op.MAX, Op.MIN):
            pair = self.operands(value, op)
            for x, other in zip(pair, pair[::-1], strict=True):
                if (number := self._number(other)) is not None:
                    return op, x, number
        return None

    def steps(self, value: ir.Ssa) -> tuple[ir.Ssa, ir.Ssa] | None:
        """`x` and `zero`, if it is `round(x) + zero`, and that is a whole number of 16 bits."""
        match self.operands(value, Op.ADD):
            case (whole, zero) if self._is_zero_point(zero):
                return next(((x, zero) for x in self.operands(whole, Op.ROUND)), None)
        return None

    def _number(self, value: ir.Ssa) -> float | None:
        match self._makers.get(value):
            case ir.Literal(elements=(first, *others)) if set(others) <= {first}:
                return first
            case ir.Permute(sources=(source,)):
                return self._number(source)
        return None

    def _is_zero_point(self, value: ir.Ssa) -> bool:
        match self._makers.get(value):
            case ir.Permute(sources=(source,)):
                return self._is_zero_point(source)
            case ir.Compute(op=Op.CAST, operands=(source,)):
                return source.type.dtype.is_integer and source.type.dtype.bits <= 16
        number = self._number(value)
        return number is not None and abs(number) < _LARGEST_ZERO and number % 1 == 0
