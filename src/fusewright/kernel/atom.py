"""An atom is an instruction plus the layout of its operands over a warp's lanes."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from enum import Enum

from fusewright.core.dtypes import DType
from fusewright.core.layout import Layout

TF32_MANTISSA_BITS, TF32_BITS = 10, 0xFFFF_E000  # those of a float32 that TF32 has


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
    is_tf32: bool = False  # it ignores all but the `TF32_BITS` of its float32 operands
    is_fma: bool = False  # each lane has all the terms of its own sums, and adds them up alone

    @property
    def operands(self) -> tuple[DType, DType]:
        return self.operand, self.other_operand or self.operand

    @property
    def warp(self) -> MmaAtom:
        """As a tiled product sees it: a lane's sums lie along rows.

        Where they lie down columns, the instruction is square, and is given exchanged operands.
        """
        return _exchanged(self) if self.c(0, 1) < self.m else self

    @functools.cached_property
    def feeds_itself(self) -> bool:
        """Whether a run of result fragments is, lane for lane, an `a` fragment."""
        (lanes, count), needed = (mode.size for mode in self.c.modes), self.a.modes[1].size
        if self.k % self.n or needed * self.n != count * self.k:
            return False
        return all(
            self.a(lane, n) == self.c(lane, n % count) + n // count * self.m * self.n
            for lane in range(lanes)
            for n in range(needed)
        )


@functools.cache
def fma_atom(
    dtype: DType,
    lanes: int,
    other: DType | None = None,
    transposed: tuple[bool, bool] = (False, False),
) -> MmaAtom:
    """Plain multiply-adds, for the types and chips that have no exact matrix instruction.

    A lane has two rows and two columns, and a vector of 16 bytes of each along `k`. If the lines
    of an operand's tile are `transposed`, it has four neighbours there, which are one load.

    Lanes that differ in bit 0 share their rows, and those that differ in bit 1 their columns.
    NVIDIA's shared memory serves 16-byte loads twice as fast to either kind of pair.
    """
    k, down = 16 // dtype.bytes, lanes // 4
    rows, columns = (4 if each else 2 for each in transposed)
    m, n, grid = rows * down, 4 * columns, (2, down, 2)
    by_lane, by_value = (rows, 1) if transposed[0] else (1, down)
    a = Layout((grid, (k, rows)), ((0, by_lane, 0), (m, by_value)))
    b = Layout((grid, (k, columns)), ((columns, 0, 2 * columns), (n, 1)))
    c = Layout((grid, (columns, rows)), ((columns * m, by_lane, 2 * columns * m), (m, by_value)))
    total = DType.I32 if dtype.is_integer and dtype.bits < 32 else dtype.wide
    other = None if other is dtype else other
    return MmaAtom("fma", m, n, k, dtype, total, a, b, c, other, is_fma=True)


@functools.cache
def _exchanged(atom: MmaAtom) -> MmaAtom:
    strides = (step * atom.n if step < atom.m else step // atom.m for _, step in atom.c.leaves)
    return replace(atom, c=atom.c.with_strides(strides))


def run_in(layout: Layout, extent: int) -> int:
    """How many of a lane's values in a fragment are neighbours along its second coordinate."""
    count, step = layout.modes[1].leaves[0]
    return count if step == extent else 1


@dataclass(frozen=True)
class WgmmaAtom:
    """An asynchronous product by a warpgroup of `warps` neighbours, with `b` in shared memory.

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


SCALE_BLOCK = 32
"""How many elements along `k` share a scale. A scale is a byte `s`, worth `2**(s - 127)` or NaN."""


class Format(Enum):
    """Of a scaled product's operand."""

    E4M3 = "e4m3"
    E5M2 = "e5m2"
    E2M1 = "e2m1"  # two in a uint8, the first in the low bits

    @property
    def bits(self) -> int:
        return 4 if self is Format.E2M1 else 8

    @property
    def dtype(self) -> DType:
        """What a fragment is a vector of."""
        return {Format.E4M3: DType.F8E4M3, Format.E5M2: DType.F8E5M2}.get(self, DType.U8)


class ScaleSet(Enum):
    """The scale registers have room for several products' scales. This selects one product's."""

    FIRST = 0
    SECOND = 1
    THIRD = 2
    FOURTH = 3


@dataclass(frozen=True)
class ScaledAtom:
    """An `MmaAtom` into float32 whose operands are multiplied by a scale for each block of `k`.

    Each lane has four bytes of scales for each operand. That operand's layout in `scales` maps
    `(row, block, set)` to four times the lane plus the byte that holds that scale.
    """

    name: str
    m: int
    n: int
    k: int
    formats: tuple[Format, Format]
    a: Layout
    b: Layout
    c: Layout
    scales: tuple[Layout, Layout]
    accumulator = DType.F32

    @functools.cached_property
    def warp(self) -> MmaAtom:
        """As a tiled product sees it, without its scales."""
        left, right = (each.dtype for each in self.formats)
        sizes, layouts = (self.m, self.n, self.k), (self.a, self.b, self.c)
        return MmaAtom(self.name, *sizes, left, self.accumulator, *layouts, right).warp

    @property
    def scale_sets(self) -> tuple[ScaleSet, ...]:
        return tuple(ScaleSet)[: self.scales[0].modes[2].size]
