"""Which tensors are quantised, and which nodes read them so.

Each layer's input is. Between convolutions, so are residuals, and the inputs of pools and of nodes
that only move values, so that nothing wider is stored there. A product's result stays float until
its bias, residual and activation have been applied. Attention, norms and a transformer's residual
stream stay float.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from onnx import NodeProto

from fusewright.calibration.editing import Wiring, attribute, key_of, kind_of, label_of
from fusewright.calibration.layers import WeightedLayer
from fusewright.core.dtypes import DType

# These commute with quantising, so their inputs lose nothing by taking their results' scale.
_MOVING = {
    *("Concat", "DepthToSpace", "Flatten", "Identity", "MaxPool", "Pad", "Reshape", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
_AVERAGING = {"AveragePool", "GlobalAveragePool", "Resize"}
_POINTWISE = {
    *("Add", "BatchNormalization", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish"),
    *("LeakyRelu", "Mish", "Mul", "PRelu", "Relu", "Sigmoid", "Softplus", "Sub", "Swish", "Tanh"),
}
_CLAMPS = {"Clip", "Relu"}
_MEASURING = {"Shape", "Size"}


@dataclass
class ScaleGroup:
    """Tensors with one scale and zero point."""

    measured: str  # the one whose values decide the range
    dtype: DType
    readers: dict[str, list[str]] = field(default_factory=dict)  # nodes' keys, for each tensor


def place(
    wiring: Wiring, layers: Sequence[WeightedLayer], skipped: Collection[str], results: bool
) -> list[ScaleGroup]:
    """`skipped` has the labels of nodes that read floats. `results` adds convolutions' own."""
    return _Placer(wiring, layers, skipped, results).groups()


def _is_moving(node: NodeProto) -> bool:
    if kind_of(node) == "Resize":
        return bool(attribute(node, "mode", b"nearest") == b"nearest")
    return kind_of(node) in _MOVING and not (kind_of(node) == "MaxPool" and any(node.output[1:]))


class _Placer:
    def __init__(
        self,
        wiring: Wiring,
        layers: Sequence[WeightedLayer],
        skipped: Collection[str],
        results: bool,
    ) -> None:
        self._wiring = wiring
        self._convolutions = {each.key: each for each in layers if each.is_convolution}
        self._types = {each.activation: each.dtype for each in layers}
        self._readers: defaultdict[str, list[str]] = defaultdict(list)
        for each in layers:
            self._readers[each.activation].append(each.key)
        self._fixed = set(self._readers)  # quantised whatever else reads them
        self._depths = self._trunk()
        self._leading: set[str] = set()  # on the way to a quantised tensor of the trunk
        for node in reversed(wiring.nodes.values()):
            if label_of(node) not in skipped:
                self._visit(node)
        for key in self._convolutions if results else ():
            readers = [each for each in wiring.readers[key] if label_of(each) not in skipped]
            # Integer kernels take in a clamp that is quantised next.
            if not all(kind_of(x) in _CLAMPS and self._is_quantized(key_of(x)) for x in readers):
                self._fixed.add(key)
                self._readers[key] = [*map(key_of, readers)]

    def _data(self, node: NodeProto) -> list[str]:
        """Its operands, but for sizes, axes and the like."""
        if kind_of(node) in (*_POINTWISE, "Concat"):
            return self._wiring.operands(node)
        return [*node.input[:1]] if kind_of(node) in _MOVING | _AVERAGING else []

    def _trunk(self) -> dict[str, int]:
        """What flows between convolutions, with the most of those that lie before it."""
        depths = {each.activation: 0 for each in self._convolutions.values()}
        for key, node in self._wiring.nodes.items():
            if layer := self._convolutions.get(key):
                depths[key], self._types[key] = depths[layer.activation] + 1, layer.dtype
            elif (data := self._data(node)) and all(name in depths for name in data):
                depths |= dict.fromkeys(node.output, max(depths[name] for name in data))
                self._types |= dict.fromkeys(node.output, self._types[data[0]])
        return depths

    def _is_closed(self, name: str) -> bool:
        """Whether nothing needs it in float."""
        readers = (x for x in self._wiring.readers[name] if kind_of(x) not in _MEASURING)
        is_read = bool(self._readers[name]) and name not in self._wiring.outputs
        return is_read and all(key_of(each) in self._readers[name] for each in readers)

    def _is_quantized(self, name: str) -> bool:
        return bool(self._readers[name]) and (name in self._fixed or self._is_closed(name))

    def _visit(self, node: NodeProto) -> None:
        """All that read its results have been visited."""
        key, kind, data = key_of(node), kind_of(node), self._data(node)
        if key in self._convolutions:
            self._leading.add(self._convolutions[key].activation)
        data = [name for name in data if name in self._depths]
        if kind in _POINTWISE:
            if leads := key in self._leading:
                self._leading.update(data)
            if kind == "Add" and len(set(data)) == 2:
                # The deeper addend is still in registers, in its convolution's epilogue.
                residual = min(reversed(data), key=self._depths.__getitem__)
                if leads or residual in self._fixed:
                    self._readers[residual].append(key)
        elif all(name in self._leading and self._is_closed(name) for name in node.output):
            self._leading.update(data)
            for name in dict.fromkeys(data):
                self._readers[name].append(key)

    def groups(self) -> list[ScaleGroup]:
        """A tensor that is only moved to others takes their scale. They come first here."""
        wiring = self._wiring
        order = [
            *(n for node in reversed(wiring.nodes.values()) for n in node.output),
            *wiring.homes,
        ]
        groups: dict[str, ScaleGroup] = {}
        for name in filter(self._is_quantized, dict.fromkeys(order)):
            keys = [*dict.fromkeys(self._readers[name])]
            nodes = [wiring.nodes[key] for key in keys]
            later = [groups.get(each) for node in nodes for each in node.output]
            if all(map(_is_moving, nodes)) and later[0] and all(x is later[0] for x in later):
                groups[name] = later[0]
            else:
                groups[name] = ScaleGroup(name, self._types[name])
            groups[name].readers[name] = keys
        return [*{id(each): each for each in reversed(groups.values())}.values()]
