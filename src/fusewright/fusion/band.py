"""The keys that attention's masks leave to a query, as far as tests on indices tell."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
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
    firsts, lasts = [], []
    tests = [node for node in e.walk(score) if isinstance(node, e.Negative)]
    for test in tests:
        for sign, outcome in itertools.product((1, -1), (True, False)):
            # The test turns where the key passes this.
            turn = key.index - test.index * sign
            known: dict[e.Expr, e.Expr] = {test: e.const(outcome, DType.BOOL)}
            if key in turn.free or not (floor := _masked(rewrite(score, replaced=known))):
                continue
            base, by_row = turn.separate(row)
            slope = int(by_row is row.index)
            least, most = (0, 0) if slope else by_row.bounds
            if (sign == 1) != outcome:
                # If nothing else masks, and every row has a key, no row max can be that low.
                has_key = len(tests) == 1 and turn.bounds[0] >= (sign == 1)
                least_max = -math.inf if has_key and _cannot_lift(score, floor) else floor / _MARGIN
                lasts.append(Edge(base + most - (sign == 1), slope, least_max))
            elif floor == -math.inf:
                firsts.append(Edge(base + least + (sign == -1), slope))
    return Band(tuple(firsts), tuple(lasts))


def _masked(score: e.Expr) -> float | None:
    """The constant that sinks a score, if one does."""
    match unwidened(uncast(score)):
        case e.Const() as constant if constant.number <= _LOWEST_FILL:
            return constant.number
        case e.Apply(_, Op.ADD, (a, b)):
            for mask, rest in ((a, b), (b, a)):
                floor = _masked(mask)
                if floor == -math.inf or (floor and _cannot_lift(rest, floor)):
                    return floor
        case e.Apply(_, Op.MUL | Op.DIV, (a, e.Const() as scale)) if 0 < scale.number < math.inf:
            return -math.inf if _masked(a) == -math.inf else None
        case e.Apply(_, Op.SELECT, (_, a, b)):
            floors = [floor for floor in (_masked(a), _masked(b)) if floor == -math.inf]
            return floors[0] if len(floors) == 2 else None
    return None


def _cannot_lift(score: e.Expr, mask: float) -> bool:
    """Whether a score is made from dots alone, which would have to overflow to undo a mask."""
    dots = held_in(score)
    if set(e.tensors(score)) != {dot.tensor for dot in dots}:
        return False
    return all(mask <= -0.99 * dot.dtype.largest_finite for dot in dots)
