"""Activation functions."""

from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import MICROSOFT, Call, operator
from fusewright.graph.builder import Proxy, broadcast_to, functions, reshape, where
from fusewright.graph.builder.functions import Unary, clip, expm1
from fusewright.graph.builder.tensor import of_one_type


def _floats(call: Call) -> Proxy:
    x = call.input(0)
    if not x.dtype.is_float:
        raise ModelError(f"the input must be a float, not {x.dtype}")
    return x


@operator("Relu")
def _relu(call: Call) -> Proxy:
    return functions.relu(call.input(0))


@operator("Sigmoid")
def _sigmoid(call: Call) -> Proxy:
    return functions.sigmoid(_floats(call))


@operator("Softplus")
def _softplus(call: Call) -> Proxy:
    return functions.softplus(_floats(call))


@operator("Softsign")
def _softsign(call: Call) -> Proxy:
    x = _floats(call)
    return x / (abs(x) + 1)


@operator("Mish")
def _mish(call: Call) -> Proxy:
    x = _floats(call)
    return x * functions.tanh(functions.softplus(x))


@operator("Swish")
def _swish(call: Call) -> Proxy:
    return functions.swish(_floats(call), call.real("alpha", 1.0))


@operator("QuickGelu", MICROSOFT)
def _quick_gelu(call: Call) -> Proxy:
    return functions.swish(_floats(call), call.real("alpha", 1.702))


def _gelu_form(call: Call) -> Unary:
    forms: dict[str, Unary] = {"none": functions.gelu, "tanh": functions.gelu_tanh}
    return call.choice("approximate", forms, "none")


@operator("Gelu")
def _gelu(call: Call) -> Proxy:
    return _gelu_form(call)(_floats(call))


@operator("Gelu", MICROSOFT)
def _exact_gelu(call: Call) -> Proxy:
    return functions.gelu(_floats(call))


@operator("BiasGelu", MICROSOFT)
def _bias_gelu(call: Call) -> Proxy:
    x = _floats(call)
    return functions.gelu(x + broadcast_to(call.input(1), x.shape))


@operator("FastGelu", MICROSOFT)
def _fast_gelu(call: Call) -> Proxy:
    x, bias = _floats(call), call.optional(1)
    return functions.gelu_tanh(x if bias is None else x + broadcast_to(bias, x.shape))


def _gated(gate: Proxy, linear: Proxy) -> Proxy:
    if gate.shape != linear.shape:
        raise ModelError(f"the gate {gate} and the linear input {linear} differ in shape")
    return gate * linear


@operator("SwiGLU")
def _swiglu(call: Call) -> Proxy:
    return _gated(_swish(call), call.input(1))


@operator("GeGLU")
def _geglu(call: Call) -> Proxy:
    x, linear = of_one_type(_floats(call), call.input(1))
    return _gated(_gelu_form(call)(x.widened()), linear.widened()).cast(x.dtype)


@operator("Elu")
def _elu(call: Call) -> Proxy:
    x = _floats(call)
    return where(x < 0, expm1(x) * call.real("alpha", 1.0), x)


@operator("Selu")
def _selu(call: Call) -> Proxy:
    x = _floats(call)
    alpha, gamma = call.real("alpha", 1.6732631921768188), call.real("gamma", 1.0507010221481323)
    return where(x > 0, x * gamma, expm1(x) * (alpha * gamma))


@operator("Celu")
def _celu(call: Call) -> Proxy:
    x, alpha = _floats(call), call.real("alpha", 1.0)
    return where(x < 0, expm1(x / alpha) * alpha, x)


@operator("LeakyRelu")
def _leaky_relu(call: Call) -> Proxy:
    x = _floats(call)
    return where(x < 0, x * call.real("alpha", 0.009999999776482582), x)


@operator("PRelu")
def _prelu(call: Call) -> Proxy:
    x = call.input(0)
    return where(x < 0, x * broadcast_to(call.input(1), x.shape), x)


@operator("ThresholdedRelu")
def _thresholded_relu(call: Call) -> Proxy:
    x = _floats(call)
    return where(x.widened() > call.real("alpha", 1.0), x, 0)


@operator("HardSigmoid")
def _hard_sigmoid(call: Call) -> Proxy:
    slope = call.real("alpha", 0.20000000298023224)
    return clip(_floats(call) * slope + call.real("beta", 0.5), 0, 1)


@operator("HardSwish")
def _hard_swish(call: Call) -> Proxy:
    x = _floats(call)
    return x * clip(x / 6 + 0.5, 0, 1)


@operator("Shrink")
def _shrink(call: Call) -> Proxy:
    x, bias, threshold = _floats(call), call.real("bias", 0.0), call.real("lambd", 0.5)
    return where(x < -threshold, x + bias, where(x > threshold, x - bias, 0))


@operator("Clip")
def _clip(call: Call) -> Proxy:
    """A bound that is left out is the type's last finite number, so infinity never passes."""
    x = _floats(call) if call.opset < 11 else call.input(0)
    ends = (-x.dtype.largest_finite, x.dtype.largest_finite) if x.dtype.is_float else (None, None)

    def bound(place: int, name: str) -> Proxy | float | None:
        if call.opset < 11:
            return call.real(name) if call.has(name) else ends[place]
        return reshape(call.input(1 + place), ()) if call.has_input(1 + place) else ends[place]

    return clip(x, bound(0, "min"), bound(1, "max"))
