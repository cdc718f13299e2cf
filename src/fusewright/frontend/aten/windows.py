"""Convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from fusewright.core.dtypes import DType
from fusewright.core.extents import identical, is_dynamic
from fusewright.core.scalar import Op
from fusewright.core.strides import clamped
from fusewright.frontend.aten.registry import Result, lowers
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops import windows
from fusewright.ops.norms import affine
from fusewright.ops.transposed import Spread, convolve_transposed
from fusewright.ops.windows import Window

Sizes = int | Sequence[int]


def _each(rank: int, *given: Sizes) -> list[tuple[int, ...]]:
    """The values for each spatial axis. A single one stands for all."""
    lists = ([each] if isinstance(each, int) else list(each) for each in given)
    return list(zip(*(each * rank if len(each) == 1 else each for each in lists), strict=True))


def _windows(
    counts: Sequence[int], kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = 1
) -> list[Window]:
    axes = _each(len(counts), kernel, stride or kernel, dilation, padding, padding, counts)
    return [Window(*axis) for axis in axes]


@lowers("convolution")
def _convolution(
    result: Result,
    x: Proxy,
    weight: Proxy,
    bias: Proxy | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Proxy:
    kernel, space = weight.shape[2:], result.shape[2:]
    if transposed:
        axes = _each(len(space), kernel, stride, dilation, padding, space)
        y = convolve_transposed(x, weight, [Spread(*axis) for axis in axes], groups)
    else:
        y = windows.convolve(x, weight, _windows(space, kernel, stride, padding, dilation), groups)
    return affine(y, None, bias, 1)


def _batched(x: Proxy, rank: int) -> Proxy:
    return x if x.rank == rank + 2 else b.unsqueeze(x, 0)


def _max_pool(
    rank: int,
    result: Result,
    x: Proxy,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> list[Proxy]:
    sliding = _windows(result.shape[-rank:], kernel_size, stride, padding, dilation)
    found = windows.max_pool_with_places(_batched(x, rank), sliding)
    return [b.reshape(each, result.shape) for each in found]


def _average_pool(
    rank: int,
    result: Result,
    x: Proxy,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Proxy:
    x, sliding = _batched(x, rank), _windows(result.shape[-rank:], kernel_size, stride, padding)
    if divisor_override:
        return b.reshape(windows.sum_pool(x, sliding) / divisor_override, result.shape)
    return b.reshape(windows.average_pool(x, sliding, count_include_pad), result.shape)


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


def _adaptive_mean(x: Proxy, axis: int, count: int) -> Proxy:
    """Result `i` has the inputs from `floor(i * n / count)` up to `ceil((i + 1) * n / count)`."""
    extent = x.shape[axis]
    if not is_dynamic(extent, count):
        longest = -(-(count - math.gcd(extent, count) + extent) // count)
    elif identical(count * (extent // count), extent):
        longest = extent // count
    else:
        longest = (extent + 2 * count - 2) // count
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :], longest)
    *at, tap = b.indices_of(shape)
    start, stop = at[axis] * extent // count, (at[axis] * extent + extent + count - 1) // count
    at[axis] = clamped(start + tap, extent)
    inside = b.positions(shape, x.rank) < b.iota(shape, stop - start)
    total = b.reduce(Op.ADD, b.where(inside, b.read(x, shape, at), 0), -1)
    return total / b.iota(total.shape, stop - start).cast(DType.I32).cast(x.dtype)


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(result: Result, x: Proxy, output_size: Sequence[int]) -> Proxy:
    x = x.widened()
    for axis, count in enumerate(output_size, x.rank - len(output_size)):
        x = _adaptive_mean(x, axis, count)
    return x
