"""Reductions, softmax and rankings."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.frontend.aten.registry import Result, axes_in, converted, lowers
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops import norms

Dims = int | Sequence[int] | None


def _fold(
    op: Op, result: Result, x: Proxy, dim: Dims = None, keepdim: bool = False, dtype: object = None
) -> Proxy:
    return b.reduce(op, converted(x, result.dtype), axes_in(x, dim), keepdim)


lowers("sum prims::sum")(partial(_fold, Op.ADD))
lowers("prod")(partial(_fold, Op.MUL))
lowers("amax max.default")(partial(_fold, Op.MAX))
lowers("amin min.default")(partial(_fold, Op.MIN))


@lowers("any")
def _any(result: Result, x: Proxy, dim: Dims = None, keepdim: bool = False) -> Proxy:
    return b.reduce(Op.MAX, x.cast(DType.BOOL), [] if dim == [] else axes_in(x, dim), keepdim)


@lowers("mean")
def _mean(
    result: Result, x: Proxy, dim: Dims = None, keepdim: bool = False, dtype: object = None
) -> Proxy:
    return b.mean(x.cast(result.dtype.wide), axes_in(x, dim), keepdim)


@lowers("var_mean.correction")
def _var_mean(
    result: Result,
    x: Proxy,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Proxy]:
    found = norms.moments(x, axes_in(x, dim), 1 if correction is None else correction)
    return [b.reshape(each, result.shape) for each in reversed(found)]


lowers("var.correction prims::var")(lambda *given, **named: _var_mean(*given, **named)[0])


@lowers("linalg_vector_norm")
def _norm(
    result: Result,
    x: Proxy,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: object = None,
) -> Proxy:
    return norms.lp_norm(x.cast(result.dtype.wide), axes_in(x, dim), ord, keepdim)


@lowers("_softmax")
def _softmax(result: Result, x: Proxy, dim: int, half_to_float: bool) -> Proxy:
    return b.softmax(x.cast(result.dtype), axes_in(x, dim))


@lowers("_log_softmax")
def _log_softmax(result: Result, x: Proxy, dim: int, half_to_float: bool) -> Proxy:
    return b.log_softmax(x.cast(result.dtype.wide), axes_in(x, dim))


@lowers("logsumexp")
def _log_sum_exp(result: Result, x: Proxy, dim: Dims, keepdim: bool = False) -> Proxy:
    return b.log_sum_exp(x.cast(result.dtype.wide), axes_in(x, dim), keepdim)


def _best(
    largest: bool, result: Result, x: Proxy, dim: int | None = None, keepdim: bool = False
) -> list[Proxy]:
    """The value and its position. NaN is both the largest and the smallest."""
    rows = b.reshape(x, [x.size]) if dim is None or not x.rank else x
    rows, axis = rows.cast(DType.U8) if x.dtype is DType.BOOL else rows, dim or 0
    keys = -rows if x.dtype.is_float and not largest else rows
    _, places = b.top_k(keys, 1, axis, largest or x.dtype.is_float)
    value = b.reduce(Op.MAX if largest else Op.MIN, rows, axis)
    return [b.reshape(each, result.shape) for each in (value, places)]


lowers("max.dim")(partial(_best, True))
lowers("min.dim")(partial(_best, False))
lowers("argmax")(lambda *given, **named: _best(True, *given, **named)[1])
lowers("argmin")(lambda *given, **named: _best(False, *given, **named)[1])


@lowers("topk")
def _topk(
    result: Result, x: Proxy, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sequence[Proxy]:
    return b.top_k(x, k, dim, largest)


@lowers("sort")
def _sort(
    result: Result, x: Proxy, dim: int = -1, descending: bool = False, stable: bool = False
) -> Sequence[Proxy]:
    keys = x.cast(DType.U8) if x.dtype is DType.BOOL else x
    return b.top_k(keys, x.shape[dim], dim, descending)
