"""An ONNX model that is read once, and gives a graph for each set of input shapes."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import numpy as np
from onnx import ModelProto

from fusewright.core.dtypes import Array
from fusewright.core.extents import is_dynamic
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.frontend.inputs import InputSpec
from fusewright.frontend.onnx import file as onnx_file
from fusewright.frontend.onnx.expansion import Expansion
from fusewright.frontend.onnx.external import ExternalData, files_of
from fusewright.frontend.onnx.file import blaming
from fusewright.frontend.onnx.functions import Functions
from fusewright.frontend.onnx.nodes import NodeReader, opsets_of, sort_nodes
from fusewright.frontend.onnx.skeleton import Skeleton
from fusewright.frontend.onnx.stage import expand, known_input
from fusewright.frontend.onnx.support import check_operators
from fusewright.graph import builder
from fusewright.graph.nodes import Graph, Shape, Update
from fusewright.passes import finished


class OnnxModel:
    """Keeps no reference to a ModelProto or a file. Every graph shares the same read-only weights.

    `skeleton` is the serialised model, whose large tensors are external, with `stored` as files.
    `files` are the paths that were read.
    """

    def __init__(
        self, source: str | os.PathLike[str] | ModelProto, stored: Mapping[str, Array] | None = None
    ) -> None:
        bodies: dict[int, Array] = {}
        if isinstance(source, ModelProto):
            path, proto = None, source
            onnx_file.check_proto(proto)
        elif isinstance(source, str | os.PathLike):
            path = Path(source)
            proto, bodies = onnx_file.load_apart(path)
        else:
            raise InputError(f"a model is a path or a ModelProto, not {type(source).__name__}")
        if not proto.graph.output:
            raise ModelError("the model has no outputs")
        check_operators(proto)
        skeleton = Skeleton(proto, ExternalData(path, stored), bodies)
        self.files = [each.absolute() for each in files_of(path, proto)] if path else []
        self.skeleton, self.stored = skeleton.data, skeleton.stored
        proto, external = ModelProto.FromString(self.skeleton), ExternalData(None, self.stored)
        graph = proto.graph
        self._weights = onnx_file.read_weights(graph, external)
        self.inputs = tuple(
            onnx_file.read_input(each, each.name in self._weights) for each in graph.input
        )
        names = {spec.name for spec in self.inputs}
        if len(names) < len(self.inputs):
            raise ModelError("two inputs of the model have the same name")
        self._output_types = {}
        for output in graph.output:
            with blaming(f"output {output.name!r}"):
                self._output_types[output.name] = onnx_file.declared_type(output)
        self.output_names: tuple[str, ...] = tuple(self._output_types)
        reader = NodeReader(external, Functions(proto.functions))
        opsets = opsets_of(proto.opset_import)
        unsorted = [reader.node(each, opsets) for each in graph.node]
        self._nodes = sort_nodes(unsorted, {*names, *self._weights}, self.output_names)

    def graph(
        self,
        shapes: Mapping[str, Shape],
        values: Mapping[str, Array] = MappingProxyType({}),
        in_place: Mapping[str, str] = MappingProxyType({}),
    ) -> Graph:
        """The graph for these shapes, which an input that is fully declared can do without.

        An input in `values` becomes a constant, and is not an input of the graph. Nor is an
        optional input, unless `shapes` names it. A graph with a `rest` is only the first stage.

        `in_place` pairs caches with the outputs that continue them. Those inputs become state,
        which must start as zeros and whose layout is private, and those outputs are dropped.
        """
        self._check_names([*shapes, *values, *in_place])
        known: dict[str, builder.Proxy] = {}
        for name, weight in self._weights.items():
            with builder.originating_in(name):
                known[name] = weight.tensor()
        inputs = []
        for spec in self.inputs:
            if spec.name in values:
                known[spec.name] = _specialized(spec, values[spec.name])
            elif spec.name in shapes or not spec.optional:
                shape = _checked_shape(spec, shapes.get(spec.name))
                declare = builder.state if spec.name in in_place else builder.placeholder
                inputs.append(declare(spec.name, spec.dtype, shape))
                known[spec.name] = inputs[-1]
        outputs, rest = expand(Expansion(self._nodes, known), self._output_types)
        if rest and in_place:
            raise UnsupportedError("a cache cannot be updated in place where sizes depend on data")
        effects = [_take_update(outputs, name, known[past]) for past, name in in_place.items()]
        return finished(replace(builder.finish(inputs, outputs, effects), rest=rest))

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


def _take_update(
    outputs: dict[str, builder.Proxy], name: str, past: builder.Proxy
) -> builder.Proxy:
    if name not in outputs:
        raise InputError(f"the model has no output {name!r} to update in place")
    present = outputs.pop(name)
    if not (isinstance(present.node, Update) and present.node.target is past.node):
        raise UnsupportedError(
            f"output {name!r} cannot be updated in place, as it is not a GroupQueryAttention's "
            f"cache that continues {past.node.origin!r}"
        )
    return present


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
    spec.check(shape)
    return tuple(extent if is_dynamic(extent) else int(extent) for extent in shape)


def _specialized(spec: InputSpec, value: Array) -> builder.Proxy:
    given = np.asarray(value)
    if given.dtype.name not in (spec.dtype.value, "object"):
        raise InputError(
            f"the input {spec.name!r} must be {spec.dtype.value}, not {given.dtype.name}"
        )
    _checked_shape(spec, given.shape)
    with builder.originating_in(spec.name):
        return known_input(given, spec.dtype)
