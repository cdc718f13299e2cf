"""Each rule of the normal forms, alone."""

import math
from fractions import Fraction

import pytest

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Slot
from fusewright.fusion.normal import ONE, Powers, powers_of, ratio, terms_of

A, B = (e.load(Slot(n, DType.F32, 1, False), Index.of(0)) for n in range(2))


def op(name, *operands):
    parts = (each if isinstance(each, e.Expr) else e.const(each, DType.F32) for each in operands)
    return e.apply(Op(name), *parts)


TERMS = {
    "a sum": (op("add", A, B), {A: 1, B: 1}),
    "a difference": (op("sub", A, B), {A: 1, B: -1}),
    "a negation": (op("neg", A), {A: -1}),
    "a number": (op("add", A, 2), {A: 1, ONE: 2}),
    "a multiple": (op("mul", 3, op("sub", A, B)), {A: 3, B: -3}),
    "a quotient": (op("div", A, 3), {A: Fraction(1, 3)}),
    "casts": (e.cast(e.cast(A, DType.F16), DType.F32), {A: 1}),
    "what cancels stays": (op("sub", A, A), {A: 0}),
    "a product is a term": (op("mul", A, B), {op("mul", A, B): 1}),
    "so is a multiple by zero": (op("mul", A, 0), {op("mul", A, 0): 1}),
    "and infinity": (op("add", A, math.inf), {A: 1, e.const(math.inf, DType.F32): 1}),
}
POWERS = {
    "a product": (op("mul", A, op("mul", B, A)), Powers({A: 2, B: 1})),
    "a quotient": (op("div", A, B), Powers({A: 1, B: -1})),
    "a reciprocal": (op("mul", A, op("div", 1, B)), Powers({A: 1, B: -1})),
    "a power of minus one": (op("pow", B, -1), Powers({B: -1})),
    "exponents add": (op("div", op("exp", A), op("exp", B)), Powers({}, {A: 1, B: -1})),
    "an exponential is positive": (op("abs", op("exp", A)), Powers({}, {A: 1})),
    "another base": (op("pow", 2, A), Powers({}, {A: Fraction(math.log(2))})),
    "a sum is a factor": (op("add", A, B), Powers({op("add", A, B): 1})),
}


@pytest.mark.parametrize("rule", TERMS)
def test_terms(rule):
    value, terms = TERMS[rule]
    assert terms_of(value) == terms


@pytest.mark.parametrize("rule", POWERS)
def test_powers(rule):
    value, powers = POWERS[rule]
    assert powers_of(value, lambda _: True) == powers
    assert powers_of(value, lambda _: False) == Powers({value: 1})


def test_a_ratio_holds_for_every_term_that_counts():
    base, more = terms_of(op("add", A, B)), terms_of(op("add", op("mul", A, 2), B))
    assert ratio(more, base, lambda term: term is A) == 2
    assert ratio(more, base, lambda _: True) == 0
    assert ratio(base, terms_of(A), lambda _: True) == 0
