"""Takes turns between the warps of a batch, each running until it has to wait."""

from __future__ import annotations

from fusewright.errors import KernelError
from fusewright.simulator.batch import Batch
from fusewright.simulator.convergence import Visit
from fusewright.simulator.faults import DeadlockError, RaceError, UninitialisedError
from fusewright.simulator.warp import AtBarrier, AtMbarrier, AtNamedBarrier, Wait, Warp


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
        self._batch.warpgroups.check_level(self._warps)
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
        if isinstance(wait, AtNamedBarrier):
            return all(each.is_open for each in wait.rounds)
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
        """No warp can run, so the block or a role is all at one barrier, or there is a fault."""
        waits = dict(sorted(self._waits.items()))
        barriers = {n: wait for n, wait in waits.items() if isinstance(wait, AtBarrier)}
        for warps in dict.fromkeys(wait.warps for wait in barriers.values()):
            visits = {n: wait.visit for n, wait in barriers.items() if wait.warps == warps}
            if all(n in visits or n not in waits for n in warps):
                self._open(warps, visits)
                return
        if stuck := [self._describe(w) for w in waits.values() if not isinstance(w, AtBarrier)]:
            stuck += [self._describe(wait) for wait in barriers.values()]
            places = {place: f"{who} at {place}" for who, place in reversed(stuck)}
            reasons = dict.fromkeys(places[place] for _, place in stuck)
            raise DeadlockError(f"deadlock: {'; '.join(reasons)}")
        self._open(next(iter(barriers.values())).warps, {n: w.visit for n, w in barriers.items()})

    def _open(self, warps: range, visits: dict[int, Visit]) -> None:
        first = next(iter(visits.values()))
        for warp in warps:
            first.require(warp, visits.get(warp))
            del self._waits[warp]
        self._batch.warpgroups.check_level(warps)
        if warps == self._warps:
            self._batch.pass_barrier(first.threads, warp_only=False)
        else:
            self._batch.pass_role_barrier([visits[warp].threads for warp in warps])

    def _describe(self, wait: Wait) -> tuple[str, str]:
        """A thread that is stuck, and where and why."""
        if isinstance(wait, AtBarrier):
            return wait.visit.threads.describe(), f"{wait.visit.statement.line} waits at a barrier"
        if isinstance(wait, AtNamedBarrier):
            row = next(n for n, each in enumerate(wait.rounds) if not each.is_open)
            who = wait.threads.describe(row * wait.threads.numbering.lanes)
            return who, f"{wait.statement.line} waits at {wait.rounds[row]}"
        phases = self._batch.phases
        row = int((phases.started[wait.slots] < wait.needed).argmax())
        phase = (
            f"a phase of {phases.name(wait.slots[row])} {phases.describe_arrivals(wait.slots[row])}"
        )
        return wait.threads.describe(row), f"{wait.statement.line} awaits {phase}"
