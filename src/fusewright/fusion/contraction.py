"""A sum of products is a contraction, found by which axes each factor uses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.normal import Test
from fusewright.fusion.scales import pinned_factors
from fusewright.fusion.splitting import periods
from fusewright.fusion.sums import SHORT_LOOP, factors


@dataclass(frozen=True)
class Term:
    """One sum: `outer * matrix * vector`, over slices and columns."""

    reduce: e.Expr
    matrix: tuple[e.Expr, ...]  # the factors that vary along rows and columns
    vector: e.Expr  # the factor that varies along columns but not along rows
    outer: tuple[e.Expr, ...]  # factors that do not vary along columns


@dataclass(frozen=True)
class Contraction:
    """Sibling sums of matrices times vectors.

    The summed axis is split into slices and columns, such that looked-up indices, which choose a
    matrix, are the same all along a slice.
    """

    rows: tuple[Axis, ...]  # output axes that only the matrices use
    vectors: tuple[Axis, ...]  # output axes that the matrices do not use
    batch: tuple[Axis, ...]  # the other output axes
    slice: Axis
    column: Axis
    terms: tuple[Term, ...]

    @property
    def is_constant(self) -> bool:
        return all(is_constant(factor) for term in self.terms for factor in term.matrix)


def find_contraction(nest: Nest) -> Contraction | None:
    sums = [
        loop
        for loop in nest.loops
        if isinstance(loop, e.Fold) and loop.op is Op.ADD and loop.axis.size > SHORT_LOOP
    ]
    sums = [each for each in sums if each.free == set(nest.rows)]
    if len({each.axis for each in sums}) != 1:
        return None
    summed = sums[0].axis
    looked_up = [each.value for each in e.lookups(*sums) if summed in each.free]
    width = min(periods(summed, e.indices(*looked_up)), default=summed.size)
    slice_, column = Axis.of("slice", summed.size // width), Axis.of("column", width)
    bodies = [each.at(slice_.index * width + column.index) for each in sums]

    along = [f for body in bodies for f in factors(body) if column in f.free]
    is_matrix = _matrix_test(along, nest.rows)
    choices = e.lookups(*filter(is_matrix, along))
    if any(column in choice.free for choice in choices):
        return None
    others = {axis for f in along if not is_matrix(f) for axis in f.free}
    others |= {axis for choice in choices for axis in choice.free}
    rows = tuple(axis for axis in nest.rows if axis not in others)

    def varies_by_row(part: e.Expr) -> bool:
        return not part.free.isdisjoint(rows)

    terms = []
    for reduce, body in zip(sums, bodies, strict=True):
        pinned = pinned_factors(body, lambda part: column in part.free)

        def divisible(part: e.Expr, pinned: set[e.Expr] = pinned) -> bool:
            is_whole = is_matrix(part) and not pinned.isdisjoint(factors(part))
            return varies_by_row(part) and column in part.free and not is_whole

        parts = factors(body, divisible)
        matrix = tuple(f for f in parts if column in f.free and varies_by_row(f))
        vector = [f for f in parts if column in f.free and f not in matrix]
        outer = tuple(f for f in parts if column not in f.free)
        if not matrix or len(vector) != 1 or any(pinned & {*factors(f)} for f in outer):
            return None
        terms.append(Term(reduce, matrix, vector[0], outer))
    used = {axis for term in terms for factor in term.matrix for axis in factor.free}
    vectors = tuple(axis for axis in nest.rows if axis not in used and axis not in rows)
    batch = tuple(axis for axis in nest.rows if axis not in (*rows, *vectors))
    return Contraction(rows, vectors, batch, slice_, column, tuple(terms))


def _matrix_test(factors: Sequence[e.Expr], axes: Sequence[Axis]) -> Test:
    """The matrix is the constants, or else what has the longest axis that some factor lacks."""
    if any(is_constant(each) and not each.free.isdisjoint(axes) for each in factors):
        return is_constant
    choosing = {axis for choice in e.lookups(*factors) for axis in choice.free}
    rows = (a for a in axes if a not in choosing and any(a not in each.free for each in factors))
    longest = max(rows, key=lambda axis: axis.size, default=None)
    return lambda part: (
        longest in part.free and not any(isinstance(n, e.Loop) for n in _leaves(part))
    )


def _leaves(value: e.Expr) -> Iterator[e.Expr]:
    """It does not look into indices."""
    return e.walk(value, enter=lambda node: isinstance(node, e.Apply))


def is_constant(value: e.Expr) -> bool:
    """Whether a value is known at load time, for each value of the indices that it looks up."""
    return not any(
        isinstance(node, e.Loop) or (isinstance(node, e.Element) and not node.tensor.is_constant)
        for node in _leaves(value)
    )
