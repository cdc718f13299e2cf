"""Finds a matrix product that may have few rows, and then a norm fused into it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.extents import divides, is_dynamic
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import Contraction, find_contraction, is_constant
from fusewright.fusion.cost import FEW_ROWS
from fusewright.fusion.held import held, held_in
from fusewright.fusion.matmul import Dot, Matmul, find_sides, long_sums, matmul_over, sibling_sums
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.sums import SHORT_LOOP, product

_ALIGNED = 16  # elements, which the widest vector holds
_MOST_DOTS = 4
_SHALLOWEST, _NARROWEST, _FEWEST_RESULTS = 3, 8, 1 << 12  # of a short product


@dataclass(frozen=True)
class Statistic:
    """A long sum with few results, as a tensor over `axes` in the block's own memory."""

    loop: e.Fold
    axes: tuple[Axis, ...]
    is_constant = False

    @property
    def dtype(self) -> DType:
        return self.loop.dtype

    @property
    def size(self) -> int:
        return size_of(self.axes)


@dataclass(frozen=True)
class ThinMatmul:
    matmul: Matmul
    dtype: DType  # of its sums
    statistics: tuple[Statistic, ...]  # which each block works out first


def find_thin_matmul(nest: Nest) -> ThinMatmul | None:
    partial = [each for each in long_sums(nest) if each.free != set(nest.axes)]
    axes = tuple(axis for axis in nest.axes if any(axis in each.free for each in partial))
    if size_of(axes) > FEW_ROWS:
        return None
    statistics = tuple(Statistic(each, axes) for each in partial)
    stand_ins: dict[e.Expr, e.Expr] = {
        each.loop: e.load(each, position_of(axes)) for each in statistics
    }
    matmul = _matmul(nest.holding(rewrite(nest.value, replaced=stand_ins)))
    types = {load.dtype.wide for load in held_in(matmul.value)} if matmul else set()
    return ThinMatmul(matmul, types.pop(), statistics) if matmul and len(types) == 1 else None


@dataclass(frozen=True)
class RowDots:
    """Dots of matrices' rows with vectors, over slices and columns. `value` is stored at `place`.

    In it, the nth held tensor is the nth dot. Results along `echo` use the same dots, as the two
    of a rotary pair do.
    """

    batch: Axis
    vector: Axis
    row: Axis
    echo: Axis
    slice: Axis
    column: Axis
    dots: tuple[Dot, ...]  # a vector on the left, and a matrix on the right
    sums: tuple[e.Expr, ...]  # the same, as the nest has them
    value: e.Expr
    place: Index

    @property
    def dtype(self) -> DType:
        """Of its sums."""
        return self.sums[0].dtype.wide


def find_row_dots(nest: Nest, found: Contraction) -> RowDots | None:
    groups = found.batch, found.vectors, found.rows, nest.columns
    sums, rows = [term.reduce for term in found.terms], set(found.rows)
    if is_dynamic(*map(size_of, groups), found.slice.size, found.column.size):
        return None
    dtype, *others = {each.dtype.wide for each in sums}
    if len(sums) > _MOST_DOTS or others or dtype not in (DType.F32, DType.I32):
        return None
    loops = (n for n in e.walk(nest.value) if isinstance(n, e.Loop) and n not in sums)
    if any(each.axis.size > SHORT_LOOP and each.free & rows for each in loops):
        return None
    axes = [*map(Axis.of, ("batch", "vector", "row", "echo"), map(size_of, groups))]
    point: dict[Axis, Index] = {}
    for axis, group in zip(axes, groups, strict=True):
        point |= point_at(axis.index, group)

    def side(parts: Iterable[e.Expr]) -> e.Expr:
        return e.substitute(product([*parts], dtype), point)

    dots = tuple(
        Dot(
            side([term.vector, *(each for each in term.outer if not each.free & rows)]),
            side([*term.matrix, *(each for each in term.outer if each.free & rows)]),
        )
        for term in found.terms
    )
    if any(axes[1] in dot.right.free or axes[2] in dot.left.free for dot in dots):
        return None
    stand_ins: dict[e.Expr, e.Expr] = {x: held(n, x.dtype, nest.axes) for n, x in enumerate(sums)}
    value, *placed = (
        e.substitute(each, point) for each in (rewrite(nest.value, replaced=stand_ins), *sums)
    )
    batch, vector, row, echo = axes
    place = position_of(nest.axes).substitute(point)
    every = batch, vector, row, echo, found.slice, found.column
    return RowDots(*every, dots, tuple(placed), value, place)


def _short_product(nest: Nest) -> list[e.Fold]:
    """The only loop, if it is a short sum whose results fill tiles, as with few channels."""
    match [node for node in e.walk(nest.value) if isinstance(node, e.Loop)]:
        case [e.Fold(op=Op.ADD) as total] if total.free == set(nest.axes):
            sides = total.axis.size >= _SHALLOWEST and find_sides(
                [total], nest.axes, _NARROWEST - 1
            )
            return [total] if sides and nest.size >= _FEWEST_RESULTS else []
    return []


def _matmul(nest: Nest) -> Matmul | None:
    if not (sums := sibling_sums(nest) or _short_product(nest)):
        return None
    if sides := find_sides(sums, nest.axes, few=1):
        rows, columns = sides
        if max(size_of(rows), size_of(columns)) <= FEW_ROWS:
            return None
        whole = matmul_over(nest, sums, rows, columns)
        # Vectors must not straddle a jump in the output, so the images of a batch stay apart.
        inner = [*itertools.takewhile(columns.__contains__, reversed(nest.axes))][::-1]
        if not whole or inner == columns or size_of(inner) <= FEW_ROWS:
            return whole
        if divides(_ALIGNED, size_of(inner)) and is_constant(whole.dots[0].right):
            return whole
        return matmul_over(nest, sums, rows, inner)
    matvec = find_contraction(nest)
    if not (matvec and matvec.is_constant and size_of(matvec.rows) > FEW_ROWS):
        return None
    return matmul_over(nest, sums, [], matvec.rows) if matvec.rows[-1] is nest.axes[-1] else None
