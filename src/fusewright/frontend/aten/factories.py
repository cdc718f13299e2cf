"""Operators that make a tensor from numbers. PyTorch has already settled its type and shape."""

from __future__ import annotations

from typing import Any

from fusewright.dtypes import DType
from fusewright.frontend.aten.registry import Result, Value, converted, lowers
from fusewright.graph.builder import Tensor, broadcast_to, iota
from fusewright.graph.builder.tensor import indices_of, positions


def _filled(result: Result, value: Value) -> Tensor:
    return broadcast_to(converted(value, result.dtype), result.shape)


@lowers("full full_like fill")
def _full(result: Result, like: object, value: Value, **_: object) -> Tensor:
    return _filled(result, value)


@lowers("scalar_tensor")
def _scalar_tensor(result: Result, value: Value, **_: object) -> Tensor:
    return _filled(result, value)


@lowers("empty empty_like empty_strided empty_permuted new_empty_strided")
def _empty(result: Result, *_: object, **__: object) -> Tensor:
    return _filled(result, 0)


@lowers("copy")
def _copy(result: Result, target: Tensor, source: Value, non_blocking: bool = False) -> Tensor:
    return _filled(result, source)


@lowers("arange")
def _arange(result: Result, *limits: Any, **_: object) -> Tensor:
    start, step = limits[0] if limits[1:] else 0, limits[2] if limits[2:] else 1
    if isinstance(start, float) or isinstance(step, float):
        return positions(result.shape, 0).cast(DType.F64) * step + start
    return _iota(result, result.shape[0], start, step)


@lowers("prims::iota")
def _iota(result: Result, length: int, start: int, step: int, **_: object) -> Tensor:
    return iota(result.shape, indices_of(result.shape)[0] * step + start)
