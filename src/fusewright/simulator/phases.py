"""The phases of every mbarrier slot in a batch of blocks, and what each thread knows of them.

A copy's data moves as soon as it starts, but it might take any time. So a phase counts as complete
only for those who have awaited it, or who follow such a thread through a barrier or an mbarrier.
"""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.faults import RaceError
from fusewright.simulator.ordering import Ordering
from fusewright.simulator.threads import Threads


class Phases:
    """Slots are numbered across arrays and blocks, and counts run on across `InitMbarrier`."""

    def __init__(self, kernel: ir.Kernel, ordering: Ordering, blocks: int) -> None:
        self.ordering, self._numbering = ordering, ordering.numbering
        self._firsts: dict[ir.Mbarriers, int] = {}
        self._names: list[str] = []
        expected: list[int] = []
        for array in kernel.shared:
            if isinstance(array, ir.Mbarriers):
                self._firsts[array] = len(self._names)
                self._names += [f"{array.name}[{slot}]" for slot in range(array.size)]
                expected += [array.arrivals] * array.size
        self._shape = blocks, len(self._names), 1 << self._numbering.thread_bits
        slots = blocks * len(self._names)
        self.started = np.zeros(slots, np.int64)  # phases that have had all their arrivals
        self._expected = np.tile(np.array(expected, np.int64), blocks)
        self._arrived = np.zeros(slots, np.int64)  # for the next
        self._copying = np.zeros(slots, np.int64)  # how many phases it takes to end every copy
        self._started_by = np.zeros(slots, np.int64)
        self._started_before_init = np.zeros(slots, np.int64)
        # By slot and thread.
        self.awaited = np.zeros((slots, self._shape[2]), np.int32)
        self.known = np.zeros_like(self.awaited)
        self._last_waits = np.zeros(self.awaited.shape, np.int64)
        # The `news` of all arrivals so far, and of those up to the last whole phase.
        width = (self._shape[2] + len(self._names)) * ordering.has_clocks
        self._gathered, self._published = np.zeros((2, slots, width), np.int64)

    def slots(self, threads: Threads, mbarriers: ir.Mbarriers, slot: Array) -> Array:
        first = threads.rows * len(self._names) + self._firsts[mbarriers]
        return np.asarray(first + threads.select(slot)[:, 0].astype(np.int64))

    def name(self, slot: int) -> str:
        return self._names[slot % len(self._names)]

    def initialise(self, threads: Threads, slots: Array, line: str) -> None:
        self._check_idle(threads, slots, self.ordering.tick(line), "initialised again")
        self._started_before_init[slots], self._arrived[slots] = self.started[slots], 0
        self.known[slots] = self.started[slots, None]

    def arrive(self, threads: Threads, slots: Array, line: str, *, copies: bool) -> Array:
        """Counts each thread in. Gives how many phases it then takes to see its `copies`."""
        now, describe = self.ordering.tick(line), self.ordering.describe
        verb = "given another bulk copy" if copies else "given another arrival"
        self._check_idle(threads, slots, now, verb)
        stamps, needed = now + threads.ids, self.started[slots] + 1
        self._started_by[slots] = stamps
        np.add.at(self._arrived, slots, 1)
        if (excess := self._arrived[slots] > self._expected[slots]).any():
            slot, row = slots[excess.argmax()], excess.argmax()
            what = "bulk copies" if copies else "arrivals"
            raise RaceError(
                f"race on {self.name(slot)}: {what} by {describe(stamps[row])} and "
                f"{describe(self._started_by[slot])} at once, where a phase takes "
                f"{self._expected[slot]}"
            )
        if copies:
            self._copying[slots] = needed
        if self.ordering.has_clocks:
            distinct, groups = np.unique(slots, return_inverse=True)
            news = self.news(threads, groups)
            self._gathered[distinct] = np.maximum(self._gathered[distinct], news)
        self._complete(np.unique(slots[self._arrived[slots] == self._expected[slots]]))
        return np.asarray(needed)

    def _complete(self, slots: Array) -> None:
        ordering, waits, last = self.ordering, self._last_waits[slots], self._started_by[slots]
        # A waiter that comes late finds the slot two phases on, and cannot tell that from none.
        late = ~ordering.by_barriers(waits, ordering.thread_of(last)[:, None])
        if ordering.has_clocks:
            late &= waits >> self._numbering.bits >= self._gathered[slots, : self._shape[2]]
            self._published[slots] = self._gathered[slots]
        if late.any():
            row, column = np.argwhere(late)[0]
            raise self._overtaken(slots[row], waits[row, column], last[row])
        self.started[slots] += 1
        self._arrived[slots] = 0

    def news(self, threads: Threads, groups: Array) -> Array:
        """What each group of threads can pass on: a clock, and then the phases that it knows."""
        clocks = self.ordering.released(threads.ids, groups)
        phases = np.zeros((len(clocks), len(self._names)), np.int64)
        np.maximum.at(phases, groups, self.known.reshape(self._shape)[self._places(threads)])
        return np.hstack([clocks, phases])

    def learn(self, threads: Threads, news: Array, which: Array) -> None:
        """Each thread gets one row of `news`."""
        width, known, at = self._shape[2], self.known.reshape(self._shape), self._places(threads)
        self.ordering.acquire(threads, news[:, :width], which)
        known[at] = np.maximum(known[at], news[which, width:])

    def _places(self, threads: Threads) -> tuple[Array, slice, Array]:
        return threads.rows, slice(None), self._numbering.within_block(threads.ids)

    def describe_arrivals(self, slot: int) -> str:
        if self._expected[slot] == 1 and not self.ordering.has_clocks:
            return "that no bulk copy starts"
        return f"that has had {self._arrived[slot]} of its {self._expected[slot]} arrivals"

    def needed(self, threads: Threads, slots: Array, phase: Array, line: str) -> Array:
        """How many phases each thread's slot must have had before its wait ends."""
        phases = threads.select(phase)[:, 0].astype(np.int64)
        before = self._started_before_init[slots] + phases
        known = self.known[slots, self._numbering.within_block(threads.ids)]
        if (ahead := (known < before) | (phases < 0)).any():
            row = ahead.argmax()
            raise KernelError(
                f"{threads.describe(row)} at {line} awaits phase "
                f"{phases[row]} of {self.name(slots[row])}, but is not ordered after a wait for "
                f"phase {phases[row] - 1}"
            )
        return np.asarray(before + 1)

    def end_wait(self, threads: Threads, slots: Array, needed: Array, line: str) -> None:
        stamps = self.ordering.tick(line) + threads.ids
        if (late := self.started[slots] > needed).any():
            row = late.argmax()
            raise self._overtaken(slots[row], stamps[row], self._started_by[slots[row]])
        at = slots, self._numbering.within_block(threads.ids)
        self.awaited[at] = self.known[at] = needed
        self._last_waits[at] = stamps
        if self.ordering.has_clocks:
            self.learn(threads, self._published, slots)

    def share(self, blocks: Array, warp: int | None) -> None:
        """A barrier tells one warp, or a whole block, what any of its threads knows."""
        if not self._names:
            return
        known = self.known.reshape(self._shape)
        if warp is not None:
            bits = self._numbering.lane_bits
            known = known[..., warp << bits : (warp + 1) << bits]
        known[blocks] = known[blocks].max(axis=2, keepdims=True)

    def check_none_in_flight(self) -> None:
        if (flying := self.awaited.max(axis=1) < self._copying).any():
            slot = int(flying.argmax())
            raise KernelError(
                f"the bulk copy on {self.name(slot)} by "
                f"{self.ordering.describe(self._started_by[slot])} is still in flight when its "
                f"block ends"
            )

    def _check_idle(self, threads: Threads, slots: Array, now: int, verb: str) -> None:
        known = self.known[slots, self._numbering.within_block(threads.ids)]
        if (busy := known < self.started[slots]).any():
            row, describe = busy.argmax(), self.ordering.describe
            slot = slots[row]
            what = "copy" if self._copying[slot] == self.started[slot] else "arrival"
            raise KernelError(
                f"{self.name(slot)} is {verb} by {describe(now + threads.ids[row])} while "
                f"the {what} by {describe(self._started_by[slot])} may be in flight"
            )

    def _overtaken(self, slot: int, wait: int, copy: int) -> RaceError:
        describe, what = self.ordering.describe, "bulk copy" if self._copying[slot] else "arrival"
        return RaceError(
            f"race on {self.name(slot)}: the wait by {describe(wait)} may be overtaken by a later "
            f"phase's {what} by {describe(copy)}"
        )
