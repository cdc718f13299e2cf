"""Activation functions."""

import math
from collections.abc import Callable
from functools import partial

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import MICROSOFT, Call, operator
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops import activations as f

Activation = tuple[Callable[..., Proxy], dict[str, float]]  # with its attributes and their defaults

_LARGEST = DType.F32.largest_finite


def _shrink(x: Proxy, bias: float, threshold: float) -> Proxy:
    return b.where(x < -threshold, x + bias, b.where(x > threshold, x - bias, 0))


# Recurrent layers and ONNX Runtime's fused operators name these too. The defaults are float32.
ACTIVATIONS: dict[str, Activation] = {
    "Sigmoid": (f.sigmoid, {}),
    "Tanh": (b.tanh, {}),
    "Softplus": (f.softplus, {}),
    "Softsign": (lambda x: x / (abs(x) + 1), {}),
    "Mish": (lambda x: x * b.tanh(f.softplus(x)), {}),
    "Swish": (f.swish, {"alpha": 1.0}),
    "Elu": (f.elu, {"alpha": 1.0}),
    "Selu": (f.elu, {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
    "Celu": (lambda x, alpha: f.elu(x, alpha, 1, 1 / alpha if alpha else math.inf), {"alpha": 1.0}),
    "LeakyRelu": (f.leaky_relu, {"alpha": 0.009999999776482582}),
    "ThresholdedRelu": (f.thresholded_relu, {"alpha": 1.0}),
    "HardSigmoid": (f.hard_sigmoid, {"alpha": 0.20000000298023224, "beta": 0.5}),
    "HardSwish": (lambda x: x * b.clip(x / 6 + 0.5, 0, 1), {}),
    "Shrink": (_shrink, {"bias": 0.0, "lambd": 0.5}),
}


def _activate(activation: Activation, call: Call) -> Proxy:
    function, usual = activation
    return function(call.floats(), *(call.real(name, usual[name]) for name in usual))


for _name, _activation in ACTIVATIONS.items():
    operator(_name)(partial(_activate, _activation))
operator("QuickGelu", MICROSOFT)(partial(_activate, (f.swish, {"alpha": 1.702})))
operator("Gelu", MICROSOFT)(partial(_activate, (f.gelu, {})))
# As operators, these take integers too.
ACTIVATIONS |= {"Relu": (f.relu, {}), "Clip": (b.clip, {"min": -_LARGEST, "max": _LARGEST})}


@operator("Relu")
def _relu(call: Call) -> Proxy:
    return f.relu(call.input(0))


def _gelu_form(call: Call) -> b.Unary:
    forms: dict[str, b.Unary] = {"none": f.gelu, "tanh": f.gelu_tanh}
    return call.choice("approximate", forms, "none")


@operator("Gelu")
def _gelu(call: Call) -> Proxy:
    return _gelu_form(call)(call.floats())


@operator("BiasGelu", MICROSOFT)
def _bias_gelu(call: Call) -> Proxy:
    x = call.floats()
    return f.gelu(x + b.broadcast_to(call.input(1), x.shape))


@operator("FastGelu", MICROSOFT)
def _fast_gelu(call: Call) -> Proxy:
    return f.gelu_tanh(call.plus(call.floats(), 1))


def _gated(gate: Proxy, linear: Proxy) -> Proxy:
    if gate.shape != linear.shape:
        raise ModelError(f"the gate {gate} and the linear input {linear} differ in shape")
    return gate * linear


@operator("SwiGLU")
def _swiglu(call: Call) -> Proxy:
    return _gated(_activate(ACTIVATIONS["Swish"], call), call.input(1))


@operator("GeGLU")
def _geglu(call: Call) -> Proxy:
    x, linear = b.of_one_type(call.floats(), call.input(1))
    return _gated(_gelu_form(call)(x.widened()), linear.widened()).cast(x.dtype)


@operator("PRelu")
def _prelu(call: Call) -> Proxy:
    x = call.input(0)
    return b.where(x < 0, x * b.broadcast_to(call.input(1), x.shape), x)


@operator("Clip")
def _clip(call: Call) -> Proxy:
    """A bound that is left out is the type's last finite number, so infinity never passes."""
    x = call.floats() if call.opset < 11 else call.input(0)
    ends = (-x.dtype.largest_finite, x.dtype.largest_finite) if x.dtype.is_float else (None, None)

    def bound(place: int, name: str) -> Proxy | float | None:
        if call.opset < 11:
            return call.real(name) if call.has(name) else ends[place]
        return b.reshape(call.input(1 + place), ()) if call.has_input(1 + place) else ends[place]

    return b.clip(x, bound(0, "min"), bound(1, "max"))
