"""Asynchronous copies to shared memory, and the waits for them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

from fusewright.kernel.ir.memory import Cache, Mbarriers, Parameter, Shared, TensorMapped
from fusewright.kernel.ir.values import Ssa, Statement


@dataclass(frozen=True)
class RangeTransfer:
    """`count` elements. In a bulk copy, both offsets and the count are multiples of 16 bytes."""

    destination: Shared
    to: Ssa
    source: Parameter
    start: Ssa
    count: int


@dataclass(frozen=True)
class TmaTransfer:
    """The box at int32 `corner`, to a swizzled array from a row that is a multiple of 8.

    A source that is not swizzled goes to any array, from a multiple of 128 bytes. Elements outside
    its extents arrive as zeros. The corner's first coordinate is a multiple of 16 bytes.
    In im2col mode, the corner ends with a tap for each window, which is added to every position.
    """

    destination: Shared
    to: Ssa
    source: TensorMapped
    corner: tuple[Ssa, ...]

    @property
    def count(self) -> int:
        return math.prod(self.source.box)


@dataclass(frozen=True, eq=False)
class AsyncCopy(Statement):
    """This thread starts to copy 4, 8 or 16 aligned bytes, or to write zeros unless `valid`.

    The source's offset is in bounds even then. Other threads need a barrier after the wait.
    If `in_order`, the whole warp takes part, and lane `l` writes `l` copies' length after lane 0.
    """

    transfer: RangeTransfer
    valid: Ssa | None
    in_order: bool = False


@dataclass(frozen=True, eq=False)
class CommitCopies(Statement):
    """Closes a batch of this thread's `AsyncCopy`s, which may be empty."""


@dataclass(frozen=True, eq=False)
class AwaitCopies(Statement):
    """Waits until at most the latest `pending` of this thread's batches are unfinished."""

    pending: int


@dataclass(frozen=True, eq=False)
class TensorCopy(Statement):
    """A whole warp, whose lanes agree on every operand, has AMD's TDM copy one box of rows.

    The transfer gives the first row. The others lie `stride` elements apart in the source, and are
    followed by a gap of `padding` in the destination. Only the first `inside` rows and columns,
    two int32, are read: the rest arrive as zeros. Lane 0 counts as the thread that copies.
    """

    transfer: RangeTransfer
    rows: int
    stride: int
    padding: int
    inside: tuple[Ssa, Ssa]

    @property
    def columns(self) -> int:
        return self.transfer.count


@dataclass(frozen=True, eq=False)
class AwaitTensorCopies(Statement):
    """Waits until at most the latest `pending` of this warp's `TensorCopy`s are unfinished."""

    pending: int


@dataclass(frozen=True, eq=False)
class InitMbarrier(Statement):
    """One thread prepares an mbarrier, and may use it at once. Others need a barrier first."""

    mbarriers: Mbarriers
    slot: Ssa


@dataclass(frozen=True, eq=False)
class BulkCopy(Statement):
    """One thread arrives at an mbarrier, whose phase then also needs these transfers to end.

    A thread may touch their destinations only after it has awaited that phase.
    """

    mbarriers: Mbarriers
    slot: Ssa
    transfers: tuple[RangeTransfer | TmaTransfer, ...]
    cache: Cache


class ArrivalKind(Enum):
    """What counts as one arrival at an mbarrier."""

    THREAD = "thread"
    WARP = "warp"  # all its lanes take part, and agree on the slot
    COPIES = "copies"  # the end of the `AsyncCopy`s that a thread has started; it does not wait


@dataclass(frozen=True, eq=False)
class ArriveMbarrier(Statement):
    """Counts towards an mbarrier's current phase."""

    mbarriers: Mbarriers
    slot: Ssa
    by: ArrivalKind


@dataclass(frozen=True, eq=False)
class AwaitMbarrier(Statement):
    """Waits for an mbarrier's `phase`, counted from 0, which is the current one or the last.

    What came before that phase's arrivals is then ordered before this thread.
    """

    mbarriers: Mbarriers
    slot: Ssa
    phase: Ssa
