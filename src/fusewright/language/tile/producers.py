"""Fills a pipeline's stages by producer warps, which meet the consumers only at mbarriers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.kernel.ir import ArrivalKind
from fusewright.language.control import all_of, loop, when
from fusewright.language.copies import Signals, await_copies, commit_copies
from fusewright.language.hints import hoist_from_loop
from fusewright.language.indices import IndexEmitter
from fusewright.language.roles import role
from fusewright.language.tile.rings import Ring
from fusewright.language.tile.scheduler import Runs, StepRun
from fusewright.language.tile.stages import Stages
from fusewright.language.tile.staging import StagedTile
from fusewright.language.tile.tiled_copy import CopyAtom
from fusewright.language.tracer import current, error
from fusewright.language.values import Value

# A producer's registers: to ask TMA, to make copies of its own, and for each line that it copies.
_TO_ASK, _TO_COPY, _FOR_A_LINE = 32, 40, 2


class Producers:
    """A stage is `full` once its copies have arrived, and `empty` once each consumer warp is done.

    A consumer still uses the `kept` steps before the one that it releases.
    """

    def __init__(self, stages: Stages, warps: int, keep: int, *, in_wait: bool) -> None:
        trace, self._indices = current(), IndexEmitter.current()
        if stages.lag:
            raise error("producers take no tile that lags")
        self._stages, self._warps, self._in_wait = stages, warps, in_wait
        self._kept, self._threads = keep + in_wait, warps * trace.chip.lanes
        self._by_tma = {k: v for k, v in stages.groups.items() if any(r.uses_tma for r in v)}
        self._by_threads = CopyAtom.ASYNC in stages.atoms
        self._arrivals = len(self._by_tma) + self._threads * self._by_threads
        if not self._arrivals:
            return
        number, consumers = len(trace.shared), trace.threads // trace.chip.lanes
        self._full = Signals(f"full{number}", stages.count, arrivals=self._arrivals)
        self._empty = Signals(f"empty{number}", stages.count, arrivals=consumers)
        with when(self._indices.below(self._indices.thread, 1)):
            for stage in range(stages.count):
                self._full.init(stage)
                self._empty.init(stage)

    @staticmethod
    def start(feeds: Sequence[tuple[Producers, Runs]], pause: Callable[[], None]) -> None:
        """Forks. What is traced after this is the consumers'.

        Several pipelines have a warp each, so that none waits for a stage of another's.
        """
        first = feeds[0][0]
        if len(feeds) > 1 and (len(feeds) > first._warps or any(x._by_threads for x, _ in feeds)):
            raise error("pipelines that share producers need a warp each, and take no cp.async")
        busy = [(warp, feed, runs) for warp, (feed, runs) in enumerate(feeds) if feed._arrivals]
        with role(first._warps, registers=first._registers()):
            for warp, feed, runs in busy:
                if any(key.early for key in feed._stages.groups):
                    with feed._working(warp), runs.first() as run:
                        feed._fill_early(run)
            pause()
            for warp, feed, runs in busy:
                with feed._working(warp), runs.each() as run:
                    feed._fill(run)
            if first._by_threads:  # no thread ends before its copies do
                commit_copies()
                await_copies()
        pause()

    def begin(self, run: StepRun) -> None:
        """The producers are already at it."""

    def wait(self, run: StepRun, now: Index) -> None:
        if self._in_wait:
            self.release(run, now)
        if self._arrivals:
            self._full.wait(*self._slot_and_phase(now + run.turns))

    def release(self, run: StepRun, step: Index) -> None:
        own = step - self._kept
        if self._arrivals and (exists := self._indices.below(run.first - 1, own)) is not False:
            with when(exists):
                slot = (own + self._stages.count + run.turns) % self._stages.count
                self._empty.arrive(self._indices.index(slot), ArrivalKind.WARP)

    def finish(self, run: StepRun) -> None:
        for beyond in range(self._kept):
            self.release(run, run.stop + beyond)

    def _registers(self) -> int:
        """A line's address stays in registers from one step to the next."""
        leaves = (leaf for ring in self._stages.rings for leaf in ring.sample.staging.leaves)
        copies = [x.shape.panel // x.width for x in leaves if x.atom is CopyAtom.ASYNC]
        lines = sum(-(-each // self._threads) for each in copies)
        return _TO_COPY + _FOR_A_LINE * lines if copies else _TO_ASK

    @contextmanager
    def _working(self, warp: int) -> Iterator[None]:
        """If TMA brings every tile, one thread does all the work."""
        thread = self._indices.index(self._indices.thread)
        with when(self._by_threads or thread.eq(warp * current().chip.lanes)):
            yield

    def _fill_early(self, run: StepRun) -> None:
        with self._steps(
            run, self._indices.least(run.stop, run.first + self._stages.count)
        ) as step:
            self._request(self._stages.at(run, step), step + run.turns, early=True)

    def _fill(self, run: StepRun) -> None:
        below, count = self._indices.below, self._stages.count
        with self._steps(run, self._indices.index(run.stop)) as step:
            tiles, turn = self._stages.at(run, step), step + run.turns
            slot, phase = self._slot_and_phase(turn)
            if (is_reused := below(Index.of(count - 1), turn)) is not False:
                with when(is_reused):
                    self._empty.wait(slot, phase - 1)
            is_new = below(run.first + count - 1, step)
            self._request(tiles, turn, early=True, is_due=_any_of(is_new, run.follows))
            self._request(tiles, turn, early=False)
            if self._by_threads:
                self._full.arrive(slot, ArrivalKind.COPIES)

    @contextmanager
    def _steps(self, run: StepRun, stop: Value) -> Iterator[Index]:
        """A loop, before which go the look-ups that all its steps share."""
        indices = self._indices
        with when(indices.below(run.first, run.stop)):
            with loop(indices.index(run.first), stop.to(DType.I32)) as counter:
                yield indices.bind("step", counter, self._stages.most)
            hoist_from_loop()

    def _request(
        self,
        tiles: dict[Ring, StagedTile],
        turn: Index,
        *,
        early: bool,
        is_due: Value | bool = True,
    ) -> None:
        """Addresses are worked out ahead of any branch, so that they can leave the loop."""
        if is_due is False:
            return
        indices = self._indices
        asks = not self._by_threads or indices.below(indices.thread, 1)
        for key, rings in self._by_tma.items():
            if key.early == early:
                parts = [part for ring in rings for part in ring.transfers(tiles[ring], turn)]
                with when(all_of(asks, is_due)):
                    self._full.copy(indices.index(turn % self._stages.count), parts, key.cache)
        for ring in self._stages.rings:
            if bool(ring.sample.early) == early:
                ring.copy(tiles[ring], turn, is_due)

    def _slot_and_phase(self, turn: Index) -> tuple[Value, Value]:
        index, count = self._indices.index, self._stages.count
        return index(turn % count), index(turn // count)


def _any_of(a: Value | bool, b: Value | bool) -> Value | bool:
    return b if a is False else a if b is False else a is True or a | b
