"""An ONNX model that is read once, and gives a graph for each set of input shapes."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import numpy as np
from onnx import ModelProto, NodeProto, defs

from fusewright.dtypes import Array
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.extents import NeedsSizes, is_dynamic
from fusewright.frontend import onnx_file, onnx_nodes
from fusewright.frontend.call import MICROSOFT, Value
from fusewright.frontend.dynamic_operators import DYNAMIC_OPERATORS
from fusewright.frontend.folding import Folder, NeedsValues
from fusewright.frontend.measures import dimensions_of
from fusewright.frontend.onnx_file import InputSpec, blaming
from fusewright.frontend.onnx_nodes import OnnxNode, domain_name
from fusewright.frontend.onnx_tensors import WeightReader
from fusewright.frontend.operators import OPERATORS
from fusewright.graph import builder
from fusewright.graph.capacity import at_capacity
from fusewright.graph.nodes import Graph, Shape, Update

__all__ = ["InputSpec", "NeedsValues", "OnnxModel"]

OLDEST_OPSET = 7
NEWEST_OPSETS = {"": 29, MICROSOFT: 1}

_NAMES_SHOWN = 8  # for each unsupported operator


class OnnxModel:
    """Keeps no reference to a ModelProto. Every graph shares the same read-only weights."""

    def __init__(self, source: str | os.PathLike[str] | ModelProto) -> None:
        if isinstance(source, ModelProto):
            path, proto = None, source
        elif isinstance(source, str | os.PathLike):
            path = Path(source)
            proto = onnx_file.load_proto(path)
        else:
            raise InputError(f"a model is a path or a ModelProto, not {type(source).__name__}")
        graph, reader = proto.graph, WeightReader(path)
        if not graph.output:
            raise ModelError("the model has no outputs")
        self._opsets = {domain_name(each.domain): each.version for each in proto.opset_import}
        _check_operators(graph.node, self._opsets)
        self._weights = onnx_file.read_weights(graph, reader)
        packed = {name for name, weight in self._weights.items() if weight.bits}
        self.inputs = tuple(
            onnx_file.read_input(each, each.name in self._weights)
            for each in graph.input
            if each.name not in packed
        )
        names = {spec.name for spec in self.inputs}
        if len(names) < len(self.inputs):
            raise ModelError("two inputs of the model have the same name")
        self._output_types = {}
        for output in graph.output:
            with blaming(f"output {output.name!r}"):
                self._output_types[output.name] = onnx_file.declared_type(output)
        self.output_names: tuple[str, ...] = tuple(self._output_types)
        nodes = [onnx_nodes.read_node(node, reader) for node in graph.node]
        self._nodes = onnx_nodes.sort_nodes(nodes, {*names, *self._weights}, self.output_names)

    def graph(
        self,
        shapes: Mapping[str, Shape],
        values: Mapping[str, Array] = MappingProxyType({}),
        in_place: Mapping[str, str] = MappingProxyType({}),
    ) -> Graph:
        """The graph for these shapes, which an input that is fully declared can do without.

        An input in `values` becomes a constant, and is not an input of the graph. Nor is an
        optional input, unless `shapes` names it.

        `in_place` pairs caches with the outputs that continue them. Those inputs become state,
        which must start as zeros and whose layout is private, and those outputs are dropped.
        """
        self._check_names([*shapes, *values, *in_place])
        known: dict[str, Value] = {}
        for name, weight in self._weights.items():
            with builder.originating_in(name):
                known[name] = Value(weight.tensor(), weight.bits)
        inputs = []
        for spec in self.inputs:
            if spec.name in values:
                known[spec.name] = Value(_specialized(spec, values[spec.name]))
            elif spec.name in shapes or not spec.optional:
                shape = _checked_shape(spec, shapes.get(spec.name))
                declare = builder.state if spec.name in in_place else builder.placeholder
                inputs.append(declare(spec.name, spec.dtype, shape))
                known[spec.name] = Value(inputs[-1])
        folder = Folder()
        for node in self._nodes:
            self._expand(node, known, folder)
        outputs = {name: self._output(name, known[name]) for name in self.output_names}
        effects = [
            _take_update(outputs, name, known[past].tensor) for past, name in in_place.items()
        ]
        return at_capacity(builder.finish(inputs, outputs, effects))

    @property
    def weight_bytes(self) -> int:
        return sum(weight.array.nbytes for weight in self._weights.values())

    def _check_names(self, names: Sequence[str]) -> None:
        declared = dict.fromkeys(spec.name for spec in self.inputs)
        for name in names:
            if name not in declared:
                nearest = difflib.get_close_matches(str(name), list(declared), 1, 0)
                hint = f"; the nearest is {nearest[0]!r}" if nearest else ""
                raise InputError(f"the model has no input {name!r}{hint}")

    def _expand(self, node: OnnxNode, known: dict[str, Value], folder: Folder) -> None:
        operator, opset = OPERATORS[node.domain, node.op_type], self._opsets[node.domain]
        if node.op_type not in DYNAMIC_OPERATORS or node.domain not in NEWEST_OPSETS:
            given_nodes = (known[name].tensor.node for name in node.inputs if name)
            if names := set().union(*map(dimensions_of, given_nodes)):
                raise NeedsSizes(names)
        with blaming(f"node {node.origin!r} ({node.op_type})"), builder.originating_in(node.origin):
            try:
                results = operator.expand(node, opset, known)
            except (ArithmeticError, IndexError, ValueError) as error:
                given = ", ".join(str(known[name].tensor) for name in node.inputs if name)
                raise ModelError(f"it cannot be applied to {given}: {error}") from error
            for name, result in zip(node.outputs, results, strict=False):
                if name:
                    known[name] = Value(folder(result.tensor), result.bits)

    def _output(self, name: str, value: Value) -> builder.Tensor:
        declared, actual = self._output_types[name], value.tensor.dtype
        if value.bits:
            raise UnsupportedError(f"output {name!r}: {value.bits}-bit outputs are not supported")
        if declared not in (None, actual):
            raise ModelError(f"output {name!r} is declared as {declared}, but is {actual}")
        return value.tensor


def _take_update(
    outputs: dict[str, builder.Tensor], name: str, past: builder.Tensor
) -> builder.Tensor:
    if name not in outputs:
        raise InputError(f"the model has no output {name!r} to update in place")
    present = outputs.pop(name)
    if not (isinstance(present.node, Update) and present.node.target is past.node):
        raise UnsupportedError(
            f"output {name!r} cannot be updated in place, as it is not a GroupQueryAttention's "
            f"cache that continues {past.node.origin!r}"
        )
    return present


def _unchanged_in_oldest_opset(op_type: str, opset: int) -> bool:
    try:
        return bool(defs.get_schema(op_type, OLDEST_OPSET).since_version <= opset)
    except defs.SchemaError:
        return False


def _check_operators(nodes: Sequence[NodeProto], opsets: Mapping[str, int]) -> None:
    missing: dict[str, list[str]] = {}
    for node in nodes:
        domain, origin = domain_name(node.domain), onnx_nodes.origin_of(node)
        name, opset = f"{domain}.{node.op_type}" if domain else node.op_type, opsets.get(domain)
        if (domain, node.op_type) not in OPERATORS:
            missing.setdefault(name, []).append(origin)
        elif opset is None:
            raise ModelError(f"node {origin!r} is a {name}, but the model imports no opset for it")
        elif opset > NEWEST_OPSETS.get(domain, opset):
            raise UnsupportedError(
                f"opset {opset} of {domain or 'ONNX'} is too new; "
                f"export the model with opset {NEWEST_OPSETS[domain]} or lower"
            )
        elif not domain and opset < OLDEST_OPSET and not _unchanged_in_oldest_opset(name, opset):
            missing.setdefault(f"{name} before opset {OLDEST_OPSET}", []).append(origin)
    if missing:
        lines = [f"  {name}: {_some(origins)}" for name, origins in sorted(missing.items())]
        raise UnsupportedError("\n".join(["these operators are not supported:", *lines]))


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")


def _checked_shape(spec: InputSpec, shape: Shape | None) -> Shape:
    declared = "of unknown rank" if spec.shape is None else list(spec.shape)
    if shape is None:
        fixed = tuple(extent for extent in spec.shape or () if isinstance(extent, int))
        if fixed != spec.shape:
            raise InputError(f"the input {spec.name!r} is {declared}, so its shape must be given")
        return fixed
    numbers = [extent for extent in shape if not is_dynamic(extent)]
    if not all(isinstance(extent, int | np.integer) and extent >= 0 for extent in numbers):
        raise InputError(f"{list(shape)} is not a shape, for the input {spec.name!r}")
    if spec.shape is not None and (
        len(shape) != len(spec.shape)
        or any(isinstance(a, int) and a != b for a, b in zip(spec.shape, shape, strict=True))
    ):
        raise InputError(f"the input {spec.name!r} must have shape {declared}, not {list(shape)}")
    return tuple(extent if is_dynamic(extent) else int(extent) for extent in shape)


def _specialized(spec: InputSpec, value: Array) -> builder.Tensor:
    given = np.asarray(value)
    if given.dtype.name != spec.dtype.value:
        raise InputError(
            f"the input {spec.name!r} must be {spec.dtype.value}, not {given.dtype.name}"
        )
    _checked_shape(spec, given.shape)
    with builder.originating_in(spec.name):
        return builder.constant(np.array(given, spec.dtype.numpy, order="C"))
