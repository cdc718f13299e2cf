"""Determinants, by Gaussian elimination with partial pivoting."""

from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy


def eliminate(step: Proxy, matrices: Proxy, product: Proxy) -> list[Proxy]:
    """Clears column `step` below its pivot, and multiplies the pivot into `product`.

    The product starts at 1, and is the determinant after a step for each column. The rows above
    the step are spent, and hold anything.
    """
    *batch, size, _ = matrices.shape
    column = b.unsqueeze(b.gather(matrices, step, -1), -1)
    rows = b.positions(column.shape, -2)
    _, best = b.top_k(b.where(rows < step, -1, abs(column)), 1, -2)
    pivot = b.gather_elements(column, best, -2)
    pivot_row = b.gather_elements(matrices, b.broadcast_to(best, (*batch, 1, size)), -2)
    others = b.where(rows.equals(best), b.unsqueeze(b.gather(matrices, step, -2), -2), matrices)
    factors = b.where(pivot.equals(0), 0, b.unsqueeze(b.gather(others, step, -1), -1) / pivot)
    signed = b.where(best.equals(step), pivot, -pivot)
    return [others - factors * pivot_row, product * b.reshape(signed, batch)]
