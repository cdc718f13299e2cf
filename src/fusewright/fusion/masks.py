"""The normal form of masks: tests on indices, and choices between numbers by those tests.

Each rule is an identity that looks at one operation, whose operands are in that form already.
"""

from __future__ import annotations

import functools

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index, Quotient
from fusewright.core.scalar import Op
from fusewright.core.strides import span
from fusewright.fusion import expr as e
from fusewright.fusion.rewrite import rewrite


def normal_masks(score: e.Expr, row: Axis, key: Axis) -> e.Expr:
    """The same score, but for the sign of a zero."""

    rules = (
        *(_without_zero, _through_choice, _on_positions),
        functools.partial(_undivided, key=key),
        functools.partial(_against_data, row=row, key=key),
    )

    @functools.cache
    def normal(node: e.Expr) -> e.Expr:
        made = (rule(node) for rule in rules if not node.free.isdisjoint((row, key)))
        found = next(filter(None, made), None)
        return rewrite(found, normal) if found else node

    return rewrite(score, normal)


def _without_zero(node: e.Expr) -> e.Expr | None:
    """A mask that hides nothing is a zero that is added."""
    match node:
        case e.Apply(_, Op.ADD | Op.SUB, (rest, e.Const(number=0))):
            return rest
        case e.Apply(_, Op.ADD, (e.Const(number=0), rest)):
            return rest
    return None


def _through_choice(node: e.Expr) -> e.Expr | None:
    """Arithmetic on one of two numbers is one of two numbers, as in `(1 - mask) * lowest`."""
    if not isinstance(node, e.Apply) or node.op is Op.SELECT:
        return None
    choices = {each: _as_choice(each) for each in node.operands if not isinstance(each, e.Const)}
    tests = {each and each[0] for each in choices.values()}
    if len(tests) > 1 or not (test := tests.pop()):
        return None
    results = []
    for side in (1, 2):
        known = [found[side] if (found := choices.get(x)) else x for x in node.operands]
        results.append(e.apply(node.op, *known, dtype=node.dtype))
        if node.op not in (Op.CAST, Op.BITCAST) and (wide := node.dtype.wide) is not node.dtype:
            kept = e.apply(node.op, *(e.cast(each, wide) for each in known))
            if kept is not e.cast(results[-1], wide):  # a kernel would not round it
                return None
    return e.apply(Op.SELECT, test, *results)


def _as_choice(value: e.Expr) -> tuple[e.Expr, e.Expr, e.Expr] | None:
    match value:
        case e.Apply(_, Op.SELECT, (test, e.Const() as if_true, e.Const() as if_false)):
            return test, if_true, if_false
        case e.Apply(dtype, Op.CAST, (test,)) if test.dtype is DType.BOOL:
            return test, e.const(1, dtype), e.const(0, dtype)
    return None


def _on_positions(node: e.Expr) -> e.Expr | None:
    """A comparison of distances, clamped or not, is a few comparisons of indices."""
    match node:
        case e.Apply(_, Op.LT | Op.LE as op, (a, b)):
            return _below(a, b, op is Op.LE)
        case e.Apply(_, Op.EQ | Op.NE as op, (a, b)):
            if (up := _below(a, b, True)) and (down := _below(b, a, True)):
                both = e.apply(Op.AND, up, down)
                return both if op is Op.EQ else e.apply(Op.NOT, both)
    return None


def _below(a: e.Expr, b: e.Expr, or_equal: bool) -> e.Expr | None:
    if (left := position(a)) is not None and (right := position(b)) is not None:
        return e.negative(left - right - or_equal)
    for side, joins in ((a, (Op.AND, Op.OR)), (b, (Op.OR, Op.AND))):
        if found := _extreme(side):
            op, parts = found
            pairs = ((each, b) if side is a else (a, each) for each in parts)
            one, other = (_below(*pair, or_equal) for pair in pairs)
            return one and other and e.apply(joins[op is Op.MIN], one, other)
    return None


def _extreme(value: e.Expr) -> tuple[Op, list[e.Expr]] | None:
    """The value as the greater or the lesser of two positions."""
    match value:
        case e.Apply(_, Op.ABS, (part,)) if (index := position(part)) is not None:
            if _holds(value.dtype, -index):
                return Op.MAX, [e.index_value(index), e.index_value(-index)]
        case e.Apply(_, Op.MAX | Op.MIN as op, parts):
            if all(position(each) is not None for each in parts):
                return op, list(parts)
    return None


def position(value: e.Expr) -> Index | None:
    """The index that a value equals, whether it is counted in integers or in floats."""
    match value:
        case e.Const() if value.dtype.is_float:
            is_whole = abs(value.number) < 2**31 and not value.number % 1
            return Index.of(int(value.number)) if is_whole else None
        case e.Apply(dtype, Op.CAST | Op.NEG | Op.ADD | Op.SUB as op, operands):
            found: Index | None = None
            match op, [*map(position, operands)]:
                case Op.CAST | Op.NEG, [Index() as a]:
                    found = a if op is Op.CAST else -a
                case _, [Index() as a, Index() as b]:
                    found = a + b if op is Op.ADD else a - b
            return found if found is not None and _holds(dtype, found) else None
    return e.as_index(value)


def _holds(dtype: DType, index: Index) -> bool:
    low, high = index.bounds
    if dtype.is_float:
        return dtype.bits >= 16 and max(-low, high) <= 2 << dtype.mantissa_bits
    return dtype.is_integer and dtype.limits[0] <= low and high <= dtype.limits[1]


def _undivided(node: e.Expr, key: Axis) -> e.Expr | None:
    """A test of which run a key lies in, as a test of the key: `k // n < r` is `k < n * r`."""
    if not isinstance(node, e.Negative):
        return None
    rest, by_key = node.index.separate(key)
    match by_key.terms:
        case ((Quotient(dividend, run, is_strided=False), 1 | -1 as sign),):
            return e.negative(dividend * sign + rest * run + (run - 1) * (sign < 0))
    return None


def _against_data(node: e.Expr, row: Axis, key: Axis) -> e.Expr | None:
    """A comparison with a length or an offset is a test on an index that looks that up."""
    match node:
        case e.Apply(_, Op.LT | Op.LE as op, (a, b)) if a.dtype in (DType.I32, DType.I64):
            (left, on_left), (right, on_right) = _apart(a), _apart(b)
            data = on_left or on_right
            if not data or (on_left and on_right) or not data.free.isdisjoint((row, key)):
                return None
            rest = left - right - (op is Op.LE)
            if on_left:
                return e.negative(rest + _clamped(data, -rest))
            return e.negative(rest - _clamped(data, rest))
    return None


def _apart(value: e.Expr) -> tuple[Index, e.Expr | None]:
    """An integer as the sum of an index and data. Narrower sums stay whole, as they may wrap."""
    if (index := e.as_index(value)) is not None:
        return index, None
    match value:
        case e.Apply(DType.I64, Op.ADD | Op.SUB as op, (a, b)):
            (left, data), (right, other) = _apart(a), _apart(b)
            if other is None:
                return (left + right if op is Op.ADD else left - right), data
            if data is None and op is Op.ADD:
                return left + right, other
    return Index.of(0), value


def _clamped(data: e.Expr, other: Index) -> Index:
    """The data as an index, clamped so little that it compares with `other` as before."""
    low, high = span(other)
    least, most = e.index_value(low - 1), e.index_value(high + 1)
    inside = e.apply(Op.MIN, e.apply(Op.MAX, e.cast(data, DType.I64), least), most)
    return e.lookup(e.apply(Op.SUB, inside, least), (high - low + 3).number) + low - 1
