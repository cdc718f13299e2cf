"""The host's steps in a model whose branches, loops or sizes depend on data. Internal."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import ModelError
from fusewright.frontend.inputs import NeedsValues
from fusewright.graph import reference
from fusewright.graph.nodes import Graph, Shape
from fusewright.runtime.device import AnyArray, Arrays, Feeds

if TYPE_CHECKING:
    from fusewright.frontend.onnx.stage import HostLoop, Rest, Stage

GraphBuilder = Callable[[Mapping[str, Shape], Mapping[str, Array]], Graph]


def typed(stage: Stage, feeds: Feeds) -> Stage:
    return stage.taking({name: DType.of(tensor.dtype) for name, tensor in feeds.items()})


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
        return run(graph, {name: np.asarray(each) for name, each in feeds.items()}), graph.rest

    host = Host(lambda stage, feeds: once(typed(stage, feeds).graph, feeds), Arrays())
    outputs = host.finish(feeds, *once(build, feeds))
    return {name: np.asarray(tensor) for name, tensor in outputs.items()}


class Host:
    """Takes the steps between stages. It reads counts and conditions, and computes nothing."""

    def __init__(
        self, run: Callable[[Stage, Feeds], tuple[Feeds, Rest | None]], arrays: Arrays
    ) -> None:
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
            for trim in rest.trims:
                count = _number(values[trim.count])
                values[trim.result] = self._arrays.front(values[trim.padded], count)
            for loop in rest.loops:
                values |= self._loop(loop, values)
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
