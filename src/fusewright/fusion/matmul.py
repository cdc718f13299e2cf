"""Finds a matrix product in a loop nest, by which axes each factor uses.

A convolution is one too: its input is a matrix with an index map.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.cost import FEW_ROWS
from fusewright.fusion.held import held, held_in
from fusewright.fusion.nest import Nest
from fusewright.fusion.normal import Test
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.scales import is_gain, pinned_factors
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.sums import SHORT_LOOP, factors, product, scale_after_padding

_MOST_SIBLINGS = 2
_SHALLOWEST, _MANY_RESULTS = 4, 1 << 18
# A matrix of so many elements is worth tiles for more than this many vectors, or for two if it
# has codes, since a matvec's block has no registers to spare while it widens them.
LARGE_MATRIX, _MOST_VECTORS = 1 << 20, 2


@dataclass(frozen=True)
class Dot:
    """The sum over `depth` of `left * right`, each in the narrowest type that the model gave it."""

    left: e.Expr  # of batch, row and depth
    right: e.Expr  # of batch, column and depth


@dataclass(frozen=True)
class Matmul:
    """`value` is stored at `place`. In it, the nth held tensor is the nth dot.

    Any other loop in the operands or the value is short.
    """

    batch: Axis
    row: Axis
    column: Axis  # holds the output's innermost axis, unless the batch does
    depth: Axis
    dots: tuple[Dot, ...]
    value: e.Expr
    place: Index

    @property
    def transposed(self) -> Matmul:
        dots = tuple(Dot(dot.right, dot.left) for dot in self.dots)
        return replace(self, row=self.column, column=self.row, dots=dots)

    @cached_property
    def is_needed(self) -> e.Expr | None:
        """A test of the batch alone, without which the value needs no dot."""
        selects = (n for n in e.walk(self.value) if isinstance(n, e.Apply) and n.op is Op.SELECT)
        for test in dict.fromkeys(each.operands[0] for each in selects):
            if test.free == {self.batch} and not held_in(test):
                rest = rewrite(self.value, replaced={test: e.const(False, DType.BOOL)})
                if not held_in(rest):
                    return test
        return None


def long_sums(nest: Nest) -> list[e.Fold]:
    return [
        loop
        for loop in nest.loops
        if isinstance(loop, e.Fold) and loop.op is Op.ADD and loop.axis.size > SHORT_LOOP
    ]


def has_codes(total: e.Fold) -> bool:
    """Whether a sum multiplies 16-bit values that it makes from integers, as quantised weights."""
    parts = [each for each in factors(total.body) if total.axis in each.free]
    nodes = e.walk(*parts, enter=lambda node: isinstance(node, e.Apply))
    loads = (node for node in nodes if isinstance(node, e.Element) and node.dtype.is_integer)
    return any(total.axis in each.free for each in loads) and all(
        each.dtype.is_float and each.dtype.bits == 16 for each in parts
    )


def find_sides(
    sums: Sequence[e.Fold], axes: Sequence[Axis], few: int = FEW_ROWS
) -> tuple[list[Axis], list[Axis]] | None:
    """The axes of only one operand and of only the other, if both are more than a few."""
    uses = {f.free for each in sums for f in factors(each.body) if each.axis in f.free}
    best: tuple[list[Axis], list[Axis]] | None = None
    for a, b in itertools.combinations(axes, 2):
        if any({a, b} <= used for used in uses):
            continue
        left, right = ({x for used in uses if axis in used for x in used} for axis in (a, b))
        neither = {x for used in uses if not used <= left and not used <= right for x in used}
        rows = [x for x in axes if x in left - right - neither]
        columns = [x for x in axes if x in right - left - neither]
        if not best or min(size_of(rows), size_of(columns)) > min(map(size_of, best)):
            best = rows, columns
    if best is None:
        return None
    fewer, more = sorted(map(size_of, best))
    others = [axis for axis in axes if axis not in (*best[0], *best[1])]
    count = len(sums) * (size_of(others) if e.lookups(*sums) else 1)  # gathered matrices add up
    is_large = more > few and likely(count * more * sums[0].axis.size) >= LARGE_MATRIX
    if is_large and fewer <= few:
        few = min(few, 1 if has_codes(sums[0]) else _MOST_VECTORS)
    if fewer <= few:
        return None
    return best if axes.index(best[0][-1]) < axes.index(best[1][-1]) else best[::-1]


def split_dot(
    total: e.Fold,
    depth: Axis,
    rows: Sequence[Axis],
    columns: Sequence[Axis],
    moves: Test = is_gain,
) -> tuple[Dot, e.Expr] | None:
    """A sum as a dot, and the factor that moves out of it."""
    body = rewrite(total.at(depth.index), scale_after_padding)
    pinned = pinned_factors(body, lambda part: depth in part.free, moves)

    def stays(part: e.Expr) -> bool:
        return depth in part.free or not pinned.isdisjoint(factors(part))

    def divisible(part: e.Expr) -> bool:
        mixed = not part.free.isdisjoint(rows) and not part.free.isdisjoint(columns)
        return mixed or sum(map(stays, factors(part))) == 1

    parts = factors(body, lambda part: part is body or divisible(part))
    right = [part for part in parts if stays(part) and not part.free.isdisjoint(columns)]
    left = [part for part in parts if stays(part) and part not in right]
    if not all(any(depth in part.free for part in side) for side in (left, right)):
        return None
    if any(not part.free.isdisjoint(rows) for part in right):
        return None
    sides = (
        product(side, side[0].dtype if len({f.dtype for f in side}) == 1 else total.dtype)
        for side in (left, right)
    )
    return Dot(*sides), product([part for part in parts if not stays(part)], total.dtype.wide)


def stand_in(number: int, total: e.Fold, factor: e.Expr, axes: Iterable[Axis]) -> e.Expr:
    """A held dot times its factor. It has the sum's type, which rounds nothing until a store."""
    dot = held(number, total.dtype, axes)
    is_one = isinstance(factor, e.Const) and factor.number == 1
    return dot if is_one else e.Apply(total.dtype, Op.MUL, (factor, dot))


def sibling_sums(nest: Nest) -> list[e.Fold]:
    """The nest's long loops, if they are a few sums of one length for each result."""
    sums = long_sums(nest)
    long = [n for n in e.walk(nest.value) if isinstance(n, e.Loop) and n.axis.size > SHORT_LOOP]
    alike = all(each.free == set(nest.axes) and each.axis == sums[0].axis for each in sums)
    return sums if alike and len(sums) == len(long) <= _MOST_SIBLINGS else []


def _shallow_sums(nest: Nest) -> list[e.Fold]:
    """A short sum is still worth tiles, if it has very many results."""
    match [node for node in e.walk(nest.value) if isinstance(node, e.Loop)]:
        case [e.Fold(dtype, axis, op=Op.ADD) as total] if dtype.is_float:
            is_whole = total.free == set(nest.axes) and axis.size >= _SHALLOWEST
            return [total] if is_whole and likely(nest.size) >= _MANY_RESULTS else []
    return []


def find_matmul(nest: Nest) -> Matmul | None:
    sums = sibling_sums(nest) or _shallow_sums(nest)
    sides = find_sides(sums, nest.axes) if sums else None
    return matmul_over(nest, sums, *sides) if sides else None


def matmul_over(
    nest: Nest, sums: Sequence[e.Fold], rows: Sequence[Axis], columns: Sequence[Axis]
) -> Matmul | None:
    groups = [axis for axis in nest.axes if axis not in (*rows, *columns)], rows, columns
    batch, row, column = map(Axis.of, ("batch", "row", "column"), map(size_of, groups))
    point = point_at(batch.index, groups[0]) | point_at(row.index, rows)
    point |= point_at(column.index, columns)
    depth = Axis.of("depth", sums[0].axis.extent)
    dots: list[Dot] = []
    stand_ins: dict[e.Expr, e.Expr] = {}
    for number, total in enumerate(sums):
        if not (found := split_dot(total, depth, rows, columns)):
            return None
        dot, factor = found
        dots.append(Dot(e.substitute(dot.left, point), e.substitute(dot.right, point)))
        stand_ins[total] = stand_in(number, total, factor, nest.axes)
    value = e.substitute(rewrite(nest.value, replaced=stand_ins), point)
    place = position_of(nest.axes).substitute(point)
    return Matmul(batch, row, column, depth, tuple(dots), value, place)
