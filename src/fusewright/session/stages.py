"""The host's steps in a model whose branches, loops or sizes depend on data. Internal."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import ModelError
from fusewright.frontend.inputs import NeedsValues
from fusewright.frontend.steps import HostLoop, Rest, Stage
from fusewright.graph import reference
from fusewright.graph.nodes import Graph, Shape
from fusewright.runtime.device import AnyArray, Arrays, Feeds

GraphBuilder = Callable[[Mapping[str, Shape], Mapping[str, Array]], Graph]
Evaluator = Callable[[Graph, Mapping[str, Array]], Feeds]
Described = dict[str, tuple[DType, Shape]]


class Ran(NamedTuple):
    outputs: Feeds
    rest: Rest | None
    stages: Sequence[StageRunner]  # one for each of the rest's handovers


class StageRunner(ABC):
    @abstractmethod
    def run(self, feeds: Feeds) -> Ran: ...

    @abstractmethod
    def describe(self, feeds: Feeds) -> Described:
        """The outputs that its own graph would give."""


def types_of(feeds: Feeds) -> dict[str, DType]:
    return {name: DType.of(tensor.dtype) for name, tensor in feeds.items()}


def graph_for(build: GraphBuilder, feeds: Feeds, given: Feeds | None = None) -> Graph:
    """For exactly these shapes, and the values of any inputs that are used as shapes."""
    shapes = {name: tensor.shape for name, tensor in feeds.items()}
    values = {name: np.array(tensor) for name, tensor in (given or {}).items()}
    while True:
        try:
            return build(shapes, values)
        except NeedsValues as needed:
            if values.keys() >= set(needed.names):
                raise
            values |= {name: np.array(feeds[name]) for name in needed.names}


def described(graph: Graph) -> Described:
    return {name: (node.dtype, node.shape) for name, node in graph.outputs.items()}


def evaluate(
    build: GraphBuilder, feeds: Mapping[str, Array], run: Evaluator = reference.evaluate
) -> dict[str, Array]:
    """A whole model on the host. `run` gives each graph's outputs, by default the reference's."""
    outputs = Host(Arrays()).finish(feeds, _evaluated(graph_for(build, feeds), feeds, run))
    return {name: np.asarray(tensor) for name, tensor in outputs.items()}


def _evaluated(graph: Graph, feeds: Feeds, run: Evaluator) -> Ran:
    outputs = run(graph, {name: np.asarray(each) for name, each in feeds.items()})
    stages = graph.rest.stages if graph.rest else ()
    return Ran(outputs, graph.rest, [_Evaluated(each, run) for each in stages])


@dataclass(frozen=True)
class _Evaluated(StageRunner):
    stage: Stage
    evaluator: Evaluator

    def run(self, feeds: Feeds) -> Ran:
        return _evaluated(self._graph(feeds), feeds, self.evaluator)

    def describe(self, feeds: Feeds) -> Described:
        return described(self._graph(feeds))

    def _graph(self, feeds: Feeds) -> Graph:
        return graph_for(partial(self.stage.graph, types_of(feeds)), feeds)


class Host:
    """Takes the steps between stages. It reads counts and conditions, and computes nothing."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def finish(self, feeds: Feeds, ran: Ran) -> dict[str, AnyArray]:
        """Goes on from a graph that has run on `feeds`."""
        outputs, rest, stages = ran
        names, found = tuple(rest.outputs if rest else outputs), dict[str, AnyArray]()
        while True:
            found |= {name: outputs[name] for name in names if name in outputs.keys() - found}
            if rest is None:
                return {name: found[name] for name in names}
            values = {**outputs, **rest.settled}
            values |= {name: feeds[source] for name, source in rest.passed.items()}
            for trim in rest.trims:
                count = _number(values[trim.count])
                values[trim.result] = self._arrays.front(values[trim.padded], count)
            for loop, body in zip(rest.loops, stages, strict=False):
                values |= self._loop(loop, body, values)
            handover = rest.handovers[-1]
            feeds = {n: values[n] for n in handover.shapes if n not in handover.measured}
            outputs, rest, stages = stages[-1].run(feeds)

    def _loop(self, loop: HostLoop, body: StageRunner, values: Feeds) -> dict[str, AnyArray]:
        carried = [values[name] for name in loop.initial]
        fixed = {name: values[name] for name in loop.fixed}
        columns: dict[str, list[AnyArray]] = {name: [] for name in loop.rows}

        def feeds_at(trip: int) -> Feeds:
            state = dict(zip(loop.state, carried, strict=True))
            return {loop.counter: np.array(trip, np.int64), **state, **fixed}

        going = not loop.going or _number(values[loop.going])
        for trip in range(_number(values[loop.trips])) if loop.trips else itertools.count():
            if not going:
                break
            feeds = feeds_at(trip)
            results = self.finish(feeds, body.run(feeds))
            going = not loop.going or _number(next(iter(results.values())))
            carried = [results[name] for name in loop.next_state]
            for name, column in columns.items():
                if column and results[name].shape != column[0].shape:
                    raise ModelError(
                        f"node {loop.origin!r} stacks a value whose shape changes, "
                        f"from {list(column[0].shape)} to {list(results[name].shape)}"
                    )
                column.append(results[name])
        is_full = all(columns.values())
        stacks = (
            map(self._arrays.stack, columns.values())
            if is_full
            else _empty(loop, body, feeds_at(0))
        )
        return dict(zip(loop.results, [*carried, *stacks], strict=True))


def _number(tensor: AnyArray) -> int:
    return int(np.asarray(tensor).item())


def _empty(loop: HostLoop, body: StageRunner, feeds: Feeds) -> list[AnyArray]:
    """What a loop stacks in no trips. The body shows their shapes, unless it must run for that."""
    rows: Described = {name: (dtype or DType.F32, ()) for name, dtype in loop.rows.items()}
    with suppress(ModelError):  # a body that is never run need not fit its inputs
        rows |= body.describe(feeds)
    return [np.zeros((0, *rows[name][1]), rows[name][0].numpy) for name in loop.rows]
