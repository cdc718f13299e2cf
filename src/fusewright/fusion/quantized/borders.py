"""The sum of the weights that meet an image and not its padding.

That depends only on how far a window hangs over each edge, so it is a small table.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.index import Axis, Index, flatten
from fusewright.fusion import expr as e
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.quantized.forms import Padding
from fusewright.fusion.quantized.parameters import is_single, precomputed
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.known import is_fed, known_value

_LARGEST_TABLE = 1 << 20


class _Edge(NamedTuple):
    """A term is inside if `distance + offsets[term] >= 0`. Other distances act as the nearest."""

    distance: Index
    offsets: Array
    distances: range


def sums_inside(
    weights: Proxy, paddings: Sequence[Padding], axes: Sequence[Axis], factor: Proxy
) -> Proxy | None:
    """For compact weights over a product's axes, of which the last is summed; times a scalar."""
    if (
        is_fed(weights.node)
        or axes[-1].extent.terms
        or (edges := _edges(paddings, axes[-1])) is None
    ):
        return None
    counts = [len(edge.distances) for edge in edges]
    values = known_value(weights)
    if values is None or math.prod([*counts, *values.shape[:-1]]) > _LARGEST_TABLE:
        return None
    inside = np.ones((math.prod(counts), axes[-1].size), bool)
    for row, distances in zip(
        inside, itertools.product(*(x.distances for x in edges)), strict=True
    ):
        for edge, distance in zip(edges, distances, strict=True):
            row &= distance + edge.offsets >= 0
    table = np.tensordot(inside.astype(np.float64), values.astype(np.float64), (1, -1))
    moved = frozenset[Axis]().union(*(edge.distance.free for edge in edges))
    border = [axis.size if axis in moved else 1 for axis in axes[:-1]]
    case = b.constant(0, DType.I32)
    for edge, count in zip(edges, counts, strict=True):
        past = b.iota(border, edge.distance - edge.distances[0]).cast(DType.I32)
        case = case * count + b.clip(past, 0, count - 1)
    own = values.shape[:-1]
    shape = [ours if is_single(n) else n for ours, n in zip(border, own, strict=True)]
    filter_ = flatten(
        [at % n if n == 1 else at for at, n in zip(b.indices_of(shape), own, strict=True)], own
    )
    rows = b.constant(table.astype(np.int64).astype(np.int32).reshape(len(inside), -1))
    at: list[Index | Proxy] = [b.broadcast_to(case, shape), filter_]
    if is_fed(factor.node):
        return b.read(rows, shape, at) * factor
    return b.read(precomputed(rows * b.reshape(factor, ())), shape, at)


def _edges(paddings: Sequence[Padding], summed: Axis) -> list[_Edge] | None:
    edges = []
    for padding in paddings:
        test = Inliner(g.Graph((), {"test": padding.test})).use(padding.test)
        if test is e.const(padding.keeps, DType.BOOL):
            continue
        if not isinstance(test, e.Negative):
            return None
        distance, along = (-test.index - 1 if padding.keeps else test.index).separate(summed)
        if along.free - {summed} or any(each.is_extent for each in along.atoms()):
            return None
        step = along.alignment or 1
        offsets = np.asarray(along.evaluate({summed: np.arange(summed.size)})) // step
        distance, last = distance // step, -int(offsets.min())
        first = min(max(-int(offsets.max()) - 1, distance.bounds[0]), last)
        edges.append(_Edge(distance, offsets, range(first, last + 1)))
    return edges
