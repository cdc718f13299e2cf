"""Expert layers and quantised matvecs, spelled in the many ways that exporters spell them.

Every function in SPELLINGS takes tokens, experts, top, hidden, inner and dtype by keyword, and
returns (model, feeds). MATVECS holds single projections, which take tokens, rows, columns and
dtype. Sizes need only be even: a group shrinks until it divides its row, unless the format
allows a partial one.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from tests.models.building import ModelBuilder


@dataclass(frozen=True)
class Style:
    # "packed": uint8 pairs, unpacked by standard ops; "uint4", "int4", "uint8" and "int8": through
    # DequantizeLinear; "float": not quantised
    storage: str = "packed"
    unpack: str = "concat"  # or "div_mod", "shift"
    dequantize_first: bool = False  # before the gather, which ONNX demands of 4-bit types
    zero_points: bool = False
    group: int | None = 32  # None: one scale for each row
    transposed: bool = False  # weights are [E, K, N]
    gather: str = "Gather"  # or "GatherND"
    dot: str = "MatMul"  # or "Einsum", "ReduceSum"
    gate: str | None = "interleaved"  # or "halves", "separate", None
    activation: str = "clamped"  # or "silu", "gelu", "relu"
    softmax_first: bool = False
    bias: bool = True
    rms_norm: bool = False
    batched: bool = False  # the input is [1, tokens, hidden]


def _onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _pack(codes):
    return (codes[..., 0::2] & 15 | codes[..., 1::2] << 4).astype(np.uint8)


def _codes(b, storage, shape):
    """Random codes of an ONNX integer type, as an initializer."""
    bits, signed = int(storage[-1]), storage.startswith("int")
    values = b.rng.integers(0, 2**bits, shape, np.uint8)
    if bits == 8:
        return b.constant(values.view(np.int8) if signed else values)
    flat = np.append(values.reshape(-1), np.zeros(values.size % 2, np.uint8))
    name, kind = f"c{len(b.weights)}", TensorProto.INT4 if signed else TensorProto.UINT4
    b.weights.append(helper.make_tensor(name, kind, shape, _pack(flat).tobytes(), raw=True))
    return name


def _nibbles(b, style, packed):
    """[..., n] bytes to [..., n, 2] nibbles."""
    words = b.op("Unsqueeze", packed, [-1])
    if style.unpack == "shift":
        shifted = b.op("BitShift", words, np.array([0, 4], np.uint8), direction="RIGHT")
        return b.op("BitwiseAnd", shifted, np.uint8(15))
    if style.unpack == "div_mod":
        wide = b.op("Cast", words, to=TensorProto.INT32)
        low, high = b.op("Mod", wide, np.int32(16)), b.op("Div", wide, np.int32(16))
    else:
        low = b.op("BitwiseAnd", words, np.uint8(15))
        high = b.op("BitShift", words, np.uint8(4), direction="RIGHT")
    return b.op("Concat", low, high, axis=-1)


def _unpacked_weights(b, style, pick, stored, picked):
    *outer, rows, columns = stored
    reach = rows if style.transposed else columns
    group = math.gcd(style.group or reach, reach)
    if style.transposed:
        grouped, per_group = [rows // group, group, columns], (rows // group, 1, columns)
    else:
        grouped, per_group = [rows, columns // group, group], (rows, columns // group, 1)
    packed = b.rng.integers(0, 256, (*outer, rows, columns // 2), np.uint8)
    codes = b.op("Reshape", _nibbles(b, style, pick(packed)), [*picked, *grouped])
    zero = 8.0
    if style.zero_points:
        zeros = pick(b.rng.integers(6, 10, (*outer, *per_group), np.uint8))
        zero = b.op("Cast", zeros, to=_onnx_type(b.dtype))
    centred = b.op("Sub", b.op("Cast", codes, to=_onnx_type(b.dtype)), zero)
    scales = pick(b.normal(*outer, *per_group, scale=0.2 / reach**0.5))
    return b.op("Reshape", b.op("Mul", centred, scales), [*picked, rows, columns])


def _dequantized_weights(b, style, pick, stored):
    axis = -2 if style.transposed else -1
    group, blocks = style.group or stored[axis], list(stored)
    blocks[axis] = -(-stored[axis] // group)
    spread = 2 ** int(style.storage[-1]) * stored[axis] ** 0.5
    parts = [_codes(b, style.storage, stored), b.normal(*blocks, scale=2 / spread)]
    if style.zero_points:
        parts.append(_codes(b, style.storage, blocks))
    if style.dequantize_first:
        return pick(b.op("DequantizeLinear", *parts, axis=axis, block_size=group))
    return b.op("DequantizeLinear", *map(pick, parts), axis=axis, block_size=group)


def _weights(b, style, pick, stored, picked):
    """Matrices of shape `stored`, of which `pick` takes those with leading shape `picked`."""
    if style.storage == "float":
        return pick(b.normal(*stored, scale=stored[-2 if style.transposed else -1] ** -0.5))
    if style.storage == "packed":
        return _unpacked_weights(b, style, pick, stored, picked)
    return _dequantized_weights(b, style, pick, stored)


def _dot(b, style, weights, x):
    if style.dot == "Einsum":
        matrix = "kn" if style.transposed else "nk"
        return b.op("Einsum", weights, x, equation=f"...{matrix},...k->...n")
    along, across = ([-2], [-1]) if style.transposed else ([-1], [-2])
    if style.dot == "ReduceSum":
        product = b.op("Mul", weights, b.op("Unsqueeze", x, across))
        return b.op("ReduceSum", product, along, keepdims=0)
    pair = [weights, b.op("Unsqueeze", x, along)]
    return b.op("Squeeze", b.op("MatMul", *(pair[::-1] if style.transposed else pair)), along)


def _route(b, style, logits, top):
    if not style.softmax_first:
        scores, chosen = b.op_with_outputs("TopK", 2, logits, [top])
        return chosen, b.op("Softmax", scores)
    scores, chosen = b.op_with_outputs("TopK", 2, b.op("Softmax", logits), [top])
    return chosen, b.op("Div", scores, b.op("ReduceSum", scores, [-1]))


def _gate_and_up(b, style, project, inner):
    if style.gate is None:
        return project(inner), None
    if style.gate == "separate":
        return project(inner), project(inner)
    both = project(2 * inner)
    if style.gate == "halves":
        return b.op_with_outputs("Split", 2, both, axis=-1, num_outputs=2)
    return [b.op("Slice", both, [start], [2 * inner], [-1], [2]) for start in (0, 1)]


def _activate(b, style, gate, up):
    if style.activation == "clamped":
        gate = b.op("Min", gate, 7.0)
        up = b.op("Add", b.op("Clip", up, -7.0, 7.0), 1.0)
        activated = b.op("Mul", gate, b.op("Sigmoid", b.op("Mul", gate, 1.702)))
    elif style.activation == "silu":
        activated = b.op("Mul", gate, b.op("Sigmoid", gate))
    else:
        activated = b.op(style.activation.title(), gate)
    return activated if up is None else b.op("Mul", activated, up)


def _rms_norm(b, x, hidden):
    wide = b.op("Cast", x, to=TensorProto.FLOAT)
    square = b.op("ReduceMean", b.op("Pow", wide, np.float32(2)), [-1])
    unit = b.op("Div", wide, b.op("Sqrt", b.op("Add", square, np.float32(1e-5))))
    return b.op("Mul", b.op("Cast", unit, to=_onnx_type(b.dtype)), 1 + b.normal(hidden, scale=0.1))


def expert_layer(
    style, *, tokens=1, experts=8, top=2, hidden=64, inner=96, dtype=np.float16, seed=0
):
    """x + experts(x)."""
    b = ModelBuilder(dtype, seed)
    lead = [1, tokens] if style.batched else [tokens]
    residual = b.input("x", *lead, hidden)
    x = _rms_norm(b, residual, hidden) if style.rms_norm else residual
    logits = b.op("MatMul", x, b.normal(hidden, experts, scale=hidden**-0.5))
    chosen, shares = _route(b, style, logits, top)
    if style.gather == "GatherND":
        chosen = b.op("Unsqueeze", chosen, [-1])

    def pick(table):
        return b.op(style.gather, table, chosen)

    def project(source, columns, rows):
        stored = (experts, columns, rows) if style.transposed else (experts, rows, columns)
        y = _dot(b, style, _weights(b, style, pick, stored, [*lead, top]), source)
        return b.op("Add", y, pick(b.normal(experts, rows, scale=0.1))) if style.bias else y

    gate, up = _gate_and_up(b, style, partial(project, b.op("Unsqueeze", x, [-2]), hidden), inner)
    down = project(_activate(b, style, gate, up), inner, hidden)
    weighted = b.op("Mul", down, b.op("Unsqueeze", shares, [-1]))
    mixed = b.op("ReduceSum", weighted, [-2], keepdims=0)
    return b.finish(b.op("Add", residual, mixed), *lead, hidden)


def matvec(style, *, tokens=1, rows=48, columns=64, dtype=np.float16, seed=0):
    b = ModelBuilder(dtype, seed)
    stored = (columns, rows) if style.transposed else (rows, columns)
    weights = _weights(b, style, lambda table: table, stored, [])
    if not style.transposed:
        weights = b.op("Transpose", weights)
    return b.finish(b.op("MatMul", b.input("x", tokens, columns), weights), tokens, rows)


_FORMATS = {
    "group_16": Style(group=16),
    "group_128": Style(group=128),
    "scale_per_row": Style(group=None),
    "zero_points": Style(zero_points=True),
    "unpack_div_mod": Style(unpack="div_mod"),
    "unpack_shift": Style(unpack="shift"),
    "packed_transposed": Style(transposed=True),
    "dequantize_uint4": Style("uint4", dequantize_first=True, zero_points=True),
    "dequantize_int4": Style("int4", dequantize_first=True),
    "dequantize_int4_transposed": Style("int4", dequantize_first=True, transposed=True),
    "dequantize_int8": Style("int8", dequantize_first=True),
    "unquantized": Style("float"),
    "unquantized_transposed": Style("float", transposed=True),
}
_LAYERS = {
    **_FORMATS,
    "gather_then_dequantize_int8": Style("int8"),
    "gather_then_dequantize_uint8": Style("uint8", zero_points=True),
    "gather_nd": Style(gather="GatherND"),
    "halves": Style(gate="halves"),
    "separate_gate_and_up": Style(gate="separate", activation="silu", bias=False),
    "geglu": Style(gate="halves", activation="gelu"),
    "relu": Style(gate=None, activation="relu"),
    "softmax_first": Style(softmax_first=True),
    "einsum": Style(dot="Einsum"),
    "multiply_and_sum": Style(dot="ReduceSum"),
    "rms_norm": Style(rms_norm=True),
    "three_dimensions": Style(batched=True),
    "torch_export": Style("float", transposed=True, gather="GatherND", rms_norm=True, batched=True),
}

SPELLINGS = {name: partial(expert_layer, style) for name, style in _LAYERS.items()}
MATVECS = {name: partial(matvec, style) for name, style in _FORMATS.items()}
