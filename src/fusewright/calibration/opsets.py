"""Raises a model's opset with ONNX's converter, and mends what that would change."""

from __future__ import annotations

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    ValueInfoProto,
    defs,
    helper,
    shape_inference,
    version_converter,
)

from fusewright.calibration.editing import (
    EditedModel,
    Wiring,
    attribute,
    graphs_in,
    kind_of,
    label_of,
)
from fusewright.calibration.reading import normalised
from fusewright.errors import UnsupportedError
from fusewright.frontend.onnx.nodes import domain_name, opsets_of
from fusewright.frontend.onnx.outputs import output_types

_ASIDE = "fusewright.unconverted"


def with_opset(model: EditedModel, least: int) -> EditedModel:
    """The same model, in that opset or a later one."""
    if (own := opsets_of(model.proto.opset_import).get("", least)) >= least:
        return model
    try:
        if least >= 21 and (norms := _nodes(model.proto, "GroupNormalization")):
            raise ValueError(f"{label_of(norms[0][1])!r} has a gain for each group")
        if own < 13:
            _count_axes_from_the_end(model)
            _flatten_hardmaxes(model)
        converted = normalised(_converted(model.proto, own, least), model.stored)
        if own < 11:
            _spell_out_resizes(converted)
    except (
        *(RuntimeError, ValueError),
        *(version_converter.ConvertError, shape_inference.InferenceError),
    ) as error:
        raise UnsupportedError(
            f"quantising needs opset {least}, and this model cannot be converted from opset {own}; "
            f"export it with opset {least} or later ({error})"
        ) from error
    return converted


def _nodes(proto: ModelProto, *kinds: str) -> list[tuple[GraphProto, NodeProto]]:
    """Those of these kinds, or else all, with their graphs."""
    found = ((graph, node) for graph in graphs_in(proto.graph) for node in graph.node)
    return [(graph, node) for graph, node in found if not kinds or kind_of(node) in kinds]


def _converted(proto: ModelProto, own: int, least: int) -> ModelProto:
    for each in proto.opset_import:
        each.domain = domain_name(each.domain)
    # ONNX Runtime's optimiser writes operators of its own, and later ones, in the standard domain.
    proto.opset_import.add(domain=_ASIDE, version=1)
    for _, node in _nodes(proto):
        if kind := kind_of(node):
            node.domain = "" if defs.has(kind, own) else _ASIDE
    converted = version_converter.convert_version(proto, least)
    del converted.opset_import[-1]
    for _, node in _nodes(converted):
        node.domain = "" if node.domain == _ASIDE else node.domain
    for part in "input", "output":  # which inference has rewritten
        converted.graph.ClearField(part)
        getattr(converted.graph, part).extend(getattr(proto.graph, part))
    return converted


def _count_axes_from_the_end(model: EditedModel) -> None:
    """The converter flattens a softmax's input, unless it can tell that the axis is last."""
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


def _flatten_hardmaxes(model: EditedModel) -> None:
    """Before opset 13 a row is all axes from the given one, which onnx 1.23 forgets."""
    for graph, node in _nodes(model.proto, "Hardmax"):
        x, stem = node.input[0], node.output[0]
        rows = model.add(graph, "Flatten", [x], stem, axis=attribute(node, "axis", 1))
        node.input[:] = (
            model.add(graph, "Hardmax", [rows], stem),
            model.add(graph, "Shape", [x], stem),
        )
        node.op_type = "Reshape"
        del node.attribute[:]
    model.tidy()


def _spell_out_resizes(model: EditedModel) -> None:
    """Opset 11 has other defaults. Before it, the nearest is the next when an axis shrinks."""
    wiring = Wiring(model)
    for _, node in _nodes(model.proto, "Resize"):
        mode = attribute(node, "mode", b"nearest")
        is_known = mode == b"nearest" and node.input[2] in wiring.constants
        scales = wiring.value(node.input[2]) if is_known else [1]
        if min(scales) < 1 < max(scales):
            raise ValueError(f"{label_of(node)!r} both shrinks and grows")
        given = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
        given["nearest_mode"] = "ceil" if min(scales) < 1 else "floor"
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(*each) for each in given.items())
