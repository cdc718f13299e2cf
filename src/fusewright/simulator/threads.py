"""The threads that run a statement together: one warp from each block of a batch.

A value is an array of shape `[blocks, lanes, width]`, and a mask one of `[blocks, lanes]`. Either
of the first two axes has length 1 where the value does not vary along it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import SupportsIndex

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.kernel.ir import Kernel


class Numbering:
    """Names each thread of a launch by an id, with bit fields for its block, warp and lane."""

    def __init__(self, kernel: Kernel) -> None:
        self.lanes = kernel.lanes
        self.warps = -(-kernel.threads // kernel.lanes)
        self.lane_bits = (self.lanes - 1).bit_length()
        self.thread_bits = self.lane_bits + (self.warps - 1).bit_length()
        self.bits = self.thread_bits + (kernel.blocks - 1).bit_length()

    def ids(self, blocks: range, warp: int) -> Array:
        first = np.arange(blocks.start, blocks.stop)[:, None] << self.thread_bits
        return first + (warp << self.lane_bits) + np.arange(self.lanes)

    def within_block(self, ids: Array) -> Array:
        return ids & ((1 << self.thread_bits) - 1)

    def describe(self, thread: int) -> str:
        block, within = divmod(int(thread), 1 << self.thread_bits)
        warp, lane = divmod(within, 1 << self.lane_bits)
        return f"thread {warp * self.lanes + lane} of block {block}"


@dataclass(frozen=True, eq=False)
class Threads:
    """At least one is active."""

    numbering: Numbering
    warp: int
    grid: Array  # the ids of them all, active or not
    mask: Array | None = None  # None where all are active

    def where(self, condition: Array) -> Threads | None:
        mask = condition if self.mask is None else condition & self.mask
        if mask.all():
            return self
        return replace(self, mask=mask) if mask.any() else None

    def among(self, chosen: Array) -> Threads | None:
        """Like `where`, with one flag for each active thread."""
        mask = np.zeros(self.grid.shape, bool)
        mask[self.active] = chosen
        return self.where(mask)

    def only(self, lanes: list[int]) -> Threads:
        """Some lanes of whole warps, as if they were all that a warp has."""
        mask = None if self.mask is None else self.mask[:, :1]
        return replace(self, grid=self.grid[:, lanes], mask=mask)

    @cached_property
    def active(self) -> Array:
        return np.broadcast_to(True if self.mask is None else self.mask, self.grid.shape)

    @cached_property
    def ids(self) -> Array:
        """Of the active threads."""
        return self.grid.ravel() if self.mask is None else self.grid[self.active]

    @cached_property
    def rows(self) -> Array:
        """Each active thread's block, counted within the batch."""
        return np.nonzero(self.active)[0]

    def select(self, value: Array) -> Array:
        """The active threads' part of a value, as `[threads, width]`."""
        if value.shape[:2] != self.grid.shape:
            value = np.broadcast_to(value, (*self.grid.shape, value.shape[2]))
        return value.reshape(-1, value.shape[2]) if self.mask is None else value[self.active]

    def whole_warps(self, choices: Array) -> slice | None:
        """Picks a thread of each warp, if the active ones are whole warps that choose alike."""
        lanes = self.numbering.lanes
        if self.ids.size != lanes * self.active.any(axis=1).sum():
            return None
        by_warp = choices.reshape(-1, lanes)
        return slice(0, None, lanes) if (by_warp == by_warp[:, :1]).all() else None

    def describe(self, row: SupportsIndex = 0) -> str:
        """Names one of the active threads."""
        return self.numbering.describe(self.ids[row])
