"""A model is one graph unless the host must look at data. Then each stretch between is a stage."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from types import FunctionType
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import NeedsSizes, is_dynamic, larger
from fusewright.errors import ModelError
from fusewright.frontend.onnx import measures
from fusewright.frontend.onnx.expansion import Expansion, Repeat
from fusewright.frontend.onnx.nodes import OnnxNode
from fusewright.frontend.steps import Handover, HostLoop, Rest, Term, Terms, Trim, term_of
from fusewright.graph import builder
from fusewright.graph.nodes import Constant, Graph, Input, Node, Shape, in_order
from fusewright.passes import finished

Outputs = Mapping[str, DType | None]  # with the types that the model declares

_MOST_MEASURED = 32  # elements
_MOST_COMPARED_BYTES = 1 << 12  # a larger constant is known by its address


@dataclass(frozen=True, eq=False)
class _Stage:
    """Nodes that read `constants`, `measured` values and inputs."""

    nodes: Sequence[OnnxNode]
    outputs: Outputs
    constants: Mapping[str, builder.Proxy]
    measured: Mapping[str, DType]
    serial: int

    def graph(
        self, types: Mapping[str, DType], shapes: Mapping[str, Shape], values: Mapping[str, Array]
    ) -> Graph:
        known, inputs = dict(self.constants), []
        for name, dtype in {**types, **self.measured}.items():
            if name in values:
                known[name] = known_input(values[name], dtype)
            else:
                known[name] = builder.placeholder(name, dtype, shapes[name])
                inputs.append(known[name])
        outputs, rest = expand(Expansion(self.nodes, known, self.serial), self.outputs)
        return finished(replace(builder.finish(inputs, outputs), rest=rest))

    def key(self) -> Hashable:
        order = in_order(each.node for each in self.constants.values())
        places = {node: place for place, node in enumerate(order)}
        parts: tuple[Any, ...] = (
            tuple(map(_node_key, self.nodes)),
            tuple(self.outputs.items()),
            tuple(self.measured.items()),
            tuple((name, places[each.node]) for name, each in self.constants.items()),
            tuple(
                (type(node), *(_part_key(getattr(node, f.name), places) for f in fields(node)))
                for node in order
            ),
        )
        return parts


def _node_key(node: OnnxNode) -> Hashable:
    handler: Hashable = node.handler
    if isinstance(handler, FunctionType) and not (handler.__defaults__ or handler.__kwdefaults__):
        held = [cell.cell_contents for cell in handler.__closure__ or ()]
        if all(type(each) is int for each in held):
            handler = handler.__code__, *held
    attributes = id(node.attributes) if node.attributes else None
    names = node.origin, node.domain, node.op_type, node.opset, node.inputs, node.outputs
    return names, tuple(node.captured.items()), attributes, handler


def _part_key(part: Any, places: Mapping[Node, int]) -> Any:
    if isinstance(part, Node):
        return Node, places[part]
    if isinstance(part, tuple):
        return tuple(_part_key(each, places) for each in part)
    if isinstance(part, np.ndarray):
        is_small = part.nbytes <= _MOST_COMPARED_BYTES
        return part.tobytes() if is_small else (part.ctypes.data, part.strides)
    return part


def known_input(value: Array, dtype: DType) -> builder.Proxy:
    """An input that is used as a shape. An array of objects holds ints and run-time extents."""
    if value.dtype == object and is_dynamic(*value.flat):
        return builder.reshape(measures.as_tensor([*value.flat]), value.shape).cast(dtype)
    return builder.constant(np.array(value, dtype.numpy, order="C"))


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
    loops = tuple(cut.loop(each) for each in expansion.steps if isinstance(each, Repeat))
    trims = tuple(cut.trim(each) for each in expansion.steps if isinstance(each, Trim))
    cut.stage(expansion.pending[::-1], {n: t for n, t in outputs.items() if n not in results})
    following = tuple(cut.handovers), tuple(cut.stages)
    return cut.computed | results, Rest(
        cut.passed, cut.settled, trims, loops, (*outputs,), *following
    )


def _output(name: str, value: builder.Proxy, declared: DType | None) -> builder.Proxy:
    if declared not in (None, value.dtype):
        raise ModelError(f"output {name!r} is declared as {declared}, but is {value.dtype}")
    return value


class _Cut:
    """Sorts the values that are needed after a graph by how they get there."""

    def __init__(self, expansion: Expansion) -> None:
        self._known, self._serial = expansion.known, expansion.serial
        self._expected: dict[str, Terms] = {}  # the shapes of what the host's steps give
        self._counts: dict[Node, str] = {}
        self.computed: dict[str, builder.Proxy] = {}
        self.passed: dict[str, str] = {}
        self.settled: dict[str, Array] = {}
        self.handovers: list[Handover] = []
        self.stages: list[_Stage] = []

    def trim(self, trim: Trim) -> Trim:
        self._for_host([trim.padded, trim.count])
        count = self._counts.setdefault(self._known[trim.count].node, trim.dimension)
        self._expected[trim.result] = count, *self._shape(trim.padded)[1:]
        return trim

    def loop(self, repeat: Repeat) -> HostLoop:
        node, source, count = repeat.node, repeat.source, len(repeat.initial)
        counter, state, fixed = node.inputs[0], node.inputs[1:][:count], node.inputs[1:][count:]
        given = node.outputs[source.decides :]
        self._for_host([repeat.trips, repeat.going, *repeat.initial])
        for names in zip(repeat.initial, state, repeat.results, strict=False):
            self._expected |= dict.fromkeys(names[1:], self._shape(names[0]))
        trips: Term = f"trips of {node.origin}⟨{self._serial}⟩"
        if source.trips is not None and not source.decides and (known := _elements(source.trips)):
            trips = term_of(larger(known[0], 0))
        self._expected |= {counter: (), **dict.fromkeys(repeat.results[count:], (trips,))}
        reads = self.stage([node], dict.fromkeys(node.outputs))
        return HostLoop(
            *(node.origin, repeat.trips, repeat.going, repeat.initial, counter, state),
            fixed=tuple(name for name in fixed if name in reads),
            next_state=given[:count],
            rows=dict(zip(given[count:], source.stacked, strict=True)),
            results=repeat.results,
        )

    def stage(self, nodes: Sequence[OnnxNode], outputs: Outputs) -> set[str]:
        """Gives the names of its inputs."""
        own = {name for node in nodes for name in node.outputs}
        names = dict.fromkeys(name for node in nodes for name in node.reads if name not in own)
        given = {name: self._known[name] for name in names if name in self._known}
        changing = measures.varying(in_order(value.node for value in given.values()))
        constants = {name: v for name, v in given.items() if v.node not in changing}
        measured = {
            name: tuple(map(term_of, elements))
            for name, value in given.items()
            if name not in constants and (elements := _elements(value))
        }
        inputs = names.keys() - constants.keys() - measured.keys()
        self._for_host(name for name in given if name in inputs)
        shapes = {name: self._shape(name) for name in names if name not in constants}
        types = {name: given[name].dtype for name in measured}
        self.handovers.append(Handover(nodes[0].origin, shapes, measured))
        self.stages.append(_Stage(nodes, outputs, constants, types, self._serial))
        return inputs

    def _for_host(self, names: Iterable[str]) -> None:
        for name in filter(None, names):
            tensor = self._known[name]
            if isinstance(tensor.node, Input):
                self.passed[name] = tensor.node.name
            elif isinstance(tensor.node, Constant) and not is_dynamic(*tensor.shape):
                self.settled[name] = tensor.node.value
            else:
                self.computed[name] = tensor

    def _shape(self, name: str) -> Terms:
        if name in self._expected:
            return self._expected[name]
        return tuple(map(term_of, self._known[name].shape))


def _elements(tensor: builder.Proxy) -> list[int] | None:
    """Those of a few integers that no input leads to."""
    is_small = not is_dynamic(*tensor.shape) and tensor.size <= _MOST_MEASURED
    order = in_order([tensor.node]) if is_small and tensor.dtype.is_integer else []
    if order and not any(isinstance(node, Input) for node in order):
        with suppress(NeedsSizes):
            return [*measures.evaluate(tensor.node).flat]
    return None
