"""Where the elements of TMA's boxes and of wgmma's operands lie."""

from __future__ import annotations

from functools import cache

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.kernel import ir


def swizzled(offsets: Array, dtype: DType, row_bytes: int) -> Array:
    """The true offsets of elements in a swizzled array."""
    rows = offsets // (ir.SWIZZLE_ROW // dtype.bytes)
    units = row_bytes // ir.SWIZZLE_UNIT
    return np.asarray(offsets ^ rows % units * (ir.SWIZZLE_UNIT // dtype.bytes))


def box_offsets(source: ir.TensorMapped, corners: Array, step: int) -> tuple[Array, Array]:
    """For each corner, where every `step`th element of its box is, and whether it exists."""
    if source.windows:
        return _pixel_offsets(source, corners, step)
    offsets, inside = np.zeros((len(corners), 1), np.int64), np.ones((len(corners), 1), bool)
    for axis in reversed(range(len(source.box))):
        along = corners[:, axis, None, None] + np.arange(0, source.box[axis], 1 if axis else step)
        exists = (along >= 0) & (along < source.extents[axis])
        offsets = (offsets[..., None] + along * source.strides[axis]).reshape(len(corners), -1)
        inside = (inside[..., None] & exists).reshape(len(corners), -1)
    return offsets, inside


def is_position(source: ir.TensorMapped, corners: Array) -> Array:
    """Whether each corner is one of the positions of im2col's windows, with taps in range."""
    rank, fits = len(source.extents), np.ones(len(corners), bool)
    for axis, (lower, upper, step) in enumerate(source.windows, 1):
        at, tap = corners[:, axis], corners[:, rank + axis - 1]
        fits &= (lower <= at) & (at < source.extents[axis] + upper) & ((at - lower) % step == 0)
        fits &= tap >> ir.TAP_BITS[rank - 3] == 0
    return fits


def _pixel_offsets(source: ir.TensorMapped, corners: Array, step: int) -> tuple[Array, Array]:
    rank, carry = len(source.extents), np.arange(source.box[1])[None, :, None]
    start = corners.T[..., None, None]
    places = [start[0] + np.arange(0, source.box[0], step)]
    for axis, (lower, upper, stride) in enumerate(source.windows, 1):
        count = (source.extents[axis] - 1 + upper - lower) // stride + 1
        carry, position = np.divmod((start[axis] - lower) // stride + carry, count)
        places.append(lower + position * stride + start[rank + axis - 1])
    at = np.stack(np.broadcast_arrays(*places, start[rank - 1] + carry), axis=-1)
    inside = ((at >= 0) & (at < source.extents)).all(axis=-1)
    return (at @ source.strides).reshape(len(corners), -1), inside.reshape(len(corners), -1)


@cache
def operand_offsets(
    dtype: DType, rows: int, depth: int, step: int, *, transposed: bool, panel: int, row_bytes: int
) -> Array:
    """Every `step`th element before swizzling, in `[mn, k]` order, or `[k, mn]` if transposed."""
    width = row_bytes // dtype.bytes
    if transposed:
        k, mn = np.ogrid[:depth, :rows:step]
        return np.ravel(mn // width * panel + k * width + mn % width)
    mn, k = np.ogrid[:rows, :depth:step]
    return np.ravel(mn * width + k)
