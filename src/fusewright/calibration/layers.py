"""The layers that can be quantised: products of an activation and a float weight."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from fusewright.calibration.editing import EditedModel, Wiring, attribute, key_of, kind_of, label_of
from fusewright.core.dtypes import Array, DType
from fusewright.graph.nodes import Shape

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_FLOATS = (DType.F32, DType.F16, DType.BF16)


@dataclass(frozen=True)
class WeightedLayer:
    key: str
    label: str
    kind: str
    activation: str
    weight: str
    dtype: DType
    shape: Shape  # the weight's
    axis: int  # the weight's, along which the output channels lie

    @property
    def is_convolution(self) -> bool:
        return self.kind in _CONVOLUTIONS


def layers_of(wiring: Wiring) -> list[WeightedLayer]:
    return [layer for node in wiring.nodes.values() if (layer := _layer(node, wiring))]


def _layer(node: NodeProto, wiring: Wiring) -> WeightedLayer | None:
    if (kind := kind_of(node)) not in (*_CONVOLUTIONS, "Gemm", "MatMul"):
        return None
    places = [at for at, name in enumerate(node.input[:2]) if name in wiring.constants]
    if len(node.input) < 2 or len(places) != 1 or (kind in _CONVOLUTIONS and places != [1]):
        return None
    is_left = places == [0]
    weight, activation = node.input[places[0]], node.input[1 - places[0]]
    tensor = wiring.tensor(weight)
    if tensor.dtype not in _FLOATS or tensor.rank < 2 or not tensor.size:
        return None
    if kind in _CONVOLUTIONS:
        axis = int(kind == "ConvTranspose")
    else:
        is_flipped = bool(attribute(node, "transA" if is_left else "transB", 0))
        axis = tensor.rank - 1 - (is_left != is_flipped)
    names = key_of(node), label_of(node), kind, activation, weight
    return WeightedLayer(*names, tensor.dtype, tensor.shape, axis)


def bias_of(node: NodeProto) -> str:
    return str(node.input[2]) if len(node.input) > 2 else ""


def fold_norms(model: EditedModel, skipped: Collection[str]) -> None:
    """Moves each BatchNormalization into the convolution before it, whose scales absorb it."""
    wiring = Wiring(model)
    for layer in layers_of(wiring):
        node, norm = wiring.nodes[layer.key], wiring.sole_reader(layer.key)
        if not (layer.is_convolution and norm and kind_of(norm) == "BatchNormalization"):
            continue
        if layer.label in skipped or label_of(norm) in skipped:
            continue
        is_training = attribute(norm, "training_mode", 0) or any(norm.output[1:])
        if is_training or len(wiring.operands(norm)) + len(wiring.operands(node)) > 2:
            continue
        gain, shift, mean, variance = (wiring.value(x).astype(np.float64) for x in norm.input[1:])
        bias = wiring.value(bias_of(node)).astype(np.float64) if bias_of(node) else 0.0
        with np.errstate(all="ignore"):
            factors = gain / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
            weight = _scaled(
                wiring.value(layer.weight), factors, layer, attribute(node, "group", 1)
            )
            folded = [
                x.astype(layer.dtype.numpy) for x in (weight, (bias - mean) * factors + shift)
            ]
        if all(np.isfinite(each).all() for each in folded):
            stems = f"{layer.weight}_folded", f"{layer.label}_bias"
            node.input[1:] = map(model.constant, stems, folded)
            node.name = layer.label
            node.output[0], norm.output[0] = norm.output[0], node.output[0]
    model.tidy()


def _scaled(weight: Array, factors: Array, layer: WeightedLayer, groups: int) -> Array:
    """With a factor for each output channel."""
    lead = (groups, 1, -1) if layer.axis else (groups, -1, 1)
    by_group = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return (by_group.astype(np.float64) * factors.reshape(*lead, 1)).reshape(weight.shape)
