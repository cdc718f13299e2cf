"""Gives a band to a mask that only data can tell, such as padding or the texts of a packed batch.

The mask is measured once for all heads and layers: how far its visible keys lie from the first key,
or from their query. Tests against those measures change no weight, but are on indices.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.fusion.fills import Mask, conjuncts, hard_masks, sole_mask, zero_biases
from fusewright.fusion.positions import expression_of
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.graph.stretches import Stretch, find_stretches

_FEWEST_KEYS = 256  # two tiles
_TILE_ROWS = 64  # fewer queries take as long
_LEAST_SCORES = 128  # times a launch's cost, so that a mask that hides nothing loses little
_LEAST_REUSE = 32  # scores for each element of the mask


class _Measured(NamedTuple):
    """Each has the mask's shape."""

    inside: Proxy  # a test on indices, which every visible key passes
    ends: tuple[Proxy, ...]  # the first and the last visible key, if all rows have the same


def measure_masks(graph: g.Graph, launch_cost: int) -> g.Graph:
    order = g.in_order(graph.roots)
    if not any(isinstance(node, g.Reduce) and node.op is Op.MAX for node in order):
        return graph
    found = find_stretches(order, g.users_among(order), set(graph.outputs.values()))
    stretches = [each for each in found if each.folds]
    zeros = {bias for each in stretches for bias in zero_biases(each)}
    hard, soft, finite = Counter[Mask](), Counter[Mask](), {}
    is_causal = functools.cache(_is_causal)
    for stretch in stretches:
        if scores := _scores(stretch):
            wholes = (each for each in hard_masks(stretch) if not is_causal(each))
            hard.update({part: scores for each in wholes for part, _ in conjuncts(each)})
            if (sole := sole_mask(stretch)) and not is_causal(sole.mask):
                soft[sole.mask] += scores
                finite[sole.scores] = sole
    least = _LEAST_SCORES * launch_cost
    masks = {mask.node: mask for mask in sorted(hard, key=lambda x: x.shows) if hard[mask] >= least}
    finite = {node: sole for node, sole in finite.items() if soft[sole.mask] >= least}
    if not (zeros or masks or finite):
        return graph

    made: dict[g.Node, g.Node] = {}
    worth_visiting = functools.cache(_worth_visiting)
    for node in order:
        plain = result = Proxy(g.with_operands(node, [made[each] for each in node.operands]))
        with b.originating_in(node.origin):
            if node in zeros:
                result = b.full(node.shape, 0, node.dtype)
            elif node in masks:
                shows = masks[node].shows
                if measured := _measured(Mask(plain.node, shows), hard[masks[node]]):
                    result = plain & measured.inside if shows else plain | ~measured.inside
            elif node in finite:
                _, mask, views = finite[node]
                worth = worth_visiting(Mask(made[mask.node], mask.shows), soft[mask])
                if worth is not None:
                    result = b.where(_viewed(worth, views), plain, -math.inf)
        made[node] = result.node
    return graph.rebuilt(made)


def _scores(stretch: Stretch) -> int:
    """As their time goes; none if they are too few to skip any."""
    *heads, rows, keys = max([1, *map(likely, fold.source.extents)] for fold in stretch.folds)
    return math.prod(heads) * max(rows, _TILE_ROWS) * keys if keys >= _FEWEST_KEYS else 0


def _is_causal(mask: Mask) -> bool:
    """Whether positions hide later keys alone, and data only pads.

    Its band leaves little more to skip, and looking up more edges was a quarter slower on an H100.
    """
    if mask.node.rank < 2 or (value := expression_of(mask.node)) is None:
        return False
    *_, row, key = mask.node.axes
    loads = _loads(value)
    if row not in value.free or any(row in each.free for each in loads):
        return False
    corner = e.substitute(value, {row: row.extent - 1, key: 0})
    return not isinstance(corner, e.Const) and not any(
        isinstance(each, e.Negative | e.IndexValue) for each in e.walk(corner)
    )


def _measured(mask: Mask, scores: int) -> _Measured | None:
    """None unless data tells its keys apart, and it is small beside the scores that it masks."""
    if mask.node.rank < 2 or (value := expression_of(mask.node)) is None:
        return None
    *_, row, key = mask.node.axes
    loads, visible = _loads(value), _compact(mask.visible, value)
    if not any(key in each.free for each in loads) or likely(visible.size) * _LEAST_REUSE > scores:
        return None
    is_sloped = any(row in each.free for each in loads)

    def distances(shape: Sequence[int]) -> Proxy:
        *_, rows, keys = b.indices_of(shape)
        return b.iota(shape, keys + (row.extent - 1 - rows if is_sloped else Index.of(0)))

    farthest = key.size + (row.size - 1 if is_sloped else 0) - 1
    first, last = _hull(visible, distances(visible.shape), farthest, 0, (-1, -2))
    every = distances(mask.node.shape)
    ends = () if is_sloped else tuple(b.broadcast_to(x, every.shape) for x in (first, last))
    return _Measured((every >= first) & (every <= last), ends)


def _worth_visiting(mask: Mask, scores: int) -> Proxy | None:
    """The keys that a finite mask may leave some weight: all, in a row that it hides whole."""
    if mask.node.rank < 2 or (value := expression_of(mask.node)) is None:
        return None
    shape, (*_, row, key) = mask.node.shape, mask.node.axes
    if row not in value.free:
        if not (key in value.free and _loads(value)):
            return None
        visible, keys = _compact(mask.visible, value), b.positions(shape, -1)
        is_seen = visible | ~b.reduce(Op.MAX, visible, -1, keep=True)
        first, last = _hull(is_seen, b.positions(visible.shape, -1), key.size - 1, 0, (-1,))
        return (keys >= first) & (keys <= last)

    inside, ends, is_measured = b.full(shape, True, DType.BOOL), list[Proxy](), False
    for part, views in conjuncts(mask):
        if measured := _measured(part, scores):
            inside &= _viewed(measured.inside, views)
            ends += (_viewed(each, views) for each in measured.ends)
            is_measured = True
        elif (own := expression_of(part.node)) and not _loads(own):
            inside &= _viewed(part.visible, views)
    if not is_measured or likely(row.extent) < _TILE_ROWS:
        return None
    first, last = _hull(*_keyless_rows(mask, value, ends), row.size, -1, (-2,))
    rows = b.positions(shape, -2)
    return inside | ((rows >= first) & (rows <= last))


def _keyless_rows(mask: Mask, value: e.Expr, ends: Sequence[Proxy]) -> tuple[Proxy, Proxy]:
    """Those that see neither their own key nor one of `ends`; and each row's number."""
    *_, row, key = mask.node.axes
    shape = (*_compact(mask.visible, value).shape[:-1], 1)
    *batch, rows, _ = at = b.indices_of(shape)
    own = clamped(rows + key.extent - row.extent, key.extent)
    keys: list[Index | Proxy] = [own, *(b.read(each, shape, at) for each in ends)]
    seen = (b.read(mask.visible, shape, [*batch, rows, each]) for each in keys)
    return ~functools.reduce(lambda x, y: x | y, seen), b.iota(shape, rows)


def _hull(
    chosen: Proxy, numbers: Proxy, most: int, least: int, axes: Sequence[int]
) -> tuple[Proxy, Proxy]:
    """The least and the greatest chosen number, which are `most` and `least` if there is none."""

    def extreme(op: Op, otherwise: int) -> Proxy:
        found = b.where(chosen, numbers.cast(DType.I32), otherwise)
        for axis in axes:  # one at a time, so that many blocks share the work
            found = b.reduce(op, found, axis, keep=True)
        return found.cast(DType.I64)

    return extreme(Op.MIN, most), extreme(Op.MAX, least)


def _loads(value: e.Expr) -> list[e.Element]:
    return [each for each in e.walk(value) if isinstance(each, e.Element)]


def _compact(x: Proxy, value: e.Expr) -> Proxy:
    """With extent 1 along the axes that its expression ignores."""
    shape = [axis.size if axis in value.free else 1 for axis in x.node.axes]
    return b.read(x, shape, b.indices_of(shape))


def _viewed(x: Proxy, views: Sequence[g.Read]) -> Proxy:
    return Proxy(g.viewed(x.node, views))
