"""The mean of each input channel of a layer, from which its bias is corrected.

Inputs seldom average zero, so rounding the weights shifts each output channel by a constant.
Taking that off the bias costs nothing when the model runs.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from fusewright.calibration.editing import attribute
from fusewright.calibration.layers import WeightedLayer
from fusewright.calibration.probes import Probes
from fusewright.core.dtypes import Array


def is_correctable(layer: WeightedLayer, node: NodeProto) -> bool:
    """A convolution, or a product of rows and a matrix."""
    is_plain = layer.kind != "ConvTranspose" and not attribute(node, "transA", 0)
    is_matrix = len(layer.shape) == 2 and node.input[1] == layer.weight
    return is_plain and (layer.kind == "Conv" or is_matrix)


class ChannelMeans:
    """Its probe's row has the sum of each channel, and then the input's shape."""

    def __init__(self, probes: Probes, layer: WeightedLayer) -> None:
        self._layer, self._node = layer, probes.wiring.nodes[layer.key]
        self._groups = attribute(self._node, "group", 1)
        self._channels = layer.shape[1 - layer.axis] * self._groups
        self._sums: Array | float = 0.0  # for each channel and tap
        self._count = 0.0
        self.subject = layer.activation, layer.kind == "Conv"
        if self.subject in probes:
            return
        graph, rank = probes.wiring.homes[layer.activation], len(layer.shape)
        x = probes.as_float(graph, layer.activation)
        if layer.kind == "Conv":
            others = [0, *range(2, rank)]
        else:
            others, rows = [0], probes.model.constant("rows", [-1, self._channels])
            x = probes.add(graph, "Reshape", x, rows)
        sums = probes.add(graph, "ReduceSum", x, probes.model.constant("others", others))
        shape = probes.as_float(graph, probes.add(graph, "Shape", x))
        probes.watch(self.subject, graph, [sums, shape], self._channels + rank)

    def add(self, row: Array) -> None:
        sums, (batch, _, *sizes) = row[: self._channels], row[self._channels :].astype(int)
        self._sums += np.outer(sums, _coverage(self._node, sizes, self._layer.shape[2:]))
        self._count += batch * np.prod(sizes)

    def shifts(self, errors: Array) -> Array:
        """What those errors in the weight add to each output channel, on average."""
        by_output = np.moveaxis(errors, self._layer.axis, 0)
        by_group = by_output.reshape(self._groups, len(by_output) // self._groups, -1)
        means = np.reshape(self._sums / self._count, (self._groups, -1)).astype(errors.dtype)
        shifts = np.einsum("gok,gk->go", by_group, means).reshape(-1)
        return np.where(np.isfinite(shifts), shifts, 0)  # finite inputs can still overflow a sum


def _coverage(node: NodeProto, sizes: Sequence[int], window: Sequence[int]) -> Array:
    """For each tap of a convolution, the share of its results for which that is not padding."""
    rank, mode = len(window), attribute(node, "auto_pad", b"NOTSET")
    strides, dilations = (attribute(node, x, [1] * rank) for x in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * rank)
    shares: Array = np.ones(1)
    for axis, (size, taps, stride) in enumerate(zip(sizes, window, strides, strict=True)):
        offsets, (before, after) = np.arange(taps) * dilations[axis], pads[axis::rank]
        if mode.startswith(b"SAME"):
            total = max((size - 1) // stride * stride + offsets[-1] + 1 - size, 0)
            after = total - (before := (total + (mode == b"SAME_LOWER")) // 2)
        places = np.arange(-before, size + after - offsets[-1], stride)[:, None] + offsets
        shares = np.kron(shares, ((places >= 0) & (places < size)).sum(0) / max(len(places), 1))
    return shares
