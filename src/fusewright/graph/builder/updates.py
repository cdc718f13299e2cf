"""State that outlives a run, and writing into part of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.core.dtypes import DType
from fusewright.core.extents import ORIGIN
from fusewright.errors import ModelError
from fusewright.graph.builder.shapes import extents_of, resolve_axis, same_shape
from fusewright.graph.builder.tensor import Proxy, positions, read
from fusewright.graph.nodes import Input, Update


def state(name: str, dtype: DType, shape: Sequence[int]) -> Proxy:
    """An input that `update` changes in place, in the caller's own buffer."""
    return Proxy(Input(dtype, extents_of(shape), name, name, mutable=True))


def position(x: Proxy, limit: int) -> Proxy:
    """Integers from data as int64 indices below `limit`, whose range fusion can then reason with.

    As for any index, a negative one counts from the end, and one out of range is an error.
    """
    return read(positions([limit], 0), x.shape, [x])


def update(target: Proxy, values: Proxy, axis: int, start: Proxy) -> Proxy:
    """`target` with `values` written from `start` along an axis: in place if it is state.

    `start` is a scalar, or broadcasts against `values` and does not vary along the axis.
    """
    axis = resolve_axis(axis, target.rank)
    spare = target.shape[axis] - values.shape[axis] if values.rank == target.rank else -1
    others = (each.shape[:axis] + each.shape[axis + 1 :] for each in (target, values))
    if spare < 0 or values.dtype is not target.dtype or not same_shape(*others):
        raise ModelError(f"cannot write {values} into {target} along axis {axis}")
    if not values.size:
        return target
    return scatter(target, values, axis, position(start, spare + 1) + positions(values.shape, axis))


def scatter(target: Proxy, values: Proxy, axis: int, places: Proxy) -> Proxy:
    """An update in which each value has its own place along an axis. No two may collide."""
    parts = target.node, values.node, axis, places.node
    return Proxy(Update(target.dtype, target.node.extents, ORIGIN.get(), *parts))
