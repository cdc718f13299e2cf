"""Takes turns between the warps of a batch, each running until it has to wait."""

from __future__ import annotations

from fusewright.errors import KernelError
from fusewright.simulator.batch import Batch
from fusewright.simulator.convergence import Visit
from fusewright.simulator.faults import DeadlockError, RaceError, UninitialisedError
from fusewright.simulator.warp import AtMbarrier, Wait, Warp


class Scheduler:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._warps = batch, range(batch.launch.ordering.numbering.warps)
        self._running = {n: Warp(batch, n).run() for n in self._warps}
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
        for _ in self._warps:
            try:
                self._take_turns()
            except RaceError as race:
                raise race from None
            except KernelError:
                continue

    def _pass_barrier(self) -> None:
        barriers: dict[int, Visit] = {}
        for warp, wait in sorted(self._waits.items()):
            if isinstance(wait, AtMbarrier):
                raise self._deadlock(wait)
            barriers[warp] = wait
        first = next(iter(barriers.values()))
        for warp in self._warps:
            first.require(warp, barriers.get(warp))
        self._batch.warpgroups.check_level()
        self._batch.pass_barrier(first.threads, warp_only=False)
        self._waits.clear()

    def _deadlock(self, wait: AtMbarrier) -> DeadlockError:
        phases = self._batch.phases
        row = (phases.started[wait.slots] < wait.needed).argmax()
        return DeadlockError(
            f"deadlock: {wait.threads.describe(row)} at {wait.statement.line} "
            f"awaits a phase of {phases.name(wait.slots[row])} that no bulk copy starts"
        )
