"""An atom is an instruction plus the layout of its operands over a warp's lanes."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.dtypes import DType
from fusewright.kernel.layout import Layout


@dataclass(frozen=True)
class MmaAtom:
    """`c[m, n] += a[m, k] * b[n, k]`, summed over `k` by one warp.

    Each layout maps `(lane, value)` to its operand's first coordinate plus that coordinate's
    extent times the second: `m + M*k`, `n + N*k` and `m + M*n`.
    """

    name: str
    m: int
    n: int
    k: int
    operand: DType
    accumulator: DType
    a: Layout
    b: Layout
    c: Layout
