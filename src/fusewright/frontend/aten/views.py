"""Operators that only move elements."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.core.extents import larger
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.core.strides import clamped
from fusewright.frontend.aten.registry import Result, Value, converted, lowers
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy


@lowers("alias detach clone lift_fresh lift_fresh_copy")
def _same(result: Result, x: Proxy, **_: object) -> Proxy:
    return x


@lowers("view.default _unsafe_view squeeze unsqueeze")
def _reshape(result: Result, x: Proxy, *_: object) -> Proxy:
    return b.reshape(x, result.shape)


@lowers("view.dtype")
def _bitcast(result: Result, x: Proxy, dtype: object) -> Proxy:
    return x.bitcast(result.dtype)


@lowers("expand")
def _expand(result: Result, x: Proxy, *_: object, **__: object) -> Proxy:
    return b.broadcast_to(x, result.shape)


@lowers("permute")
def _permute(result: Result, x: Proxy, dims: Sequence[int]) -> Proxy:
    return b.transpose(x, dims)


def _first(x: Proxy, dim: int, start: int | None) -> int:
    start = 0 if start is None else start
    return larger(start + x.shape[dim], 0) if start < 0 else start


@lowers("slice")
def _slice(
    result: Result,
    x: Proxy,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Proxy:
    at = b.indices_of(result.shape)
    at[dim] = at[dim] * step + _first(x, dim, start)
    return b.read(x, result.shape, at)


@lowers("select")
def _select(result: Result, x: Proxy, dim: int, index: int) -> Proxy:
    at = b.indices_of(result.shape)
    at.insert(b.resolve_axis(dim, x.rank), Index.of(_first(x, dim, index)))
    return b.read(x, result.shape, at)


@lowers("split_with_sizes")
def _split(result: Result, x: Proxy, sizes: Sequence[int], dim: int = 0) -> list[Proxy]:
    return b.split(x, dim, sizes)


@lowers("diagonal")
def _diagonal(result: Result, x: Proxy, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Proxy:
    *at, along = b.indices_of(result.shape)
    moved = {dim1 % x.rank: along + max(-offset, 0), dim2 % x.rank: along + max(offset, 0)}
    for axis in sorted(moved):
        at.insert(axis, moved[axis])
    return b.read(x, result.shape, at)


@lowers("unfold")
def _unfold(result: Result, x: Proxy, dimension: int, size: int, step: int) -> Proxy:
    *at, within = b.indices_of(result.shape)
    if x.rank:
        at[dimension] = at[dimension] * step + within
    return b.read(x, result.shape, at)


@lowers("flip prims::rev")
def _flip(result: Result, x: Proxy, dims: Sequence[int]) -> Proxy:
    for dim in dims if x.rank else ():
        x = b.slice_axis(x, dim, step=-1)
    return x


@lowers("repeat")
def _repeat(result: Result, x: Proxy, repeats: Sequence[int]) -> Proxy:
    return b.tile(b.unsqueeze(x, *range(len(repeats) - x.rank)), repeats)


@lowers("cat")
def _cat(result: Result, tensors: Sequence[Proxy], dim: int = 0) -> Proxy:
    pieces = [each.cast(result.dtype) for each in tensors if each.size]  # of any rank, if empty
    return b.concat(pieces, dim) if pieces else b.empty(result.shape, result.dtype)


@lowers("constant_pad_nd")
def _pad(result: Result, x: Proxy, pad: Sequence[int], value: Value = 0) -> Proxy:
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        x = b.pad(x, -back, before, after, fill=converted(value, x.dtype))
    return x


@lowers("slice_scatter")
def _slice_scatter(
    result: Result,
    x: Proxy,
    source: Proxy,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Proxy:
    if not source.size:
        return x
    first, count = _first(x, dim, start), source.shape[dim]
    at, past = b.indices_of(x.shape), b.positions(x.shape, dim % x.rank) - first
    at[dim] = clamped((at[dim] - first) // step, count)
    inside = (past >= 0) & (past < count * step)
    if step != 1:
        inside &= b.apply(Op.REM, past, step).equals(0)
    return b.where(inside, b.read(source.cast(x.dtype), x.shape, at), x)


@lowers("select_scatter")
def _select_scatter(result: Result, x: Proxy, source: Proxy, dim: int, index: int) -> Proxy:
    chosen = b.positions(x.shape, dim % x.rank).equals(_first(x, dim, index))
    return b.where(chosen, b.unsqueeze(source.cast(x.dtype), dim), x)
