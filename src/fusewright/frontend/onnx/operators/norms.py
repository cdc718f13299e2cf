"""Normalisation layers."""

from onnx import TensorProto

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import MICROSOFT, Call, operator
from fusewright.graph.builder import Proxy, arrange, broadcast_to, mean, reshape, where
from fusewright.graph.builder.functions import sqrt
from fusewright.graph.builder.shapes import resolve_axis
from fusewright.ops.norms import Standardized, lp_norm, standardize

_EPSILON = 9.999999747378752e-06  # 1e-5 as a float32 attribute
_SKIP_EPSILON = 9.999999960041972e-13


def _stash_type(call: Call) -> DType:
    """The type of the statistics as outputs. They are never computed in less than float32."""
    types = {
        TensorProto.FLOAT: DType.F32,
        TensorProto.DOUBLE: DType.F64,
        TensorProto.FLOAT16: DType.F16,
        TensorProto.BFLOAT16: DType.BF16,
    }
    return call.choice("stash_type", {int(code): types[code] for code in types}, 1)


def _standardize(call: Call, x: Proxy, axes: range, centre: bool = True) -> Standardized:
    stashed = x.cast(DType.F64) if _stash_type(call) is DType.F64 else x
    result = standardize(stashed, axes, call.real("epsilon", _EPSILON), centre)
    return Standardized(result.value.cast(x.dtype), result.mean, result.inverse_deviation)


def _trailing_axes(call: Call, x: Proxy) -> range:
    return range(resolve_axis(call.integer("axis", -1), x.rank), x.rank)


def _affine(x: Proxy, scale: Proxy, bias: Proxy | None) -> Proxy:
    scaled = x * broadcast_to(scale, x.shape)
    return scaled if bias is None else scaled + broadcast_to(bias, x.shape)


@operator("LayerNormalization")
def _layer_norm(call: Call) -> list[Proxy]:
    x, stash = call.input(0), _stash_type(call)
    result = _standardize(call, x, _trailing_axes(call, x))
    y = _affine(result.value, call.input(1), call.optional(2))
    return [y, result.mean.cast(stash), result.inverse_deviation.cast(stash)]


@operator("SimplifiedLayerNormalization")
@operator("SimplifiedLayerNormalization", MICROSOFT)
def _simplified_layer_norm(call: Call) -> list[Proxy]:
    x, scale = call.input(0), call.input(1)
    result = _standardize(call, x, _trailing_axes(call, x), centre=False)
    y = _affine(result.value.cast(scale.dtype), scale, None)
    return [y, result.inverse_deviation.cast(_stash_type(call))]


@operator("RMSNormalization")
def _rms_norm(call: Call) -> Proxy:
    return _simplified_layer_norm(call)[0]


def _skip_norm(call: Call, beta: Proxy | None, bias: Proxy | None, centre: bool) -> list[Proxy]:
    x = call.input(0)
    total = x + broadcast_to(call.input(1), x.shape)
    if bias is not None:
        total += broadcast_to(bias, x.shape)
    result = standardize(total, -1, call.real("epsilon", _SKIP_EPSILON), centre)
    statistics = (each.cast(DType.F32) for each in (result.mean, result.inverse_deviation))
    return [_affine(result.value, call.input(2), beta), *statistics, total]


@operator("SkipLayerNormalization", MICROSOFT)
def _skip_layer_norm(call: Call) -> list[Proxy]:
    return _skip_norm(call, call.optional(3), call.optional(4), centre=True)


@operator("SkipSimplifiedLayerNormalization", MICROSOFT)
def _skip_simplified_layer_norm(call: Call) -> list[Proxy]:
    return _skip_norm(call, None, call.optional(3), centre=False)


def _per_channel(values: Proxy, x: Proxy) -> Proxy:
    """Lays values along axis 1 of `x`. A vector has one channel."""
    if values.shape != (x.shape[1:2] or (1,)):
        raise ModelError(f"{values} does not have one value for each channel of {x}")
    return arrange(values, x.shape, [min(1, x.rank - 1)])


def _channel_affine(call: Call, x: Proxy) -> Proxy:
    return _affine(x, _per_channel(call.input(1), x), _per_channel(call.input(2), x))


@operator("BatchNormalization")
def _batch_norm(call: Call) -> Proxy:
    call.require("training_mode", 0)
    call.require("spatial", 1)
    call.without_effect("momentum")
    x = call.input(0)
    scale, bias, average, variance = (call.input(at).cast(x.dtype.wide) for at in range(1, 5))
    factor = scale / sqrt(variance + call.real("epsilon", _EPSILON))
    centred = x.widened() - _per_channel(average, x)
    return _affine(centred, _per_channel(factor, x), _per_channel(bias, x)).cast(x.dtype)


@operator("InstanceNormalization")
def _instance_norm(call: Call) -> Proxy:
    x = call.input(0)
    epsilon = call.real("epsilon", _EPSILON)
    return _channel_affine(call, standardize(x, range(2, x.rank), epsilon).value)


@operator("GroupNormalization")
def _group_norm(call: Call) -> Proxy:
    x, groups = call.input(0), call.integer("num_groups")
    if x.rank < 2 or groups < 1 or x.shape[1] % groups:
        raise ModelError(f"the channels of {x} do not form {groups} groups")
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y = _standardize(call, grouped, range(2, grouped.rank)).value
    if call.opset < 21:  # the scale and the bias were per group
        return reshape(_channel_affine(call, y), x.shape)
    return _channel_affine(call, reshape(y, x.shape))


@operator("LpNormalization")
def _lp_normalization(call: Call) -> Proxy:
    x = call.input(0)
    norm = lp_norm(x, call.integer("axis", -1), call.choice("p", {1: 1, 2: 2}, 2), keep=True)
    return where(norm.equals(0), 0, x.widened() / norm).cast(x.dtype)


@operator("MeanVarianceNormalization")
def _mean_variance_normalization(call: Call) -> Proxy:
    x = call.input(0)
    axes = (call.ints("axes") if call.has("axes") else [0, 2, 3]) or range(x.rank)
    wide = x.widened()
    centred = wide - mean(wide, axes, keep=True)
    deviation = sqrt(mean(centred * centred, axes, keep=True))
    return (centred / (deviation + call.real("epsilon", 1e-9))).cast(x.dtype)
