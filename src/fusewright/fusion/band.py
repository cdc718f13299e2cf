"""The keys that attention's masks leave to a query, as far as tests on indices tell."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index, Quotient
from fusewright.core.scalar import Op
from fusewright.core.strides import is_below
from fusewright.fusion import expr as e
from fusewright.fusion.held import held_in
from fusewright.fusion.masks import normal_masks
from fusewright.fusion.normal import uncast
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.sums import unwidened
from fusewright.graph.stretches import BOOLEAN_FILL

LOWEST_FILL = -6e4  # a mask that fills in more than this is not worth watching
_MARGIN = 512  # a row max this many times nearer to zero than a mask leaves it no weight


@dataclass(frozen=True)
class Edge:
    """The key `base + slope * row`. The base may depend on the batch, and on data.

    A finite mask only loses to a higher score. So its edge holds for a row whose greatest score
    within the band passes `least_max`, which only the kernel can tell. Or else it holds for all
    but the `exempt` rows, from one to another, which the mask may hide whole.
    """

    base: Index
    slope: int
    least_max: float = -math.inf
    exempt: tuple[Index, Index] | None = None


@dataclass(frozen=True)
class Band:
    """A key before any of `firsts`, or after any of `lasts`, has no weight."""

    firsts: tuple[Edge, ...] = ()
    lasts: tuple[Edge, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.firsts or self.lasts)

    @property
    def follows_data(self) -> bool:
        """Whether the last key is looked up, as a cache's length is."""
        return bool(e.lookups(*(e.index_value(edge.base) for edge in self.lasts)))

    @property
    def least_max(self) -> float | None:
        """A row with no greater score in this band must visit all of `certain`."""
        most = max((edge.least_max for edge in self.lasts), default=-math.inf)
        return None if most == -math.inf else most

    @property
    def certain(self) -> Band:
        """The band that holds whatever the scores are."""
        return Band(self.firsts, tuple(x for x in self.lasts if x.least_max == -math.inf))

    def most_keys(self, rows: int, keys: int) -> int:
        """At most how many keys so many neighbouring rows see between them."""
        widths = (
            (last.base - first.base).bounds[1] + 1 + last.slope * (rows - 1)
            for first, last in itertools.product(self.firsts, self.lasts)
            if first.slope == last.slope and not (first.exempt or last.exempt)
        )
        return max(1, min([keys, *widths]))


def hardened(score: e.Expr, row: Axis, key: Axis) -> e.Expr:
    """With minus infinity for the lowest number, if every row has a key that outweighs that."""
    floor = max((n for n in _numbers(score) if n <= LOWEST_FILL), default=-math.inf)
    if floor == -math.inf or _has_loads(score) or not _cannot_lift(score, floor):
        return score

    @functools.cache
    def hard(part: e.Expr) -> e.Expr:
        match part:
            case e.Const(dtype) if part.number <= floor:
                return e.const(-math.inf, dtype)
            case e.Apply(dtype, Op.ADD | Op.SELECT | Op.CAST as op, parts) if dtype.is_float:
                parts = tuple(hard(x) if x.dtype.is_float else x for x in parts)
                return e.apply(op, *parts, dtype=dtype)
        return part

    def decided(node: e.Expr) -> e.Expr:
        return e.negative(_without_quotients(node.index)) if isinstance(node, e.Negative) else node

    for own in (row.index, row.index + key.extent - row.extent, Index.of(0)):
        if is_below(own, key.extent):
            left = rewrite(e.substitute(score, {key: own}), decided)
            if min(_numbers(left), default=0) > floor / _MARGIN:
                return hard(score)
    return score


def find_band(score: e.Expr, row: Axis, key: Axis) -> Band:
    """For a score whose masks are in their normal form."""
    for node in e.walk(score):
        if exempt := _range_of_rows(node, row, key):
            others = rewrite(score, replaced={node: e.const(False, DType.BOOL)})
            if band := _band(others, row, key).certain:
                sides = band.firsts, band.lasts
                return Band(*(tuple(replace(x, exempt=exempt) for x in side) for side in sides))
    return _band(score, row, key)


def _range_of_rows(test: e.Expr, row: Axis, key: Axis) -> tuple[Index, Index] | None:
    """The first and the last row that pass a test, if data gives them."""
    match test:
        case e.Apply(_, Op.AND, (e.Negative(_, before), e.Negative(_, after))) if e.lookups(test):
            first, last = before + row.index + 1, row.index - after - 1
            return (first, last) if (first.free | last.free).isdisjoint((row, key)) else None
    return None


def _band(score: e.Expr, row: Axis, key: Axis) -> Band:
    firsts, lasts = [], []
    for test in (node for node in e.walk(score) if isinstance(node, e.Negative)):
        for sign, outcome in itertools.product((1, -1), (True, False)):
            # The test turns where the key passes this.
            turn = key.index - test.index * sign
            known: dict[e.Expr, e.Expr] = {test: e.const(outcome, DType.BOOL)}
            if key in turn.free:
                continue
            if not (floor := _masked(normal_masks(rewrite(score, replaced=known), row, key))):
                continue
            base, slope, (least, most) = _along(turn, row)
            if (sign == 1) != outcome:
                lasts.append(Edge(base + most - (sign == 1), slope, floor / _MARGIN))
            elif floor == -math.inf:
                firsts.append(Edge(base + least + (sign == -1), slope))
    return Band(tuple(firsts), tuple(lasts))


def _along(turn: Index, row: Axis) -> tuple[Index, int, tuple[int, int]]:
    """The base and slope of a line that is near `turn`, and the range of `turn` less that line."""
    base, by_row = _without_quotients(turn).separate(row)
    slope = int(dict(by_row.terms).get(row) == 1)
    if not slope:
        base, by_row = turn.separate(row)
    return base, slope, (by_row - row.index * slope).bounds


def _without_quotients(index: Index) -> Index:
    """`n * (x // n)` as `x - x % n`, whose bounds say how near to `x` it stays."""
    for atom, factor in index.terms:
        if isinstance(atom, Quotient) and not atom.is_strided and not factor % atom.divisor:
            whole = atom.dividend - atom.dividend % atom.divisor
            index = index - atom.index * factor + whole * (factor // atom.divisor)
    return index


def has_fill(value: e.Expr) -> bool:
    """Whether it has a number that is low enough to hide a key."""
    return any(number <= LOWEST_FILL for number in _numbers(value))


def _has_loads(score: e.Expr) -> bool:
    return set(e.tensors(score)) != {dot.tensor for dot in held_in(score)}


def _numbers(score: e.Expr) -> list[float]:
    return [n.number for n in e.walk(score) if isinstance(n, e.Const) and n.dtype.is_float]


def _masked(score: e.Expr) -> float | None:
    """The constant that sinks a score, if one does."""
    match unwidened(uncast(score)):
        case e.Const() as constant if constant.number <= LOWEST_FILL:
            return constant.number
        case e.Apply(_, Op.ADD, (a, b)):
            for mask, rest in ((a, b), (b, a)):
                floor = _masked(mask)
                if floor == -math.inf or (floor and _cannot_lift(_unmasked(rest), floor)):
                    return floor
        case e.Apply(_, Op.MUL | Op.DIV, (a, e.Const() as scale)) if 0 < scale.number < math.inf:
            return -math.inf if _masked(a) == -math.inf else None
        case e.Apply(_, Op.SELECT, (_, a, b)) | e.Apply(_, Op.MAX, (a, b)):
            one, other = _masked(a), _masked(b)
            return max(one, other) if one and other else None
    return None


def _unmasked(score: e.Expr) -> e.Expr:
    """A sum without the terms that only ever lower it, such as a second mask."""
    match uncast(score):
        case e.Apply(_, Op.SELECT, (_, e.Const() as a, e.Const() as b)):
            return a if a.number >= b.number else b
        case e.Apply(_, Op.ADD, parts):
            return e.apply(Op.ADD, *(e.cast(_unmasked(each), DType.F32) for each in parts))
    return score


def _cannot_lift(score: e.Expr, mask: float) -> bool:
    """Whether a score is made from dots alone, which would have to overflow to undo a mask."""
    if mask == BOOLEAN_FILL:
        return True
    if _has_loads(score):
        return False
    if any(number > -mask / _MARGIN for number in _numbers(score)):
        return False
    return all(outweighs(mask, each.dtype) for each in e.tensors(score))


def outweighs(fill: float, dtype: DType) -> bool:
    """Whether a mask that adds this hides any score of a type."""
    return fill == BOOLEAN_FILL or (dtype.is_float and fill <= -0.99 * dtype.largest_finite)
