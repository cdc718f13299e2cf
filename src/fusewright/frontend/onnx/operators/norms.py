"""Normalisation layers."""

from collections.abc import Callable

from onnx import TensorProto

from fusewright.core.dtypes import DType
from fusewright.core.extents import same
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import MICROSOFT, Call, operator
from fusewright.frontend.onnx.operators.quantization import eight_bit_operand, zero_point
from fusewright.frontend.onnx.tensors import element_type
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops import norms
from fusewright.ops.activations import swish
from fusewright.ops.quantized import dequantize

_EPSILON = 9.999999747378752e-06  # 1e-5 as a float32 attribute
_SKIP_EPSILON = 9.999999960041972e-13


def _stash_type(call: Call) -> DType:
    """The type of the statistics as outputs. They are never computed in less than float32."""
    codes = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16
    return call.choice("stash_type", {int(code): element_type(code) for code in codes}, 1)


def _stashed(call: Call, x: Proxy) -> Proxy:
    return x.cast(DType.F64) if _stash_type(call) is DType.F64 else x.widened()


def _weight(call: Call, place: int) -> Proxy:
    """A scale or a bias, which has the type of the input."""
    return b.of_one_type(call.input(0), call.input(place))[1]


def _layer_norm(call: Call, scale: Proxy, bias: Proxy | None, centre: bool) -> list[Proxy]:
    x, epsilon = _stashed(call, call.input(0)), call.real("epsilon", _EPSILON)
    axes = range(b.resolve_axis(call.integer("axis", -1), x.rank), x.rank)
    y, *statistics = norms.standardize(x, axes, epsilon, scale, bias, centre)
    return [y.cast(scale.dtype), *(each.cast(_stash_type(call)) for each in statistics)]


@operator("LayerNormalization")
def _centred_layer_norm(call: Call) -> list[Proxy]:
    bias = _weight(call, 2) if call.has_input(2) else None
    return _layer_norm(call, _weight(call, 1), bias, centre=True)


@operator("SimplifiedLayerNormalization")
@operator("SimplifiedLayerNormalization", MICROSOFT)
def _simplified_layer_norm(call: Call) -> list[Proxy]:
    y, _, inverse_deviation = _layer_norm(call, call.input(1), None, centre=False)
    return [y, inverse_deviation]


@operator("RMSNormalization")
def _rms_norm(call: Call) -> Proxy:
    return _simplified_layer_norm(call)[0]


def _skip_norm(call: Call, beta: Proxy | None, bias_at: int, centre: bool) -> list[Proxy]:
    x, gamma = call.input(0), _weight(call, 2)
    total = call.plus(x + b.broadcast_to(call.input(1), x.shape), bias_at)
    epsilon = call.real("epsilon", _SKIP_EPSILON)
    y, *statistics = norms.standardize(total, -1, epsilon, gamma, beta, centre)
    return [y, *(each.cast(DType.F32) for each in statistics), total]


@operator("SkipLayerNormalization", MICROSOFT)
def _skip_layer_norm(call: Call) -> list[Proxy]:
    beta = _weight(call, 3) if call.has_input(3) else None
    return _skip_norm(call, beta, bias_at=4, centre=True)


@operator("SkipSimplifiedLayerNormalization", MICROSOFT)
def _skip_simplified_layer_norm(call: Call) -> list[Proxy]:
    return _skip_norm(call, None, bias_at=3, centre=False)


def _embedded(
    call: Call, positions: Proxy | None, values: Callable[[int, Proxy], Proxy]
) -> list[Proxy]:
    """`values` gives the floats of some elements of the input at a place."""
    words, mask, places = call.input(0), call.optional(7), call.input(3)
    call.without_effect("mask_index_type")  # it only guides shape inference
    if words.rank != 2:
        raise ModelError(f"the input ids must be [batch, tokens], not {words}")
    total = values(2, b.gather(call.input(2), words))
    if positions is not None:
        places = b.gather(places, positions)
    elif not same((places := b.slice_axis(places, 0, 0, words.shape[1])).shape[0], words.shape[1]):
        raise ModelError(f"{words} has more tokens than the {places.shape[0]} positions")
    total += b.broadcast_to(values(3, places), total.shape)
    if call.has_input(1) or call.has_input(4):
        total += b.broadcast_to(values(4, b.gather(call.input(4), call.input(1))), total.shape)
    _, gamma, beta = b.of_one_type(total, values(5, call.input(5)), values(6, call.input(6)))
    y = norms.standardize(total, -1, call.real("epsilon", _SKIP_EPSILON), gamma, beta).value
    if mask is None:
        lengths = b.full(words.shape[:1], 0, DType.I32)
    else:
        lengths = b.reduce(Op.ADD, b.broadcast_to(mask, words.shape).equals(1).cast(DType.I32), 1)
    return [y, lengths, total]


@operator("EmbedLayerNormalization", MICROSOFT)
def _embed_layer_norm(call: Call) -> list[Proxy]:
    return _embedded(call, call.optional(8), lambda _, rows: rows)


@operator("QEmbedLayerNormalization", MICROSOFT)
def _quantized_embed_layer_norm(call: Call) -> list[Proxy]:
    def values(place: int, codes: Proxy) -> Proxy:
        scale = call.floats(place + 6)
        zero = zero_point(call, place + 11, eight_bit_operand(call, place))
        if scale.size != 1 or (zero is not None and zero.size != 1):
            raise ModelError(f"input {place} must have one scale and one zero point")
        return dequantize(
            codes, b.reshape(scale, ()), None if zero is None else b.reshape(zero, ())
        )

    return _embedded(call, None, values)[:2]


@operator("BatchNormalization")
def _batch_norm(call: Call) -> Proxy:
    call.require("training_mode", 0)
    call.require("spatial", 1)
    call.without_effect("momentum")
    x, scale, bias, mean, variance = map(call.input, range(5))
    return norms.batch_norm(x, mean, variance, call.real("epsilon", _EPSILON), scale, bias)


@operator("InstanceNormalization")
def _instance_norm(call: Call) -> Proxy:
    x = call.input(0)
    unit = norms.standardize(x.widened(), range(2, x.rank), call.real("epsilon", _EPSILON)).value
    return norms.affine(unit, _weight(call, 1), _weight(call, 2), 1).cast(x.dtype)


@operator("GroupNormalization")
def _group_norm(call: Call) -> Proxy:
    x, groups = call.input(0), call.integer("num_groups")
    scale, bias = _weight(call, 1), _weight(call, 2)
    if call.opset < 21 and x.rank > 1 and groups > 0:  # they were for each group
        scale, bias = (
            b.repeat(each, 0, x.shape[1] // groups, x.shape[1]) for each in (scale, bias)
        )
    found = norms.group_norm(_stashed(call, x), groups, call.real("epsilon", _EPSILON), scale, bias)
    return found.value.cast(x.dtype)


def _channel_axis(call: Call, x: Proxy) -> int:
    if x.rank != 4:
        raise ModelError(f"the input must have rank 4, not {x}")
    return 3 if call.flag("channels_last", True) else 1


def _activated_group_norm(call: Call, x: Proxy) -> Proxy:
    axis, groups = _channel_axis(call, x), call.integer("groups")
    epsilon, gamma, beta = call.real("epsilon", _EPSILON), call.input(1), call.input(2)
    y = norms.group_norm(x.widened(), groups, epsilon, gamma, beta, axis).value
    return (swish(y) if call.choice("activation", {0: False, 1: True}) else y).cast(x.dtype)


@operator("GroupNorm", MICROSOFT)
def _plain_group_norm(call: Call) -> Proxy:
    return _activated_group_norm(call, call.input(0))


@operator("SkipGroupNorm", MICROSOFT)
def _skip_group_norm(call: Call) -> list[Proxy]:
    x, skip, bias = call.input(0), call.input(3), call.optional(4)
    axis = _channel_axis(call, x)
    total = x + b.arrange(skip, x.shape, [0, axis] if skip.rank == 2 else range(4))
    if bias is not None:
        total += b.arrange(bias, x.shape, [axis])
    return [_activated_group_norm(call, total), total]


@operator("LpNormalization")
def _lp_normalization(call: Call) -> Proxy:
    x = call.input(0)
    norm = norms.lp_norm(x, call.integer("axis", -1), call.choice("p", {1: 1, 2: 2}, 2), keep=True)
    return b.where(norm.equals(0), 0, x.widened() / norm).cast(x.dtype)


@operator("MeanVarianceNormalization")
def _mean_variance_normalization(call: Call) -> Proxy:
    x = call.input(0)
    axes = (call.ints("axes") if call.has("axes") else [0, 2, 3]) or range(x.rank)
    mean, variance = norms.moments(x, axes)
    return ((x.widened() - mean) / (b.sqrt(variance) + call.real("epsilon", 1e-9))).cast(x.dtype)
