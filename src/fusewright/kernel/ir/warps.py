"""What a warp, or a warpgroup, does together."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.core.scalar import Op
from fusewright.kernel.atom import MmaAtom, ScaledAtom, ScaleSet, WgmmaAtom
from fusewright.kernel.ir.memory import SWIZZLE_ROW, Shared
from fusewright.kernel.ir.values import Producer, Register, Ssa, Statement


@dataclass(frozen=True, eq=False)
class LaneRead(Producer):
    """The scalar `value` of another lane. The whole warp takes part."""

    value: Ssa
    lane: Ssa


@dataclass(frozen=True, eq=False)
class LaneReduce(Producer):
    """Combines a scalar by ADD, MUL, MAX or MIN within each aligned group of `lanes` lanes.

    The whole warp takes part, `lanes` is a power of two, and a group's lanes get the same bits.
    """

    op: Op
    value: Ssa
    lanes: int


@dataclass(frozen=True, eq=False)
class Mma(Producer):
    """`c + a @ b.T` on fragments in the atom's layouts. The whole warp takes part."""

    atom: MmaAtom
    a: Ssa
    b: Ssa
    c: Ssa


@dataclass(frozen=True, eq=False)
class ScaledMma(Producer):
    """An `Mma` with scales for `a` and for `b`, each four uint8. The whole warp takes part."""

    atom: ScaledAtom
    a: Ssa
    b: Ssa
    c: Ssa
    scales: tuple[Ssa, Ssa]
    sets: tuple[ScaleSet, ScaleSet]


@dataclass(frozen=True, eq=False)
class LoadMatrices(Producer):
    """A warp reads 1, 2 or 4 matrices of 8 rows of 16 bytes from shared memory.

    Lane `8*i + r` gives the aligned `offset` of row `r` of matrix `i`. From each matrix in turn,
    lane `4*r + c` gets the 4 bytes at place `c` of row `r`: of the transpose, if `transposed`,
    which takes 16-bit elements. The result is a vector of the memory's type.
    """

    memory: Shared
    offset: Ssa
    transposed: bool


TRANSPOSED_BYTES, TRANSPOSED_COLUMNS = 8, 16


@dataclass(frozen=True, eq=False)
class LoadTransposed(Producer):
    """Each 16 lanes read a matrix of 16 columns from shared memory, and each gets one column.

    A lane gives the aligned `offset` of 8 bytes, of 8-bit or 16-bit elements. In the order of the
    lanes, those are the matrix row by row.
    """

    memory: Shared
    offset: Ssa


@dataclass(frozen=True)
class MatrixDescriptor:
    """One instruction's operand in a swizzled array. `offset` is before swizzling, and uniform.

    With `w` elements in a swizzle row, element `(mn, k)` is at `offset + mn*w + k`, or if
    `transposed`, at `offset + mn // w * panel + k*w + mn % w`. The offset lies in a row that is a
    multiple of 8, a multiple of 32 bytes into it; at its start, if `transposed`.
    """

    memory: Shared
    offset: Ssa
    transposed: bool = False
    panel: int = 0
    row_bytes: int = SWIZZLE_ROW  # only these may be `transposed`


@dataclass(frozen=True)
class Wgmma:
    accumulator: Register  # its width gives the number of columns
    a: Ssa | MatrixDescriptor
    b: MatrixDescriptor
    overwrites: bool = False  # the accumulator's old value is ignored, and need not be set


@dataclass(frozen=True, eq=False)
class WgmmaBatch(Statement):
    """A warpgroup starts a batch of wgmmas, which run in order, after earlier batches.

    Until the batch is awaited, its shared operands are being read, and only another batch may
    touch its accumulators.
    """

    atom: WgmmaAtom
    products: tuple[Wgmma, ...]


@dataclass(frozen=True, eq=False)
class AwaitWgmma(Statement):
    """Waits until at most the latest `pending` of this warp's batches are unfinished."""

    pending: int
