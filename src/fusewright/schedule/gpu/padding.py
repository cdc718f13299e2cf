"""Reads zero padding off a load and its guard, so that copies can do the padding themselves."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from fusewright.core.extents import is_dynamic
from fusewright.core.index import ZERO, Index, Remainder
from fusewright.core.scalar import Op
from fusewright.core.strides import Clamped, clamped, scaled, terms_of
from fusewright.fusion import expr as e

Edge = tuple[Index, Index, int]  # a coordinate, the extent that it must stay within, its stride
Test = tuple[e.Expr, bool]  # with the outcome that it must have


def padding_of(offset: Index, guard: e.Expr | None) -> tuple[Index, list[Edge]] | None:
    """The rest of an offset, and the coordinates that its guard tests, if that does no more."""
    tests = set(_tests(guard, True)) if guard else set()
    if not tests:
        return offset, []
    rest, edges, used = ZERO, list[Edge](), set[Test]()
    for core, stride in terms_of(offset):
        for index, extent, unit, needed in _wrapped(core, tests):
            edges.append((index, extent, (stride.extent * unit).number))
            core, used = core % unit, used | needed
            break
        rest += scaled(core, stride)
    return (rest, edges) if used == tests else None


def _wrapped(core: Index, tests: set[Test]) -> Iterator[tuple[Index, Index, int, set[Test]]]:
    """Tested coordinates that a term wraps around, above lower digits that make up a unit."""
    match core.terms:
        case ((Clamped(_, extent), 1),):
            splits = [(extent, 1)]
        case ((Remainder(_, divisor), 1),) if is_dynamic(divisor):
            splits = [(Index.of(divisor), 1)]
        case ((Remainder(dividend, divisor), 1),):
            most = max(math.gcd(divisor, factor) for _, factor in dividend.terms)
            splits = [(Index.of(divisor // n), n) for n in range(1, most + 1) if divisor % n == 0]
        case _:
            return
    ordered = sorted(tests, key=lambda each: each[0].digest)
    for (extent, unit), (test, is_upper) in itertools.product(splits, ordered):
        if isinstance(test, e.Negative):
            index = test.index + extent if is_upper else test.index
            if core // unit in (clamped(index, extent), index % extent.number):
                needed = {(e.negative(index), False), (e.negative(index - extent), True)}
                needed -= {(e.const(holds, test.dtype), holds) for holds in (False, True)}
                if needed <= tests:
                    yield index, extent, unit, needed


def _tests(guard: e.Expr, holds: bool) -> Iterator[Test]:
    """Those that must all come out so."""
    match guard:
        case e.Apply(_, Op.NOT, (inner,)):
            yield from _tests(inner, not holds)
        case e.Apply(_, op, operands) if op is (Op.AND if holds else Op.OR):
            yield from (test for each in operands for test in _tests(each, holds))
        case _:
            yield guard, holds
