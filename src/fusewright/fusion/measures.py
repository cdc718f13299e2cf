"""Gives a band to a mask that only data can tell, such as padding or the texts of a packed batch.

The mask is measured once for all heads and layers: how far its visible keys lie from the first key,
or from their query. Tests against those measures change none of its values, but are on indices.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.band import LOWEST_FILL
from fusewright.fusion.positions import expression_of
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.stretches import Stretch, find_stretches

_FEWEST_KEYS = 256  # two tiles
_TILE_ROWS = 64  # fewer queries take as long
_LEAST_SCORES = 128  # times a launch's cost, so that a mask that hides nothing loses little
_LEAST_REUSE = 64  # scores for each element of the mask


class _Mask(NamedTuple):
    node: g.Node  # of bool, whose last axes are the queries and the keys
    shows: bool  # the value that it has for a visible key
    is_finite: bool


def measure_masks(graph: g.Graph, launch_cost: int) -> g.Graph:
    order, scores = g.in_order(graph.roots), Counter[_Mask]()
    if not any(isinstance(node, g.Reduce) and node.op is Op.MAX for node in order):
        return graph
    stretches = find_stretches(order, g.users_among(order), set(graph.outputs.values()))
    biases = {each for stretch in stretches if stretch.folds for each in _constants(stretch)}
    numbers = set(filter(_is_one_number, biases))
    for stretch in stretches:
        shapes = ([1, *map(likely, fold.source.extents)] for fold in stretch.folds)
        *heads, rows, keys = max(shapes, default=[1, 1])
        for mask in _masks(stretch) if keys >= _FEWEST_KEYS else ():
            scores[mask] += math.prod(heads) * max(rows, _TILE_ROWS) * keys
    worthy = (mask for mask, count in scores.items() if count >= _LEAST_SCORES * launch_cost)
    masks = {mask.node: mask for mask in sorted(worthy, key=lambda mask: mask[1:])}
    made: dict[g.Node, g.Node] = {}
    for node in order if masks or numbers else ():
        made[node] = g.with_operands(node, [made[each] for each in node.operands])
        with b.originating_in(node.origin):
            if isinstance(node, g.Constant) and node in numbers:
                made[node] = b.full(node.shape, node.value.flat[0], node.dtype).node
            elif mask := masks.get(node):
                made[node] = _measured(mask._replace(node=made[node]), scores[mask])
    return graph.rebuilt(made) if made else graph


def _constants(stretch: Stretch) -> Iterator[g.Constant]:
    operands = (each for node in (*stretch.nodes, *stretch.sides()) for each in node.operands)
    return (each for each in operands if isinstance(each, g.Constant) and each.value.size > 1)


def _is_one_number(bias: g.Constant) -> bool:
    """An exporter folds a mask that hides nothing into zeros."""
    return bias.dtype.is_float and bool((bias.value == bias.value.flat[0]).all())


def _fill(node: g.Node) -> tuple[bool, float] | None:
    """For a choice that hides keys: the test's value where it does not, and what it fills in."""
    if isinstance(node, g.Map) and node.op is Op.SELECT and node.dtype.is_float:
        for shows, side in zip((False, True), map(g.underlying, node.arguments[1:]), strict=True):
            if isinstance(side, g.Constant) and side.value.size == 1 and side.dtype.is_float:
                fill = float(side.value.flat[0])
                if fill <= LOWEST_FILL:
                    return shows, fill
    return None


def _masks(stretch: Stretch) -> Iterator[_Mask]:
    """The tests that a key must all pass, without the views that each layer has for itself."""
    choices = ((each, _fill(each)) for each in (*stretch.nodes, *stretch.sides()))
    pending = [
        _Mask(choice.operands[0], fill[0], math.isfinite(fill[1]))
        for choice, fill in choices
        if fill and choice.extents[-1:] == stretch.pv.source.extents[-1:]
    ]
    seen = set(pending)
    while pending:
        node, shows, is_finite = mask = pending.pop()
        op = node.op if isinstance(node, g.Map) else None
        if _keeps_plane(node) or op in (Op.NOT, Op.AND if shows else Op.OR):
            parts = {_Mask(each, shows ^ (op is Op.NOT), is_finite) for each in node.operands}
            pending += parts - seen
            seen |= parts
        else:
            yield mask


def _keeps_plane(node: g.Node) -> bool:
    """Whether it is a view that leaves the last two axes as they are, or repeats one row."""
    if not isinstance(node, g.Read) or min(node.rank, node.source.rank) < 2 or node.operands[1:]:
        return False
    (*_, row, key), (*_, rows, keys) = node.coordinates, node.source.extents
    has_rows = rows is Index.of(1) or (rows is node.extents[-2] and row is node.axes[-2].index)
    return has_rows and keys is node.extents[-1] and key is node.axes[-1].index


def _measured(mask: _Mask, scores: int) -> g.Node:
    whole = b.Proxy(mask.node)
    if whole.rank < 2 or (value := expression_of(mask.node)) is None:
        return mask.node
    *_, row, key = mask.node.axes
    loads = [each for each in e.walk(value) if isinstance(each, e.Element)]
    is_sloped = any(row in each.free for each in loads)
    shape = [axis.size if axis in value.free else 1 for axis in mask.node.axes]
    if (
        not any(key in each.free for each in loads)
        or math.prod(map(likely, shape)) * _LEAST_REUSE > scores
        # A row that such a mask hides whole must visit all keys, the slow way.
        or (is_sloped and mask.is_finite)
    ):
        return mask.node

    def distances(shape: list[int]) -> b.Proxy:
        *_, rows, keys = b.indices_of(shape)
        return b.iota(shape, keys + (row.extent - 1 - rows if is_sloped else Index.of(0)))

    farthest = key.size + (row.size - 1 if is_sloped else 0) - 1
    part = b.read(whole, shape, b.indices_of(shape))
    visible, own = part if mask.shows else ~part, distances(shape).cast(DType.I32)
    ends = []
    for op, otherwise in ((Op.MIN, farthest), (Op.MAX, 0)):
        by_row = b.reduce(op, b.where(visible, own, otherwise), -1, keep=True)
        ends.append(b.reduce(op, by_row, -2, keep=True).cast(DType.I64))
    every = distances(list(whole.shape))
    inside = (every >= ends[0]) & (every <= ends[1])
    return (whole & inside if mask.shows else whole | ~inside).node
