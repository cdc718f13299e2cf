"""The law of online softmax: a sum whose terms carry `exp(-c M)` joins the loop of the maximum `M`.

For a score `s` with the maximum `M`, and `u` and `f` that are the same all along the sum,

    sum(exp(c s + u) * f * v) = exp(c M + u) * f * sum(exp(c (s - M)) * v)

The last sum is an `OnlineSum`, which needs no other loop's result. Any exponent has such a maximum,
whether the model subtracts it or not.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.normal import (
    Powers,
    Terms,
    Test,
    plus,
    powers_of,
    ratio,
    sum_of,
    terms_of,
    uncast,
)
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.scales import is_bounded
from fusewright.fusion.sums import product

_MOST_PEELED = 4


def online(value: e.Expr, loops: set[e.Loop], key: Axis, has_score: Test) -> e.Expr:
    """Rewrites these reductions over `key`. Only factors that have the score are taken apart."""
    return _Law(key, has_score).applied(value, loops)


def in_one_pass(nest: Nest) -> Nest | None:
    """The nest with a softmax's sum in its maximum's loop, if it has one and nothing longer."""
    size = max(loop.axis.size for loop in nest.loops)
    key, loops = Axis.of("key", size), {loop for loop in nest.loops if loop.axis.size == size}
    nodes = list(e.walk(*(loop.body for loop in loops)))
    # The law looks through casts, but here the model must get the rounding that it asks for.
    is_rounded = any(uncast(node) is not node and node.dtype.bits < 32 for node in nodes)
    is_nested = any(isinstance(node, e.Loop) and node not in nest.loops for node in nodes)
    if is_rounded or is_nested or any(loop.dtype.wide is not DType.F32 for loop in loops):
        return None
    made = nest.holding(online(nest.value, loops, key, lambda part: key in part.free))
    is_online = any(isinstance(loop, e.OnlineSum) for loop in made.loops)
    return made if is_online and not loops.isdisjoint(nodes) else None


class _Law:
    def __init__(self, key: Axis, has_score: Test) -> None:
        self.key, self._has_score = key, has_score
        self._scores: list[e.Expr] = []
        self._state: set[e.Expr] = set()  # the reductions that it has made

    def applied(self, value: e.Expr, loops: set[e.Loop]) -> e.Expr:
        done: dict[e.Expr, e.Expr] = {}
        for loop in e.walk(value):
            if loop in loops and isinstance(loop, e.Fold):
                done[loop] = self._peeled(loop, lambda part: rewrite(part, replaced=done))
        return rewrite(value, self._cancelled, replaced=done)

    def _varies(self, part: e.Expr) -> bool:
        return self.key in part.free

    def _has_state(self, part: e.Expr) -> bool:
        return not self._state.isdisjoint(e.walk(part))

    def _peeled(self, loop: e.Fold, current: Callable[[e.Expr], e.Expr]) -> e.Expr:
        """A reduction over the keys and a few more elements, such as a sink, is cut in two."""
        body, extra = current(loop.body), loop.axis.size - self.key.size
        for first in range(extra + 1) if not is_dynamic(extra) and extra <= _MOST_PEELED else ():
            places = (*range(first), *(self.key.size + n for n in range(first, extra)))
            rest = [e.substitute(body, {loop.axis: place}) for place in places]
            if not any(self._has_other_loop(each) for each in rest):
                along = e.substitute(body, {loop.axis: self.key.index + first})
                made = self._sum(along) if loop.op is Op.ADD else self._extreme(loop.op, along)
                return functools.reduce(lambda a, b: e.apply(loop.op, a, b), rest, made)
        return loop

    def _has_other_loop(self, value: e.Expr) -> bool:
        nodes = e.walk(value, enter=lambda node: node not in self._state)
        return any(isinstance(node, e.Loop) and node not in self._state for node in nodes)

    def _made(self, loop: e.Expr) -> e.Expr:
        self._state.add(loop)
        return loop

    def _at_maximum(self, terms: Terms, own: e.Expr) -> tuple[e.Expr, Fraction, Terms]:
        """The score that a sum of terms grows with, how fast, and the sum where that is greatest.

        If it is none of the scores so far, it is `own`.
        """
        for score in (*self._scores, uncast(own)):
            if (rate := ratio(terms, terms_of(score), self._varies)) > 0:
                break
        if score not in self._scores:
            self._scores.append(score)
        inside = terms_of(score)
        rest = {t: n for t, n in plus(terms, inside, -rate).items() if n or t not in inside}
        maximum = self._made(e.reduce(Op.MAX, self.key, score, 0))
        uniform = {term: n for term, n in rest.items() if not self._varies(term)}
        return score, rate, plus({maximum: rate}, uniform)

    def _extreme(self, op: Op, body: e.Expr) -> e.Expr:
        """The maximum of `c s + u` is `c M + u`, and a minimum is the maximum of the negation."""
        if op is Op.MIN:
            return e.apply(Op.NEG, self._extreme(Op.MAX, e.apply(Op.NEG, body)))
        if op is Op.MAX and (found := self._at_maximum(terms_of(body), body))[1]:
            return sum_of(found[2])
        return e.reduce(op, self.key, body, 0)

    def _sum(self, body: e.Expr) -> e.Expr:
        form, zeros = self._guarded(body)
        inside = {f: n for f, n in form.factors.items() if self._varies(f)}
        # Any other factor may be all that keeps the sum finite.
        if not all(is_bounded(factor, self._varies) for factor in inside):
            inside |= {f: n for f, n in form.factors.items() if not self._may_move(f)}
        rest = Powers({f: n for f, n in form.factors.items() if f not in inside}, form.exponent)
        rates = [rate for term, rate in form.exponent.items() if self._varies(term)]
        is_exponential = bool(rates)
        is_mixed = is_exponential and any(map(self._has_score, inside))
        if is_mixed or not all(rates) or not (is_exponential or self._has_state(body)):
            return self._made(e.reduce(Op.ADD, self.key, body, 0))
        parts = [f if n == 1 else Powers({f: n}).value for f, n in inside.items()]
        if is_exponential:
            score, rate, factor = self._at_top(rest)
            own = e.reduce(Op.ADD, self.key, e.together([score, *parts]), 0)
            assert isinstance(own, e.Fold)
            total: e.Expr = e.OnlineSum(DType.F32, own.axis, own.body, 0, float(rate))
        else:
            total, factor = e.reduce(Op.ADD, self.key, product(parts, DType.F32), 0), rest.value
        result = e.apply(Op.MUL, factor, self._made(total))
        for is_zero in zeros:
            result = e.apply(Op.SELECT, is_zero, e.const(0, DType.F32), result)
        return result

    def _may_move(self, factor: e.Expr) -> bool:
        is_number = isinstance(factor, e.Const) and factor.number != 0
        return not self._varies(factor) and (is_number or self._has_state(factor))

    def _at_top(self, weight: Powers) -> tuple[e.Expr, Fraction, e.Expr]:
        """A weight's score, its rate, and its value at the greatest score."""
        own = sum_of({term: n for term, n in weight.exponent.items() if self._varies(term)})
        score, rate, exponent = self._at_maximum(weight.exponent, own)
        return score, rate, replace(weight, exponent=exponent).value

    def _guarded(self, value: e.Expr) -> tuple[Powers, list[e.Expr]]:
        """A product, and the tests that make it zero for a whole row."""
        whole = powers_of(value, lambda part: self._has_score(part) or self._has_state(part))
        form, zeros = Powers({}, whole.exponent), list[e.Expr]()
        for factor, power in whole.factors.items():
            choice = _zero_or(factor) if power == 1 and self._varies(factor) else None
            inner, tests = (choice and self._through(*choice)) or (Powers({factor: 1}), [])
            form, zeros = form.times(inner, power), zeros + tests
        return form, zeros

    def _through(self, is_zero: e.Expr, weight: e.Expr) -> tuple[Powers, list[e.Expr]] | None:
        """The same for a weight that is zero under a test, if its factors can leave the test."""
        form, zeros = self._guarded(weight)
        is_exponential = any(self._varies(term) and n for term, n in form.exponent.items())
        if not self._varies(is_zero):
            return (form, [*zeros, is_zero]) if is_exponential or self._has_state(weight) else None
        if not is_exponential or any(map(self._varies, form.factors)):
            return None
        score, _, top = self._at_top(form)
        if _tests_for_nan(is_zero, weight):  # one NaN weight makes all of its row NaN
            return form, [*zeros, e.apply(Op.NE, top, top)]
        # A mask after the softmax must be the one before it, so that a row with no key is known.
        shut, open_ = (_given(score, is_zero, holds) for holds in (True, False))
        if isinstance(shut, e.Const) and math.isfinite(shut.number):
            return form.times(Powers({e.cast(e.apply(Op.NOT, is_zero), DType.F32): 1})), zeros
        is_sunk = isinstance(shut, e.Const) and shut.number == -math.inf
        if is_sunk and all(isinstance(term, e.Fold) for term in terms_of(open_)):
            return form, [*zeros, e.apply(Op.EQ, e.reduce(Op.MAX, self.key, score, 0), shut)]
        return None

    def _cancelled(self, value: e.Expr) -> e.Expr:
        """In a quotient of two such sums, the `exp(c M)` that could overflow each is gone."""
        if isinstance(value, e.Apply) and value.op in (Op.MUL, Op.DIV):
            form = powers_of(value, self._has_state)
            if any(term in self._state and not n for term, n in form.exponent.items()):
                return form.value
        return value


def _given(value: e.Expr, test: e.Expr, holds: bool) -> e.Expr:
    if isinstance(test, e.Apply) and test.op is Op.NOT:
        return _given(value, test.operands[0], not holds)
    return rewrite(value, replaced={test: e.const(holds, DType.BOOL)})


def _zero_or(value: e.Expr) -> tuple[e.Expr, e.Expr] | None:
    """For a choice between zero and something else: when it is zero, and what else."""
    match uncast(value):
        case e.Apply(_, Op.SELECT, (test, e.Const(number=0), part)):
            return test, part
        case e.Apply(_, Op.SELECT, (test, part, e.Const(number=0))):
            return e.apply(Op.NOT, test), part
    return None


def _tests_for_nan(test: e.Expr, value: e.Expr) -> bool:
    match test:
        case e.Apply(_, Op.NE, (a, b)) | e.Apply(_, Op.NOT, (e.Apply(_, Op.EQ, (a, b)),)):
            return uncast(a) is uncast(b) is uncast(value)
    return False
