"""Reductions by parts: what a part of a row must keep, and how the parts then combine.

No part needs a result of the whole row. For parts with `n` terms, a mean `c` and a maximum `p`,

    sum((x - m)^2)      = sum over parts of  sum((x - c)^2) + n (c - m)^2
    sum(exp(x - m) * v) = sum over parts of  sum(exp(x - p) * v) * exp(p - m)

Every term of the first is positive, so nothing cancels, as it would in a sum of squares.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op, identity
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.online import in_one_pass
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, size_of
from fusewright.fusion.sums import product, unwidened


@dataclass(frozen=True)
class Part:
    """The first `count` steps along `axis` visit the row at `position`."""

    axis: Axis
    position: Index
    count: Index

    def fold(self, op: Op, term: e.Expr) -> e.Expr:
        dtype = term.dtype.wide
        is_own, neutral = e.negative(self.axis.index - self.count), identity(op, dtype)
        counted = e.apply(Op.SELECT, is_own, e.cast(term, dtype), e.const(neutral, dtype))
        return e.reduce(op, self.axis, counted, 0)


def combinable(nest: Nest) -> Nest | None:
    """The nest in a form whose loops can all be run by parts."""

    def suits(form: Nest) -> bool:
        return all(_is_free(loop, loop.body) or _centred(loop) for loop in form.loops)

    if suits(nest):
        return nest
    online = in_one_pass(nest)
    return online if online and suits(online) else None


def in_parts(
    nest: Nest, part: Part
) -> tuple[list[e.Expr], Callable[[Sequence[e.Expr], Sequence[Axis]], e.Expr]]:
    """What each part keeps, and the nest's value given loads of those and the parts' axes."""
    form = combinable(nest)
    assert form is not None
    kept = {loop: _kept(loop, part) for loop in form.loops}
    partials = list(dict.fromkeys(each for own in kept.values() for each in own))

    def combined(loads: Sequence[e.Expr], axes: Sequence[Axis]) -> e.Expr:
        stored, number = dict(zip(partials, loads, strict=True)), Axis.of("parts", size_of(axes))
        done: dict[e.Expr, e.Expr] = {}

        def fold(op: Op, term: e.Expr) -> e.Expr:
            return e.reduce(op, number, e.substitute(term, point_at(number.index, axes)), 0)

        for loop, own in kept.items():
            first, *others = (stored[each] for each in own)
            if isinstance(loop, e.OnlineSum):
                total = fold(Op.ADD, _weighed(first, others[0], fold(Op.MAX, others[0]), loop.rate))
            elif found := _centred(loop):
                centre = e.cast(rewrite(found[1], replaced=done), first.dtype)
                gap = e.apply(Op.SUB, _mean(others[0], part), centre)
                spread = product([gap, gap, _number(part.count, first.dtype)], first.dtype)
                total = fold(Op.ADD, e.apply(Op.ADD, first, spread))
            else:
                assert isinstance(loop, e.Fold)
                total = fold(loop.op, first)
            done[loop] = e.cast(total, loop.dtype)
        return rewrite(form.value, replaced=done)

    return partials, combined


def _kept(loop: e.Loop, part: Part) -> list[e.Expr]:
    if isinstance(loop, e.OnlineSum):
        score, *others = (e.cast(each, DType.F32) for each in e.apart(loop.at(part.position)))
        peak = part.fold(Op.MAX, score)
        term = _weighed(product(others, DType.F32), score, peak, loop.rate)
        return [part.fold(Op.ADD, term), peak]
    if found := _centred(loop):
        term = e.cast(e.substitute(found[0], {loop.axis: part.position}), loop.dtype.wide)
        gap = e.apply(Op.SUB, term, _mean(total := part.fold(Op.ADD, term), part))
        return [part.fold(Op.ADD, e.apply(Op.MUL, gap, gap)), total]
    assert isinstance(loop, e.Fold)
    return [part.fold(loop.op, loop.at(part.position))]


def _is_free(loop: e.Loop, value: e.Expr) -> bool:
    """Whether a part of a loop's body needs no result of the whole row."""
    return not any(isinstance(n, e.Loop) and loop.axis not in n.free for n in e.walk(value))


def _centred(loop: e.Loop) -> tuple[e.Expr, e.Expr] | None:
    """The term and the centre of a sum of squared deviations."""
    if not (isinstance(loop, e.Fold) and loop.op is Op.ADD and loop.dtype.is_float):
        return None
    match unwidened(loop.body):
        case e.Apply(_, Op.MUL, (one, other)) if one is other:
            gap = unwidened(one)
            if isinstance(gap, e.Apply) and gap.op is Op.SUB:
                term, centre = gap.operands
                needs_row = not _is_free(loop, centre) and loop.axis not in centre.free
                return (term, centre) if needs_row and _is_free(loop, term) else None
    return None


def _number(count: Index, dtype: DType) -> e.Expr:
    return e.cast(e.index_value(count, DType.I32), dtype)


def _mean(total: e.Expr, part: Part) -> e.Expr:
    """A part of a row with a run-time extent may be empty."""
    count = e.apply(Op.MAX, _number(part.count, total.dtype), e.const(1, total.dtype))
    return e.apply(Op.DIV, total, count)


def _weighed(factor: e.Expr, score: e.Expr, peak: e.Expr, rate: float) -> e.Expr:
    """As in an online sum, a peak that is not finite counts as zero."""
    zero, infinity = (e.const(each, DType.F32) for each in (0, math.inf))
    shift = e.apply(Op.SELECT, e.apply(Op.LT, e.apply(Op.ABS, peak), infinity), peak, zero)
    exponent = e.apply(Op.MUL, e.apply(Op.SUB, score, shift), e.const(rate, DType.F32))
    return e.apply(Op.MUL, factor, e.apply(Op.EXP, exponent))
