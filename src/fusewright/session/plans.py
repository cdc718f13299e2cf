"""A model's plans by size, and those of the stages that follow each. Internal."""

from __future__ import annotations

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.recent import Recent
from fusewright.errors import InputError
from fusewright.frontend.inputs import NeedsValues
from fusewright.frontend.steps import Handover, Rest, Stage
from fusewright.graph.nodes import Graph, Shape
from fusewright.plan.launches import Plan
from fusewright.runtime.device import AnyArray, CompiledPlan, Feeds, LiveSizes, LoadedPlan
from fusewright.session.compiler import PREPARING, Compiler
from fusewright.session.coverage import Coverage
from fusewright.session.draft import Draft
from fusewright.session.history import History
from fusewright.session.patterns import Request, Sizes, size_of
from fusewright.session.policy import SLIGHT_BYTES, policy_for
from fusewright.session.stages import (
    Described,
    GraphBuilder,
    Host,
    Ran,
    StageRunner,
    described,
    graph_for,
    types_of,
)

MOST_SPECIALISATIONS, MOST_SIZES = 32, 64

Outputs = dict[str, AnyArray]
Types = Mapping[str, DType]
Each = Callable[["SizedPlan", Feeds], Outputs]

_LOGGER = logging.getLogger("fusewright")
_CLOCK = itertools.count()


class Specialisation:
    """A plan, and in `rest` and `stages` the host's steps and the plans that follow it, if any."""

    def __init__(
        self,
        coverage: Coverage,
        compiled: CompiledPlan,
        rest: Rest | None,
        stages: Sequence[StageCache],
        compiler: Compiler,
        *,
        is_up_front: bool = False,
    ) -> None:
        self.coverage, self.compiled, self.compiler = coverage, compiled, compiler
        self.rest, self.stages, self.is_up_front = rest, stages, is_up_front
        self.ran = [compiled]  # by the latest run, in order; a loop's comes once for each trip
        self.used = next(_CLOCK)
        self._loaded: LoadedPlan | None = None

    def load(self) -> LoadedPlan:
        if self._loaded is None:
            with PREPARING:
                self._loaded = self._loaded or self.compiler.device.load(self.compiled)
        return self._loaded


class SizedPlan:
    """A plan on its device, at one set of sizes. Its runs and times include the host's steps."""

    def __init__(self, whole: Specialisation, sizes: Sizes) -> None:
        self.whole, self.plan = whole, whole.compiled.plan
        self.sizes = {name: sizes[name] for name in whole.coverage.free}
        self.live = whole.compiled.at(self.sizes) if self.sizes else LiveSizes()
        self.loaded = whole.load()
        self.notes: Any = None  # what its caller has worked out for these sizes

    def run_alone(self, feeds: Feeds) -> Outputs:
        return self.loaded.run(feeds, self.live)

    def run(self, feeds: Feeds, each: Each = run_alone) -> Outputs:
        """`each` runs this plan, and then that of every stage which the run reaches."""
        return self._run_stages(feeds, each) if self.whole.rest else each(self, feeds)

    def time_run(self, feeds: Feeds, repeats: int = 30) -> float:
        return statistics.median(self.time_runs(feeds, repeats))

    def time_runs(self, feeds: Feeds, repeats: int = 30) -> list[float]:
        """By the wall clock, if the host takes part."""
        if self.whole.rest:
            return wall_times(partial(self.run, feeds), repeats)
        return self.loaded.time_runs(feeds, repeats, self.live)

    def time_launches(self, feeds: Feeds, repeats: int = 30) -> list[float]:
        timed: dict[Plan, list[float]] = {}

        def time_once(stage: SizedPlan, feeds: Feeds) -> Outputs:
            if stage.plan not in timed:
                timed[stage.plan] = stage.loaded.time_launches(feeds, repeats, stage.live)
            return stage.run_alone(feeds)

        self.run(feeds, time_once)
        return [seconds for compiled in self.whole.ran for seconds in timed[compiled.plan]]

    @cached_property
    def links(self) -> list[Link]:
        whole = self.whole
        pairs = zip(whole.stages, whole.rest.handovers if whole.rest else (), strict=True)
        return [Link(stage, each, self.sizes, whole.coverage.likely) for stage, each in pairs]

    def _run_stages(self, given: Feeds, each: Each) -> Outputs:
        device, run = self.whole.compiler.device, _Run(each, [])
        with self.whole.compiler.turn:
            feeds = {name: device.resident(tensor) for name, tensor in given.items()}
            try:
                outputs = Host(device).finish(feeds, run.plan(self, feeds))
            finally:
                with ExitStack() as waits:  # past one that raises, so that no fault is left behind
                    for loaded in {sized.loaded for sized in run.ran}:
                        waits.callback(loaded.wait)
            self.whole.ran = [sized.whole.compiled for sized in run.ran]
        if all(isinstance(tensor, np.ndarray) for tensor in given.values()):
            return {name: np.asarray(tensor) for name, tensor in outputs.items()}
        return {name: device.resident(tensor) for name, tensor in outputs.items()}


class Link:
    """The way from a plan, at its `sizes`, to a stage."""

    def __init__(
        self, stage: StageCache, handover: Handover, sizes: Sizes, likely: Mapping[str, int]
    ) -> None:
        self.stage, self.handover, self.sizes, self.likely = stage, handover, sizes, likely
        self.key = handover, *sizes.values()

    @cached_property
    def measured(self) -> dict[str, Array]:
        def array(name: str) -> Array:
            elements = [size_of(term, self.sizes) for term in self.handover.measured[name]]
            shape = [size_of(term, self.sizes) for term in self.handover.shapes[name]]
            return np.array(elements, np.int64).reshape(shape)

        return {name: array(name) for name in self.handover.measured}


@dataclass(frozen=True)
class _Run:
    each: Each
    ran: list[SizedPlan]

    def plan(self, sized: SizedPlan, feeds: Feeds) -> Ran:
        self.ran.append(sized)
        stages = [_Stage(self, link) for link in sized.links]
        return Ran(self.each(sized, feeds), sized.whole.rest, stages)


@dataclass(frozen=True)
class _Stage(StageRunner):
    whole: _Run
    link: Link

    def run(self, feeds: Feeds) -> Ran:
        return self.whole.plan(self.link.stage.plan_after(self.link, feeds), feeds)

    def describe(self, feeds: Feeds) -> Described:
        return self.link.stage.describe(self.link, feeds)


class PlanCache:
    """A model's plans by size. Without a `history`, each set of sizes has a plan of its own."""

    def __init__(
        self,
        build: GraphBuilder,
        compiler: Compiler,
        history: History | None = None,
        compiling: Callable[[Mapping[str, Shape]], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`compiling` encloses the making of the plan for some shapes."""
        self.compiler, self.history = compiler, history
        self._build, self._compiling = build, compiling
        self.askers: dict[str, str] = {}  # the inputs that are used as shapes, and by which node
        self.plans: tuple[Specialisation, ...] = ()
        self._sized = Recent[Hashable, SizedPlan](MOST_SIZES)
        self._latest: Specialisation | None = None

    def plan_for(
        self, shapes: Mapping[str, Shape], feeds: Feeds = MappingProxyType({})
    ) -> SizedPlan:
        """Compiles and loads it if need be. Only the feeds that are used as shapes are read."""
        return self._plan_for((*shapes, *shapes.values()), shapes, feeds, None)

    @property
    def latest(self) -> Specialisation:
        if self._latest is None:
            raise InputError(
                "the program has no kernels yet, because they depend on its inputs: run it "
                "first, or pin its dynamic dimensions with `shapes`"
            )
        return self._latest

    @property
    def plan(self) -> Plan:
        return self.latest.compiled.plan

    @property
    def loaded(self) -> LoadedPlan:
        return self.latest.load()

    def builder(self, types: Types) -> GraphBuilder:
        return self._build

    def caches(self) -> list[PlanCache]:
        """Itself, and then those of all stages that its plans lead to."""
        found: list[PlanCache] = [self]
        seen = {self}
        for cache in found:
            for stage in (stage for plan in cache.plans for stage in plan.stages):
                if stage not in seen:
                    seen.add(stage)
                    found.append(stage)
        return found

    def ask_for(self, needed: NeedsValues) -> None:
        """From now on, the values of these inputs choose the plan."""
        if self.askers.keys() >= set(needed.names):
            raise needed
        self.askers = dict.fromkeys(needed.names, needed.origin) | self.askers

    def compile(self, draft: Draft, *, is_up_front: bool = False) -> Specialisation:
        compiled, rest = draft.through(self._compiled)
        stages = [*map(self._stage, rest.stages)] if rest else []
        rest = rest and replace(rest, stages=())
        return Specialisation(
            draft.coverage, compiled, rest, stages, self.compiler, is_up_front=is_up_front
        )

    def keep(self, made: Specialisation) -> Specialisation:
        plans = [each for each in self.plans if not self._supersedes(made, each)]
        spare = [each for each in plans if not each.is_up_front]
        if len(spare) >= MOST_SPECIALISATIONS:
            plans.remove(min(spare, key=lambda each: each.used))
        self.adopt([*plans, made])
        return made

    def adopt(self, plans: Sequence[Specialisation]) -> None:
        """In place of those that it has. The last counts as the latest run's."""
        self.plans, self._latest = tuple(plans), plans[-1] if plans else None
        self._sized.clear()  # they would hold on to a plan that is dropped, or pass over a new one

    def _compiled(self, graph: Graph) -> tuple[CompiledPlan, Rest | None]:
        return self.compiler.compile(graph), graph.rest

    def _stage(self, stage: Stage) -> StageCache:
        made = StageCache(lambda: stage, self.compiler)
        shared: StageCache = self.compiler.stages.setdefault(stage.key(), made)
        return shared

    def _plan_for(
        self, key: Hashable, shapes: Mapping[str, Shape], feeds: Feeds, link: Link | None
    ) -> SizedPlan:
        if (sized := self._sized.get(self._with_values(key, feeds))) is None:
            sized = self._fit(shapes, feeds, link)  # which may find more feeds used as shapes
            self._sized.keep(self._with_values(key, feeds), sized)
        if sized.whole is not self._latest:
            self._latest, sized.whole.used = sized.whole, next(_CLOCK)
        return sized

    def _with_values(self, key: Hashable, feeds: Feeds) -> Hashable:
        if not (names := self.askers):
            return key
        return key, *(each.tobytes() for each in _values(names, feeds).values())

    def _call(self, shapes: Mapping[str, Shape], feeds: Feeds, link: Link | None) -> Request:
        values = _values(self.askers, feeds)
        if link is None:
            return Request(shapes, values)
        shapes = {**shapes, **{name: each.shape for name, each in link.measured.items()}}
        return Request(shapes, values | link.measured, types_of(feeds), link.sizes)

    def _fit(self, shapes: Mapping[str, Shape], feeds: Feeds, link: Link | None) -> SizedPlan:
        if found := self._find(self._call(shapes, feeds, link), link):
            return SizedPlan(*found)
        with self._compiling(shapes), PREPARING:
            while True:
                call = self._call(shapes, feeds, link)
                try:
                    return SizedPlan(*(self._find(call, link) or self.make(call, link, logs=True)))
                except NeedsValues as needed:
                    self.ask_for(needed)

    def _valid(self, call: Request) -> Iterator[tuple[Specialisation, Sizes]]:
        for each in self.plans:
            if (sizes := self._sizes(each, call)) is not None:
                yield each, sizes

    def _sizes(self, plan: Specialisation, call: Request) -> Sizes | None:
        coverage = plan.coverage
        sizes = coverage.sizes(call)
        if not (sizes and self.history) or plan.is_up_front:
            return sizes
        step = self.history.step(coverage.pattern, sizes)
        return None if any(name in coverage.free for name in step) else sizes

    def _find(self, call: Request, link: Link | None) -> tuple[Specialisation, Sizes] | None:
        """The best plan, unless there is none or another is worth making."""
        policy = policy_for(self.compiler.target.chip)
        if not (valid := list(self._valid(call))):
            return None

        def rank(each: tuple[Specialisation, Sizes]) -> tuple[object, ...]:
            coverage = each[0].coverage
            return *policy.rank(*coverage.works(each[1])), len(coverage.free)

        best, sizes = min(valid, key=rank)
        if link and link.sizes:  # a stage is made again only along with the plan before it
            valid = [(p, _as_likely(p.coverage, link.likely)) for p, _ in valid]
        if any(p.is_up_front or policy.is_near(*p.coverage.works(at)) for p, at in valid):
            return best, sizes
        if best.rest and not (best.rest.loops or policy.repeats_stages):
            return best, sizes
        work, likely = best.coverage.works(sizes)
        traffic = sum(launch.traffic for launch in best.compiled.plan.launches)
        if traffic * max(work / likely, 1) < SLIGHT_BYTES:
            return best, sizes
        general = (each.coverage for each in self.plans if each.coverage.weighed)
        likelies = [each.work(each.likely) for each in general]
        return None if policy.deserves_plan(work, likelies) else (best, sizes)

    def make(self, call: Request, link: Link | None, *, logs: bool) -> tuple[Specialisation, Sizes]:
        history, build = self.history or History({}), self.builder(call.types)
        handover = link.handover if link else None
        for looks_ahead in (True, False):
            draft = history.draft(build, call, handover, looks_ahead=looks_ahead)
            if logs and looks_ahead and _LOGGER.isEnabledFor(logging.INFO):
                _LOGGER.info(
                    "compiling %s because %s", _subject(draft, link), self._reason(call, draft)
                )
            made = self.compile(draft)
            history.learn(draft)
            if (sizes := made.coverage.sizes(call)) is not None:
                return self.keep(made), sizes
        raise AssertionError("a plan does not cover the call that it was made for")

    def _reason(self, call: Request, draft: Draft) -> str:
        for plan, sizes in self._valid(call):
            return plan.coverage.distance(sizes)
        if not self.plans:
            own = draft.coverage.pattern.sizes(call) or {}
            return " and ".join(
                filter(None, ["it has no plan yet", draft.coverage.listed(own, own)])
            )
        nearest = max(self.plans, key=lambda each: (len(each.coverage.free), each.used))
        if (step := nearest.coverage.sizes(call)) is not None:
            return f"{nearest.coverage.listed(step)}, which is a decoder's one-token step"
        return nearest.coverage.objection(call, self.askers)

    def _supersedes(self, made: Specialisation, old: Specialisation) -> bool:
        """An exact plan goes once a general one serves its sizes well, to give back its memory."""
        if old.coverage.free or old.is_up_front or made.is_up_front or not made.coverage.free:
            return False
        sizes = self._sizes(made, old.coverage.likely_call())
        policy = policy_for(self.compiler.target.chip)
        return sizes is not None and policy.is_near(*made.coverage.works(sizes))


class StageCache(PlanCache):
    """Serves every plan that the same nodes follow."""

    def __init__(self, source: Callable[[], Stage], compiler: Compiler) -> None:
        """`source` is called only when something has to be compiled."""
        super().__init__(lambda *given: source().graph({}, *given), compiler, History({}))
        self._source = source

    def builder(self, types: Types) -> GraphBuilder:
        source = self._source
        return lambda shapes, values: source().graph(types, shapes, values)

    def plan_after(self, link: Link, feeds: Feeds) -> SizedPlan:
        shapes = {name: tensor.shape for name, tensor in feeds.items()}
        key = link.key, *shapes.values(), *(tensor.dtype for tensor in feeds.values())
        return self._plan_for(key, shapes, feeds, link)

    def describe(self, link: Link, feeds: Feeds) -> Described:
        shapes = {name: tensor.shape for name, tensor in feeds.items()}
        for found in self._valid(self._call(shapes, feeds, link)):
            sized = SizedPlan(*found)
            return {each.name: (each.dtype, sized.live.shape(each)) for each in sized.plan.outputs}
        with PREPARING:
            return described(graph_for(self.builder(types_of(feeds)), feeds, link.measured))


def _as_likely(coverage: Coverage, likely: Mapping[str, int]) -> Sizes:
    return {name: likely.get(name, size) for name, size in coverage.likely.items()}


def _subject(draft: Draft, link: Link | None) -> str:
    coverage = draft.coverage
    plan = f"a plan with run-time {', '.join(coverage.free)}" if coverage.free else "an exact plan"
    fixed = "".join(f" ({name} is fixed: {reason})" for name, reason in draft.needed.items())
    return plan + fixed + (f" for the stage at node {link.handover.origin!r}" if link else "")


def wall_times(call: Callable[[], object], repeats: int) -> list[float]:
    """The seconds of each call, after two that warm it up."""
    seconds = []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds[2:]


def _values(names: Mapping[str, str], feeds: Feeds) -> dict[str, Array]:
    """Copies, since a graph may keep them as constants."""
    return {name: np.array(feeds[name], feeds[name].dtype.newbyteorder("=")) for name in names}
