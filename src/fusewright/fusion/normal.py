"""Normal forms: an exponent is a sum of terms, and a weight is a product of powers.

Each rule is an identity that takes one operation apart. Whatever no rule covers is a term or a
factor, so two spellings of one formula have equal forms.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e

Test = Callable[[e.Expr], bool]
Terms = Mapping[e.Expr, Fraction]
"""A coefficient for each term. One that has cancelled stays, as zero times infinity is NaN."""

ONE = e.const(1, DType.F32)
_MOST_FACTORS = 16  # repeated squaring has exponentially many


def uncast(value: e.Expr) -> e.Expr:
    """The value under casts between floats. A weight is rounded for its product in any case."""
    while isinstance(value, e.Apply) and value.op is Op.CAST and value.dtype.bits in (16, 32):
        if not (value.dtype.is_float and value.operands[0].dtype.wide is DType.F32):
            break
        value = value.operands[0]
    return value


def plus(a: Terms, b: Terms, times: Fraction | int = 1) -> Terms:
    return {**a, **{term: a.get(term, 0) + times * factor for term, factor in b.items()}}


def terms_of(value: e.Expr) -> Terms:
    @functools.cache
    def form(part: e.Expr) -> Terms:
        match part := uncast(part):
            case e.Const() if math.isfinite(part.number):
                return {ONE: Fraction(part.number)}
            case e.Apply(_, Op.ADD | Op.SUB as op, (a, b)):
                return plus(form(a), form(b), 1 if op is Op.ADD else -1)
            case e.Apply(_, Op.NEG, (a,)):
                return plus({}, form(a), -1)
            case e.Apply(_, Op.MUL, (a, b)) if _number(a) or _number(b):
                return (
                    plus({}, form(a), _number(b)) if _number(b) else plus({}, form(b), _number(a))
                )
            case e.Apply(_, Op.DIV, (a, b)) if _number(b):
                return plus({}, form(a), 1 / _number(b))
        return {part: Fraction(1)}

    return form(value)


def _number(value: e.Expr) -> Fraction:
    """Zero, unless it is a finite constant."""
    is_finite = isinstance(value, e.Const) and math.isfinite(value.number)
    return Fraction(value.number if isinstance(value, e.Const) and is_finite else 0)


def ratio(a: Terms, b: Terms, among: Test) -> Fraction:
    """`c` such that `a` is `c * b` in the terms that pass a test, or else zero."""
    terms = [term for term in (*a, *b) if among(term) and (a.get(term) or b.get(term))]
    ratios = {a.get(term, 0) / b[term] if b.get(term) else Fraction(0) for term in terms}
    return ratios.pop() if len(ratios) == 1 else Fraction(0)


def sum_of(terms: Terms) -> e.Expr:
    parts = (
        e.apply(Op.MUL, e.cast(term, DType.F32), e.const(float(factor), DType.F32))
        for term, factor in terms.items()
    )
    return functools.reduce(lambda a, b: e.apply(Op.ADD, a, b), parts)


@dataclass(frozen=True)
class Powers:
    """`exp(exponent)`, times a whole power of each factor."""

    factors: Mapping[e.Expr, int] = field(default_factory=dict)
    exponent: Terms = field(default_factory=dict)

    def times(self, other: Powers, power: int = 1) -> Powers:
        factors = {f: self.factors.get(f, 0) + power * n for f, n in other.factors.items()}
        return Powers({**self.factors, **factors}, plus(self.exponent, other.exponent, power))

    @property
    def value(self) -> e.Expr:
        result: e.Expr = ONE
        if self.exponent:
            total = sum_of(self.exponent)
            is_cancelled = not any(self.exponent.values())
            result = e.apply(Op.ADD, ONE, total) if is_cancelled else e.apply(Op.EXP, total)
        for factor, power in sorted(self.factors.items(), key=lambda item: -item[1]):
            for op in [Op.MUL] * power + [Op.DIV] * -power or (Op.MUL, Op.DIV):
                result = e.apply(op, result, e.cast(factor, DType.F32))
        return result


def powers_of(value: e.Expr, divisible: Test) -> Powers:
    """Takes a product apart, as far as `divisible` allows."""

    @functools.cache
    def form(whole: e.Expr) -> Powers:
        match uncast(whole) if divisible(whole) else None:
            case e.Apply(_, Op.MUL | Op.DIV as op, (a, b)):
                both = form(a).times(form(b), 1 if op is Op.MUL else -1)
                if sum(map(abs, both.factors.values())) <= _MOST_FACTORS:
                    return both
            case e.Apply(_, Op.EXP, (a,)):
                return Powers({}, terms_of(a))
            case e.Apply(_, Op.ABS, (a,)) if not form(a).factors:
                return form(a)
            case e.Apply(_, Op.POW, (a, b)) if _number(a) > 0:
                return Powers({}, plus({}, terms_of(b), Fraction(math.log(_number(a)))))
            case e.Apply(_, Op.POW, (a, b)) if _number(b) == -1:
                return Powers().times(form(a), -1)
        return Powers({} if _number(whole) == 1 else {whole: 1})

    return form(value)
