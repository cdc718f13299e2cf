"""What ONNX Runtime's optimisers make of several operators. Here they come apart again."""

from collections.abc import Mapping
from typing import cast

from fusewright.core.dtypes import DType
from fusewright.core.extents import same
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import MICROSOFT, OPERATORS, Call, NodeValue, operator
from fusewright.frontend.onnx.nodes import OnnxNode
from fusewright.frontend.onnx.operators.convolutions import convolution
from fusewright.frontend.onnx.operators.linear import gemm, scaled
from fusewright.graph.builder import (
    Proxy,
    arrange,
    broadcast_to,
    full,
    gather,
    matmul,
    move_axis,
    reduce,
    reshape,
    slice_axis,
)
from fusewright.graph.builder.functions import gelu, swish
from fusewright.ops.norms import standardize

_PARAMETERS = {  # of each activation, in the order of FusedConv's list
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
_BOUNDS_AS_ATTRIBUTES = 10  # the last opset in which Clip had them


def _activation(call: Call) -> tuple[str, tuple[str, ...]]:
    options = {name: (name, parameters) for name, parameters in _PARAMETERS.items()}
    return call.choice("activation", options)


def _activated(x: Proxy, name: str, parameters: Mapping[str, float]) -> Proxy:
    node = OnnxNode(name, "", name, ("x",), ("y",), parameters, _BOUNDS_AS_ATTRIBUTES)
    return cast(Proxy, OPERATORS["", name].handler(Call(node, {"x": NodeValue(x)})))


@operator("FusedConv", MICROSOFT)
def _fused_conv(call: Call) -> Proxy:
    y = convolution(call, call.input(0), call.input(1))
    if call.has_input(3):
        y += broadcast_to(call.input(3), y.shape)
    if not call.has("activation"):
        return y
    name, parameters = _activation(call)
    values = call.numbers("activation_params") if call.has("activation_params") else []
    if len(values) != len(parameters):
        raise ModelError(f"{name} takes {len(parameters)} activation_params, not {values}")
    return _activated(y, name, dict(zip(parameters, values, strict=True)))


@operator("FusedGemm", MICROSOFT)
def _fused_gemm(call: Call) -> Proxy:
    name, parameters = _activation(call)
    given = (each for each in parameters if call.has(f"activation_{each}"))
    return _activated(gemm(call), name, {each: call.real(f"activation_{each}") for each in given})


@operator("FusedMatMul", MICROSOFT)
def _fused_matmul(call: Call) -> Proxy:
    operands = []
    for place, side in enumerate("AB"):
        x = call.input(place)
        if call.flag(f"transBatch{side}"):
            x = move_axis(x, 0, -2)
        operands.append(move_axis(x, -1, -2) if call.flag(f"trans{side}") and x.rank > 1 else x)
    return scaled(matmul(*operands), call.real("alpha", 1.0))


@operator("NhwcConv", MICROSOFT)
def _nhwc_conv(call: Call) -> Proxy:
    x, weights = (move_axis(call.input(place), -1, 1) for place in range(2))
    return move_axis(convolution(call, x, weights), 1, -1)


@operator("BiasAdd", MICROSOFT)
def _bias_add(call: Call) -> Proxy:
    x = call.input(0)
    return x + broadcast_to(call.input(1), x.shape) + broadcast_to(call.input(2), x.shape)


@operator("BiasSplitGelu", MICROSOFT)
def _bias_split_gelu(call: Call) -> Proxy:
    x = call.input(0)
    if not x.rank or x.shape[-1] % 2:
        raise ModelError(f"the last axis of {x} does not split in two")
    x, half = x + broadcast_to(call.input(1), x.shape), x.shape[-1] // 2
    return slice_axis(x, -1, 0, half) * gelu(slice_axis(x, -1, half))


def _channel_axis(call: Call, x: Proxy) -> int:
    if x.rank != 4:
        raise ModelError(f"the input must have rank 4, not {x}")
    return 3 if call.flag("channels_last", True) else 1


def _group_norm(call: Call, x: Proxy) -> Proxy:
    axis, groups = _channel_axis(call, x), call.integer("groups")
    if groups < 1 or x.shape[axis] % groups:
        raise ModelError(f"the channels of {x} do not form {groups} groups")
    shape = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    within = [each for each in range(1, 5) if each != axis]
    epsilon = call.real("epsilon", 9.999999747378752e-06)
    y = reshape(standardize(reshape(x.widened(), shape), within, epsilon).value, x.shape)
    gamma, beta = (arrange(call.input(at).cast(y.dtype), x.shape, [axis]) for at in (1, 2))
    y = y * gamma + beta
    return (swish(y) if call.choice("activation", {0: False, 1: True}) else y).cast(x.dtype)


@operator("GroupNorm", MICROSOFT)
def _plain_group_norm(call: Call) -> Proxy:
    return _group_norm(call, call.input(0))


@operator("SkipGroupNorm", MICROSOFT)
def _skip_group_norm(call: Call) -> list[Proxy]:
    x, skip, bias = call.input(0), call.input(3), call.optional(4)
    axis = _channel_axis(call, x)
    total = x + arrange(skip, x.shape, [0, axis] if skip.rank == 2 else range(4))
    if bias is not None:
        total += arrange(bias, x.shape, [axis])
    return [_group_norm(call, total), total]


@operator("EmbedLayerNormalization", MICROSOFT)
def _embed_layer_norm(call: Call) -> list[Proxy]:
    words, mask, places = call.input(0), call.optional(7), call.input(3)
    call.without_effect("mask_index_type")  # it only guides shape inference
    if words.rank != 2:
        raise ModelError(f"the input ids must be [batch, tokens], not {words}")
    total = gather(call.input(2), words)
    if call.has_input(8):
        places = gather(places, call.input(8))
    elif not same((places := slice_axis(places, 0, 0, words.shape[1])).shape[0], words.shape[1]):
        raise ModelError(f"{words} has more tokens than the {places.shape[0]} positions")
    total += broadcast_to(places, total.shape)
    if call.has_input(1) or call.has_input(4):
        total += broadcast_to(gather(call.input(4), call.input(1)), total.shape)
    y = standardize(total, -1, call.real("epsilon", 9.999999960041972e-13)).value
    gamma, beta = (broadcast_to(call.input(at), y.shape) for at in (5, 6))
    if mask is None:
        lengths = full(words.shape[:1], 0, DType.I32)
    else:
        lengths = reduce(Op.ADD, broadcast_to(mask, words.shape).equals(1).cast(DType.I32), 1)
    return [y * gamma + beta, lengths, total]
