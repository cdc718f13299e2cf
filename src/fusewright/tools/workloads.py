"""The demo's model."""

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, TensorProto, helper, numpy_helper, parser

from fusewright.core.dtypes import Array

_GROUP = 32  # weights that share a scale
_LAYER = """
<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
experts ({tensor} x) => ({tensor} y) {{
    routed = MatMul(x, router)
    logits = Add(routed, router_bias)
    mixed = com.microsoft.QMoE<
        k = {top}, normalize_routing_weights = 1, expert_weight_bits = 4, block_size = {group},
        activation_type = "swiglu", swiglu_fusion = 1, swiglu_limit = 7.0,
        activation_alpha = 1.702, activation_beta = 1.0
    >(x, logits, gate_up, gate_up_scales, gate_up_bias, down, down_scales, down_bias)
    y = Add(x, mixed)
}}
"""


def moe(
    *, experts: int, top: int, hidden: int, inner: int, dtype: DTypeLike = np.float16
) -> tuple[ModelProto, dict[str, Array]]:
    """A gpt-oss int4 expert layer with seeded random weights, and one token to feed it."""
    rng = np.random.default_rng(0)

    def normal(*shape: int, scale: float) -> Array:
        return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)

    kind = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    model = parser.parse_model(_LAYER.format(tensor=f"{kind}[1, {hidden}]", top=top, group=_GROUP))

    def add(name: str, value: Array) -> None:
        model.graph.initializer.append(numpy_helper.from_array(value, name))

    feeds = {"x": normal(1, hidden, scale=1)}
    add("router", normal(hidden, experts, scale=hidden**-0.5))
    add("router_bias", normal(experts, scale=0.1))
    for name, rows, columns in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
        packed = np.frombuffer(rng.bytes(experts * rows * columns // 2), np.uint8)
        add(name, packed.reshape(experts, rows, -1))
        add(f"{name}_scales", normal(experts, rows, columns // _GROUP, scale=0.2 / columns**0.5))
        add(f"{name}_bias", normal(experts, rows, scale=0.1))
    return model, feeds
