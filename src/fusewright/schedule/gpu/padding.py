"""Reads zero padding off a load and its guard, so that copies can do the padding themselves."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.core.index import Index, Remainder
from fusewright.core.scalar import Op
from fusewright.core.strides import Clamped, clamped, scaled, terms_of
from fusewright.fusion import expr as e

Edge = tuple[Index, Index, int]  # a coordinate, the extent that it must stay within, its stride


def padding_of(offset: Index, guard: e.Expr | None) -> tuple[Index, list[Edge]] | None:
    """The offset with its coordinates no longer wrapped, if the guard tests just their edges."""
    tests = set(_tests(guard, True)) if guard else set()
    edges, used = list[Edge](), set[tuple[e.Expr, bool]]()
    for core, stride in terms_of(offset):
        atom = core.terms[0][0] if core.terms else None
        if not isinstance(atom, Remainder | Clamped):
            continue
        extent = atom.parts[1] if isinstance(atom, Clamped) else Index.of(atom.divisor)
        for test, is_upper in sorted(tests, key=lambda each: each[0].digest):
            if not isinstance(test, e.Negative):
                return None
            index = test.index + extent if is_upper else test.index
            needed = {(e.negative(index), False), (e.negative(index - extent), True)}
            needed -= {(e.const(holds, test.dtype), holds) for holds in (False, True)}
            if needed <= tests and core in (clamped(index, extent), index % extent.number):
                offset += scaled(index - core, stride)
                edges.append((index, extent, stride.extent.number))
                used |= needed
                break
    return (offset, edges) if used == tests else None


def _tests(guard: e.Expr, holds: bool) -> Iterator[tuple[e.Expr, bool]]:
    """Those that must all come out so."""
    match guard:
        case e.Apply(_, Op.NOT, (inner,)):
            yield from _tests(inner, not holds)
        case e.Apply(_, op, operands) if op is (Op.AND if holds else Op.OR):
            yield from (test for each in operands for test in _tests(each, holds))
        case _:
            yield guard, holds
