"""Quantising as PyTorch spells it: PT2E's pairs, fake quantisation, and products of fp8."""

from __future__ import annotations

from functools import partial

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.frontend.aten.registry import (
    LOWERINGS,
    Result,
    Value,
    converted,
    lowers,
    require,
)
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import number_of
from fusewright.ops.quantized import BYTES, FLOAT8, dequantize


def _spread(values: Value, dtype: DType, x: Proxy, axis: int | None) -> Proxy:
    """Scales or zero points: one, or one for each slice along the axis."""
    values = converted(values, dtype)
    if axis is None:
        return b.reshape(values, ())
    return b.arrange(b.reshape(values, (values.size,)), x.shape, [b.resolve_axis(axis, x.rank)])


def _codes(
    x: Proxy, scale: Value, zero: Value, axis: int | None, low: int, high: int, dtype: DType
) -> Proxy:
    require(dtype.is_integer and x.dtype.wide is DType.F32, f"quantising {x.dtype} to {dtype}")
    require(isinstance(low, int) and isinstance(high, int), "a range of codes that is a tensor")
    inverse = 1 / converted(scale, scale.dtype if isinstance(scale, Proxy) else DType.F64)
    steps = b.apply(Op.ROUND, x.widened() * _spread(inverse, DType.F32, x, axis))
    return b.clip(steps + _spread(zero, dtype, x, axis).cast(DType.F32), low, high).cast(dtype)


def _values(codes: Proxy, scale: Value, zero: Value | None, axis: int | None) -> Proxy:
    require(codes.dtype.is_integer, f"dequantising {codes.dtype}")
    offset = None if zero is None else _spread(zero, codes.dtype, codes, axis)
    return dequantize(codes, _spread(scale, DType.F32, codes, axis), offset)


def _quantize(
    result: Result, x: Proxy, scale: Value, zero: Value, *rest: int, by_channel: bool
) -> Proxy:
    low, high = rest[by_channel:][:2]
    return _codes(x, scale, zero, rest[0] if by_channel else None, low, high, result.dtype)


def _dequantize(
    result: Result,
    codes: Proxy,
    scale: Value,
    zero: Value | None,
    *rest: int,
    by_channel: bool,
    out_dtype: object = None,
) -> Proxy:
    return _values(codes, scale, zero, rest[0] if by_channel else None)


# By name, since they exist only once PT2E has been imported.
LOWERINGS.update(
    {
        f"quantized_decomposed::{verb}_per_{unit}": partial(lowering, by_channel=unit == "channel")
        for verb, lowering in (("quantize", _quantize), ("dequantize", _dequantize))
        for unit in ("tensor", "channel")
    }
)


@lowers("fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask")
def _fake_quantize(result: Result, x: Proxy, scale: Value, zero: Value, *rest: int) -> list[Proxy]:
    *axes, low, high = rest
    require(not (isinstance(zero, Proxy) and zero.dtype.is_float), "a zero point that is a float")
    fitting = (each for each in BYTES if each.limits[0] <= low and high <= each.limits[1])
    axis, dtype = next(iter(axes), None), next(fitting, DType.I32)
    scale = converted(scale, DType.F32)
    return [_values(_codes(x, scale, zero, axis, low, high, dtype), scale, zero, axis)]


@lowers("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def _fake_quantize_by_tensors(
    result: Result, x: Proxy, scale: Proxy, zero: Proxy, is_on: Proxy, low: int, high: int
) -> list[Proxy]:
    (rounded,) = _fake_quantize(result, x, scale, zero, low, high)
    if number_of(is_on.node) == 1:
        return [rounded]
    return [b.where(b.reshape(is_on, ()) >= 1, rounded.cast(x.dtype), x)]


@lowers("_scaled_mm.default")
def _scaled_product(
    result: Result,
    left: Proxy,
    right: Proxy,
    left_scale: Proxy,
    right_scale: Proxy,
    bias: Proxy | None = None,
    scale_result: Proxy | None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Proxy:
    require(scale_result is None and result.dtype not in FLOAT8, "a result that is quantised")
    by_line = b.same_shape(left_scale.shape, (left.shape[0], 1)) and b.same_shape(
        right_scale.shape, (1, right.shape[1])
    )
    is_whole = left_scale.size == 1 and right_scale.size == 1
    require(left_scale.dtype is DType.F32 and (is_whole or by_line), "a scale for each block")
    product = b.matmul(left.cast(DType.F32), right.cast(DType.F32)) * left_scale * right_scale
    return product if bias is None else product + bias.cast(DType.F32)
