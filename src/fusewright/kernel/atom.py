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
    other_operand: DType | None = None  # the type of `b`, if it is not that of `a`

    @property
    def operands(self) -> tuple[DType, DType]:
        return self.operand, self.other_operand or self.operand


@dataclass(frozen=True)
class GroupAtom:
    """An asynchronous product by `warps` neighbouring warps, with `b` in shared memory.

    Each warp has `warp.m` consecutive rows. Its accumulator is a run of `warp`'s `c` fragments,
    one for each `warp.n` columns, and `a` is either in shared memory or `warp`'s `a` fragment.
    """

    name: str
    warp: MmaAtom
    warps: int
    widths: tuple[int, ...]  # the numbers of columns that it can have
    transposes: bool  # whether an operand in shared memory may be `transposed`

    @property
    def m(self) -> int:
        return self.warps * self.warp.m
