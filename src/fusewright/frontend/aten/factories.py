"""Operators that make a tensor from numbers. PyTorch has already settled its type and shape."""

from __future__ import annotations

from typing import Any

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.frontend.aten.registry import Result, Value, converted, lowers
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy


def _filled(result: Result, value: Value) -> Proxy:
    return b.broadcast_to(converted(value, result.dtype), result.shape)


@lowers("full full_like fill")
def _full(result: Result, like: object, value: Value, **_: object) -> Proxy:
    return _filled(result, value)


@lowers("scalar_tensor")
def _scalar_tensor(result: Result, value: Value, **_: object) -> Proxy:
    return _filled(result, value)


@lowers("empty empty_like empty_strided empty_permuted new_empty_strided")
def _empty(result: Result, *_: object, **__: object) -> Proxy:
    return _filled(result, 0)


@lowers("copy")
def _copy(result: Result, target: Proxy, source: Value, non_blocking: bool = False) -> Proxy:
    return _filled(result, source)


@lowers("arange")
def _arange(result: Result, *limits: Any, **_: object) -> Proxy:
    start, step = limits[0] if limits[1:] else 0, limits[2] if limits[2:] else 1
    if result.dtype.is_integer:  # PyTorch truncates these, and not the elements
        start, step = (int(each) if isinstance(each, float) else each for each in (start, step))
    return b.arange(result.shape[0], result.dtype.wide, start, step)


@lowers("linspace.default")
def _linspace(
    result: Result, start: float, end: float, steps: int, device: Any = None, **_: object
) -> Proxy:
    """Each half counts from its own end. Integer ends are truncated first."""
    dtype = result.dtype.wide
    if dtype.is_integer:
        dtype = DType.F32 if getattr(device, "type", None) == "cuda" else DType.F64
    first, last = (converted(each, result.dtype).cast(dtype) for each in (start, end))
    count = converted(steps, DType.I64)
    step = (last - first) / b.maximum(count - 1, 1).cast(dtype)
    at = b.positions(result.shape, 0)
    rising = b.apply(Op.FMA, step, at.cast(dtype), first)
    falling = b.apply(Op.FMA, -step, (count - 1 - at).cast(dtype), last)
    return b.where(at.equals(0), first, b.where(at < count >> 1, rising, falling))


@lowers("prims::iota")
def _iota(result: Result, length: int, start: int, step: int, **_: object) -> Proxy:
    return b.arange(result.shape[0], DType.I64, start, step)
