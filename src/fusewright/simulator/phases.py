"""The phases of every mbarrier slot in a batch of blocks, and what each thread knows of them.

A copy's data moves as soon as it starts, but it might take any time. So a phase counts as complete
only for those who have awaited it, or who follow such a thread through a barrier.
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
        for array in kernel.shared:
            if isinstance(array, ir.Mbarriers):
                self._firsts[array] = len(self._names)
                self._names += [f"{array.name}[{slot}]" for slot in range(array.size)]
        self._shape = blocks, len(self._names), 1 << self._numbering.thread_bits
        slots = blocks * len(self._names)
        self.started = np.zeros(slots, np.int64)
        self._started_by = np.zeros(slots, np.int64)
        self._started_before_init = np.zeros(slots, np.int64)
        # By slot and thread.
        self.awaited = np.zeros((slots, self._shape[2]), np.int32)
        self.known = np.zeros_like(self.awaited)
        self._last_waits = np.zeros(self.awaited.shape, np.int64)

    def slots(self, threads: Threads, mbarriers: ir.Mbarriers, slot: Array) -> Array:
        first = threads.rows * len(self._names) + self._firsts[mbarriers]
        return np.asarray(first + threads.select(slot)[:, 0].astype(np.int64))

    def name(self, slot: int) -> str:
        return self._names[slot % len(self._names)]

    def initialise(self, threads: Threads, slots: Array, line: str) -> None:
        self._check_idle(threads, slots, self.ordering.tick(line), "initialised again")
        self._started_before_init[slots] = self.started[slots]
        self.known[slots] = self.started[slots, None]

    def start(self, threads: Threads, slots: Array, line: str) -> None:
        now, describe = self.ordering.tick(line), self.ordering.describe
        self._check_idle(threads, slots, now, "given another bulk copy")
        waits, stamps = self._last_waits[slots], now + threads.ids
        # A waiter that comes late finds the slot two phases on, and cannot tell that from none.
        late = ~self.ordering.by_barriers(waits, threads.ids[:, None])
        if late.any():
            row, column = np.argwhere(late)[0]
            raise self._overtaken(slots[row], waits[row, column], stamps[row])
        self._started_by[slots] = stamps
        if (lost := self._started_by[slots] != stamps).any():
            row = lost.argmax()
            raise RaceError(
                f"race on {self.name(slots[row])}: bulk copies by {describe(stamps[row])} and "
                f"{describe(self._started_by[slots[row]])} at once"
            )
        self.started[slots] += 1

    def needed(self, threads: Threads, slots: Array, phase: Array, line: str) -> Array:
        """How many copies must have started on each thread's slot before its wait ends."""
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
        if (flying := self.awaited.max(axis=1) < self.started).any():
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
            raise KernelError(
                f"{self.name(slots[row])} is {verb} by {describe(now + threads.ids[row])} while "
                f"the copy by {describe(self._started_by[slots[row]])} may be in flight"
            )

    def _overtaken(self, slot: int, wait: int, copy: int) -> RaceError:
        describe = self.ordering.describe
        return RaceError(
            f"race on {self.name(slot)}: the wait by {describe(wait)} may be overtaken by a later "
            f"phase's bulk copy by {describe(copy)}"
        )
