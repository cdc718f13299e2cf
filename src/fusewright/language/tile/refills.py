"""Fills a pipeline's stages with no producers: the threads that use tiles copy them too."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusewright.core.index import Index
from fusewright.language.control import loop, when
from fusewright.language.copies import Signals, await_copies, await_tensor_copies, commit_copies
from fusewright.language.indices import IndexEmitter
from fusewright.language.threads import barrier
from fusewright.language.tile.scheduler import Runs, StepRun
from fusewright.language.tile.stages import Stages
from fusewright.language.tile.tiled_copy import CopyAtom
from fusewright.language.tracer import current
from fusewright.language.values import Value, maximum


class Refills:
    """Copies run `ahead` of the step in use. Derived barriers say when a stage is free."""

    def __init__(
        self, stages: Stages, ahead: int, *, in_wait: bool, per_warp: bool, turns: Value | None
    ) -> None:
        trace, self._indices = current(), IndexEmitter.current()
        self._stages, self._ahead, self._in_wait = stages, ahead, in_wait
        self._turns = turns
        self._has_early = any(key.early for key in stages.groups)
        self._signals = {
            key: Signals(f"arrived{len(trace.shared)}", rings[0].slots, per_warp=per_warp)
            for key, rings in stages.groups.items()
            if any(ring.uses_tma for ring in rings)
        }
        self._asker = self._indices.thread % (trace.chip.lanes if per_warp else trace.threads)
        if self._signals:
            with when(self._indices.below(self._asker, 1)):
                for signals in self._signals.values():
                    for stage in map(Index.of, range(stages.count)):
                        signals.init(self._indices.index(stages.rings[0].slot(stage)))

    @staticmethod
    def start(feeds: Sequence[tuple[Refills, Runs]], pause: Callable[[], None]) -> None:
        for feed, runs in feeds:
            if feed._has_early:
                with runs.first() as run:
                    feed._request_early(run)
        pause()

    def begin(self, run: StepRun) -> None:
        if self._has_early and run.follows is not False:
            with when(run.follows):
                self._request_early(run)
        for number in range(self._ahead):
            if self._turns is None:
                self._request(run, run.first + number, early=False)
            else:
                self._request_in_turns(run, number, self._turns)
            self._commit()

    def _request_in_turns(self, run: StepRun, number: int, turns: Value) -> None:
        """Warps ask for their tiles once those of the turn before have arrived."""
        trace, step = current(), run.first + number
        warp = self._indices.index(self._indices.thread // trace.chip.lanes)
        with loop(0, maximum(turns, 1)) as turn:
            is_awaited = turn < turns - int(number == self._ahead - 1)  # none follows the last
            with when(turn.eq(warp * turns // (trace.threads // trace.chip.lanes))):
                self._request(run, step, early=False)
                with when(is_awaited & self._indices.below(step, run.stop)):
                    self._await_signals(run, step)
            with when(is_awaited):
                barrier()

    def wait(self, run: StepRun, now: Index) -> None:
        # With the wait first, one barrier both publishes this step and frees the stage to refill.
        if self._ahead:
            self._await(run, now, self._ahead - 1)
        if self._in_wait:
            self.release(run, now)
        if not self._ahead:
            self._await(run, now, 0)
        self._await_signals(run, now)

    def _await_signals(self, run: StepRun, now: Index) -> None:
        index, stages = self._indices.index, self._stages
        for key, signals in self._signals.items():
            if not run.is_past(own := now - key.lag):
                turn = own + run.turns
                signals.wait(index(stages.rings[0].slot(turn)), index(turn // stages.count))

    def release(self, run: StepRun, step: Index) -> None:
        self._request(run, step + self._ahead)
        self._commit()

    def finish(self, run: StepRun) -> None:
        """The barrier before the next run's first copies frees the stages."""

    def _request_early(self, run: StepRun) -> None:
        for number in range(self._ahead):
            self._request(run, run.first + number, early=True)

    def _request(self, run: StepRun, step: Index, *, early: bool | None = None) -> None:
        stages = self._stages
        for lag in range(stages.lag + 1):
            own = step - lag
            groups = {
                key: rings
                for key, rings in stages.groups.items()
                if key.lag == lag and early in (None, key.early)
                if any(ring.sample.staging.leaves for ring in rings)
            }
            if not groups or run.is_past(own):
                continue
            with when(self._indices.below(own, run.stop)):
                tiles, turn = stages.at(run, own), own + run.turns
                if by_tma := [key for key in groups if key in self._signals]:
                    with when(self._indices.below(self._asker, 1)):
                        slot = self._indices.index(stages.rings[0].slot(turn))
                        for key in by_tma:
                            parts = [t for r in groups[key] for t in r.transfers(tiles[r], turn)]
                            self._signals[key].copy(slot, parts, key.cache)
                for ring in (ring for rings in groups.values() for ring in rings):
                    ring.copy(tiles[ring], turn)

    def _commit(self) -> None:
        if CopyAtom.ASYNC in self._stages.atoms:
            commit_copies()

    def _await(self, run: StepRun, step: Index, pending: int) -> None:
        """Waits for the copies that threads and warps make, but for so many later steps'."""
        if CopyAtom.ASYNC in self._stages.atoms:
            await_copies(pending)
        if count := sum(ring.tensor_copies for ring in self._stages.rings):
            # These are counted one by one, so near the end there are fewer to leave pending.
            await_tensor_copies(count * pending)
            under_way = not self._stages.lag and self._indices.below(step + pending, run.stop)
            if under_way is not True:
                with when(under_way is False or ~under_way):
                    await_tensor_copies(0)
