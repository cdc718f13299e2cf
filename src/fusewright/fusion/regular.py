"""Constants so regular that they are better computed from indices than loaded."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.graph.builder import as_progression
from fusewright.graph.nodes import axes_of

_MOST_INSPECTED = 1 << 16
_MOST_BANDS = 3
_CORNER = 4


def formula(data: Array, axes: Sequence[Axis]) -> e.Expr | None:
    """A number, an arithmetic progression, or bands along the diagonal, as in a causal mask."""
    # A corner tells at once that weights have none, so that nothing reads them whole.
    if data.size > _MOST_INSPECTED and not _may_be_regular(data):
        return None
    dtype, bits = DType.of(data.dtype), data.view(f"u{data.itemsize}")
    # Weights of zeros stay a matrix, as a product's schedule needs one.
    if data.size <= _MOST_INSPECTED or dtype in (DType.BOOL, DType.I64):
        if (bits == bits.flat[0]).all():
            return e.const(data.flat[0], dtype)
        if dtype.is_integer and (progression := _progression(data, axes, dtype)):
            return progression
    long = [axis for axis in axes if axis.size > 1]
    if len(long) < 2 or min(long[-1].size, long[-2].size) <= _MOST_BANDS:
        return None
    return _bands(bits.reshape(-1, long[-2].size, long[-1].size), long[-2], long[-1], dtype)


def _may_be_regular(data: Array) -> bool:
    corner = np.array(data[(slice(_CORNER),) * data.ndim])
    if len(np.unique(corner.view(f"u{data.itemsize}"))) <= _MOST_BANDS:
        return True
    dtype = DType.of(data.dtype)
    return dtype.is_integer and _progression(corner, axes_of(corner.shape), dtype) is not None


def _progression(data: Array, axes: Sequence[Axis], dtype: DType) -> e.Expr | None:
    if max(-int(data.min()), int(data.max())) >= 2**31:
        return None
    index = as_progression(data.astype(np.int64), [axis.index for axis in axes])
    return None if index is None else e.index_value(index, dtype)


def _bands(bits: Array, row: Axis, column: Axis, dtype: DType) -> e.Expr | None:
    first = bits[0]
    diagonals = np.concatenate([first[:0:-1, 0], first[0]])
    edges = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if not 0 < len(edges) < _MOST_BANDS:
        return None
    if not ((first[1:, 1:] == first[:-1, :-1]).all() and (bits == first).all()):
        return None
    values = diagonals.view(dtype.numpy)
    result: e.Expr = e.const(values[-1], dtype)
    for edge in reversed(edges.tolist()):
        before = e.negative(column.index - row.index + row.size - 1 - edge)
        result = e.apply(Op.SELECT, before, e.const(values[edge - 1], dtype), result)
    return result
