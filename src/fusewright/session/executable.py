"""A model on a target, compiled for its first sizes and then for ranges of them. Internal."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from fusewright import passes
from fusewright.core.dtypes import Array
from fusewright.core.extents import NeedsSizes, assuming
from fusewright.core.recent import Recent
from fusewright.core.system import forking
from fusewright.core.system.collector import collecting_seldom
from fusewright.errors import InputError
from fusewright.frontend.inputs import InputSpec, NeedsValues
from fusewright.graph.nodes import Graph, Shape
from fusewright.plan import tuning
from fusewright.plan.launches import Plan
from fusewright.runtime.cpu import pool
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LiveSizes, LoadedPlan
from fusewright.runtime.targets import Target
from fusewright.session import stored_plans
from fusewright.session.capacities import Coverage, History
from fusewright.session.signature import Signature
from fusewright.session.stages import GraphBuilder, Host, typed
from fusewright.target.chip import Family
from fusewright.target.compile import head_start

if TYPE_CHECKING:
    from fusewright.frontend.onnx.stage import Rest, Stage

MOST_SPECIALISATIONS, MOST_SIZES = 32, 64

# Exact shapes or a `Coverage`, and the contents of the inputs that are used as shapes.
PlanKey = tuple[Hashable, Hashable]
Outputs = dict[str, AnyArray]

# Compiling and loading share tables across programs. A run of what is ready takes no part in this.
_preparing = forking.lock()


class Compiler:
    """Makes plans for one device, where they share their constants and can share state.

    `observe` is told what each plan was made from, which a program has no use for.
    """

    def __init__(
        self,
        target: Target,
        device: Device | None = None,
        *,
        narrow: passes.Pass = lambda graph: graph,
        tune: bool = False,
        observe: Callable[[Plan, passes.Derivation], None] | None = None,
    ) -> None:
        if tune and target.simulate:
            raise InputError("`tune` times kernels on a device, so it cannot go with `simulate`")
        if device is not None:
            self.device = device
        self.target, self._narrow, self._observe = target, narrow, observe
        self._tuned_on = self.device.name if tune else None

    @cached_property
    def device(self) -> Device:
        return self.target.open()

    @collecting_seldom()
    def compile(self, graph: Graph) -> CompiledPlan:
        graph = self._narrow(graph)
        # These need the kernels' IR, or what was measured.
        if self.target.simulate or self._observe or self._tuned_on:
            return self._compile(graph, False)
        graph = passes.prepared(graph)
        return stored_plans.recalled(graph, self.target.chip, partial(self._compile, graph, True))

    def _compile(self, graph: Graph, is_prepared: bool) -> CompiledPlan:
        chip, name = self.target.chip, self._tuned_on
        tuner = partial(tuning.tune, chip=chip, device=name, timer=self._timer) if name else None
        begin = None if self.target.simulate else head_start(chip)
        if begin and chip.family is Family.CPU:
            pool.begin_object(chip.triple)
        plan = passes.plan(graph, chip, tuner, self._observe, is_prepared, begin)
        compiled = CompiledPlan(plan, chip)
        if not self.target.simulate:
            _ = compiled.code  # so that a chip that is absent gets its errors now too
        return compiled

    def _timer(self, plan: Plan) -> Callable[[int], float]:
        return partial(self.device.load(CompiledPlan(plan, self.target.chip)).time_run, {})


class Specialisation:
    """A plan, and in `rest` the host's steps and the stages that follow it, if any."""

    def __init__(
        self, key: PlanKey, compiled: CompiledPlan, rest: Rest | None, compiler: Compiler
    ) -> None:
        self.key, self.compiled, self.rest, self.compiler = key, compiled, rest, compiler
        self.coverage = key[0] if isinstance(key[0], Coverage) else None
        self.ran = [compiled]  # by the latest run, in order; a loop's comes once for each trip
        self.stages: WeakKeyDictionary[Stage, Executable] = WeakKeyDictionary()
        self.lock = forking.lock()  # for a run of several stages
        self._loaded: LoadedPlan | None = None

    def load(self) -> LoadedPlan:
        if self._loaded is None:
            with _preparing:
                self._loaded = self._loaded or self.compiler.device.load(self.compiled)
        return self._loaded


class SizedPlan:
    """A plan on its device, at one set of sizes. Its runs and times include the host's steps."""

    def __init__(self, whole: Specialisation, live: LiveSizes) -> None:
        self.whole, self.plan, self.live = whole, whole.compiled.plan, live
        self.loaded = whole.load()
        self.notes: Any = None  # what its caller has worked out for these sizes

    def run_alone(self, feeds: Feeds) -> Outputs:
        return self.loaded.run(feeds, self.live)

    def run(self, feeds: Feeds, each: Callable[[SizedPlan, Feeds], Outputs] = run_alone) -> Outputs:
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

    def _run_stages(self, given: Feeds, each: Callable[[SizedPlan, Feeds], Outputs]) -> Outputs:
        whole, device = self.whole, self.whole.compiler.device
        ran: list[SizedPlan] = []

        def run(sized: SizedPlan, feeds: Feeds) -> tuple[Feeds, Rest | None]:
            ran.append(sized)
            return each(sized, feeds), sized.whole.rest

        def run_stage(stage: Stage, feeds: Feeds) -> tuple[Feeds, Rest | None]:
            if stage not in whole.stages:
                known = typed(stage, feeds)
                signature = Signature(known.inputs)
                whole.stages[stage] = Executable(signature, known.graph, whole.compiler)
            return run(*whole.stages[stage].prepare(feeds))

        with whole.lock:
            feeds = {name: device.resident(tensor) for name, tensor in given.items()}
            try:
                outputs = Host(run_stage, device).finish(feeds, *run(self, feeds))
            finally:
                with ExitStack() as waits:  # past one that raises, so that no fault is left behind
                    for loaded in {sized.loaded for sized in ran}:
                        waits.callback(loaded.wait)
            whole.ran = [sized.whole.compiled for sized in ran]
        if all(isinstance(tensor, np.ndarray) for tensor in given.values()):
            return {name: np.asarray(tensor) for name, tensor in outputs.items()}
        return {name: device.resident(tensor) for name, tensor in outputs.items()}


@dataclass(frozen=True)
class Snapshot:
    """What a cache has compiled and learnt, apart from any device."""

    history: History | None
    used_as_shapes: tuple[str, ...]
    plans: dict[PlanKey, CompiledPlan]  # the latest run's is last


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
        self.compiler, self._build, self._history = compiler, build, history
        self._compiling = compiling
        self._used_as_shapes: tuple[str, ...] = ()
        self._plans = Recent[PlanKey, Specialisation](MOST_SPECIALISATIONS)
        self._sized = Recent[PlanKey, SizedPlan](MOST_SIZES)
        self._latest: Specialisation | None = None

    def plan_for(
        self, shapes: Mapping[str, Shape], feeds: Feeds = MappingProxyType({})
    ) -> SizedPlan:
        """Compiles and loads it if need be. Only the feeds that are used as shapes are read."""
        if (sized := self._sized.get(self._key(shapes, feeds))) is None:
            sized = self._fit(shapes, feeds)  # which may find more feeds to be used as shapes
            self._sized.keep(self._key(shapes, feeds), sized)
        if sized.whole is not self._latest:
            self._latest = sized.whole
            self._plans.use(sized.whole.key)
        return sized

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

    def snapshot(self) -> Snapshot:
        with _preparing:
            plans = {each.key: each.compiled for each in self._plans.entries() if not each.rest}
            return Snapshot(copy.deepcopy(self._history), self._used_as_shapes, plans)

    def restore(self, snapshot: Snapshot) -> None:
        """Takes the plans that were compiled for the same model before."""
        with _preparing:
            self._history, self._used_as_shapes = snapshot.history, snapshot.used_as_shapes
            for key, compiled in snapshot.plans.items():
                self._latest = self._plans.keep(
                    key, Specialisation(key, compiled, None, self.compiler)
                )

    def _key(self, shapes: Mapping[str, Shape], feeds: Feeds) -> PlanKey:
        held: Hashable = ()
        if names := self._used_as_shapes:
            held = tuple((n, x.shape, x.tobytes()) for n, x in _values(names, feeds).items())
        return (*shapes, *shapes.values()), held

    def _fit(self, shapes: Mapping[str, Shape], feeds: Feeds) -> SizedPlan:
        if found := self._find(shapes, feeds):
            return found
        with self._compiling(shapes), _preparing:
            while True:
                try:
                    return self._find(shapes, feeds) or self._make(shapes, feeds)
                except NeedsValues as needed:
                    if set(self._used_as_shapes) >= set(needed.names):
                        raise
                    self._used_as_shapes = tuple(sorted({*self._used_as_shapes, *needed.names}))

    def _find(self, shapes: Mapping[str, Shape], feeds: Feeds) -> SizedPlan | None:
        if exact := self._plans.get(key := self._key(shapes, feeds)):
            return SizedPlan(exact, LiveSizes())
        for each in reversed(self._plans.entries()):
            coverage, history = each.coverage if each.key[1] == key[1] else None, self._history
            if coverage and history and (sizes := history.fit(coverage, shapes)):
                return SizedPlan(each, each.compiled.at(sizes))
        return None

    def _make(self, shapes: Mapping[str, Shape], feeds: Feeds) -> SizedPlan:
        """Values that are new may change with every shape, so they get an exact plan."""
        key, values = self._key(shapes, feeds), _values(self._used_as_shapes, feeds)
        if history := self._history:
            if values and all(each.key[1] != key[1] for each in self._plans.entries()):
                history.record(shapes)
            elif found := history.generalise(shapes, lambda sizes: self._build(sizes, values)):
                graph, coverage = found
                with suppress(NeedsSizes), assuming(coverage.assumptions):
                    made = self._keep((coverage, key[1]), graph)
                    return SizedPlan(made, made.compiled.at(history.sizes(shapes)))
        return SizedPlan(self._keep(key, self._build(shapes, values)), LiveSizes())

    def _keep(self, key: PlanKey, graph: Graph) -> Specialisation:
        made = Specialisation(key, self.compiler.compile(graph), graph.rest, self.compiler)
        self._sized.clear()  # they would hold on to a plan that is dropped, or pass over this one
        self._latest = self._plans.keep(key, made)
        return made


class Executable(PlanCache):
    """For a model whose inputs a caller feeds by name."""

    def __init__(self, signature: Signature, build: GraphBuilder, compiler: Compiler) -> None:
        declared = {name: spec.shape for name, spec in signature.inputs.items()}
        super().__init__(build, compiler, History(declared))
        self.signature = signature

    @classmethod
    def from_graph(cls, graph: Graph, target: Target, device: Device | None = None) -> Executable:
        specs = [InputSpec(each.name, each.dtype, each.shape, False) for each in graph.inputs]
        return cls(Signature(specs), lambda shapes, values: graph, Compiler(target, device)).ready()

    def ready(self) -> Executable:
        """Compiles at once, if its shapes are all known."""
        if (shapes := self.signature.static_shapes) is not None:
            with _preparing, suppress(NeedsValues):
                made = self._keep(self._key(shapes, {}), self._build(shapes, {}))
                if not self.compiler.target.named:
                    made.load()
        return self

    def prepare(self, feeds: Mapping[str, object]) -> tuple[SizedPlan, dict[str, AnyArray]]:
        """Checks a caller's feeds. Gives the plan for them, and the feeds as it takes them."""
        tensors = self.signature.accept(feeds, self.compiler.device.accept)
        return self.plan_for({name: each.shape for name, each in tensors.items()}, tensors), tensors

    def _fit(self, shapes: Mapping[str, Shape], feeds: Feeds) -> SizedPlan:
        self.signature.check_shapes(shapes)
        return super()._fit(shapes, feeds)


def wall_times(call: Callable[[], object], repeats: int) -> list[float]:
    """The seconds of each call, after two that warm it up."""
    seconds = []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds[2:]


def _values(names: Sequence[str], feeds: Feeds) -> dict[str, Array]:
    """Copies, since a graph may keep them as constants."""
    return {name: np.array(feeds[name], feeds[name].dtype.newbyteorder("=")) for name in names}
