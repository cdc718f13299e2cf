"""A model's nodes as plain Python data, in an order in which they can run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto, OperatorSetIdProto

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx.external import ExternalData
from fusewright.frontend.onnx.file import blaming, declared_type, read_weights
from fusewright.frontend.onnx.tensors import Weight, read_weight

Opsets = Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A subgraph or a function. It reads no value but its inputs, its weights and its captures."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: Sequence[OnnxNode]
    weights: Mapping[str, Weight] = field(default_factory=dict)
    captures: tuple[str, ...] = ()
    output_types: tuple[DType | None, ...] = ()

    def giving(self, outputs: Sequence[str]) -> Subgraph:
        return replace(self, outputs=tuple(outputs), output_types=())


Attribute = int | float | str | Weight | Subgraph | tuple[int | float | str, ...]


@dataclass(frozen=True, eq=False)
class OnnxNode:
    origin: str
    domain: str
    op_type: str
    inputs: tuple[str, ...]  # an empty name is an omitted one, here and in the outputs
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    opset: int = 0
    captured: Mapping[str, str] = field(default_factory=dict)  # its bodies' names, to those outside
    handler: Callable[[Any], Any] | None = None  # in place of a registered operator's

    @property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *self.captured.values()]

    def renamed(self, rename: Callable[[str], str]) -> OnnxNode:
        return replace(
            self,
            inputs=tuple(map(rename, self.inputs)),
            outputs=tuple(map(rename, self.outputs)),
            captured={inner: rename(outer) for inner, outer in self.captured.items()},
        )


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(each.domain): each.version for each in imports}


def origin_of(proto: NodeProto) -> str:
    return str(proto.name or f"{proto.op_type} {next(filter(None, proto.output), '')}")


class NodeReader:
    """`function_of` gives the handler of a node that calls a function, and None for any other."""

    def __init__(
        self,
        external: ExternalData,
        function_of: Callable[[NodeProto, Opsets, NodeReader], Callable[[Any], Any] | None],
    ) -> None:
        self._external, self._function_of = external, function_of

    def node(self, proto: NodeProto, opsets: Opsets) -> OnnxNode:
        origin, domain = origin_of(proto), domain_name(proto.domain)
        attributes: dict[str, Attribute] = {}
        with blaming(f"node {origin!r} ({proto.op_type})"):
            if len({each.name for each in proto.attribute}) < len(proto.attribute):
                raise ModelError("an attribute is given twice")
            handler = self._function_of(proto, opsets, self)
            for each in proto.attribute:
                if not handler or each.type == AttributeProto.GRAPH:
                    attributes[each.name] = self._attribute(each, opsets)
        bodies = (each for each in attributes.values() if isinstance(each, Subgraph))
        captured = {name: name for body in bodies for name in body.captures}
        parts = tuple(proto.input), tuple(proto.output), {} if handler else attributes
        return OnnxNode(
            origin, domain, proto.op_type, *parts, opsets.get(domain, 0), captured, handler
        )

    def body(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        protos: Iterable[NodeProto],
        opsets: Opsets,
        weights: Mapping[str, Weight],
    ) -> Subgraph:
        nodes = [self.node(each, opsets) for each in protos]
        given = {*inputs, *weights}
        own = given.union(*(node.outputs for node in nodes))
        read = [*(name for node in nodes for name in node.reads), *filter(None, outputs)]
        captures = tuple(dict.fromkeys(name for name in read if name not in own))
        ordered = sort_nodes(nodes, given.union(captures), ())
        return Subgraph(tuple(inputs), tuple(outputs), ordered, weights, captures)

    def _subgraph(self, graph: GraphProto, opsets: Opsets) -> Subgraph:
        weights = read_weights(graph, self._external)
        inputs = [each.name for each in graph.input if each.name not in weights]
        body = self.body(inputs, [each.name for each in graph.output], graph.node, opsets, weights)
        return replace(body, output_types=tuple(map(declared_type, graph.output)))

    def _attribute(self, proto: AttributeProto, opsets: Opsets) -> Attribute:
        match proto.type:
            case AttributeProto.INT:
                return int(proto.i)
            case AttributeProto.FLOAT:
                return float(proto.f)
            case AttributeProto.STRING:
                return str(proto.s.decode(errors="replace"))
            case AttributeProto.INTS:
                return tuple(proto.ints)
            case AttributeProto.FLOATS:
                return tuple(proto.floats)
            case AttributeProto.STRINGS:
                return tuple(each.decode(errors="replace") for each in proto.strings)
            case AttributeProto.TENSOR:
                return read_weight(proto.t, self._external)
            case AttributeProto.GRAPH:
                return self._subgraph(proto.g, opsets)
        kind = AttributeProto.AttributeType.Name(proto.type).lower()
        raise UnsupportedError(f"the attribute {proto.name!r}, of type {kind}, is not supported")


def sort_nodes(
    nodes: Sequence[OnnxNode], given: Collection[str], wanted: Sequence[str]
) -> list[OnnxNode]:
    """Puts producers first, and checks that every value has exactly one source."""
    producers: dict[str, OnnxNode] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in producers or name in given:
                raise ModelError(f"node {node.origin!r} defines {name!r} a second time")
            producers[name] = node
    for name in wanted:
        if name not in producers and name not in given:
            raise ModelError(f"nothing defines the output {name!r}")
    sorter: TopologicalSorter[OnnxNode] = TopologicalSorter()
    for node in nodes:
        computed = [name for name in node.reads if name not in given]
        for name in computed:
            if name not in producers:
                raise ModelError(f"node {node.origin!r} reads {name!r}, which nothing defines")
        sorter.add(node, *(producers[name] for name in computed))
    try:
        return list(sorter.static_order())
    except CycleError as error:
        cycle = " -> ".join(repr(node.origin) for node in error.args[1][:10])
        raise ModelError(f"the graph has a cycle: {cycle}; export the model again") from None
