"""Shorter ways to the common activations, which take as long as a shallow product does."""

from __future__ import annotations

import functools
from collections.abc import Callable

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import COMPARISONS, Op
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.target.chip import Chip

# A jump in these would tell a widened operand from the same one stored and loaded.
DISCONTINUOUS = {*COMPARISONS, Op.FLOOR, Op.CEIL, Op.ROUND, Op.REM, Op.BITCAST}

# log2(erfc(x)) / x from the highest power down, to within 6e-8 of erfc. It falls for ever.
_LOG_ERFC = (
    *(-4.53578323e-05, 0.000445501355, -0.00148942135, -0.000774662301),
    *(0.0282537099, -0.148481622, -0.918416381, -1.62790859),
)
_TAMEST = 2.0**60  # a divisor whose reciprocal is far from the ends of float32

Evaluate = Callable[[e.Expr], lang.Value]


def shortcut(node: e.Expr, value: Evaluate, chip: Chip, *, is_coarse: bool) -> lang.Value | None:
    """A node's value by a shorter way, if it has one. Only `is_coarse` allows a few ulp more."""
    if node.dtype.wide is not DType.F32 or not isinstance(node, e.Apply):
        return None
    has_table = chip.lanes == 1 and chip.vector_bytes >= 32  # x86 looks erf itself up sooner
    if not has_table and (x := _one_plus(Op.ERF, node)):
        return _as_rounded(node, _one_plus_erf(value(x)))
    if not is_coarse:
        return None
    if x := _one_plus(Op.TANH, node):
        return _as_rounded(node, _over_one_plus_exp(2, value(x) * -2))
    match node:
        case e.Apply(_, Op.DIV, (top, e.Const(number=n))) if 1 / _TAMEST < abs(n) < _TAMEST:
            return value(top) * (1 / n)
        case e.Apply(_, Op.DIV, (top, bottom)) if x := _one_plus(Op.EXP, bottom, casts=False):
            return _over_one_plus_exp(value(top), value(x))
    return None


def is_coarse(nest: Nest) -> bool:
    """Whether all its results are rounded to 16 bits, with no jump after an inexact step."""
    if not all(each.dtype.is_float and each.dtype.bits == 16 for each in e.apart(nest.value)):
        return False
    jumps = (n for n in e.walk(*nest.roots) if isinstance(n, e.Ranking) or _jumps(n))
    before = (node for node in e.walk(*jumps) if isinstance(node, e.Apply) and node.dtype.is_float)
    return not any(node.op in (Op.DIV, Op.TANH) for node in before)


def _jumps(node: e.Expr) -> bool:
    is_coarser = node.dtype.bits < 16 or not node.dtype.is_float
    return isinstance(node, e.Apply) and (node.op in DISCONTINUOUS or is_coarser)


def _added_to_one(node: e.Expr) -> e.Expr | None:
    match node:
        case e.Apply(_, Op.ADD, (e.Const(number=1), inner) | (inner, e.Const(number=1))):
            return inner
    return None


def _one_plus(op: Op, node: e.Expr, *, casts: bool = True) -> e.Expr | None:
    """The `x` of `1 + op(x)`. PyTorch `casts` the result of each function to its own type."""
    inner = _added_to_one(node)
    if casts and isinstance(inner, e.Apply) and inner.op is Op.CAST and inner.dtype.bits == 16:
        inner = inner.operands[0] if inner.operands[0].dtype is DType.F32 else None
    return inner.operands[0] if isinstance(inner, e.Apply) and inner.op is op else None


def _as_rounded(node: e.Expr, total: lang.Value) -> lang.Value:
    """With the rounding of any cast that comes before the sum."""
    inner = _added_to_one(node)
    is_cast = isinstance(inner, e.Apply) and inner.op is Op.CAST
    return (total - 1).to(node.dtype).to(DType.F32) + 1 if is_cast else total


def _one_plus_erf(x: lang.Value) -> lang.Value:
    """One polynomial does, since the sum has no use for erf's own precision near zero."""
    size = lang.compute(Op.ABS, x)
    first, *others = (lang.spread(each, DType.F32, x.width) for each in _LOG_ERFC)
    exponent = functools.reduce(lambda total, c: lang.fma(total, size, c), others, first) * size
    with lang.fast_math():
        erfc = lang.compute(Op.EXP2, exponent)
    return lang.select(x < 0, erfc, 2 - erfc)


def _over_one_plus_exp(top: lang.Value | float, x: lang.Value) -> lang.Value:
    with lang.fast_math():
        reciprocal = lang.spread(1, DType.F32, x.width) / (1 + lang.compute(Op.EXP, x))
    return reciprocal * top
