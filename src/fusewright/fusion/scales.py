"""Which factors may move out of a sum.

A factor can be all that keeps a sum finite, as a zero does for a row of "no data". So it moves only
where the sum cannot overflow without it, or where it scales quantised values.
"""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.normal import Test
from fusewright.fusion.sums import factors, unwidened

_MOST_BOUNDED = 5  # float16 factors whose product leaves float32 room for any sum
_LARGEST_MOVED = 2.0**16  # a sum that is smaller by this much does not vanish
_LONGEST_TABLE = 256


def is_gain(factor: e.Expr) -> bool:
    """Whether it is a number without which a sum is smaller."""
    return isinstance(factor, e.Const) and 1 <= abs(factor.number) <= _LARGEST_MOVED


def pinned_factors(term: e.Expr, varies: Test, moves: Test = is_gain) -> set[e.Expr]:
    """The factors of a sum's term that do not vary along it, and yet must stay inside it."""
    parts = factors(term)
    along = [part for part in parts if varies(part)]
    if not term.dtype.is_float or len(along) == len(parts):
        return set()
    if len(along) <= _MOST_BOUNDED and all(is_bounded(part, varies) for part in along):
        return set()
    pinned: set[e.Expr] = set()

    def visit(part: e.Expr) -> bool:
        for scale, scaled in (part.children, part.children[::-1]):
            was_outside = isinstance(part, e.Weighted) and scale is part.children[0]
            if not (varies(scale) or was_outside or _is_scale(scale, scaled, varies)):
                pinned.update(each for each in factors(scale) if not moves(each))
        return True

    factors(term, lambda part: varies(part) and visit(part))
    return pinned


def is_bounded(value: e.Expr, varies: Test) -> bool:
    """Whether it is far below float32's largest number."""
    return unwidened(value).dtype is DType.F16 or _is_quantised(value, varies)


def _is_scale(factor: e.Expr, value: e.Expr, varies: Test) -> bool:
    """Values that have their scale already take only constants as more of it."""
    is_first = all(varies(part) or is_gain(part) for part in factors(value))
    is_constant = all(tensor.is_constant for tensor in e.tensors(factor))
    return (is_first or is_constant) and _is_quantised(value, varies)


def _is_quantised(value: e.Expr, varies: Test) -> bool:
    """Whether all that varies in it is decoded from codes of 8 bits or fewer."""

    def is_decoded(node: e.Expr) -> bool:
        if isinstance(node, e.Element):
            return (
                node.tensor.is_constant
                and greatest(node.tensor.size) <= _LONGEST_TABLE
                and bool(node.children)
            )
        return isinstance(node, e.Apply | e.IndexValue | e.Negative)

    nodes = [n for n in e.walk(value, enter=lambda n: not _is_code(n) and varies(n)) if varies(n)]
    return any(map(_is_code, nodes)) and all(_is_code(n) or is_decoded(n) for n in nodes)


def _is_code(value: e.Expr) -> bool:
    match value:
        case e.Apply(_, Op.AND, (_, e.Const() as mask) | (e.Const() as mask, _)):
            return 0 <= mask.number < 256
    return value.dtype.bits == 8 and value.dtype is not DType.BOOL
