"""Happens-before: whether barriers and arrivals order an earlier access before a thread.

Every recorded access ticks one clock. Its *stamp* packs that time above the thread's id, and a
stamp that is not positive is ordered before everything.
"""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.kernel.ir import Kernel
from fusewright.simulator.clocks import Clocks
from fusewright.simulator.threads import Numbering, Threads

# The columns of the table of arrivals.
_STAMP, _WARP_SYNCED, _BLOCK_SYNCED, _ACQUIRED_BY = range(4)


class Ordering:
    def __init__(self, kernel: Kernel, *, has_clocks: bool) -> None:
        self.numbering, self.has_clocks = Numbering(kernel), has_clocks
        self.clocks = Clocks(self.numbering, range(0))
        self._lines = [""]  # by time
        # When each block, and each warp, last passed a barrier of its own.
        self._block_synced = np.zeros(kernel.blocks, np.int64)
        warp_bits = self.numbering.bits - self.numbering.lane_bits
        self._warp_synced = np.zeros(1 << warp_bits, np.int64)
        self._arrivals = np.zeros((kernel.blocks, 1, 4), np.int64)
        self._arrival_clocks = np.zeros(
            (kernel.blocks, 1, self.clocks.width * has_clocks), np.int64
        )
        self._arrival_counts = [0] * kernel.blocks
        self._waiting: dict[object, list[tuple[int, int]]] = {}

    def begin(self, blocks: range) -> None:
        """Goes on to the next batch."""
        if self.has_clocks:
            self.clocks = Clocks(self.numbering, blocks)

    def tick(self, line: str) -> int:
        """The time of a new access, which a thread's id is added to for its stamp."""
        self._lines.append(line)
        return (len(self._lines) - 1) << self.numbering.bits

    def thread_of(self, stamps: Array) -> Array:
        return stamps & ((1 << self.numbering.bits) - 1)

    def describe(self, stamp: int) -> str:
        thread = abs(int(stamp)) % (1 << self.numbering.bits)
        return f"{self.numbering.describe(thread)} at {self.line_of(stamp)}"

    def line_of(self, stamp: int) -> str:
        return self._lines[abs(int(stamp)) >> self.numbering.bits]

    def synchronise(self, members: Array, *, warp_only: bool) -> None:
        """Passes a barrier in the warps, or the blocks, that these threads belong to."""
        if warp_only:
            self._warp_synced[members >> self.numbering.lane_bits] = len(self._lines)
            if self.has_clocks:
                self.clocks.pool(members)
        else:
            self._block_synced[members >> self.numbering.thread_bits] = len(self._lines)

    def released(self, threads: Array, groups: Array) -> Array:
        """For each group of threads, a clock of all that comes before what they do next."""
        synced = self._warp_synced[threads >> self.numbering.lane_bits]
        return self.clocks.of(threads, groups, synced, len(self._lines))

    def acquire(self, threads: Threads, clocks: Array, which: Array) -> None:
        """Each thread learns one of the clocks."""
        if (firsts := threads.whole_warps(which)) is not None:
            self.clocks.tell_warps(threads.ids[firsts], clocks[which[firsts]])
        else:
            self.clocks.tell_threads(threads.ids, clocks[which])

    def arrive(self, counter: object, stamp: int, *, last: bool) -> None:
        """Notes what a thread had seen when it arrived, and hands it all to the last one."""
        thread = stamp % (1 << self.numbering.bits)
        block = thread >> self.numbering.thread_bits
        place = self._arrival_counts[block]
        self._arrival_counts[block] += 1
        if place == self._arrivals.shape[1]:
            self._arrivals = np.concatenate([self._arrivals, np.zeros_like(self._arrivals)], 1)
            self._arrival_clocks = np.pad(self._arrival_clocks, ((0, 0), (0, place), (0, 0)))
        warp_synced = self._warp_synced[thread >> self.numbering.lane_bits]
        self._arrivals[block, place] = stamp, warp_synced, self._block_synced[block], 0
        if self.has_clocks:
            self._arrival_clocks[block, place] = self.released(np.array([thread]), np.array([0]))[0]
        self._waiting.setdefault(counter, []).append((block, place))
        if last:
            blocks, places = zip(*self._waiting.pop(counter), strict=True)
            self._arrivals[blocks, places, _ACQUIRED_BY] = stamp

    def by_barriers(self, earlier: Array, threads: Array) -> Array:
        warp_synced = self._warp_synced[threads >> self.numbering.lane_bits]
        block_synced = self._block_synced[threads >> self.numbering.thread_bits]
        ordered = self._precedes(earlier, threads, warp_synced, block_synced)
        if self.has_clocks and not ordered.all():
            is_seen = earlier >> self.numbering.bits < self.clocks.seen(threads, earlier)
            ordered |= is_seen & ~self.in_other_block(earlier, threads)
        return ordered

    def by_anything(self, earlier: Array, threads: Array) -> Array:
        ordered = self.by_barriers(earlier, threads)
        if not ordered.all():
            unsure = ~ordered
            later = np.broadcast_to(threads, ordered.shape)[unsure]
            ordered[unsure] = self._by_arrivals(earlier[unsure], later)
        return ordered

    def in_other_block(self, earlier: Array, threads: Array) -> Array:
        apart = (self.thread_of(earlier) ^ threads) >> self.numbering.thread_bits
        return np.asarray((earlier > 0) & (apart != 0))

    def _precedes(self, earlier: Array, threads: Array, warp: Array, block: Array) -> Array:
        time, apart = earlier >> self.numbering.bits, self.thread_of(earlier) ^ threads
        by_warp = (apart < 1 << self.numbering.lane_bits) & (time < warp)
        by_block = (apart < 1 << self.numbering.thread_bits) & (time < block)
        return np.asarray((earlier <= 0) | (apart == 0) | by_warp | by_block)

    def _by_arrivals(self, earlier: Array, threads: Array) -> Array:
        """Follows each access from counter to counter until it reaches its thread, or ends."""
        ordered = np.zeros(earlier.shape, bool)
        pairs = np.arange(earlier.size)
        while pairs.size:
            stamps, back = np.unique(earlier, return_inverse=True)
            acquirers = self._acquirers(stamps)[back]
            rows, columns = np.nonzero(acquirers)
            pairs, earlier = pairs[rows], acquirers[rows, columns]
            ordered[pairs[self.by_barriers(earlier, threads[pairs])]] = True
            going = ~ordered[pairs]
            pairs, earlier = pairs[going], earlier[going]
        return ordered

    def _acquirers(self, stamps: Array) -> Array:
        """For each access, the distinct last arrivals that it was handed to, padded with zeros."""
        blocks = self.thread_of(stamps) >> self.numbering.thread_bits
        arrivals = self._arrivals[blocks]
        arrived, earlier = arrivals[..., _STAMP], stamps[:, None]
        synced = arrivals[..., _WARP_SYNCED], arrivals[..., _BLOCK_SYNCED]
        released = (earlier < arrived) & self._precedes(earlier, self.thread_of(arrived), *synced)
        if self.has_clocks:
            seen = self._arrival_clocks[blocks, :, self.numbering.within_block(stamps)]
            released |= earlier >> self.numbering.bits < seen
        acquirers = np.sort(np.where(released, arrivals[..., _ACQUIRED_BY], 0))
        acquirers[:, 1:][acquirers[:, 1:] == acquirers[:, :-1]] = 0
        return np.asarray(acquirers[:, acquirers.any(axis=0)])
