"""What a whole warp computes together."""

from __future__ import annotations

from functools import cache

import numpy as np

from fusewright.dtypes import Array, DType
from fusewright.kernel.atom import MmaAtom
from fusewright.kernel.layout import Layout
from fusewright.scalar import Op, evaluate


def _every_lane(value: Array, lanes: int) -> Array:
    if value.shape[1] == lanes:
        return value
    return np.broadcast_to(value, (len(value), lanes, value.shape[2]))


def lane_read(value: Array, lane: Array) -> Array:
    if value.shape[1] == 1:
        return value
    # Blocks that take no part may name any lane.
    return np.take_along_axis(value, lane.astype(np.int64) % value.shape[1], axis=1)


def lane_reduce(op: Op, value: Array, dtype: DType, group: int, lanes: int) -> Array:
    """Combines in a butterfly's order: lanes half a group apart first."""
    groups = _every_lane(value, lanes).reshape(len(value), lanes // group, group)
    while (half := groups.shape[2] // 2) > 0:
        groups = evaluate(op, [groups[..., :half], groups[..., half:]], dtype)
    return groups if group == lanes else np.repeat(groups, group, axis=1)


def mma(atom: MmaAtom, a: Array, b: Array, c: Array, lanes: int) -> Array:
    """Sums in float64, or int64, and rounds once."""
    exact = np.float64 if atom.accumulator.is_float else np.int64

    def transposed_matrix(fragment: Array, layout: Layout, rows: int) -> Array:
        flat = _every_lane(fragment.astype(exact), lanes).reshape(len(fragment), -1)
        return flat.take(_holders(layout, lanes), axis=1).reshape(len(fragment), atom.k, rows)

    with np.errstate(all="ignore"):
        a, b = transposed_matrix(a, atom.a, atom.m), transposed_matrix(b, atom.b, atom.n)
        product = (b.transpose(0, 2, 1) @ a).reshape(-1, atom.n * atom.m)
        total = c.astype(exact) + product.take(_elements(atom.c, lanes), axis=1)
        return np.asarray(total.astype(atom.accumulator.numpy))


@cache
def _elements(layout: Layout, lanes: int) -> Array:
    """Which element of the matrix each lane has in each place of its fragment."""
    lane, value = np.indices((lanes, layout.size // lanes))
    return np.asarray(layout(lane, value))


@cache
def _holders(layout: Layout, lanes: int) -> Array:
    """Where each element of the matrix is in the warp's fragments. Of copies, the first counts."""
    return np.unique(_elements(layout, lanes), return_index=True)[1]
