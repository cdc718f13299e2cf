"""Reads a model, and brings it to the form that the rest of the package relies on."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx import GraphProto, ModelProto, helper, inliner, version_converter

from fusewright.calibration.editing import EditedModel, bodies_of, defined_in, graphs_in
from fusewright.core.dtypes import Array
from fusewright.errors import UnsupportedError
from fusewright.frontend.onnx.external import ExternalData
from fusewright.frontend.onnx.file import check_proto
from fusewright.frontend.onnx.skeleton import Skeleton
from fusewright.frontend.onnx.sources import source_of
from fusewright.frontend.onnx.support import check_operators

_DESCRIPTIONS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
_IR_OF_CONSTANTS = 4  # from which an initializer need not be an input


def read_model(given: Any) -> EditedModel:
    """With its functions inlined, and its nodes in order. It shares nothing that can change."""
    source = source_of(given)
    original = source.proto()
    check_proto(original)
    check_operators(original)
    path = source.onnx if isinstance(source.onnx, Path) else None
    skeleton = Skeleton(original, ExternalData(path), {})
    proto = ModelProto.FromString(skeleton.data)
    EditedModel(proto, skeleton.stored).read()  # refuses what `compile` would
    if proto.functions:
        try:
            proto = inliner.inline_local_functions(proto, convert_version=True)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise UnsupportedError(f"the model's functions cannot be inlined: {error}") from error
    for name in _DESCRIPTIONS:
        if original.HasField(name):
            setattr(proto, name, getattr(original, name))
    proto.metadata_props.extend(original.metadata_props)
    proto.graph.name = proto.graph.name or "model"
    return normalised(proto, skeleton.stored)


def normalised(proto: ModelProto, stored: dict[str, Array]) -> EditedModel:
    """Tidy, with no name used twice, and with nothing that an edit could make untrue."""
    for graph in graphs_in(proto.graph):
        graph.ClearField("value_info")
        # An initializer that is an input too is a constant to us, but not to other runtimes.
        constants = {each.name for each in graph.initializer}
        fed = [each for each in graph.input if each.name not in constants]
        del graph.input[:]
        graph.input.extend(fed)
    least = helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, least, _IR_OF_CONSTANTS)
    model = EditedModel(proto, stored)
    _separate(model, proto.graph, {}, set())
    model.tidy()
    return model


def _separate(
    model: EditedModel, graph: GraphProto, outer: Mapping[str, str], seen: set[str]
) -> None:
    """Renames the values of a subgraph whose names another graph has too."""
    names = {**outer, **{name: model.fresh(name) for name in defined_in(graph) if name in seen}}
    seen.update(defined_in(graph))
    for value in (*graph.input, *graph.initializer, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for values in node.input, node.output:
            values[:] = [names.get(name, name) for name in values]
        for body in bodies_of(node):
            _separate(model, body, names, seen)
