"""Reads an ONNX model into plain Python data, and checks its structure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from fusewright.dtypes import DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx_tensors import Weight, WeightReader, element_type

Attribute = int | float | str | Weight | tuple[int, ...] | tuple[float, ...]

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class InputSpec:
    """A dimension is a number, a name, or None; a shape of None has unknown rank."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    optional: bool = False  # it has an initializer


@dataclass(frozen=True, eq=False)
class OnnxNode:
    origin: str
    domain: str
    op_type: str
    inputs: tuple[str, ...]  # an empty name is an omitted one, here and in the outputs
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Says what an error is about."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{subject}: {error}") from error.__cause__


def load_proto(path: Path) -> ModelProto:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer; fetch the model with `git lfs pull`")
    complaint = f"{path} ({len(data)} bytes) is not an ONNX model, or is cut short"
    try:
        proto: ModelProto = ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(complaint) from error
    if not proto.HasField("graph"):
        raise ModelError(complaint)
    return proto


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


def read_weights(graph: GraphProto, reader: WeightReader) -> dict[str, Weight]:
    if graph.sparse_initializer:
        name = graph.sparse_initializer[0].values.name
        raise UnsupportedError(f"the sparse initializer {name!r} is not supported")
    weights = {}
    for proto in graph.initializer:
        with blaming(f"initializer {proto.name!r}"):
            if proto.name in weights:
                raise ModelError("it is defined twice")
            weights[proto.name] = reader.read(proto)
    return weights


def declared_type(proto: ValueInfoProto) -> DType | None:
    kind = proto.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"only tensors are supported, and this is of {kind}")
    code = proto.type.tensor_type.elem_type
    return element_type(code) if code else None


def read_input(proto: ValueInfoProto, optional: bool) -> InputSpec:
    with blaming(f"input {proto.name!r}"):
        dtype = declared_type(proto)
        if dtype is None:
            raise ModelError("it has no element type")
    if not proto.type.tensor_type.HasField("shape"):
        return InputSpec(proto.name, dtype, None, optional)
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in proto.type.tensor_type.shape.dim
    )
    return InputSpec(proto.name, dtype, shape, optional)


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
