"""Reads and writes at positions that are data, and running totals."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op, identity
from fusewright.frontend.aten.registry import Result, Value, converted, lowers, require
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.resampling import as_stairs
from fusewright.ops.scans import cumulative, cumulative_log_sum_exp
from fusewright.ops.scatters import scatter_elements, scatter_mean, scatter_nd

_REDUCTIONS = {"sum": Op.ADD, "add": Op.ADD, "prod": Op.MUL, "multiply": Op.MUL}
_REDUCTIONS |= {"amax": Op.MAX, "amin": Op.MIN}


def _unsigned(index: Proxy, extent: int) -> Proxy:
    """For the operators in which a negative index is an error, and does not count from the end."""
    return b.where(index < 0, extent, index)


def _vector(x: Proxy) -> Proxy:
    return x if x.rank else b.reshape(x, [1])


@lowers("embedding")
def _embedding(result: Result, weight: Proxy, indices: Proxy, *_: object, **__: object) -> Proxy:
    return b.gather(weight, _unsigned(indices, weight.shape[0]))


@lowers("index_select")
def _index_select(result: Result, x: Proxy, dim: int, index: Proxy) -> Proxy:
    x = _vector(x)
    return b.reshape(b.gather(x, _unsigned(index, x.shape[dim]), dim), result.shape)


@lowers("gather")
def _gather(result: Result, x: Proxy, dim: int, index: Proxy, sparse_grad: bool = False) -> Proxy:
    x, index = _vector(x), _vector(index)
    return b.reshape(b.gather_elements(x, _unsigned(index, x.shape[dim]), dim), result.shape)


def _chosen(indices: Sequence[Proxy | None]) -> tuple[dict[int, Proxy], int]:
    """The index of each axis that has one, all of one shape; and where that goes in the result."""
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    is_mask = (each.dtype in (DType.BOOL, DType.U8) for each in given.values())
    require(not any(is_mask), "indexing by a mask")
    shape = b.common_shape(*(each.shape for each in given.values()))
    are_adjacent = max(given) - min(given) < len(given)
    places = {axis: as_stairs(each.cast(DType.I64)) for axis, each in given.items()}
    chosen = {axis: b.broadcast_to(each, shape) for axis, each in places.items()}
    return chosen, min(given) if are_adjacent else 0


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(result: Result, x: Proxy, indices: Sequence[Proxy | None]) -> Proxy:
    chosen, first = _chosen(indices)
    places = range(first, first + len(result.shape) - x.rank + len(chosen))
    others = (at for place, at in enumerate(b.indices_of(result.shape)) if place not in places)
    coordinates = [
        b.arrange(chosen[axis], result.shape, places) if axis in chosen else next(others)
        for axis in range(x.rank)
    ]
    return b.read(x, result.shape, coordinates)


@lowers("index_put _unsafe_index_put")
def _index_put(
    result: Result,
    x: Proxy,
    indices: Sequence[Proxy | None],
    values: Proxy,
    accumulate: bool = False,
) -> Proxy:
    values, mask = values.cast(x.dtype), indices[-1]
    if mask is not None and mask.dtype is DType.BOOL and all(i is None for i in indices[:-1]):
        require(values.size == 1, "writing several values through a mask")
        mask = b.arrange(mask, x.shape, range(len(indices) - 1, len(indices) - 1 + mask.rank))
        value = b.reshape(values, ())
        return b.where(mask, x + value if accumulate else value, x)
    chosen, first = _chosen(indices)
    outer = chosen[min(chosen)].shape
    order = [*chosen, *(axis for axis in range(x.rank) if axis not in chosen)]
    inner = [x.shape[axis] for axis in order[len(chosen) :]]
    shape = (*inner[:first], *outer, *inner[first:])
    values = b.broadcast_to(b.squeeze(values, *range(values.rank - len(shape))), shape)
    last = first + len(outer)
    values = b.transpose(values, [*range(first, last), *range(first), *range(last, len(shape))])
    tuples = b.concat([b.unsqueeze(each, -1) for each in chosen.values()], -1)
    written = scatter_nd(b.transpose(x, order), tuples, values, Op.ADD if accumulate else None)
    return b.arrange(written, x.shape, order)


def _scattered(x: Proxy, dim: int, index: Proxy, source: Value) -> tuple[Proxy, Proxy, Proxy]:
    """The target, the positions, and a value for each of those."""
    x, index, values = _vector(x), _vector(index), converted(source, x.dtype)
    values = b.read(values, index.shape, b.indices_of(index.shape)[: values.rank])
    return x, _unsigned(index, x.shape[dim]), values


@lowers("scatter")
def _scatter(
    result: Result, x: Proxy, dim: int, index: Proxy, source: Value, reduce: str | None = None
) -> Proxy:
    require(reduce is None or reduce in _REDUCTIONS, f"the reduction {reduce!r}")
    x, index, values = _scattered(x, dim, index, source)
    op = _REDUCTIONS[reduce] if reduce else None
    return b.reshape(scatter_elements(x, index, values, dim, op), result.shape)


lowers("scatter_add")(partial(_scatter, reduce="sum"))


@lowers("scatter_reduce")
def _scatter_reduce(
    result: Result,
    x: Proxy,
    dim: int,
    index: Proxy,
    source: Proxy,
    reduce: str,
    include_self: bool = True,
) -> Proxy:
    if reduce != "mean":
        if not include_self:
            x = _scatter(result, x, dim, index, identity(_REDUCTIONS[reduce], x.dtype))
        return _scatter(result, x, dim, index, source, reduce)
    x, index, values = _scattered(x, dim, index, source)
    mean = scatter_mean(
        lambda into, terms: scatter_elements(into, index, terms, dim, Op.ADD),
        lambda each: b.gather_elements(each, index, dim),
        x,
        values,
        include_self,
    )
    return b.reshape(mean, result.shape)


@lowers("masked_scatter")
def _masked_scatter(result: Result, x: Proxy, mask: Proxy, source: Proxy) -> Proxy:
    chosen = b.reshape(b.broadcast_to(mask, result.shape), [-1])
    places = b.where(chosen, cumulative(Op.ADD, chosen.cast(DType.I32), 0, exclusive=True), 0)
    if not source.size:
        return b.broadcast_to(x, result.shape)
    return b.where(mask, b.reshape(b.gather(b.reshape(source, [-1]), places), result.shape), x)


def _running(op: Op, result: Result, x: Proxy, dim: int, dtype: object = None) -> Proxy:
    return cumulative(op, converted(x, result.dtype), dim) if x.rank else x


lowers("cumsum")(partial(_running, Op.ADD))
lowers("cumprod")(partial(_running, Op.MUL))


@lowers("logcumsumexp _logcumsumexp")
def _log_cum_sum_exp(result: Result, x: Proxy, dim: int) -> Proxy:
    return cumulative_log_sum_exp(x, dim) if x.rank else x
