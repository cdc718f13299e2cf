"""Writes QuantizeLinear and DequantizeLinear nodes into a model."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np
from onnx import GraphProto, NodeProto, helper

from fusewright.calibration.codes import CodeFormat
from fusewright.calibration.editing import EditedModel, Wiring, attribute, key_of, kind_of
from fusewright.calibration.layers import WeightedLayer
from fusewright.calibration.means import ChannelMeans
from fusewright.core.dtypes import Array, DType

Scaling = tuple[Array, Array]  # a scale and a zero point

_LARGEST_BIAS = 2.0**30  # in steps, which leaves half of an int32 for the sum


class QdqWriter:
    """Readers in one graph share a tensor's nodes, and layers share a weight's codes."""

    def __init__(
        self,
        model: EditedModel,
        wiring: Wiring,
        codes: CodeFormat,
        means: Mapping[str, ChannelMeans],
    ) -> None:
        self._model, self._wiring, self._codes, self._means = model, wiring, codes, means
        self._constants: dict[Hashable, list[str]] = {}
        self._results: dict[Hashable, str] = {}

    def activation(self, graph: GraphProto, node: NodeProto, name: str, scaling: Scaling) -> None:
        """Has the node read that tensor through 8 bits."""
        if (key := (id(graph), name)) not in self._results:
            (scale, zero), typed = scaling, {}
            if self._codes.activations.is_float:
                # ONNX Runtime drops a Relu before any zero point of fp8, as if it were unsigned.
                given = self._held(id(scaling), name, scale=scale)
                typed["output_dtype"] = helper.np_dtype_to_tensor_dtype(zero.dtype)
            else:
                given = self._held(id(scaling), name, scale=scale, zero_point=zero)
            stem = f"{name}_quantized"
            codes = self._model.add(graph, "QuantizeLinear", [name, *given], stem, **typed)
            self._dequantized(key, graph, name, [codes, *given])
        node.input[:] = [self._results[key] if each == name else each for each in node.input]

    def weights(
        self, graph: GraphProto, node: NodeProto, layer: WeightedLayer, step: Array
    ) -> None:
        """`step` is the scale of the layer's input."""
        weight, (holder, place, bias) = self._wiring.value(layer.weight), self._bias(node, layer)
        # Integer kernels add the bias to their sums, in steps that only float32 can hold.
        is_summed = holder is node and layer.kind != "ConvTranspose" and layer.dtype is DType.F32
        is_summed &= self._codes.weights.is_integer
        least = abs(bias) / float(step) / _LARGEST_BIAS if is_summed else 0.0
        # ONNX Runtime's integer kernels fail on a stack of matrices with a scale for each column.
        is_stack = layer.kind == "MatMul" and weight.ndim > 2 and self._codes.weights.is_integer
        codes, scales = self._codes.for_weight(weight, None if is_stack else layer.axis, least)
        same = layer.weight, layer.axis, scales.tobytes()
        if (key := (id(graph), same)) not in self._results:
            zeros = np.zeros_like(scales, codes.dtype)
            given = self._held(same, layer.weight, quantized=codes, scale=scales, zero_point=zeros)
            self._dequantized(key, graph, layer.weight, given, axis=layer.axis)
        node.input[[*node.input].index(layer.weight)] = self._results[key]
        means = self._means.get(layer.key)
        if holder is None or not (means or bias.any()):
            return
        if means:
            spread = np.expand_dims(scales, [at for at in range(weight.ndim) if at != layer.axis])
            bias = bias - means.shifts(np.multiply(codes, spread, dtype=np.float32) - weight)
        stem = f"{layer.label}_bias"
        if is_summed:
            steps = np.rint(bias / (scales := scales * step)).astype(np.int32)
            given = self._held(key_of(node), stem, quantized=steps, scale=scales)
            node.input[2:] = [self._dequantized(key_of(node), graph, stem, given, axis=0)]
        elif holder is node:
            self._add_after(graph, node, stem, bias.astype(weight.dtype), weight.ndim - 2)
        else:
            holder.input[place] = self._model.constant(stem, bias.astype(weight.dtype))

    def _bias(self, node: NodeProto, layer: WeightedLayer) -> tuple[NodeProto | None, int, Array]:
        """The node that adds a constant to each channel, where it reads that, and the constant."""
        groups = attribute(node, "group", 1) if layer.kind == "ConvTranspose" else 1
        zeros = np.zeros(layer.shape[layer.axis] * groups)
        holder, place = node, 2
        if layer.kind == "MatMul":
            holder = self._wiring.sole_reader(key_of(node)) or node
            if kind_of(holder) != "Add" or layer.key not in self._means:
                return None, 0, zeros
            place = int(holder.input[0] == key_of(node))
        is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        if is_plain and node.input[1] == layer.weight:
            if not (name := "".join(holder.input[place : place + 1])):
                return holder, place, zeros
            if name in self._wiring.constants and self._wiring.tensor(name).shape == zeros.shape:
                bias = self._wiring.value(name).astype(np.float64)
                return holder if np.isfinite(bias).all() else None, place, bias
        return None, 0, zeros

    def _add_after(
        self, graph: GraphProto, node: NodeProto, stem: str, bias: Array, spatial: int
    ) -> None:
        """ONNX Runtime would round a float bias that the node holds, by a scale that may be 0."""
        inputs = (
            self._model.fresh(f"{key_of(node)}_sum"),
            self._model.constant(stem, bias.reshape(-1, *[1] * spatial)),
        )
        graph.node.append(helper.make_node("Add", inputs, node.output, self._model.fresh(stem)))
        node.output[0] = inputs[0]
        del node.input[2:]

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
