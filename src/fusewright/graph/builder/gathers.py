"""Reads at positions that are data."""

from collections.abc import Sequence

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.extents import is_dynamic
from fusewright.core.index import Index, weighted_sum
from fusewright.errors import ModelError
from fusewright.graph.builder.shapes import resolve_axis, same_shape, with_extent
from fusewright.graph.builder.tensor import Proxy, arrange, constant, indices_of, read
from fusewright.graph.builder.views import slice_axis, squeeze
from fusewright.graph.nodes import Constant


def as_progression(values: Array, indices: Sequence[Index]) -> Index | None:
    """The values as a linear function of their coordinate, if they are one."""
    steps = [np.diff(values, axis=axis) for axis in range(values.ndim)]
    if any(step.size and step.min() != step.max() for step in steps):
        return None
    factors = [int(step.flat[0]) if step.size else 0 for step in steps]
    return weighted_sum(list(zip(indices, factors, strict=True))) + int(values.flat[0])


def _coordinate(
    chosen: Proxy, extent: int, shape: Sequence[int], places: Sequence[int]
) -> Index | Proxy:
    """Positions along an axis of `extent`, laid along `places` of the result."""
    if not chosen.dtype.is_integer:
        raise ModelError(f"indices must be integers, not {chosen.dtype}")
    if isinstance(chosen.node, Constant) and chosen.size:
        for value in (int(chosen.node.value.min()), int(chosen.node.value.max())):
            if not -extent <= value < extent:
                raise ModelError(f"index {value} is out of range for an axis of extent {extent}")
        indices = indices_of(shape)
        values = chosen.node.value.astype(np.int64)
        values = values if is_dynamic(extent) else values % extent
        index = as_progression(values, [indices[at] for at in places])
        if index is not None and (values.min() >= 0 or values.max() < 0):
            return index + extent if values.max() < 0 else index
    return arrange(chosen, shape, places)


def gather(x: Proxy, chosen: Proxy, axis: int = 0) -> Proxy:
    """NumPy's `take`."""
    axis = resolve_axis(axis, x.rank)
    shape = (*x.shape[:axis], *chosen.shape, *x.shape[axis + 1 :])
    indices, end = indices_of(shape), axis + chosen.rank
    coordinate = _coordinate(chosen, x.shape[axis], shape, range(axis, end))
    return read(x, shape, [*indices[:axis], coordinate, *indices[end:]])


def gather_elements(x: Proxy, chosen: Proxy, axis: int) -> Proxy:
    """NumPy's `take_along_axis`, without broadcasting. The result has the shape of `chosen`."""
    axis = resolve_axis(axis, x.rank)
    others = (place for place in range(x.rank) if place != axis)
    if chosen.rank != x.rank or any(chosen.shape[place] > x.shape[place] for place in others):
        raise ModelError(f"the indices {chosen} do not fit the data {x}")
    coordinates: list[Index | Proxy] = [*indices_of(chosen.shape)]
    coordinates[axis] = _coordinate(chosen, x.shape[axis], chosen.shape, range(x.rank))
    return read(x, chosen.shape, coordinates)


def component(tuples: Proxy, place: int) -> Proxy:
    if isinstance(tuples.node, Constant):
        return constant(tuples.node.value[..., place])
    return squeeze(slice_axis(tuples, -1, place, place + 1), -1)


def gather_nd(x: Proxy, tuples: Proxy, batch_rank: int = 0) -> Proxy:
    """The last axis of `tuples` holds positions along the axes of `x` that follow the batch."""
    if (
        not 0 <= batch_rank < tuples.rank
        or not 1 <= tuples.shape[-1] <= x.rank - batch_rank
        or not same_shape(tuples.shape[:batch_rank], x.shape[:batch_rank])
    ):
        raise ModelError(f"the indices {tuples} do not fit {x} with {batch_rank} batch axes")
    *outer, depth = tuples.shape
    shape = (*outer, *x.shape[batch_rank + depth :])
    indices = indices_of(shape)
    chosen = [
        _coordinate(component(tuples, at), x.shape[batch_rank + at], shape, range(len(outer)))
        for at in range(depth)
    ]
    return read(x, shape, [*indices[:batch_rank], *chosen, *indices[len(outer) :]])


def take_along(x: Proxy, chosen: Proxy, axis: int) -> Proxy:
    """`gather_elements` for positions that broadcast along the other axes of `x`."""
    shape = with_extent(x.shape, axis, chosen.shape[axis])
    coordinates: list[Index | Proxy] = [*indices_of(shape)]
    coordinates[axis] = _coordinate(chosen, x.shape[axis], shape, range(x.rank))
    return read(x, shape, coordinates)
