"""ONNX Runtime's mixture-of-experts operators, MoE and QMoE."""

import math

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx.call import MICROSOFT, Call, operator, shaped
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import Shape
from fusewright.ops import activations
from fusewright.ops.codes import MX_BLOCK, decoded, rounded_to_mxfp8
from fusewright.ops.elementary import power
from fusewright.ops.experts import FloatExperts, PackedExperts, Projection, swiglu, through_experts
from fusewright.ops.quantized import fields_per_byte, unpack

_ACTIVATIONS: dict[str, b.Unary] = {
    "relu": activations.relu,
    "relu2": lambda x: power(activations.relu(x), b.constant(2)),
    "gelu": activations.gelu_tanh,
    "geglu": activations.gelu_tanh,
    "silu": activations.swish,
    "identity": lambda x: x,
}

# Where QMoE has the weights, scales, bias and zero points of each projection.
_QUANTIZED_INPUTS = {"fc1": (2, 3, 4, 11), "fc2": (5, 6, 7, 12), "fc3": (8, 9, 10, 13)}
_ROUTER_WEIGHTS, _GLOBAL_SCALES, _ACTIVATION_SCALES = 14, {"fc1": 15, "fc2": 16}, (17, 18)
_KINDS, _NVFP4_BLOCK = ("int", "fp8", "fp4", "nvfp4", "wfp4afp8"), 16

_PREPACKED = (
    "the expert weights are prepacked for CUTLASS, which is not supported; "
    "export the model for the CPU execution provider, which leaves them in rows"
)
_AMBIGUOUS = (
    "the expert weights are all square, so nothing tells whether they are prepacked for CUTLASS; "
    "export the model with qmoe_weights_prepacked=0, which sets the attribute weights_prepacked=0"
)


def _fusion(call: Call) -> int:
    """0 if fc1 is one projection; 1 if gate and up rows alternate in it; 2 if they are halves."""
    fusion = call.choice("swiglu_fusion", {0: 0, 1: 1, 2: 2}, 0)
    return fusion if call.text("activation_type", "relu") in ("swiglu", "geglu") else 0


def _route(call: Call, logits: Proxy, weights: Proxy | None) -> tuple[Proxy, Proxy]:
    """The chosen experts of each token, and their shares."""
    call.require("use_sparse_mixer", 0)
    scores, chosen = b.top_k(logits, call.integer("k", 1))
    normalize = call.flag("normalize_routing_weights")
    if weights is not None:
        shares = b.gather_elements(shaped(weights, "router_weights", logits.shape), chosen, 1)
        return chosen, shares / b.reduce(Op.ADD, shares, 1, True) if normalize else shares
    if normalize:
        return chosen, b.softmax(scores, 1)
    return chosen, b.gather_elements(b.softmax(logits, 1), chosen, 1)


def _activate(call: Call, gate: Proxy, up: Proxy | None = None) -> Proxy:
    kind, fusion = call.text("activation_type", "relu"), _fusion(call)
    if fusion and up is not None:
        raise ModelError("fc3 cannot be given when gate and up are fused in fc1")
    if fusion == 1:
        gate, up = b.slice_axis(gate, -1, 0, None, 2), b.slice_axis(gate, -1, 1, None, 2)
    elif fusion == 2:
        gate, up = b.split(gate, -1, 2)
    if up is None and kind in ("swiglu", "geglu"):
        raise ModelError(f"{kind} needs fc3, or swiglu_fusion set to 1 or 2")
    if kind == "swiglu" and up is not None:
        limit = call.real("swiglu_limit", math.inf)
        return swiglu(
            gate,
            up,
            call.real("activation_alpha", 1.0),
            call.real("activation_beta", 0.0),
            None if limit == math.inf else limit,
            call.flag("swiglu_limit_after_activation"),
        )
    call.without_effect("swiglu_limit")
    call.require("swiglu_limit_after_activation", 0)
    if kind == "geglu":
        call.without_effect("activation_alpha", "activation_beta")
    else:
        call.require("activation_alpha", 1.0)
        call.require("activation_beta", 0.0)
    activated = call.choice("activation_type", _ACTIVATIONS, "relu")(gate)
    return activated if up is None else activated * up


def _shapes(call: Call, first_weights: Proxy, rows: int) -> dict[str, Shape]:
    """[experts, rows, columns] of each projection, given how many rows fc1 has."""
    x, logits = call.floats(0), call.floats(1)
    if x.rank not in (2, 3) or first_weights.rank != 3:
        raise ModelError(f"the input {x} must have rank 2 or 3, and fc1 {first_weights} rank 3")
    experts, hidden = first_weights.shape[0], x.shape[-1]
    shaped(logits, "router_probs", (math.prod(x.shape[:-1]), experts))
    if _fusion(call) and rows % 2:
        raise ModelError(f"{rows} rows of fc1 cannot hold both gate and up")
    inner = rows // 2 if _fusion(call) else rows
    return {
        "fc1": (experts, rows, hidden),
        "fc2": (experts, hidden, inner),
        "fc3": (experts, inner, hidden),
    }


def _bias(call: Call, name: str, place: int, shape: Shape) -> Proxy | None:
    bias = call.optional(place)
    return None if bias is None else shaped(bias, f"{name}_experts_bias", shape[:2])


def _layer(
    call: Call,
    projections: dict[str, Projection],
    dtype: DType,
    router_weights: Proxy | None,
    rounded: b.Unary = lambda x: x,
) -> Proxy:
    """Each projection's input is `rounded`."""
    x, logits = call.input(0), call.input(1)
    chosen, shares = _route(call, logits, router_weights)
    tokens = rounded(b.reshape(x, (logits.shape[0], x.shape[-1])).cast(dtype))
    first = [projections[name] for name in ("fc1", "fc3") if name in projections]

    def activate(*parts: Proxy) -> Proxy:
        return rounded(_activate(call, *parts))

    mixed = through_experts(tokens, chosen, shares.cast(dtype), first, activate, projections["fc2"])
    return b.reshape(mixed.cast(x.dtype), x.shape)


@operator("MoE", MICROSOFT)
def _moe(call: Call) -> Proxy:
    first = call.input(2)
    shapes = _shapes(call, first, math.prod(first.shape[1:2]))
    projections = {}
    for name, place in {"fc1": 2, "fc2": 4, "fc3": 6}.items():
        if name != "fc3" or call.has_input(place):
            weights = shaped(call.input(place), f"{name}_experts_weights", shapes[name])
            projections[name] = Projection(weights, _bias(call, name, place + 1, shapes[name]))
    return _layer(call, projections, call.input(0).dtype, None)


def _packed_projection(call: Call, name: str, shape: Shape, dtype: DType) -> Projection:
    weights_at, scales_at, bias_at, zeros_at = _QUANTIZED_INPUTS[name]
    packed, scales, zeros = call.input(weights_at), call.input(scales_at), call.optional(zeros_at)
    bits = call.integer(f"{name}_expert_weight_bits", call.integer("expert_weight_bits", 4))
    fields, block_size = fields_per_byte(bits), call.integer("block_size", 0)
    experts, rows, columns = shape
    in_rows = (experts, rows, -(-columns // fields))
    if packed.shape != in_rows and packed.shape == (experts, columns, rows // fields):
        raise UnsupportedError(_PREPACKED)
    shaped(packed, f"{name}_experts_weights", in_rows)
    block = None if scales.rank != 3 else block_size if block_size > 0 else columns
    blocks = [-(-columns // block)] if block else []
    *outer, count = shaped(scales, f"{name}_scales", (experts, rows, *blocks)).shape
    if zeros is not None:
        shaped(zeros, f"{name}_zero_points", (*outer, -(-count // fields)))
    weights = PackedExperts(packed, bits, columns, block, decoded(scales).cast(dtype), zeros)
    return Projection(weights, _bias(call, name, bias_at, shape))


def _gains(call: Call, name: str, experts: int) -> Proxy:
    if name not in _GLOBAL_SCALES:
        raise UnsupportedError("fc3 has no global scale, so gate and up must be fused in fc1")
    return shaped(call.input(_GLOBAL_SCALES[name]), f"{name}_global_scale", (experts,))


def _typed(x: Proxy, name: str, *dtypes: DType) -> Proxy:
    if x.dtype not in dtypes:
        raise ModelError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    return x


def _fp8_projection(call: Call, name: str, shape: Shape) -> Projection:
    weights_at, scales_at, bias_at, _ = _QUANTIZED_INPUTS[name]
    codes = shaped(call.input(weights_at), label := f"{name}_experts_weights", shape)
    codes, block, scales = _typed(codes, label, DType.F8E4M3), call.integer("block_size", 0), None
    if block > 0:
        blocks = shape[0], *(-(-each // block) for each in shape[1:])
        scales = shaped(call.input(scales_at), label := f"{name}_scales", blocks)
        _typed(scales, label, DType.F32, DType.F16, DType.BF16)
    weights = FloatExperts(codes, scales, (block, block), call.input(0).dtype)
    gains = None if block > 0 else _gains(call, name, shape[0])
    return Projection(weights, _bias(call, name, bias_at, shape), gains)


def _fp4_projection(call: Call, name: str, shape: Shape) -> Projection:
    """A byte holds two rows of one column, unless NVFP4 is prepacked into rows."""
    weights_at, scales_at, bias_at, _ = _QUANTIZED_INPUTS[name]
    (experts, rows, columns), is_nvfp4 = shape, call.text("quant_type") == "nvfp4"
    block, dtype = (_NVFP4_BLOCK, DType.F8E4M3) if is_nvfp4 else (MX_BLOCK, DType.F8E8M0)
    if call.integer("block_size", 0) not in (0, block) or columns % block or rows % 2:
        raise ModelError(f"{name} must have pairs of rows, in whole blocks of {block} columns")
    label, by_column = f"{name}_experts_weights", (experts, columns, rows // 2)
    packed = _typed(shaped(call.input(weights_at), label, by_column), label, DType.U8)
    if call.integer("weights_prepacked", -1) == 1 and is_nvfp4:
        codes = unpack(b.reshape(packed, (experts, rows, columns // 2)), 4)
    else:
        codes = b.transpose(unpack(packed, 4), (0, 2, 1))
    label, blocks = f"{name}_scales", (experts, rows, columns // block)
    scales = _typed(shaped(call.input(scales_at), label, blocks), label, dtype)
    weights = FloatExperts(codes, scales, (1, block), call.input(0).dtype)
    return Projection(weights, _bias(call, name, bias_at, shape), _gains(call, name, experts))


def _float_layer(call: Call, kind: str) -> Proxy:
    bits, dtype = 8 if kind == "fp8" else 4, call.input(0).dtype
    for name in ("", "fc1_", "fc2_", "fc3_"):
        if (given := call.integer(f"{name}expert_weight_bits", bits)) != bits:
            raise ModelError(f"{kind} has {bits} bits, but {name}expert_weight_bits is {given}")
    call.without_effect("weights_prepacked")
    shapes = _shapes(call, call.input(2), math.prod(call.input(2 if bits == 8 else 3).shape[1:2]))
    make = _fp8_projection if bits == 8 else _fp4_projection
    names = (name for name in shapes if name != "fc3" or call.has_input(_QUANTIZED_INPUTS[name][0]))
    projections = {name: make(call, name, shapes[name]) for name in names}
    if kind != "wfp4afp8":
        return _layer(call, projections, dtype, call.optional(_ROUTER_WEIGHTS))
    for place in _ACTIVATION_SCALES:  # ONNX Runtime finds each block's own, and uses none of these
        call.optional(place)
    return _layer(call, projections, dtype, call.optional(_ROUTER_WEIGHTS), rounded_to_mxfp8)


@operator("QMoE", MICROSOFT, coded=True)
def _qmoe(call: Call) -> Proxy:
    call.without_effect("accuracy_level")  # a permission to be less exact
    if (kind := call.word("quant_type", _KINDS, "int")) != "int":
        return _float_layer(call, kind)
    if call.choice("weights_prepacked", {-1: False, 0: False, 1: True}, -1):
        raise UnsupportedError(_PREPACKED)
    x, scales = call.input(0), call.input(3)
    # Prepacking leaves the scales alone, so they are what tells the true number of rows.
    shapes = _shapes(call, call.input(2), math.prod(scales.shape[1:2]))
    dtype = x.dtype if scales.dtype is x.dtype else DType.F32
    if not call.has_input(_QUANTIZED_INPUTS["fc3"][0]):
        del shapes["fc3"]
        first = call.integer("fc1_expert_weight_bits", call.integer("expert_weight_bits", 4))
        call.require("fc3_expert_weight_bits", first)
    projections = {name: _packed_projection(call, name, shapes[name], dtype) for name in shapes}
    # Only CUDA prepacks, and it has no float32.
    may_be_prepacked = call.integer("weights_prepacked", -1) == -1 and x.dtype is not DType.F32
    if may_be_prepacked and all(rows == columns for _, rows, columns in shapes.values()):
        raise UnsupportedError(_AMBIGUOUS)
    return _layer(call, projections, dtype, call.optional(_ROUTER_WEIGHTS))
