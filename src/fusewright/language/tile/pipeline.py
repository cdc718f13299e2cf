"""A ring of stages in shared memory, which tiles reach some steps before they are used."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.kernel.ir import Cache
from fusewright.language.control import Trips
from fusewright.language.indices import handed_out, to_index
from fusewright.language.tile.producers import Producers
from fusewright.language.tile.refills import Refills
from fusewright.language.tile.scheduler import OneRun, Step, StepRun, TileRuns, TileScheduler
from fusewright.language.tile.stages import Described, Stages
from fusewright.language.tile.tiled_copy import CopyAtom
from fusewright.language.tracer import MOST_COUNT, current, error
from fusewright.language.values import Value, spread


class Pipeline:
    """Brings `tiles(step)`, for each step in `range(steps)`, from global to shared memory.

    A step's tiles may be used until `keep` more steps have been waited for, and the next one
    begins. Each tile travels by the best means that the chip and its strides allow, or by `atom`.
    What lies outside its tensor arrives as zeros.

    `start` and `release` let copies start, and `wait` awaits them. The pipeline calls the first
    two itself, unless it is told not to. On a chip with warp roles, the block gains so many warps
    of `producers` to make the copies.

    With `per_warp`, each warp has stages of its own. With `turns` too, those are first filled one
    after another, each in so many turns of the warps, so that fewer bytes are on their way at once.

    With a `scheduler`, the steps are those of `each_tile`: `tiles` takes the tile's number and
    then the step, and `steps` may be a function of that number.
    """

    def __init__(
        self,
        tiles: Callable[..., Sequence[Described]],
        steps: Step | Callable[[Value], Step],
        *,
        stages: int,
        keep: int = 0,
        scheduler: TileScheduler | None = None,
        producers: int = 0,
        atom: CopyAtom | None = None,
        starts: bool = True,
        refills: bool = True,
        per_warp: bool = False,
        turns: Value | int = 0,
        cache: Cache = Cache.DEFAULT,
    ) -> None:
        if not 0 <= keep < stages:
            raise error(f"a pipeline that keeps {keep:d} steps cannot have {stages} stages")
        if producers < 0 or (producers and per_warp):
            raise error(f"this pipeline cannot have {producers} producers")
        if (is_paced := isinstance(turns, Value) or turns > 0) and (scheduler or not per_warp):
            raise error("only warps with pipelines of their own, and no scheduler, take turns")
        self._tile_runs = scheduler and TileRuns(scheduler, steps)
        if self._tile_runs:
            self._steps = Index.of(self._tile_runs.most_steps)
        elif callable(steps):
            raise error("`steps` is a function of the tile only if there is a scheduler")
        else:
            self._steps = to_index(steps)
        self.producers = producers if current().chip.warp_roles else 0
        most = max(min(self._steps.bounds[1], MOST_COUNT), 1)
        self._stages = Stages(
            tiles,
            scheduler,
            most=most,
            count=stages if scheduler and self.producers else min(stages, most),
            keep=keep,
            atom=atom,
            per_warp=per_warp,
            cache=cache,
        )
        self.atoms = self._stages.atoms
        self._feed: Producers | Refills
        self.reach = 1  # how many steps past the one that is waited for may start to travel
        if self.producers:
            self._feed = Producers(self._stages, producers, keep, in_wait=refills)
        else:
            ahead = most + self._stages.lag if most <= stages else stages - keep - refills
            if any(each is not CopyAtom.VECTOR for each in self.atoms):
                self.reach = max(ahead, 1)
            self._feed = Refills(
                self._stages,
                ahead,
                in_wait=refills,
                per_warp=per_warp,
                turns=spread(turns, DType.I32) if is_paced else None,
            )
        self._run: StepRun | None = None
        self._has_started = self._has_tiled = False
        if starts:
            self.start()

    def start(
        self,
        first: Step = 0,
        stop: Step | None = None,
        *,
        pause: Callable[[], None] | None = None,
        others: Sequence[Pipeline] = (),
    ) -> None:
        """Starts the first copies of a run of steps, which follows on from any run before.

        `pause` is called once the early tiles are on their way: once in each role. `others` have
        the same scheduler and producers. They start too, and go through `each_tile` with this one.
        """
        self._group = group = [self, *others]
        if any(each._has_started and (each._tile_runs or each.producers) for each in group):
            raise error("a pipeline with producers or a scheduler starts only once")
        kinds = {(each._tile_runs and each._tile_runs.scheduler, each.producers) for each in group}
        if others and (len(kinds) > 1 or not self._tile_runs):
            raise error("pipelines that start together have one scheduler, and the same producers")
        for each in group:
            each._has_started, each._has_tiled = True, each is not self
        begin, feeds = to_index(first), list[Any]()
        if self._tile_runs:
            if begin is not Index.of(0) or stop is not None:
                raise error("with a scheduler, `steps` says which steps a tile has")
            feeds += [(each._feed, each._tile_runs) for each in group]
            self._feed.start(feeds, pause or _nothing)
            return
        end = self._steps if stop is None else to_index(stop)
        run = StepRun(begin, end, -begin if self.producers else Index.of(0))
        feeds.append((self._feed, OneRun(run)))
        self._feed.start(feeds, pause or _nothing)
        self._begin(run)

    def each_tile(self) -> Trips[tuple[Value, Value]]:
        """A loop over the block's tiles, which gives each one's number and count of steps."""
        if not self._tile_runs or not self._has_started or self._has_tiled:
            raise error("`each_tile` comes once, after the start of a pipeline with a scheduler")
        self._has_tiled = True

        @contextmanager
        def tiles() -> Iterator[tuple[Value, Value]]:
            with TileRuns.together([x._tile_runs for x in self._group if x._tile_runs]) as runs:
                for each, run in zip(self._group, runs, strict=True):
                    each._begin(run)
                assert runs[0].tile is not None
                yield handed_out(runs[0].tile), handed_out(runs[0].stop)
                for each in self._group:
                    if each._run:
                        each.finish()

        return Trips(tiles())

    def assume_whole(self) -> None:
        """Promises that the run goes on to the last step that any can have, which spares tests."""
        self._run = replace(self._current(), stop=Index.of(self._stages.most))

    def wait(self, step: Step) -> tuple[Any, ...]:
        """A step's tiles in shared memory. The whole block waits for each step once, in order."""
        if isinstance(step, int) and not 0 <= step < self._stages.most + self._stages.lag:
            raise error(f"this pipeline has no step {step}")
        run, now = self._current(), to_index(step)
        self._feed.wait(run, now)
        return self._stages.receive(run, now)

    def release(self, step: Step) -> None:
        """Frees the stage of the step `keep` before this one, which the block is done with."""
        self._feed.release(self._current(), to_index(step))

    def finish(self) -> None:
        """Frees a tile's last stages for the next tile's copies. The tile's end does so too."""
        run, self._run = self._current(), None
        if self._tile_runs:
            self._feed.finish(run)

    def _begin(self, run: StepRun) -> None:
        self._run = run
        self._feed.begin(run)
        self._stages.hold(run, run.first)

    def _current(self) -> StepRun:
        if self._run is None:
            place = "inside `each_tile`" if self._tile_runs else "after `start`"
            raise error(f"a pipeline's steps come {place}, and before `finish`")
        return self._run


def _nothing() -> None:
    pass
