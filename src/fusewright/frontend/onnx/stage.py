"""A model is one graph unless the host must look at data. Then each stretch between is a stage."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import is_dynamic
from fusewright.errors import ModelError
from fusewright.frontend.inputs import InputSpec
from fusewright.frontend.onnx.expansion import Expansion, Repeat, Trim
from fusewright.frontend.onnx.measures import varying
from fusewright.frontend.onnx.nodes import OnnxNode
from fusewright.graph import builder
from fusewright.graph.nodes import Constant, Graph, Input, Shape, in_order
from fusewright.passes import finished

Dimensions = tuple[int | str, ...]
Outputs = Mapping[str, DType | None]  # with the types that the model declares


@dataclass(frozen=True, eq=False)
class Stage:
    """Nodes that read `constants` and `reads`. Only a run shows the types of what a loop gives."""

    nodes: Sequence[OnnxNode]
    outputs: Outputs
    constants: Mapping[str, builder.Proxy]
    reads: Mapping[str, Dimensions | None]
    serial: int
    inputs: tuple[InputSpec, ...] = ()

    def taking(self, types: Mapping[str, DType]) -> Stage:
        specs = (InputSpec(name, types[name], shape) for name, shape in self.reads.items())
        return replace(self, inputs=tuple(specs))

    def graph(self, shapes: Mapping[str, Shape], values: Mapping[str, Array]) -> Graph:
        known, inputs = dict(self.constants), []
        for spec in self.inputs:
            if spec.name in values:
                known[spec.name] = builder.constant(np.array(values[spec.name], order="C"))
            else:
                known[spec.name] = builder.placeholder(spec.name, spec.dtype, shapes[spec.name])
                inputs.append(known[spec.name])
        outputs, rest = expand(Expansion(self.nodes, known, self.serial), self.outputs)
        return finished(replace(builder.finish(inputs, outputs), rest=rest))


@dataclass(frozen=True, eq=False)
class HostLoop:
    repeat: Repeat
    body: Stage


@dataclass(frozen=True, eq=False)
class Rest:
    """What follows a graph: steps on the host, and then a stage that gives the missing outputs."""

    passed: Mapping[str, str]  # values that are the graph's inputs, by their other names
    settled: Mapping[str, Array]  # constants that the host reads
    trims: Sequence[Trim]
    loops: Sequence[HostLoop]
    stage: Stage
    outputs: tuple[str, ...]


def expand(expansion: Expansion, outputs: Outputs) -> tuple[dict[str, builder.Proxy], Rest | None]:
    """What the next graph must give, and what is left after it."""
    expansion.run()
    known = expansion.known
    results = {
        name: _output(name, known[name], declared)
        for name, declared in outputs.items()
        if name in known
    }
    if not expansion.pending:
        return results, None
    cut = _Cut(expansion)
    left = {name: declared for name, declared in outputs.items() if name not in results}
    loops = [cut.loop(each) for each in expansion.steps if isinstance(each, Repeat)]
    for each in expansion.steps:
        if isinstance(each, Trim):
            cut.for_host([each.padded, each.count])
        else:
            cut.for_host([each.trips, each.going, *each.initial])
    stage = cut.stage(expansion.pending[::-1], left)
    rest = Rest(cut.passed, cut.settled, cut.trims, loops, stage, tuple(outputs))
    return cut.computed | results, rest


def _output(name: str, value: builder.Proxy, declared: DType | None) -> builder.Proxy:
    if declared not in (None, value.dtype):
        raise ModelError(f"output {name!r} is declared as {declared}, but is {value.dtype}")
    return value


class _Cut:
    """Sorts the values that are needed after a graph by how they get there."""

    def __init__(self, expansion: Expansion) -> None:
        self._known, self._serial = expansion.known, expansion.serial
        self.trims = [each for each in expansion.steps if isinstance(each, Trim)]
        self.computed: dict[str, builder.Proxy] = {}
        self.passed: dict[str, str] = {}
        self.settled: dict[str, Array] = {}

    def for_host(self, names: Iterable[str]) -> None:
        for name in filter(None, names):
            tensor = self._known[name]
            if isinstance(tensor.node, Input):
                self.passed[name] = tensor.node.name
            elif isinstance(tensor.node, Constant) and not is_dynamic(*tensor.shape):
                self.settled[name] = tensor.node.value
            else:
                self.computed[name] = tensor

    def loop(self, repeat: Repeat) -> HostLoop:
        return HostLoop(repeat, self.stage([repeat.node], dict.fromkeys(repeat.node.outputs)))

    def stage(self, nodes: Sequence[OnnxNode], outputs: Outputs) -> Stage:
        own = {name for node in nodes for name in node.outputs}
        names = dict.fromkeys(name for node in nodes for name in node.reads if name not in own)
        given = {name: self._known[name] for name in names if name in self._known}
        changing = varying(in_order(value.node for value in given.values()))
        constants = {name: v for name, v in given.items() if v.node not in changing}
        self.for_host(name for name in given if name not in constants)
        reads = {name: self._dimensions(name) for name in names if name not in constants}
        return Stage(nodes, outputs, constants, reads, self._serial)

    def _dimensions(self, name: str) -> Dimensions | None:
        """Extents that are equal here get one name, so that they can vary together."""
        for trim in self.trims:
            if trim.result == name:
                return trim.count, *_named(self._known[trim.padded].shape[1:])
        return _named(self._known[name].shape) if name in self._known else None


def _named(shape: Shape) -> Dimensions:
    return tuple(str(extent) if is_dynamic(extent) else extent for extent in shape)
