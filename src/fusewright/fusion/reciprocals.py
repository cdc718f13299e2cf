"""A softmax divides once for each row, and multiplies for each of its elements."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.sums import unwidened

_EXTREME, _SCALE = 2.0**100, 2.0**64


def with_reciprocals(nest: Nest) -> Nest:
    """Only where powers are divided: other quotients may be exact, and then be rounded down."""
    columns = frozenset(nest.columns)

    def rule(node: e.Expr) -> e.Expr:
        # A narrow quotient will be rounded, which must not come sooner than it would have.
        is_stored = node.dtype.wide is DType.F32 and node in e.apart(nest.value)
        if (
            isinstance(node, e.Apply)
            and node.op is Op.DIV
            and (node.dtype is DType.F32 or is_stored)
        ):
            power, total = node.operands
            is_power = isinstance(bare := unwidened(power), e.Apply) and bare.op is Op.EXP
            if is_power and total.free.isdisjoint(columns) and power.free & columns:
                return _quotient(power, total)
        return node

    quotients = {node: made for node in e.walk(nest.value) if (made := rule(node)) is not node}
    return nest.holding(rewrite(nest.value, replaced=quotients)) if quotients else nest


def _quotient(power: e.Expr, total: e.Expr) -> e.Expr:
    """An extreme divisor is scaled first, since its reciprocal would be out of range."""

    def number(value: float) -> e.Expr:
        return e.const(value, DType.F32)

    wide = e.cast(total, DType.F32)
    size = e.apply(Op.ABS, wide)
    is_tiny, is_huge = (
        e.apply(Op.LT, *pair) for pair in ((size, number(1 / _EXTREME)), (number(_EXTREME), size))
    )
    down = e.apply(Op.SELECT, is_huge, number(1 / _SCALE), number(1))
    scale = e.apply(Op.SELECT, is_tiny, number(_SCALE), down)
    inverse = e.apply(Op.DIV, number(1), e.apply(Op.MUL, wide, scale))
    scaled = e.apply(Op.MUL, e.cast(power, DType.F32), inverse)
    return e.cast(e.apply(Op.MUL, scaled, scale), power.dtype)
