"""Reads a model, and brings it to the form that the rest of the package relies on."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    ValueInfoProto,
    checker,
    defs,
    helper,
    inliner,
    shape_inference,
    version_converter,
)

from fusewright.calibration.editing import EditedModel, bodies_of, defined_in, graphs_in, kind_of
from fusewright.errors import UnsupportedError
from fusewright.frontend.onnx.external import ExternalData
from fusewright.frontend.onnx.file import check_proto
from fusewright.frontend.onnx.nodes import domain_name, opsets_of
from fusewright.frontend.onnx.outputs import output_types
from fusewright.frontend.onnx.skeleton import Skeleton
from fusewright.frontend.onnx.sources import source_of
from fusewright.frontend.onnx.support import check_operators

_DESCRIPTIONS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
_SOFTMAX_OPSET = 13  # from which a softmax has one axis
_IR_OF_CONSTANTS = 4  # from which an initializer need not be an input
_ASIDE = "fusewright.unconverted"
_ONNX_ERRORS = (
    *(RuntimeError, version_converter.ConvertError),
    *(checker.ValidationError, shape_inference.InferenceError),
)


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
        except _ONNX_ERRORS as error:
            raise UnsupportedError(f"the model's functions cannot be inlined: {error}") from error
    for name in _DESCRIPTIONS:
        if original.HasField(name):
            setattr(proto, name, getattr(original, name))
    proto.metadata_props.extend(original.metadata_props)
    proto.graph.name = proto.graph.name or "model"
    return _normal(proto, skeleton.stored)


def with_opset(model: EditedModel, least: int) -> EditedModel:
    """The same model, in that opset or a later one."""
    proto = model.proto
    if (own := opsets_of(proto.opset_import).get("", least)) >= least:
        return model
    if own < _SOFTMAX_OPSET:
        _count_axes_from_the_end(model)
    for each in proto.opset_import:
        each.domain = domain_name(each.domain)
    # ONNX Runtime's optimiser writes operators of its own, and later ones, in the standard domain.
    proto.opset_import.add(domain=_ASIDE, version=1)
    for node in _nodes_in(proto):
        if kind := kind_of(node):
            node.domain = "" if defs.has(kind, own) else _ASIDE
    try:
        converted = version_converter.convert_version(proto, least)
    except _ONNX_ERRORS as error:
        raise UnsupportedError(
            f"quantising needs opset {least}, and ONNX cannot convert this model from opset {own}; "
            f"export it with opset {least} or later ({error})"
        ) from error
    del converted.opset_import[-1]
    for node in _nodes_in(converted):
        node.domain = "" if node.domain == _ASIDE else node.domain
    for part in "input", "output":  # which inference has rewritten
        converted.graph.ClearField(part)
        getattr(converted.graph, part).extend(getattr(proto.graph, part))
    return _normal(converted, model.stored)


def _nodes_in(proto: ModelProto) -> list[NodeProto]:
    return [node for graph in graphs_in(proto.graph) for node in graph.node]


def _count_axes_from_the_end(model: EditedModel) -> None:
    """ONNX's converter flattens a softmax's input, unless it can tell that the axis is last."""
    rows = [node for node in model.proto.graph.node if kind_of(node) in ("Softmax", "LogSoftmax")]
    axes = [(node.output[0], x) for node in rows for x in node.attribute if x.i >= 0]
    if not axes:
        return
    asked = model.copy()
    del asked.proto.graph.output[:]
    asked.proto.graph.output.extend(ValueInfoProto(name=name) for name, _ in axes)
    read = asked.read()
    found = output_types(read.skeleton, lambda: read, {x.name: x.shape for x in read.inputs}, {})
    for name, axis in axes:
        axis.i -= len(found[name].shape or ())


def _normal(proto: ModelProto, stored: dict[str, Any]) -> EditedModel:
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
