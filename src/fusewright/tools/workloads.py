"""The graphs that the demo and the benchmarks run, as ONNX models with seeded random weights.

Each function returns (model, feeds). The default sizes are the real ones.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from fusewright.core.dtypes import Array

GROUP = 32

Workload = tuple[ModelProto, dict[str, Array]]
Operand = str | Array | np.generic | list[int] | int | float  # a value's name, or a constant
Experts = tuple[Array, Array, Array]  # packed weights, scales and biases


class ModelBuilder:
    """Collects nodes and weights. Given `data`, weights stream to that file as external data."""

    def __init__(self, dtype: DTypeLike, seed: int, data: str | Path | None = None) -> None:
        self.dtype, self.rng, self.data = np.dtype(dtype), np.random.default_rng(seed), data
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self.feeds: dict[str, Array] = {}
        if data:
            Path(data).write_bytes(b"")

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        return (scale * self.rng.standard_normal(shape, np.float32)).astype(self.dtype)

    def octets(self, *shape: int) -> Array:
        return np.frombuffer(self.rng.bytes(math.prod(shape)), np.uint8).reshape(shape)

    def input(self, name: str, *shape: int) -> str:
        self.feeds[name] = self.normal(*shape)
        return name

    def constant(self, value: Array | np.generic | list[int] | int | float) -> str:
        if isinstance(value, list | int):
            value = np.array(value, np.int64)
        elif isinstance(value, float):
            value = np.array(value, self.dtype)
        name = f"c{len(self.weights)}"
        if not self.data or value.nbytes < 4096:
            self.weights.append(numpy_helper.from_array(np.asarray(value), name))
            return name
        with open(self.data, "ab") as file:
            offset = file.tell()
            value.tofile(file)
        return self.external(np.asarray(value), Path(self.data).name, offset)

    def external(self, value: Array, location: str, offset: int) -> str:
        """A constant whose bytes are in a file beside the model."""
        tensor = TensorProto(
            name=f"c{len(self.weights)}",
            data_type=helper.np_dtype_to_tensor_dtype(value.dtype),
            dims=value.shape,
            data_location=TensorProto.EXTERNAL,
        )
        for key, entry in {"location": location, "offset": offset, "length": value.nbytes}.items():
            tensor.external_data.add(key=key, value=str(entry))
        self.weights.append(tensor)
        return str(tensor.name)

    def op(self, kind: str, *inputs: Operand, **attributes: Any) -> str:
        return self.op_with_outputs(kind, 1, *inputs, **attributes)[0]

    def op_with_outputs(
        self, kind: str, outputs: int, *inputs: Operand, **attributes: Any
    ) -> list[str]:
        names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        sources = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(kind, sources, names, **attributes))
        return names

    def finish(self, result: str, *shape: int) -> Workload:
        return self.finish_several({"y": result}, shape)

    def finish_several(
        self, results: Mapping[str, str], shape: Sequence[int], opset: int = 21
    ) -> Workload:
        """`results` holds values of one shape, by the names that they get as outputs."""
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.nodes += [helper.make_node("Identity", [x], [name]) for name, x in results.items()]
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
            )
            for name, value in self.feeds.items()
        ]
        outputs = [helper.make_tensor_value_info(name, kind, shape) for name in results]
        graph = helper.make_graph(self.nodes, "workload", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), self.feeds


def _experts(b: ModelBuilder, experts: int, rows: int, columns: int) -> Experts:
    """Packed int4 weights (low nibble first, zero point 8), group scales and biases."""
    packed = b.octets(experts, rows, columns // 2)
    scales = b.normal(experts, rows, columns // GROUP, scale=0.2 / columns**0.5)
    return packed, scales, b.normal(experts, rows, scale=0.1)


def _project(
    b: ModelBuilder, x: str, chosen: str, packed: Array, scales: Array, bias: Array
) -> str:
    """[tokens, 1 or top, columns] through the chosen experts to [tokens, top, rows]."""
    words = b.op("Unsqueeze", b.op("Gather", packed, chosen), [-1])
    low = b.op("BitwiseAnd", words, np.uint8(15))
    high = b.op("BitShift", words, np.uint8(4), direction="RIGHT")
    groups = b.op("Reshape", b.op("Concat", low, high, axis=-1), [0, 0, 0, -1, GROUP])
    centred = b.op("Sub", b.op("Cast", groups, to=helper.np_dtype_to_tensor_dtype(b.dtype)), 8.0)
    scaled = b.op("Mul", centred, b.op("Unsqueeze", b.op("Gather", scales, chosen), [-1]))
    product = b.op("MatMul", b.op("Reshape", scaled, [0, 0, 0, -1]), b.op("Unsqueeze", x, [-1]))
    return b.op("Add", b.op("Squeeze", product, [-1]), b.op("Gather", bias, chosen))


def _as_standard_ops(
    b: ModelBuilder, x: str, logits: str, gate_up: Experts, down: Experts, top: int
) -> str:
    scores, chosen = b.op_with_outputs("TopK", 2, logits, [top])
    both = _project(b, b.op("Unsqueeze", x, [1]), chosen, *gate_up)
    pairs = b.op("Reshape", both, [0, 0, -1, 2])
    gate = b.op("Min", b.op("Slice", pairs, [0], [1], [3]), 7.0)
    up = b.op("Clip", b.op("Slice", pairs, [1], [2], [3]), -7.0, 7.0)
    swish = b.op("Mul", gate, b.op("Sigmoid", b.op("Mul", gate, 1.702)))
    activation = b.op("Squeeze", b.op("Mul", swish, b.op("Add", up, 1.0)), [3])
    shares = b.op("Unsqueeze", b.op("Softmax", scores), [-1])
    return b.op(
        "ReduceSum", b.op("Mul", _project(b, activation, chosen, *down), shares), [1], keepdims=0
    )


def _as_qmoe(
    b: ModelBuilder, x: str, logits: str, gate_up: Experts, down: Experts, top: int
) -> str:
    return b.op(
        "QMoE",
        x,
        logits,
        *gate_up,
        *down,
        domain="com.microsoft",
        k=top,
        normalize_routing_weights=1,
        expert_weight_bits=4,
        block_size=GROUP,
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=1.702,
        activation_beta=1.0,
        swiglu_limit=7.0,
    )


def expert_layer(
    b: ModelBuilder, x: str, spelling: str, experts: int, top: int, hidden: int, inner: int
) -> str:
    spell = {"qmoe": _as_qmoe, "standard": _as_standard_ops}[spelling]
    router = b.op("MatMul", x, b.normal(hidden, experts, scale=hidden**-0.5))
    logits = b.op("Add", router, b.normal(experts, scale=0.1))
    gate_up, down = _experts(b, experts, 2 * inner, hidden), _experts(b, experts, hidden, inner)
    return b.op("Add", x, spell(b, x, logits, gate_up, down, top))


def moe(
    spelling: str = "qmoe",
    *,
    tokens: int = 1,
    layers: int = 1,
    experts: int = 32,
    top: int = 4,
    hidden: int = 2880,
    inner: int = 2880,
    dtype: DTypeLike = np.float16,
    seed: int = 0,
    data: str | Path | None = None,
) -> Workload:
    """gpt-oss-20b's int4 expert layers, x + experts(x), spelled as "qmoe" or as "standard" ops.

    Both spellings have the same weights. A real-size layer is 450 MB: past four, pass `data`
    and save the model beside that file.
    """
    b = ModelBuilder(dtype, seed, data)
    x = b.input("x", tokens, hidden)
    for _ in range(layers):
        x = expert_layer(b, x, spelling, experts, top, hidden, inner)
    return b.finish(x, tokens, hidden)


def _int4_matmul(b: ModelBuilder, x: str, rows: int, columns: int) -> str:
    packed, scales, _ = _experts(b, 1, rows, columns)
    weights = packed.reshape(rows, -1, GROUP // 2), scales[0]
    return b.op(
        "MatMulNBits",
        x,
        *weights,
        domain="com.microsoft",
        K=columns,
        N=rows,
        bits=4,
        block_size=GROUP,
    )


def matvec(
    rows: int = 14336,
    columns: int = 4096,
    *,
    bits: int = 16,
    dtype: DTypeLike = np.float16,
    seed: int = 0,
) -> Workload:
    """One token through a dense (16 bits) or group-quantized (4 bits) projection."""
    b = ModelBuilder(dtype, seed)
    x = b.input("x", 1, columns)
    if bits == 16:
        return b.finish(b.op("MatMul", x, b.normal(columns, rows, scale=columns**-0.5)), 1, rows)
    return b.finish(_int4_matmul(b, x, rows, columns), 1, rows)


def fed_expert_sum(
    experts: int = 8,
    top: int = 2,
    rows: int = 512,
    columns: int = 1024,
    *,
    dtype: DTypeLike = np.float16,
    seed: int = 0,
) -> Workload:
    """Weights and indices arrive at run time, and the dot is a multiply and a sum: one kernel."""
    b = ModelBuilder(dtype, seed)
    b.feeds["chosen"] = b.rng.permutation(experts)[:top]
    weights = b.op("Gather", b.input("weights", experts, rows, columns), "chosen")
    dots = b.op("ReduceSum", b.op("Mul", weights, b.input("x", columns)), [2], keepdims=0)
    biased = b.op("Add", dots, b.op("Gather", b.input("bias", experts, rows), "chosen"))
    return b.finish(
        b.op("ReduceSum", b.op("Mul", biased, b.input("shares", top, 1)), [0], keepdims=0), rows
    )


def interleaved_input(
    rows: int = 64, columns: int = 2880, *, dtype: DTypeLike = np.float16, seed: int = 0
) -> Workload:
    """SwiGLU over an input's even and odd elements, in front of an int4 matvec: one kernel."""
    b = ModelBuilder(dtype, seed)
    pairs = b.op("Reshape", b.input("x", 1, 2 * columns), [1, columns, 2])
    gate, up = b.op_with_outputs("Split", 2, pairs, axis=2, num_outputs=2)
    activation = b.op("Squeeze", b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up), [2])
    return b.finish(_int4_matmul(b, activation, rows, columns), 1, rows)


def _dense_then_reshape(b: ModelBuilder, x: str, tokens: int, columns: int, rows: int) -> str:
    product = b.op(
        "MatMul", b.op("Reshape", x, [-1, columns]), b.normal(columns, rows, scale=columns**-0.5)
    )
    bias = b.op("Reshape", b.op("Expand", b.normal(rows), [tokens, rows]), [1, tokens, rows])
    return b.op("Add", b.op("Reshape", product, [1, tokens, rows]), bias)


def gemm_reshape_gelu(
    tokens: int = 348, hidden: int = 768, *, dtype: DTypeLike = np.float16, seed: int = 0
) -> Workload:
    """DistilGPT2's first MLP projection: dot, reshape, bias and the tanh GELU written out."""
    b = ModelBuilder(dtype, seed)
    h = _dense_then_reshape(b, b.input("x", 1, tokens, hidden), tokens, hidden, 4 * hidden)
    inner = b.op("Mul", b.op("Add", h, b.op("Mul", b.op("Pow", h, 3.0), 0.044715)), 0.7978845608)
    y = b.op("Mul", b.op("Mul", h, 0.5), b.op("Add", b.op("Tanh", inner), 1.0))
    return b.finish(y, 1, tokens, 4 * hidden)


def gemm_reshape_residual(
    tokens: int = 348,
    heads: int = 12,
    width: int = 64,
    *,
    dtype: DTypeLike = np.float16,
    seed: int = 0,
) -> Workload:
    """DistilGPT2's attention output: transpose, reshape, dot, reshape, bias and residual."""
    b, hidden = ModelBuilder(dtype, seed), heads * width
    merged = b.op("Transpose", b.input("x", 1, heads, tokens, width), perm=[0, 2, 1, 3])
    h = _dense_then_reshape(b, merged, tokens, hidden, hidden)
    return b.finish(b.op("Add", h, b.input("residual", 1, tokens, hidden)), 1, tokens, hidden)
