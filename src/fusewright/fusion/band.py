"""The keys that attention's masks leave to a query, as far as tests on indices tell."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index, Quotient
from fusewright.core.scalar import Op
from fusewright.core.strides import is_below, span
from fusewright.fusion import expr as e
from fusewright.fusion.held import held_in
from fusewright.fusion.normal import uncast
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.sums import unwidened

_LOWEST_FILL = -6e4  # a mask that fills in more than this is not worth watching
_MARGIN = 512  # a row max this many times nearer to zero than a mask leaves it no weight


@dataclass(frozen=True)
class Edge:
    """The key `base + slope * row`. The base may depend on the batch, and on data.

    A finite mask only loses to a higher score. So its edge holds for a row whose greatest score
    within the band passes `least_max`, which only the kernel can tell.
    """

    base: Index
    slope: int
    least_max: float = -math.inf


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
            if first.slope == last.slope
        )
        return max(1, min([keys, *widths]))


def find_band(score: e.Expr, row: Axis, key: Axis) -> Band:
    """For a score whose masks are in their normal form."""
    firsts, lasts = [], []
    tests = {node: found for node in e.walk(score) if (found := _tested(node, row, key))}
    has_key = functools.cache(lambda floor: _has_key(score, floor, row, key))
    for test, index in tests.items():
        for sign, outcome in itertools.product((1, -1), (True, False)):
            # The test turns where the key passes this.
            turn = key.index - index * sign
            known: dict[e.Expr, e.Expr] = {test: e.const(outcome, DType.BOOL)}
            if key in turn.free or not (floor := _masked(rewrite(score, replaced=known))):
                continue
            base, slope, (least, most) = _along(turn, row)
            is_certain = floor == -math.inf or has_key(floor)
            if (sign == 1) != outcome:
                least_max = -math.inf if is_certain else floor / _MARGIN
                lasts.append(Edge(base + most - (sign == 1), slope, least_max))
            elif is_certain:
                firsts.append(Edge(base + least + (sign == -1), slope))
    return Band(tuple(firsts), tuple(lasts))


def _tested(test: e.Expr, row: Axis, key: Axis) -> Index | None:
    """An index that is negative where a test holds. It may look up a length or an offset."""
    match test:
        case e.Negative(_, index):
            return index
        case e.Apply(_, Op.LT | Op.LE as op, (a, b)) if a.dtype in (DType.I32, DType.I64):
            (left, on_left), (right, on_right) = _apart(a), _apart(b)
            data = on_left or on_right
            if data is None or (on_left and on_right) or key not in (left - right).free:
                return None
            if not data.free.isdisjoint((row, key)):
                return None
            if on_left:
                rest = right - left + (op is Op.LE)
                return (found := _within(data, rest)) and found - rest
            rest = left - right - (op is Op.LE)
            return (found := _within(data, rest)) and rest - found
    return None


def _apart(value: e.Expr) -> tuple[Index, e.Expr | None]:
    """An integer as the sum of an index and data. Narrower sums stay whole, as they may wrap."""
    if (index := e.as_index(value)) is not None:
        return index, None
    match value:
        case e.Apply(DType.I64, Op.ADD | Op.SUB as op, (a, b)):
            (left, data), (right, other) = _apart(a), _apart(b)
            if other is None:
                return (left + right if op is Op.ADD else left - right), data
            if data is None and op is Op.ADD:
                return left + right, other
    return Index.of(0), value


def _within(data: e.Expr, other: Index) -> Index | None:
    """The data as an index, clamped so little that it compares with `other` as before."""
    low, high = span(other)
    low, high = low - 1, high + 1
    if not (low.is_extent and high.is_extent):
        return None
    least, most = e.index_value(low), e.index_value(high)
    inside = e.apply(Op.MIN, e.apply(Op.MAX, e.cast(data, DType.I64), least), most)
    from_zero = e.apply(Op.SUB, inside, least)
    return e.lookup(from_zero, (high - low + 1).number) + low


def _along(turn: Index, row: Axis) -> tuple[Index, int, tuple[int, int]]:
    """The base and slope of a line that is near `turn`, and the range of `turn` less that line."""
    base, by_row = turn.separate(row)
    match by_row.terms:
        case ((Quotient(dividend, run, is_strided=False), factor),) if factor == run:
            offset, inner = dividend.separate(row)
            if inner is row.index:
                return base + offset, 1, (1 - run, 0)
    return (base, 1, (0, 0)) if by_row is row.index else (base, 0, by_row.bounds)


def _has_key(score: e.Expr, floor: float, row: Axis, key: Axis) -> bool:
    """Whether every row has a key that no mask hides, and which so outweighs all that one does."""
    for own in (row.index, row.index + key.extent - row.extent, Index.of(0)):
        if is_below(own, key.extent) and _cannot_lift(score, floor):
            left = e.substitute(score, {key: own})
            if all(number > floor / _MARGIN for number in _numbers(left)):
                return True
    return False


def _numbers(score: e.Expr) -> list[float]:
    return [n.number for n in e.walk(score) if isinstance(n, e.Const) and n.dtype.is_float]


def _masked(score: e.Expr) -> float | None:
    """The constant that sinks a score, if one does."""
    match unwidened(uncast(score)):
        case e.Const() as constant if constant.number <= _LOWEST_FILL:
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
    dots = held_in(score)
    if set(e.tensors(score)) != {dot.tensor for dot in dots}:
        return False
    if any(number > -mask / _MARGIN for number in _numbers(score)):
        return False
    return all(mask <= -0.99 * dot.dtype.largest_finite for dot in dots)
