"""The laws of sums: they are linear, and a product under one has factors that can move."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion.expr import (
    Apply,
    Const,
    Expr,
    Fold,
    apply,
    cast,
    const,
    fresh_axis,
    lookups,
    reduce,
    substitute,
    walk,
    weighted,
)

SHORT_LOOP = 16  # a loop this short costs no more than a few pointwise operations
_MOST_FOLDED, _MOST_UNROLLED = 64, 8


def unwidened(value: Expr) -> Expr:
    """The value under any casts that lose nothing."""
    while (
        isinstance(value, Apply)
        and value.op is Op.CAST
        and value.dtype is DType.F32
        and value.operands[0].dtype.wide is DType.F32
    ):
        value = value.operands[0]
    return value


def factors(value: Expr, divisible: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Takes a product apart, as far as `divisible` allows. Factors may be of a narrower type."""
    found: list[Expr] = []
    pending = [value]
    while pending:
        part = unwidened(pending.pop())
        few = len(found) + len(pending) < 16  # repeated squaring has exponentially many factors
        if few and isinstance(part, Apply) and part.op is Op.MUL and divisible(part):
            pending += reversed(part.operands)
        else:
            found.append(part)
    return found


def product(parts: Sequence[Expr], dtype: DType) -> Expr:
    total: Expr = const(1, dtype)
    for part in parts:
        total = apply(Op.MUL, total, cast(part, dtype))
    return total


def scale_after_padding(value: Expr) -> Expr:
    """Moves a number out of a choice between its multiple and zero, so that it is a factor."""
    if not (isinstance(value, Apply) and value.op is Op.SELECT):
        return value
    test, *sides = value.operands
    for place, (side, other) in enumerate((sides, sides[::-1])):
        match side, other:
            case Apply(_, Op.MUL, (part, Const() as scale)), Const(number=0):
                if 0 < scale.number < math.inf:
                    sides[place] = part
                    return apply(Op.MUL, apply(Op.SELECT, test, *sides), scale)
    return value


def flat_reduce(op: Op, axis: Axis, body: Expr, origin: int) -> Expr:
    """A reduction, in which a short one over long ones does not nest.

    A sum that is linear in a long sum becomes one sum over both axes, and a sum of the rest.
    Otherwise a very short reduction is written out, which makes the long ones siblings.
    """
    long = [
        node
        for node in walk(body, enter=lambda node: isinstance(node, Apply))
        if isinstance(node, Fold) and axis in node.free and node.axis.size > SHORT_LOOP
    ]
    # A long loop that ignores some axis would be repeated along it.
    if not long or axis.size < 2 or any(inner.free != body.free for inner in long):
        return reduce(op, axis, body, origin)
    inner = long[0]
    sums = op is Op.ADD and inner.op is Op.ADD and body.dtype.is_float
    # A long axis may be one side of a matrix product, unless it runs over gathered matrices.
    rows = _sharing_a_matrix(inner, axis)
    most = _MOST_FOLDED if not rows else SHORT_LOOP if rows <= SHORT_LOOP else 0
    may_fold = axis.size <= most or any(axis in each.free for each in lookups(inner))
    if sums and len(long) == 1 and may_fold and (line := _line(body, inner)):
        slope, rest = line
        both = fresh_axis(axis.size * inner.axis.size, {*body.free, inner.axis})
        outer = both.index // inner.axis.size
        term = substitute(inner.body, {axis: outer, inner.axis: both.index % inner.axis.size})
        scaled = weighted(substitute(slope, {axis: outer}), cast(term, body.dtype))
        folded = reduce(op, both, scaled, inner.origin)
        return folded if rest is None else apply(op, folded, reduce(op, axis, rest, origin))
    if not axis.extent.terms and axis.size * len(long) <= _MOST_UNROLLED:
        terms = (substitute(body, {axis: place}) for place in range(axis.size))
        return functools.reduce(lambda a, b: apply(op, a, b), terms)
    return reduce(op, axis, body, origin)


def _sharing_a_matrix(total: Fold, axis: Axis) -> int:
    """How many results meet one matrix all along an axis, as those of a pool do, or 0."""
    uses = [each.free for each in factors(total.body) if total.axis in each.free]
    moved = frozenset[Axis]().union(*(used for used in uses if axis in used))
    if all(used <= moved for used in uses):
        return 0
    return math.prod(likely(each.size) for each in moved - {axis, total.axis})


def _line(value: Expr, variable: Expr) -> tuple[Expr, Expr | None] | None:
    """`(slope, rest)` such that `value == slope * variable + rest`. No rest is zero."""
    if value is variable:
        return const(1, value.dtype), None
    if not isinstance(value, Apply):
        return None
    using = [variable in walk(operand) for operand in value.operands]
    if using.count(True) != 1:
        return None
    place = using.index(True)
    line = _line(value.operands[place], variable)
    if line is None:
        return None
    slope, rest = line

    def with_operand(part: Expr) -> Expr:
        operands = (*value.operands[:place], part, *value.operands[place + 1 :])
        return apply(value.op, *operands, dtype=value.dtype)

    scales = value.op in (Op.MUL, Op.NEG) or (value.op, place) == (Op.DIV, 0)
    if scales or unwidened(value) is not value:
        return with_operand(slope), rest and with_operand(rest)
    if value.op in (Op.ADD, Op.SUB):
        flips = (value.op, place) == (Op.SUB, 1)
        return apply(Op.NEG, slope) if flips else slope, with_operand(rest or const(0, value.dtype))
    return None
