"""Shorter ways to the common activations, which take as long as a shallow product does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import COMPARISONS, TRANSCENDENTALS, Op
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.target.chip import Chip

# A jump in these would tell a widened operand from the same one stored and loaded.
DISCONTINUOUS = {*COMPARISONS, Op.FLOOR, Op.CEIL, Op.ROUND, Op.REM, Op.BITCAST}

# log2(erfc(x)) / x from the highest power down, to within 6e-8 of erfc. It falls for ever.
_LOG_ERFC = (
    *(-4.53578323e-05, 0.000445501355, -0.00148942135, -0.000774662301),
    *(0.0282537099, -0.148481622, -0.918416381, -1.62790859),
)
# The same to within 6e-7, for results of 8 bits.
_SHORT_LOG_ERFC = -0.00294415716, 0.0295900401, -0.148665627, -0.918509365, -1.62788901
_TAMEST = 2.0**60  # a divisor whose reciprocal is far from the ends of float32
_CODES = {each for each in DType if each.bits == 8 and each is not DType.BOOL}

Evaluate = Callable[[e.Expr], lang.Value]


def shortcut(node: e.Expr, value: Evaluate, chip: Chip, bits: int) -> lang.Value | None:
    """A node's value by a shorter way, if it has one. Results of few `bits` allow more error."""
    if node.dtype.wide is not DType.F32 or not isinstance(node, e.Apply):
        return None
    has_table = chip.lanes == 1 and chip.vector_bytes >= 32  # x86 looks erf itself up sooner
    if not has_table and (x := _one_plus(Op.ERF, node)):
        return _as_rounded(
            node, _one_plus_erf(x, value, _LOG_ERFC if bits > 8 else _SHORT_LOG_ERFC)
        )
    if bits > 16:
        return None
    if x := _one_plus(Op.TANH, node):
        return _as_rounded(node, _over_one_plus_exp(2, value(x) * -2))
    match node:
        case e.Apply(_, Op.DIV, (top, e.Const(number=n))) if 1 / _TAMEST < abs(n) < _TAMEST:
            return value(top) * (1 / n)
        case e.Apply(_, Op.DIV, (top, bottom)) if x := _one_plus(Op.EXP, bottom, casts=False):
            return _over_one_plus_exp(value(top), value(x))
    return None


def kept_bits(nest: Nest) -> int:
    """8 or 16 if all its results are rounded to that, with no jump after an inexact step.

    After a product of codes, quantising is no such jump, unless it rounds a quotient.
    """
    results = [each.dtype for each in e.apart(nest.value)]
    nodes, has_codes = [*e.walk(*nest.roots)], multiplies_codes(nest)
    if not all((x.is_float and x.bits == 16) or (has_codes and x in _CODES) for x in results):
        return DType.F32.bits
    jumps = [node for node in nodes if isinstance(node, e.Ranking) or _jumps(node)]
    gentle = [node for node in jumps if has_codes and _quantizes(node)]
    before = e.walk(*(node for node in jumps if node not in gentle))
    if any(_is_float(node, Op.DIV, Op.TANH) for node in before):
        return DType.F32.bits
    steps = e.walk(*gentle, enter=lambda node: not _is_float(node, *TRANSCENDENTALS))
    if any(_is_float(node, Op.DIV) and isinstance(node.children[1], e.Const) for node in steps):
        return DType.F32.bits
    return max(each.bits for each in results)


def contracted(value: e.Expr) -> e.Expr:
    """With a fused multiply-add for each sum of a product."""

    def rule(node: e.Expr) -> e.Expr:
        if node.dtype is DType.F32 and _is_float(node, Op.ADD):
            for term, rest in node.children, node.children[::-1]:
                if _is_float(term, Op.MUL):
                    return e.Apply(node.dtype, Op.FMA, (*term.children, rest))
        return node

    return rewrite(value, rule)


def _is_float(node: e.Expr, *ops: Op) -> bool:
    return isinstance(node, e.Apply) and node.dtype.is_float and node.op in ops


def multiplies_codes(nest: Nest) -> bool:
    """Whether it has a sum of products of bytes."""

    def does(loop: e.Loop) -> bool:
        loads = [n for n in e.walk(loop.body) if isinstance(n, e.Element) and loop.axis in n.free]
        return len(loads) > 1 and all(each.dtype in _CODES for each in loads)

    return any(map(does, nest.loops))


def _quantizes(node: e.Expr) -> bool:
    return node.dtype in _CODES or _is_float(node, Op.ROUND)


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


def _one_plus_erf(node: e.Expr, value: Evaluate, terms: Sequence[float]) -> lang.Value:
    """One polynomial does, since the sum has no use for erf's own precision near zero."""
    match node:
        case e.Apply(_, Op.MUL, (inner, e.Const(number=n))) if 0.5 <= n <= 1:  # as GELU has
            node, terms = inner, [c * n ** (len(terms) - at) for at, c in enumerate(terms)]
    size = lang.compute(Op.ABS, x := value(node))
    first, *others = (lang.spread(each, DType.F32, x.width) for each in terms)
    exponent = functools.reduce(lambda total, c: lang.fma(total, size, c), others, first) * size
    with lang.fast_math():
        erfc = lang.compute(Op.EXP2, exponent)
    return lang.select(x < 0, erfc, 2 - erfc)


def _over_one_plus_exp(top: lang.Value | float, x: lang.Value) -> lang.Value:
    with lang.fast_math():
        reciprocal = lang.spread(1, DType.F32, x.width) / (1 + lang.compute(Op.EXP, x))
    return reciprocal * top
