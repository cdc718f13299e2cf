"""Takes turns between the warps of a batch, each running until it has to wait."""

from __future__ import annotations

from fusewright.errors import KernelError
from fusewright.simulator.batch import Batch
from fusewright.simulator.faults import DeadlockError, RaceError, UninitialisedError
from fusewright.simulator.warp import AtBarrier, AtMbarrier, Wait, Warp


class Scheduler:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._numbering = batch, batch.launch.ordering.numbering
        self._running = {n: Warp(batch, n).run() for n in range(self._numbering.warps)}
        self._waits: dict[int, Wait] = {}

    def run(self) -> None:
        try:
            while self._running:
                if not self._take_turns():
                    self._pass_barrier()
        except UninitialisedError:
            self._look_for_writer()
            raise
        self._batch.warpgroups.check_level()
        self._batch.phases.check_none_in_flight()

    def _take_turns(self) -> bool:
        """Runs every warp that can run, and tells whether there was one."""
        ready = [warp for warp in self._running if self._is_ready(self._waits.get(warp))]
        for warp in ready:
            self._waits.pop(warp, None)
            coroutine = self._running.pop(warp)
            if wait := next(coroutine, None):
                self._running[warp], self._waits[warp] = coroutine, wait
        return bool(ready)

    def _is_ready(self, wait: Wait | None) -> bool:
        if isinstance(wait, AtMbarrier):
            return bool((self._batch.phases.started[wait.slots] >= wait.needed).all())
        return wait is None

    def _look_for_writer(self) -> None:
        """A read that came too early is better reported as a race with the write it missed."""
        for _ in range(self._numbering.warps):
            try:
                self._take_turns()
            except RaceError as race:
                raise race from None
            except KernelError:
                continue

    def _pass_barrier(self) -> None:
        barriers: dict[int, AtBarrier] = {}
        for warp, wait in sorted(self._waits.items()):
            if isinstance(wait, AtMbarrier):
                raise self._deadlock(wait)
            barriers[warp] = wait
        first = next(iter(barriers.values()))
        blocks = first.threads.active[:, 0]
        for warp in range(self._numbering.warps):
            other = barriers.get(warp)
            if other is None or other.statement is not first.statement:
                raise self._divergence(first, warp, int(blocks.argmax()))
            if (differ := other.threads.active[:, 0] != blocks).any():
                row = int(differ.argmax())
                raise self._divergence(first, warp if blocks[row] else first.threads.warp, row)
        self._batch.warpgroups.check_level()
        self._batch.pass_barrier(first.threads, warp_only=False)
        self._waits.clear()

    def _deadlock(self, wait: AtMbarrier) -> DeadlockError:
        phases = self._batch.phases
        row = (phases.started[wait.slots] < wait.needed).argmax()
        return DeadlockError(
            f"deadlock: {self._numbering.describe(wait.threads.ids[row])} at {wait.statement.line} "
            f"awaits a phase of {phases.name(wait.slots[row])} that no bulk copy starts"
        )

    def _divergence(self, barrier: AtBarrier, absent_warp: int, row: int) -> KernelError:
        thread = self._numbering.ids(self._batch.blocks, absent_warp)[row, 0]
        return KernelError(
            f"the Barrier at {barrier.statement.line} is in divergent control flow: "
            f"{self._numbering.describe(thread)} does not take part"
        )
