"""Functions: a model's own, and the standard's bodies for operators that have no handler."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs, helper

from fusewright.core.extents import NeedsSizes, is_dynamic
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx.call import OPERATORS, Call, Inline
from fusewright.frontend.onnx.nodes import (
    NodeReader,
    Opsets,
    Subgraph,
    domain_name,
    opsets_of,
    origin_of,
)
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import dimensions_of

_STANDARD_DOMAINS = ("", "ai.onnx.preview")
_Schema = Any  # the stubs of `defs.OpSchema` leave out all that concerns function bodies


@cache
def defined_by_function(domain: str, op_type: str, opset: int) -> _Schema | None:
    """The schema of a standard operator on tensors, if it has a function body."""
    if domain not in _STANDARD_DOMAINS or not 0 < opset < 2**31:
        return None
    try:
        schema: _Schema = defs.get_schema(op_type, opset, domain)
    except defs.SchemaError:
        return None
    formals = (*schema.inputs, *schema.outputs)
    on_tensors = all(any(kind.startswith("tensor") for kind in each.types) for each in formals)
    has_body = schema.has_function or schema.has_context_dependent_function
    return schema if on_tensors and has_body else None


class Functions:
    """Gives the handler of a node that calls a function."""

    def __init__(self, protos: Iterable[FunctionProto]) -> None:
        self._local = {(domain_name(f.domain), f.name, f.overload): f for f in protos}

    def local(self, node: NodeProto) -> FunctionProto | None:
        return self._local.get((domain_name(node.domain), node.op_type, node.overload))

    def __call__(
        self, node: NodeProto, opsets: Opsets, reader: NodeReader
    ) -> Callable[[Call], Inline] | None:
        if function := self.local(node):
            return _Caller(node, opsets, reader, function)
        domain = domain_name(node.domain)
        if (domain, node.op_type) in OPERATORS:
            return None
        schema = defined_by_function(domain, node.op_type, opsets.get(domain, 0))
        return _Caller(node, opsets, reader, schema) if schema else None


class _Caller:
    """Keeps each body that it reads, so that all graphs share that body's weights."""

    def __init__(
        self,
        node: NodeProto,
        opsets: Opsets,
        reader: NodeReader,
        definition: FunctionProto | _Schema,
    ) -> None:
        self._node, self._opsets, self._reader = NodeProto(), opsets, reader
        self._node.CopyFrom(node)
        self._definition = definition
        self._bodies: dict[Hashable, Subgraph] = {}
        if isinstance(definition, FunctionProto):
            defaults = [*definition.attribute_proto]
        else:
            defaults = [each.default_value for each in definition.attributes.values()]
            for each in node.attribute:
                if each.name not in definition.attributes:
                    raise UnsupportedError(f"the attribute {each.name!r} is not supported")
        self._attributes = {each.name: each for each in (*defaults, *self._node.attribute)}

    def __call__(self, call: Call) -> Inline:
        given = call.optionals()
        if isinstance(self._definition, FunctionProto):
            types: tuple[bytes, ...] = ()
        else:
            types = tuple(_type_of(each).SerializeToString() for each in given)
        if types not in self._bodies:
            try:
                function = self._function(types)
            except ModelError:
                if names := set().union(*(dimensions_of(x.node) for x in given if x is not None)):
                    raise NeedsSizes(names) from None  # the standard's body may need the numbers
                raise
            self._bodies[types] = self._read(function)
        body = self._bodies[types]
        if any(each is not None for each in given[len(body.inputs) :]):
            raise ModelError(f"it has {len(given)} inputs, but its function has {len(body.inputs)}")
        return call.inline(body, [*given, *[None] * len(body.inputs)][: len(body.inputs)])

    def _function(self, types: Sequence[bytes]) -> FunctionProto:
        schema = self._definition
        if isinstance(schema, FunctionProto):
            return schema
        opset = self._opsets[domain_name(self._node.domain)]
        if schema.has_context_dependent_function:
            version = _nearest(schema.context_dependent_function_opset_versions, opset)
            data = schema.get_context_dependent_function_with_opset_version(
                version, self._node.SerializeToString(), list(types)
            )
        else:
            version = _nearest(schema.function_opset_versions, opset)
            data = schema.get_function_with_opset_version(version)
        function: FunctionProto = FunctionProto.FromString(data)
        if not function.node:
            raise ModelError("the standard does not define it for these inputs and attributes")
        return function

    def _read(self, function: FunctionProto) -> Subgraph:
        origin, nodes = origin_of(self._node), []
        for each in function.node:
            nodes.append(node := NodeProto())
            node.CopyFrom(each)
            _bind(node, self._attributes)
            node.name = f"{origin}/{origin_of(each)}" if function is self._definition else origin
        wanted = [used and name for name, used in zip(function.output, self._node.output)]  # noqa: B905
        opsets = {**self._opsets, **opsets_of(function.opset_import)}
        return self._reader.body(function.input, wanted, nodes, opsets, {})


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((each for each in versions if each <= opset), default=min(versions))


def _type_of(value: Proxy | None) -> TypeProto:
    if value is None:
        return TypeProto()
    shape = [None if is_dynamic(extent) else extent for extent in value.shape]
    code = helper.np_dtype_to_tensor_dtype(value.dtype.numpy)
    return helper.make_tensor_type_proto(code, shape)


def _bind(node: NodeProto, given: Mapping[str, AttributeProto]) -> None:
    """Fills in the attributes that refer to the caller's, and drops those that it leaves out."""
    for place, attribute in reversed(list(enumerate(node.attribute))):
        if not attribute.ref_attr_name:
            for inner in attribute.g.node:
                _bind(inner, given)
        elif attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        else:
            del node.attribute[place]
