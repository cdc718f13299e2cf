"""A model's nodes as plain Python data, in an order in which they can run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, NodeProto

from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx_file import blaming
from fusewright.frontend.onnx_tensors import Weight, WeightReader

Attribute = int | float | str | Weight | tuple[int, ...] | tuple[float, ...]


@dataclass(frozen=True, eq=False)
class OnnxNode:
    origin: str
    domain: str
    op_type: str
    inputs: tuple[str, ...]  # an empty name is an omitted one, here and in the outputs
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def origin_of(proto: NodeProto) -> str:
    return str(proto.name or f"{proto.op_type} {next(filter(None, proto.output), '')}")


def _attribute(proto: AttributeProto, reader: WeightReader) -> Attribute:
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
        case AttributeProto.TENSOR:
            return reader.read(proto.t)
    kind = AttributeProto.AttributeType.Name(proto.type).lower()
    raise UnsupportedError(f"the attribute {proto.name!r}, of type {kind}, is not supported")


def read_node(proto: NodeProto, reader: WeightReader) -> OnnxNode:
    origin, domain = origin_of(proto), domain_name(proto.domain)
    with blaming(f"node {origin!r} ({proto.op_type})"):
        attributes = {each.name: _attribute(each, reader) for each in proto.attribute}
        if len(attributes) < len(proto.attribute):
            raise ModelError("an attribute is given twice")
    inputs, outputs = tuple(proto.input), tuple(proto.output)
    return OnnxNode(origin, domain, proto.op_type, inputs, outputs, attributes)


def sort_nodes(nodes: Sequence[OnnxNode], given: set[str], wanted: Sequence[str]) -> list[OnnxNode]:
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
        computed = [name for name in node.inputs if name and name not in given]
        for name in computed:
            if name not in producers:
                raise ModelError(f"node {node.origin!r} reads {name!r}, which nothing defines")
        sorter.add(node, *(producers[name] for name in computed))
    try:
        return list(sorter.static_order())
    except CycleError as error:
        cycle = " -> ".join(repr(node.origin) for node in error.args[1][:10])
        raise ModelError(f"the graph has a cycle: {cycle}") from None
