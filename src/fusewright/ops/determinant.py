"""Determinants, by Gaussian elimination with partial pivoting."""

from fusewright.graph.builder.gathers import gather, gather_elements
from fusewright.graph.builder.reductions import top_k
from fusewright.graph.builder.tensor import Proxy, broadcast_to, positions, where
from fusewright.graph.builder.views import reshape, unsqueeze


def eliminate(step: Proxy, matrices: Proxy, product: Proxy) -> list[Proxy]:
    """Clears column `step` below its pivot, and multiplies the pivot into `product`.

    The product starts at 1, and is the determinant after a step for each column. The rows above
    the step are spent, and hold anything.
    """
    *batch, size, _ = matrices.shape
    column = unsqueeze(gather(matrices, step, -1), -1)
    rows = positions(column.shape, -2)
    _, best = top_k(where(rows < step, -1, abs(column)), 1, -2)
    pivot = gather_elements(column, best, -2)
    pivot_row = gather_elements(matrices, broadcast_to(best, (*batch, 1, size)), -2)
    others = where(rows.equals(best), unsqueeze(gather(matrices, step, -2), -2), matrices)
    factors = where(pivot.equals(0), 0, unsqueeze(gather(others, step, -1), -1) / pivot)
    signed = where(best.equals(step), pivot, -pivot)
    return [others - factors * pivot_row, product * reshape(signed, batch)]
