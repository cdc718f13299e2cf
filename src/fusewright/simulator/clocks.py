"""Vector clocks: how far each thread has seen the others of its block, past block barriers.

A clock has a time for each of the block's threads, before which that thread's accesses are seen.
Only kernels with roles, named barriers or counted arrivals have clocks.
"""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.simulator.threads import Numbering


class Clocks:
    """Those of a batch. Mostly a warp learns as one, so few threads need their own."""

    def __init__(self, numbering: Numbering, blocks: range) -> None:
        self._numbering, self._first = numbering, blocks.start << numbering.thread_bits
        self.width = 1 << numbering.thread_bits
        self._count = len(blocks) * self.width
        self._of_warps = np.zeros((self._count >> numbering.lane_bits, self.width), np.int64)
        self._own = np.zeros((1, self.width), np.int64)
        self._own_rows = np.zeros(self._count, np.intp)  # row 0 is for threads that have none

    def seen(self, threads: Array, others: Array) -> Array:
        """Each thread's time for another of its block. Earlier batches have seen nothing."""
        own, column = threads - self._first, self._numbering.within_block(others)
        is_here, own = own >= 0, np.maximum(own, 0)
        times = self._of_warps[own >> self._numbering.lane_bits, column]
        if len(self._own) > 1:
            times = np.maximum(times, self._own[self._own_rows[own], column])
        return np.asarray(times * is_here)

    def of(self, threads: Array, groups: Array, synced: Array, now: int) -> Array:
        """What each group of threads, numbered from 0, has seen and done. A group is in one warp.

        `synced` is when each thread's warp last passed a barrier.
        """
        own, bits = threads - self._first, self._numbering.lane_bits
        some = np.unique(groups, return_index=True)[1]
        clocks = self._of_warps[own[some] >> bits]
        if (apart := np.flatnonzero(self._own_rows[own])).size:
            np.maximum.at(clocks, groups[apart], self._own[self._own_rows[own[apart]]])
        columns = self._numbering.within_block(threads)
        mates = (
            np.arange(len(some))[:, None],
            (columns[some, None] >> bits << bits) + np.arange(1 << bits),
        )
        clocks[mates] = np.maximum(clocks[mates], synced[some, None])
        clocks[groups, columns] = now
        return np.asarray(clocks)

    def tell_warps(self, members: Array, clocks: Array) -> None:
        """Each is named by one of its threads."""
        warps = members - self._first >> self._numbering.lane_bits
        self._of_warps[warps] = np.maximum(self._of_warps[warps], clocks)

    def tell_threads(self, threads: Array, clocks: Array) -> None:
        own = threads - self._first
        if (new := own[self._own_rows[own] == 0]).size:
            self._own_rows[new] = len(self._own) + np.arange(new.size)
            self._own = np.concatenate([self._own, np.zeros((new.size, self.width), np.int64)])
        rows = self._own_rows[own]
        self._own[rows] = np.maximum(self._own[rows], clocks)

    def pool(self, members: Array) -> None:
        """A warp's barrier tells it what any of its threads has seen."""
        bits = self._numbering.lane_bits
        rows = self._own_rows.reshape(-1, 1 << bits)[members - self._first >> bits]
        if rows.any():
            self.tell_warps(members, self._own[rows].max(axis=1))
