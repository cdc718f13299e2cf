"""What ONNX Runtime's optimisers make of several operators. Here they come apart again."""

from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import MICROSOFT, Call, operator
from fusewright.frontend.onnx.operators.activations import ACTIVATIONS, Activation
from fusewright.frontend.onnx.operators.convolutions import convolution
from fusewright.frontend.onnx.operators.linear import gemm
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.activations import gelu
from fusewright.ops.elementary import scaled

_FUSED = """
    Relu Sigmoid Tanh Softplus Softsign HardSwish LeakyRelu Elu ThresholdedRelu HardSigmoid Selu
    Clip
"""


def _activation(call: Call) -> Activation:
    return ACTIVATIONS[call.word("activation", _FUSED.split())]


@operator("FusedConv", MICROSOFT)
def _fused_conv(call: Call) -> Proxy:
    y = call.plus(convolution(call, call.input(0), call.input(1)), 3)
    if not call.has("activation"):
        return y
    function, usual = _activation(call)
    values = call.numbers("activation_params") if call.has("activation_params") else []
    if len(values) != len(usual):
        name = call.text("activation")
        raise ModelError(f"{name} takes {len(usual)} activation_params, not {values}")
    return function(y, *values)


@operator("FusedGemm", MICROSOFT)
def _fused_gemm(call: Call) -> Proxy:
    function, usual = _activation(call)
    return function(gemm(call), *(call.real(f"activation_{name}", usual[name]) for name in usual))


@operator("FusedMatMul", MICROSOFT)
def _fused_matmul(call: Call) -> Proxy:
    operands = []
    for place, side in enumerate("AB"):
        x = call.input(place)
        if call.flag(f"transBatch{side}"):
            x = b.move_axis(x, 0, -2)
        operands.append(b.move_axis(x, -1, -2) if call.flag(f"trans{side}") and x.rank > 1 else x)
    return scaled(b.matmul(*operands), call.real("alpha", 1.0))


@operator("NhwcConv", MICROSOFT)
def _nhwc_conv(call: Call) -> Proxy:
    x, weights = (b.move_axis(call.input(place), -1, 1) for place in range(2))
    return b.move_axis(convolution(call, x, weights), 1, -1)


@operator("BiasAdd", MICROSOFT)
def _bias_add(call: Call) -> Proxy:
    x = call.input(0)
    return x + b.broadcast_to(call.input(1), x.shape) + b.broadcast_to(call.input(2), x.shape)


@operator("BiasSplitGelu", MICROSOFT)
def _bias_split_gelu(call: Call) -> Proxy:
    x = call.input(0)
    if not x.rank or x.shape[-1] % 2:
        raise ModelError(f"the last axis of {x} does not split in two")
    linear, gate = b.split(x + b.broadcast_to(call.input(1), x.shape), -1, 2)
    return linear * gelu(gate)
