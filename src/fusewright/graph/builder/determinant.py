"""Determinants, by Gaussian elimination with partial pivoting, written out step by step."""

from fusewright.errors import ModelError, UnsupportedError
from fusewright.graph.builder.gathers import gather_elements
from fusewright.graph.builder.reductions import top_k
from fusewright.graph.builder.tensor import Tensor, broadcast_to, full, positions, where
from fusewright.graph.builder.views import reshape, slice_axis

_MOST_ROWS = 64  # each row costs kernels of its own


def determinant(x: Tensor) -> Tensor:
    if x.rank < 2 or x.shape[-1] != x.shape[-2] or not x.dtype.is_float:
        raise ModelError(f"a determinant needs square matrices of floats, not {x}")
    if x.shape[-1] > _MOST_ROWS:
        raise UnsupportedError(f"determinants of more than {_MOST_ROWS} rows are not supported")
    batch, rest = x.shape[:-2], x.widened()
    product = full((*batch, 1, 1), 1, rest.dtype)
    for size in range(x.shape[-1], 0, -1):
        _, best = top_k(abs(slice_axis(rest, -1, 0, 1)), 1, -2)
        row = gather_elements(rest, broadcast_to(best, (*batch, 1, size)), -2)
        pivot = slice_axis(row, -1, 0, 1)
        product *= where(best > 0, -pivot, pivot)
        # The first row takes the place of the best.
        numbers = positions((*batch, size - 1, size), -2) + 1
        others = gather_elements(rest, where(numbers.equals(best), 0, numbers), -2)
        factors = where(pivot.equals(0), 0, slice_axis(others, -1, 0, 1) / pivot)
        rest = slice_axis(others, -1, 1) - factors * slice_axis(row, -1, 1)
    return reshape(product, batch).cast(x.dtype)
