"""What a model file holds. It needs no more of the model to be supported than its format."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from onnx import ModelProto, TensorProto, ValueInfoProto

from fusewright.errors import UnsupportedError
from fusewright.frontend.onnx.file import blaming, declared_type
from fusewright.frontend.onnx.nodes import domain_name, opsets_of, origin_of
from fusewright.frontend.onnx.support import operator_nodes, unsupported_operators


@dataclass(frozen=True)
class Survey:
    inputs: dict[str, str]  # their types and shapes, as text
    outputs: dict[str, str]
    opsets: dict[str, int]
    operators: Counter[str]  # the most used first, at any depth of subgraphs and functions
    operator_of: dict[str, str]  # by a node's name
    parameters: int  # elements of the main graph's initializers
    unsupported_operators: dict[str, list[str]]  # with their nodes
    other_problems: list[str]

    @property
    def has_problems(self) -> bool:
        return bool(self.unsupported_operators or self.other_problems)

    def labelled(self, node: str) -> str:
        operator = self.operator_of.get(node, "")
        return node if operator in node else f"{node} ({operator})"


def survey(model: ModelProto) -> Survey:
    graph, problems, missing = model.graph, [], {}
    constants = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in constants]
    try:
        missing = unsupported_operators(model)
    except UnsupportedError as error:
        problems.append(str(error))
    for kind, values in (("input", inputs), ("output", graph.output)):
        for value in values:
            try:
                with blaming(f"{kind} {value.name!r}"):
                    declared_type(value)
            except UnsupportedError as error:
                problems.append(str(error))
    nodes = [node for node, _ in operator_nodes(model)]
    names = [".".join(filter(None, (domain_name(n.domain), n.op_type))) for n in nodes]
    return Survey(
        {each.name: _type(each) for each in inputs},
        {each.name: _type(each) for each in graph.output},
        {domain or "ai.onnx": n for domain, n in opsets_of(model.opset_import).items()},
        Counter(dict(Counter(names).most_common())),
        {origin_of(node): node.op_type for node in nodes},
        sum(math.prod(each.dims) for each in graph.initializer),
        missing,
        problems,
    )


def _type(value: ValueInfoProto) -> str:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind != "tensor_type":
        return str(kind or "undeclared").removesuffix("_type")
    known = tensor.elem_type in TensorProto.DataType.values()
    name = TensorProto.DataType.Name(tensor.elem_type).lower() if known else "unknown"
    name = {"float": "float32", "double": "float64"}.get(name, name)
    sizes = (
        str(dim.dim_value) if dim.HasField("dim_value") else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    return f"{name}[{', '.join(sizes) if tensor.HasField('shape') else '...'}]"
