"""Writes QuantizeLinear and DequantizeLinear nodes into a model."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from onnx import GraphProto, NodeProto

from fusewright.calibration.codes import CodeFormat
from fusewright.calibration.editing import EditedModel, Wiring, attribute, key_of
from fusewright.calibration.layers import WeightedLayer, bias_of
from fusewright.core.dtypes import Array, DType
from fusewright.errors import ModelError

Scaling = tuple[Array, Array]  # a scale and a zero point

_LARGEST_BIAS = 2.0**30  # in steps, which leaves half of an int32 for the sum


class QdqWriter:
    """Readers in one graph share a tensor's nodes, and layers share a weight's codes."""

    def __init__(self, model: EditedModel, wiring: Wiring, codes: CodeFormat) -> None:
        self._model, self._wiring, self._codes = model, wiring, codes
        self._constants: dict[Hashable, list[str]] = {}
        self._results: dict[Hashable, str] = {}

    def activation(self, graph: GraphProto, node: NodeProto, name: str, scaling: Scaling) -> None:
        """Has the node read that tensor through 8 bits."""
        if (key := (id(graph), name)) not in self._results:
            given = self._held(id(scaling), name, scale=scaling[0], zero_point=scaling[1])
            codes = self._model.add(graph, "QuantizeLinear", [name, *given], f"{name}_quantized")
            self._dequantized(key, graph, name, [codes, *given])
        node.input[:] = [self._results[key] if each == name else each for each in node.input]

    def weights(
        self, graph: GraphProto, node: NodeProto, layer: WeightedLayer, step: Array
    ) -> None:
        """`step` is the scale of the layer's input."""
        weight = self._wiring.value(layer.weight)
        if not np.isfinite(weight).all():
            raise ModelError(
                f"the weight {layer.weight!r} has NaN or infinity, which 8 bits cannot hold; "
                f"skip the layer {layer.label!r}"
            )
        bias = self._integer_bias(node, layer, weight.shape[layer.axis])
        least = 0.0 if bias is None else abs(bias) / float(step) / _LARGEST_BIAS
        codes, scales = self._codes.for_weight(weight, layer.axis, least)
        same = layer.weight, layer.axis, scales.tobytes()
        if (key := (id(graph), same)) not in self._results:
            zeros = np.zeros_like(scales, codes.dtype)
            given = self._held(same, layer.weight, quantized=codes, scale=scales, zero_point=zeros)
            self._dequantized(key, graph, layer.weight, given, axis=layer.axis)
        node.input[[*node.input].index(layer.weight)] = self._results[key]
        if bias is not None:
            name, scales = bias_of(node), scales * step
            codes = np.rint(bias / scales).astype(np.int32)
            given = self._held(key_of(node), name, quantized=codes, scale=scales)
            node.input[2] = self._dequantized(key_of(node), graph, name, given, axis=0)

    def _integer_bias(self, node: NodeProto, layer: WeightedLayer, channels: int) -> Array | None:
        """The bias, if integer kernels would add it to their sums. Its scale needs float32."""
        is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        is_usual = is_plain and layer.kind != "ConvTranspose" and node.input[1] == layer.weight
        is_integer = self._codes.weights.is_integer and layer.dtype is DType.F32
        if not (
            is_usual and is_integer and bias_of(node) and node.input[2] in self._wiring.constants
        ):
            return None
        bias = self._wiring.value(bias_of(node)).astype(np.float64)
        return bias if bias.shape == (channels,) and np.isfinite(bias).all() else None

    def _held(self, key: Hashable, stem: str, **values: Array) -> list[str]:
        if key not in self._constants:
            named = values.items()
            self._constants[key] = [self._model.constant(f"{stem}_{n}", x) for n, x in named]
        return self._constants[key]

    def _dequantized(
        self, key: Hashable, graph: GraphProto, stem: str, inputs: list[str], **given: int
    ) -> str:
        stem = f"{stem}_dequantized"
        self._results[key] = self._model.add(graph, "DequantizeLinear", inputs, stem, **given)
        return self._results[key]
