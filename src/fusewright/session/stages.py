"""Runs a model whose branches, loops or sizes depend on data, stage by stage. Internal."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from weakref import WeakKeyDictionary

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.system import forking
from fusewright.errors import ModelError
from fusewright.frontend.onnx.expansion import Trim
from fusewright.frontend.onnx.folding import NeedsValues
from fusewright.frontend.onnx.stage import HostLoop, Rest, Stage
from fusewright.graph import reference
from fusewright.graph.nodes import Graph, Shape
from fusewright.runtime.device import AnyArray, Arrays, CompiledPlan, Feeds, LiveFeeds, LoadedPlan

GraphBuilder = Callable[[Mapping[str, Shape], Mapping[str, Array]], Graph]
RunStage = Callable[[Stage, Feeds], tuple[Feeds, Rest | None]]
Preparer = Callable[[Feeds], tuple[LoadedPlan, CompiledPlan, Feeds]]


def typed(stage: Stage, feeds: Feeds) -> Stage:
    return stage.taking({name: DType.of(tensor.dtype) for name, tensor in feeds.items()})


def rest_of(graph: Graph) -> Rest | None:
    assert graph.rest is None or isinstance(graph.rest, Rest)
    return graph.rest


def graph_for(build: GraphBuilder, feeds: Feeds) -> Graph:
    """For exactly these shapes, and the values of any inputs that are used as shapes."""
    shapes, values = {name: tensor.shape for name, tensor in feeds.items()}, dict[str, Array]()
    while True:
        try:
            return build(shapes, values)
        except NeedsValues as needed:
            if values.keys() >= set(needed.names):
                raise
            values |= {name: np.array(feeds[name]) for name in needed.names}


def evaluate(
    build: GraphBuilder,
    feeds: Mapping[str, Array],
    run: Callable[[Graph, Mapping[str, Array]], Feeds] = reference.evaluate,
) -> dict[str, Array]:
    """A whole model on the host. `run` gives each graph's outputs, by default the reference's."""

    def once(build: GraphBuilder, feeds: Feeds) -> tuple[Feeds, Rest | None]:
        graph = graph_for(build, feeds)
        return run(graph, {name: np.asarray(each) for name, each in feeds.items()}), rest_of(graph)

    host = Host(lambda stage, feeds: once(typed(stage, feeds).graph, feeds), Arrays())
    outputs = host.finish(feeds, *once(build, feeds))
    return {name: np.asarray(tensor) for name, tensor in outputs.items()}


class Host:
    """Takes the steps between stages. It reads counts and conditions, and computes nothing."""

    def __init__(self, run: RunStage, arrays: Arrays) -> None:
        self._run, self._arrays = run, arrays

    def finish(self, feeds: Feeds, outputs: Feeds, rest: Rest | None) -> dict[str, AnyArray]:
        """Goes on from a graph that gave `outputs` for `feeds`."""
        names, found = tuple(rest.outputs if rest else outputs), dict[str, AnyArray]()
        while True:
            found |= {name: outputs[name] for name in names if name in outputs.keys() - found}
            if rest is None:
                return {name: found[name] for name in names}
            values = {**outputs, **rest.settled}
            values |= {name: feeds[source] for name, source in rest.passed.items()}
            for step in rest.steps:
                if isinstance(step, Trim):
                    count = _number(values[step.count])
                    values[step.result] = self._arrays.front(values[step.padded], count)
                else:
                    values |= self._loop(step, values)
            feeds = {name: values[name] for name in rest.stage.reads}
            outputs, rest = self._run(rest.stage, feeds)

    def _loop(self, loop: HostLoop, values: Feeds) -> dict[str, AnyArray]:
        repeat, body = loop.repeat, loop.body
        counter, *inputs = repeat.node.inputs
        carried = [values[name] for name in repeat.initial]
        fixed = {name: values[name] for name in inputs[len(carried) :] if name in body.reads}
        rows: list[list[AnyArray]] = [[] for _ in repeat.source.stacked]

        def feeds_at(trip: int) -> Feeds:
            state = dict(zip(inputs, carried, strict=False))
            return {counter: np.array(trip, np.int64), **state, **fixed}

        going = not repeat.going or _number(values[repeat.going])
        for trip in range(_number(values[repeat.trips])) if repeat.trips else itertools.count():
            if not going:
                break
            feeds = feeds_at(trip)
            results = list(self.finish(feeds, *self._run(body, feeds)).values())
            going = not repeat.source.decides or _number(results.pop(0))
            carried, stacked = results[: len(carried)], results[len(carried) :]
            for column, row in zip(rows, stacked, strict=True):
                if column and row.shape != column[0].shape:
                    raise ModelError(
                        f"node {repeat.node.origin!r} stacks a value whose shape changes, "
                        f"from {list(column[0].shape)} to {list(row.shape)}"
                    )
                column.append(row)
        stacks = map(self._arrays.stack, rows) if all(rows) else _empty(loop, feeds_at(0))
        return dict(zip(repeat.results, [*carried, *stacks], strict=True))


def _number(tensor: AnyArray) -> int:
    return int(np.asarray(tensor).item())


def _empty(loop: HostLoop, feeds: Feeds) -> list[AnyArray]:
    """What a loop stacks in no trips. The body shows their shapes, unless it must run for that."""
    declared, nodes = loop.repeat.source.stacked, {}
    with suppress(ModelError):  # a body that is never run need not fit its inputs
        nodes = dict(graph_for(typed(loop.body, feeds).graph, feeds).outputs)
    names = loop.repeat.node.outputs[-len(declared) :]
    return [
        np.zeros((0, *nodes[name].shape), nodes[name].dtype.numpy)
        if name in nodes
        else np.zeros(0, (dtype or DType.F32).numpy)
        for name, dtype in zip(names, declared, strict=True)
    ]


class Staged(LoadedPlan):
    """A first plan and all that follows it. `open` gives what prepares the plans of a stage."""

    def __init__(
        self,
        first: LoadedPlan,
        compiled: CompiledPlan,
        rest: Rest,
        arrays: Arrays,
        open: Callable[[Stage], Preparer],
    ) -> None:
        self.first, self.rest = first, rest
        self.ran = [compiled]  # by the latest run, in order
        self._arrays, self._open, self._lock = arrays, open, forking.lock()
        self._opened: WeakKeyDictionary[Stage, Preparer] = WeakKeyDictionary()

    def run(self, feeds: Feeds) -> dict[str, AnyArray]:
        return self._run(feeds, lambda loaded, feeds: None)

    def time_run(self, feeds: Feeds, repeats: int = 30) -> float:
        return statistics.median(self.time_runs(feeds, repeats))

    def time_runs(self, feeds: Feeds, repeats: int = 30) -> list[float]:
        """By the wall clock, since the host takes part."""
        seconds = []
        for _ in range(repeats + 1):
            start = time.perf_counter()
            self.run(feeds)
            seconds.append(time.perf_counter() - start)
        return seconds[1:]

    def time_launches(self, feeds: Feeds, repeats: int = 30) -> list[float]:
        timed: dict[LoadedPlan, list[float]] = {}
        seconds: list[float] = []

        def time_once(loaded: LoadedPlan, feeds: Feeds) -> None:
            if loaded not in timed:
                timed[loaded] = loaded.time_launches(feeds, repeats)
            seconds.extend(timed[loaded])

        self._run(feeds, time_once)
        return seconds

    def _run(self, given: Feeds, watch: Callable[[LoadedPlan, Feeds], None]) -> dict[str, AnyArray]:
        ran, used = self.ran[:1], {self.first}

        def run(stage: Stage, feeds: Feeds) -> tuple[Feeds, Rest | None]:
            if stage not in self._opened:
                self._opened[stage] = self._open(typed(stage, feeds))
            whole, compiled, tensors = self._opened[stage](feeds)
            loaded, rest = (whole.first, whole.rest) if isinstance(whole, Staged) else (whole, None)
            ran.append(compiled)
            used.add(loaded)
            watch(loaded, tensors)
            return loaded.run(tensors), rest

        with self._lock:
            feeds = {name: self._arrays.resident(tensor) for name, tensor in given.items()}
            if isinstance(given, LiveFeeds):
                feeds = LiveFeeds(feeds, given.output_shapes)
            watch(self.first, feeds)
            try:
                outputs = Host(run, self._arrays).finish(feeds, self.first.run(feeds), self.rest)
            finally:
                _wait_for_all(used)
            self.ran = ran
        if all(isinstance(each, np.ndarray) for each in given.values()):
            return {name: np.asarray(tensor) for name, tensor in outputs.items()}
        return {name: self._arrays.resident(tensor) for name, tensor in outputs.items()}


def _wait_for_all(plans: set[LoadedPlan]) -> None:
    """Also those after one that raises, so that no fault is left for a later run to find."""
    with ExitStack() as stack:
        for plan in plans:
            stack.callback(plan.wait)
