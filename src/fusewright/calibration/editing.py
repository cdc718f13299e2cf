"""An ONNX model that can be edited cheaply, since its large tensors lie beside it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from fusewright.core.dtypes import Array
from fusewright.frontend.onnx.external import ExternalData, external_tensors
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.frontend.onnx.nodes import domain_name
from fusewright.frontend.onnx.operators.draws import RANDOM_OPERATORS
from fusewright.frontend.onnx.skeleton import MOST_INLINE
from fusewright.frontend.onnx.tensors import read_weight
from fusewright.graph.builder import Proxy
from fusewright.ops.known import folded

# What comes from these is no float weight: it is quantised already, or differs from run to run.
_NOT_WEIGHTS = {"DequantizeLinear", *RANDOM_OPERATORS}


def kind_of(node: NodeProto) -> str:
    """The operator's name, if it is a standard one."""
    return "" if domain_name(node.domain) else str(node.op_type)


def key_of(node: NodeProto) -> str:
    """Its first result, which no other node has, and which survives a copy of the model."""
    return next(filter(None, node.output), "")


def label_of(node: NodeProto) -> str:
    """What users call it."""
    return str(node.name or key_of(node))


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


def bodies_of(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """A graph, and then all within it."""
    yield graph
    for node in graph.node:
        for body in bodies_of(node):
            yield from graphs_in(body)


def defined_in(graph: GraphProto) -> list[str]:
    given = (each.name for each in (*graph.input, *graph.initializer))
    return [*dict.fromkeys(given), *(name for node in graph.node for name in node.output if name)]


def reads_of(node: NodeProto) -> list[str]:
    """With all that its bodies read."""
    names = [*filter(None, node.input)]
    for body in bodies_of(node):
        names += (name for inner in body.node for name in reads_of(inner))
        names += (each.name for each in body.output)
    return names


class EditedModel:
    """A skeleton and its stored tensors. No two values have one name, whatever their graphs."""

    def __init__(self, proto: ModelProto, stored: dict[str, Array]) -> None:
        self.proto, self.stored = proto, stored
        graphs = [*graphs_in(proto.graph)]
        self._taken = {name for graph in graphs for name in defined_in(graph)}
        self._taken.update(node.name for graph in graphs for node in graph.node)

    def copy(self) -> EditedModel:
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return EditedModel(proto, dict(self.stored))

    def fresh(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(len(self._taken))))
        self._taken.add(name := next(each for each in names if each not in self._taken))
        return name

    def constant(self, stem: str, value: Any) -> str:
        array, name = np.asarray(value), self.fresh(stem)
        if array.size <= MOST_INLINE:
            self.proto.graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        code, location = helper.np_dtype_to_tensor_dtype(array.dtype), str(len(self.stored))
        self.stored[location] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        tensor = self.proto.graph.initializer.add(name=name, dims=array.shape, data_type=code)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
        return name

    def add(
        self, graph: GraphProto, kind: str, inputs: Sequence[str], stem: str, **given: Any
    ) -> str:
        """Adds a node, and gives its result. `tidy` puts it in its place."""
        name = self.fresh(stem)
        graph.node.append(helper.make_node(kind, inputs, [name], name, **given))
        return name

    def tidy(self) -> None:
        """Puts producers first, and drops what no output needs."""
        for graph in reversed([*graphs_in(self.proto.graph)]):
            needed = _needed(graph.node, [each.name for each in graph.output])
            del graph.node[:]
            graph.node.extend(needed)
            read = {name for node in graph.node for name in reads_of(node)}
            read.update(each.name for each in graph.output)
            unread = {each.name for each in graph.initializer} - read
            for part in graph.initializer, graph.input:
                kept = [each for each in part if each.name not in unread]
                del part[:]
                part.extend(kept)

    def read(self) -> OnnxModel:
        return OnnxModel(self.proto, self.stored)

    def whole(self) -> ModelProto:
        """A copy that holds all its tensors."""
        proto = self.copy().proto
        for tensor in external_tensors(proto):
            tensor.raw_data = self.bytes_of(tensor).tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return proto

    def bytes_of(self, tensor: TensorProto) -> Array:
        return self.stored[tensor.external_data[0].value]


def _needed(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """The nodes that lead to the outputs, producers first, and otherwise in their own order."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    sources = [[makers[name] for name in reads_of(node) if name in makers] for node in nodes]
    needed, pending = set(), [makers[name] for name in outputs if name in makers]
    while pending:
        if (at := pending.pop()) not in needed:
            needed.add(at)
            pending += sources[at]
    placed: dict[int, NodeProto] = {}
    pending = sorted(needed, reverse=True)
    while pending:
        if waited := [at for at in sources[pending[-1]] if at not in placed]:
            pending += reversed(waited)
        else:
            placed.setdefault(at := pending.pop(), nodes[at])
    return [*placed.values()]


class Wiring:
    """Who makes and who reads each value of a tidy model, until its next edit."""

    def __init__(self, model: EditedModel) -> None:
        self._model, self._external = model, ExternalData(None, model.stored)
        self.nodes: dict[str, NodeProto] = {}  # by their keys, producers first
        self.makers: dict[str, NodeProto] = {}
        self.readers: defaultdict[str, list[NodeProto]] = defaultdict(list)
        self.homes: dict[str, GraphProto] = {}  # the graph that defines a value
        self.outputs: set[str] = set()  # of any graph
        self.constants: set[str] = set()
        self._initializers: dict[str, TensorProto] = {}
        for graph in graphs_in(model.proto.graph):
            self.homes |= dict.fromkeys(defined_in(graph), graph)
            self.outputs.update(each.name for each in graph.output)
            self._initializers |= {each.name: each for each in graph.initializer}
            self.constants.update(each.name for each in graph.initializer)
            for node in graph.node:
                self._note(node)

    def _note(self, node: NodeProto) -> None:
        self.nodes[key_of(node)] = node
        self.makers |= dict.fromkeys(filter(None, node.output), node)
        for name in dict.fromkeys(filter(None, node.input)):
            self.readers[name].append(node)
        is_plain = kind_of(node) and kind_of(node) not in _NOT_WEIGHTS and not bodies_of(node)
        if is_plain and not self.operands(node):
            self.constants.update(node.output)

    def operands(self, node: NodeProto) -> list[str]:
        """Its inputs that are not constants."""
        return [name for name in node.input if name and name not in self.constants]

    def sole_reader(self, name: str) -> NodeProto | None:
        is_private = len(self.readers[name]) == 1 and name not in self.outputs
        return self.readers[name][0] if is_private else None

    def tensor(self, name: str) -> Proxy:
        """A constant's type and shape, however the model computes it."""
        if name in self._initializers:
            return read_weight(self._initializers[name], self._external).tensor()
        own = self._model.proto
        part = ModelProto(ir_version=own.ir_version, opset_import=own.opset_import)
        part.graph.output.add(name=name)
        seen, pending = set(), [name]
        while pending:
            each = pending.pop()
            if (key := key_of(self.makers[each]) if each in self.makers else each) in seen:
                continue
            seen.add(key)
            if each in self.makers:
                part.graph.node.append(self.makers[each])
                pending += filter(None, self.makers[each].input)
            else:
                part.graph.initializer.append(self._initializers[each])
        return Proxy(OnnxModel(part, self._model.stored).graph({}).outputs[name])

    def value(self, name: str) -> Array:
        return folded(self.tensor(name).node)
