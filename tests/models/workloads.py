"""The graphs that tests and benchmarks run, as ONNX models with seeded random weights.

Each function returns (model, feeds). The default sizes are the real ones.
"""

import numpy as np
from onnx import helper

from tests.models.building import ModelBuilder

GROUP = 32


def _experts(b, experts, rows, columns):
    """Packed int4 weights (low nibble first, zero point 8), group scales and biases."""
    packed = b.octets(experts, rows, columns // 2)
    scales = b.normal(experts, rows, columns // GROUP, scale=0.2 / columns**0.5)
    return packed, scales, b.normal(experts, rows, scale=0.1)


def _project(b, x, chosen, packed, scales, bias):
    """[tokens, 1 or top, columns] through the chosen experts to [tokens, top, rows]."""
    words = b.op("Unsqueeze", b.op("Gather", packed, chosen), [-1])
    low = b.op("BitwiseAnd", words, np.uint8(15))
    high = b.op("BitShift", words, np.uint8(4), direction="RIGHT")
    groups = b.op("Reshape", b.op("Concat", low, high, axis=-1), [0, 0, 0, -1, GROUP])
    centred = b.op("Sub", b.op("Cast", groups, to=helper.np_dtype_to_tensor_dtype(b.dtype)), 8.0)
    scaled = b.op("Mul", centred, b.op("Unsqueeze", b.op("Gather", scales, chosen), [-1]))
    product = b.op("MatMul", b.op("Reshape", scaled, [0, 0, 0, -1]), b.op("Unsqueeze", x, [-1]))
    return b.op("Add", b.op("Squeeze", product, [-1]), b.op("Gather", bias, chosen))


def _as_standard_ops(b, x, logits, gate_up, down, top):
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


def _as_qmoe(b, x, logits, gate_up, down, top):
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


def expert_layer(b, x, spelling, experts, top, hidden, inner):
    spell = {"qmoe": _as_qmoe, "standard": _as_standard_ops}[spelling]
    router = b.op("MatMul", x, b.normal(hidden, experts, scale=hidden**-0.5))
    logits = b.op("Add", router, b.normal(experts, scale=0.1))
    gate_up, down = _experts(b, experts, 2 * inner, hidden), _experts(b, experts, hidden, inner)
    return b.op("Add", x, spell(b, x, logits, gate_up, down, top))


def moe(
    spelling="qmoe",
    *,
    tokens=1,
    layers=1,
    experts=32,
    top=4,
    hidden=2880,
    inner=2880,
    dtype=np.float16,
    seed=0,
    data=None,
):
    """gpt-oss-20b's int4 expert layers, x + experts(x), spelled as "qmoe" or as "standard" ops.

    Both spellings have the same weights. A real-size layer is 450 MB: past four, pass `data`
    and save the model beside that file.
    """
    b = ModelBuilder(dtype, seed, data)
    x = b.input("x", tokens, hidden)
    for _ in range(layers):
        x = expert_layer(b, x, spelling, experts, top, hidden, inner)
    return b.finish(x, tokens, hidden)


def int4_matmul(b, x, rows, columns):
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


def matvec(rows=14336, columns=4096, *, bits=16, dtype=np.float16, seed=0):
    """One token through a dense (16 bits) or group-quantized (4 bits) projection."""
    b = ModelBuilder(dtype, seed)
    x = b.input("x", 1, columns)
    if bits == 16:
        return b.finish(b.op("MatMul", x, b.normal(columns, rows, scale=columns**-0.5)), 1, rows)
    return b.finish(int4_matmul(b, x, rows, columns), 1, rows)


def fed_expert_sum(experts=8, top=2, rows=512, columns=1024, *, dtype=np.float16, seed=0):
    """Weights and indices arrive at run time, and the dot is a multiply and a sum: one kernel."""
    b = ModelBuilder(dtype, seed)
    b.feeds["chosen"] = b.rng.permutation(experts)[:top]
    weights = b.op("Gather", b.input("weights", experts, rows, columns), "chosen")
    dots = b.op("ReduceSum", b.op("Mul", weights, b.input("x", columns)), [2], keepdims=0)
    biased = b.op("Add", dots, b.op("Gather", b.input("bias", experts, rows), "chosen"))
    return b.finish(
        b.op("ReduceSum", b.op("Mul", biased, b.input("shares", top, 1)), [0], keepdims=0), rows
    )


def interleaved_input(rows=64, columns=2880, *, dtype=np.float16, seed=0):
    """SwiGLU over an input's even and odd elements, in front of an int4 matvec: one kernel."""
    b = ModelBuilder(dtype, seed)
    pairs = b.op("Reshape", b.input("x", 1, 2 * columns), [1, columns, 2])
    gate, up = b.op_with_outputs("Split", 2, pairs, axis=2, num_outputs=2)
    activation = b.op("Squeeze", b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up), [2])
    return b.finish(int4_matmul(b, activation, rows, columns), 1, rows)


def _dense_then_reshape(b, x, tokens, columns, rows):
    product = b.op(
        "MatMul", b.op("Reshape", x, [-1, columns]), b.normal(columns, rows, scale=columns**-0.5)
    )
    bias = b.op("Reshape", b.op("Expand", b.normal(rows), [tokens, rows]), [1, tokens, rows])
    return b.op("Add", b.op("Reshape", product, [1, tokens, rows]), bias)


def gemm_reshape_gelu(tokens=348, hidden=768, *, dtype=np.float16, seed=0):
    """DistilGPT2's first MLP projection: dot, reshape, bias and the tanh GELU written out."""
    b = ModelBuilder(dtype, seed)
    h = _dense_then_reshape(b, b.input("x", 1, tokens, hidden), tokens, hidden, 4 * hidden)
    inner = b.op("Mul", b.op("Add", h, b.op("Mul", b.op("Pow", h, 3.0), 0.044715)), 0.7978845608)
    y = b.op("Mul", b.op("Mul", h, 0.5), b.op("Add", b.op("Tanh", inner), 1.0))
    return b.finish(y, 1, tokens, 4 * hidden)


def gemm_reshape_residual(tokens=348, heads=12, width=64, *, dtype=np.float16, seed=0):
    """DistilGPT2's attention output: transpose, reshape, dot, reshape, bias and residual."""
    b, hidden = ModelBuilder(dtype, seed), heads * width
    merged = b.op("Transpose", b.input("x", 1, heads, tokens, width), perm=[0, 2, 1, 3])
    h = _dense_then_reshape(b, merged, tokens, hidden, hidden)
    return b.finish(b.op("Add", h, b.input("residual", 1, tokens, hidden)), 1, tokens, hidden)
