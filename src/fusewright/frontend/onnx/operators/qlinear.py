"""Operators on 8-bit codes that come with their scales and zero points.

Products are summed exactly, in int32. The rest are float operators between the two conversions.
"""

from collections.abc import Sequence
from functools import partial

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import MICROSOFT, OPERATORS, Call, operator
from fusewright.frontend.onnx.nodes import OnnxNode
from fusewright.frontend.onnx.operators.quantization import (
    beside_product,
    eight_bit_operand,
    integer_matmul,
    zero_point,
)
from fusewright.graph.builder import Proxy, arrange, broadcast_to, matmul, move_axis, reshape
from fusewright.ops.quantized import FLOAT8, dequantize, from_steps, quantize, quantize_dynamically

_OPSET = 19  # whose meanings com.microsoft's operators share


def _scale(call: Call, place: int) -> Proxy:
    scale = call.input(place)
    if not scale.dtype.is_float:
        raise ModelError(f"input {place} must be a scale, not {scale}")
    return scale.widened()


def _one(x: Proxy) -> Proxy:
    if x.size != 1:
        raise ModelError(f"{x} must be one scale or zero point for the whole tensor")
    return reshape(x, ())


def _parameters(call: Call, place: int, dtype: DType) -> tuple[Proxy, Proxy | None]:
    """The scale at `place`, and the zero point that follows it."""
    zero = zero_point(call, place + 1, dtype)
    return _one(_scale(call, place)), None if zero is None else _one(zero)


def _requantized(call: Call, total: Proxy, scale: Proxy, place: int) -> Proxy:
    """`total * scale` as codes of the scale at `place`, and of the zero point that follows it."""
    dtype = call.input(place + 1).dtype
    if dtype not in (DType.I8, DType.U8, *FLOAT8):
        raise ModelError(f"input {place + 1} must be a zero point of 8 bits, not {dtype}")
    own, zero = _parameters(call, place, dtype)
    return from_steps(total.cast(own.dtype) * (scale / own), zero, dtype)


def _product_scale(a: Proxy, b: Proxy, a_scale: Proxy, b_scale: Proxy) -> Proxy:
    return beside_product(a_scale, a, b, summed=-1) * beside_product(b_scale, b, a, summed=-2)


def _centred(codes: Proxy, zero: Proxy | None, summed: int) -> Proxy:
    if zero is None:
        return codes.cast(DType.F32)
    return codes.cast(DType.F32) - beside_product(zero, codes, codes, summed).cast(DType.F32)


@operator("QLinearMatMul")
def _qlinear_matmul(call: Call) -> Proxy:
    a, b = (call.input(at) for at in (0, 3))
    a_zero, b_zero = zero_point(call, 2, a), zero_point(call, 5, b)
    if a.dtype in FLOAT8 or b.dtype in FLOAT8:
        total = matmul(_centred(a, a_zero, -1), _centred(b, b_zero, -2))
    else:
        a, b = eight_bit_operand(call, 0), eight_bit_operand(call, 3)
        total = integer_matmul(a, b, a_zero, b_zero)
    return _requantized(call, total, _product_scale(a, b, _scale(call, 1), _scale(call, 4)), 6)


@operator("QGemm", MICROSOFT)
def _qgemm(call: Call) -> Proxy:
    a, b = eight_bit_operand(call, 0), eight_bit_operand(call, 3)
    if a.rank != 2 or b.rank != 2:
        raise ModelError(f"the inputs must be matrices, not {a} and {b}")
    a = move_axis(a, 0, 1) if call.flag("transA") else a
    b = move_axis(b, 0, 1) if call.flag("transB") else b
    total = call.plus(integer_matmul(a, b, zero_point(call, 2, a), zero_point(call, 5, b)), 6)
    scale = _product_scale(a, b, _scale(call, 1) * call.real("alpha", 1.0), _scale(call, 4))
    if call.has_input(7) or call.has_input(8):
        return _requantized(call, total, scale, 7)
    return total.cast(scale.dtype) * scale


def _to_float(total: Proxy, scale: Proxy, bias: Proxy | None) -> Proxy:
    y = total.cast(scale.dtype) * scale
    return y if bias is None else y + broadcast_to(bias.widened(), y.shape)


@operator("MatMulIntegerToFloat", MICROSOFT)
def _matmul_integer_to_float(call: Call) -> Proxy:
    a, b = eight_bit_operand(call, 0), eight_bit_operand(call, 1)
    total = integer_matmul(a, b, zero_point(call, 4, a), zero_point(call, 5, b))
    scale = _product_scale(a, b, _scale(call, 2), _scale(call, 3))
    return _to_float(total, scale, call.optional(6)).cast(call.input(2).dtype)


@operator("DynamicQuantizeMatMul", MICROSOFT)
def _dynamic_quantize_matmul(call: Call) -> Proxy:
    a, a_scale, a_zero = quantize_dynamically(call.input(0))
    b = eight_bit_operand(call, 1)
    total = integer_matmul(a, b, a_zero, zero_point(call, 3, b))
    return _to_float(total, _product_scale(a, b, a_scale, _scale(call, 2)), call.optional(4))


def _delegate(call: Call, op_type: str, inputs: Sequence[Proxy | None], opset: int) -> Proxy:
    """A standard operator with this call's attributes, and other inputs."""
    names = tuple("" if x is None else str(at) for at, x in enumerate(inputs))
    own = ("channels_last", "opset")
    attributes = {name: each for name, each in call.attributes().items() if name not in own}
    node = OnnxNode("", "", op_type, names, ("y",), attributes, opset)
    values = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
    result = OPERATORS["", op_type].handler(inner := Call(node, values))
    inner.refuse_leftovers(1)
    assert isinstance(result, Proxy)
    return result


def _channels_first(call: Call, x: Proxy) -> Proxy:
    return move_axis(x, -1, 1) if call.flag("channels_last") else x


def _channels_back(call: Call, y: Proxy) -> Proxy:
    return move_axis(y, 1, -1) if call.flag("channels_last") else y


@operator("QLinearConv")
@operator("QLinearConv", MICROSOFT)
def _qlinear_conv(call: Call) -> Proxy:
    x, weights = _channels_first(call, eight_bit_operand(call, 0)), eight_bit_operand(call, 3)
    total = _delegate(call, "ConvInteger", [x, weights, call.optional(2), call.optional(5)], _OPSET)

    def per_filter(values: Proxy) -> Proxy:
        return _one(values) if values.size == 1 else arrange(values, total.shape, [1])

    if (bias := call.optional(8)) is not None:
        total += per_filter(bias)
    scale = _one(_scale(call, 1)) * per_filter(_scale(call, 4))
    return _channels_back(call, _requantized(call, total, scale, 6))


def _dequantized(call: Call, place: int) -> Proxy:
    codes = eight_bit_operand(call, place)
    return dequantize(codes, *_parameters(call, place + 1, codes.dtype))


def _quantized(call: Call, y: Proxy, place: int, dtype: DType) -> Proxy:
    return quantize(y, *_parameters(call, place, dtype), dtype)


def _through_floats(op_type: str, arity: int, call: Call) -> Proxy:
    operands = [_dequantized(call, 3 * at) for at in range(arity)]
    y = _delegate(call, op_type, operands, call.integer("opset", _OPSET))
    return _quantized(call, y, 3 * arity, call.input(0).dtype)


def _pool(op_type: str, call: Call) -> Proxy:
    y = _delegate(call, op_type, [_channels_first(call, _dequantized(call, 0))], _OPSET)
    return _quantized(call, _channels_back(call, y), 3, call.input(0).dtype)


for _name, _arity in {"Add": 2, "Mul": 2, "LeakyRelu": 1, "Sigmoid": 1, "Softmax": 1}.items():
    operator(f"QLinear{_name}", MICROSOFT)(partial(_through_floats, _name, _arity))
for _name in ("AveragePool", "GlobalAveragePool"):
    operator(f"QLinear{_name}", MICROSOFT)(partial(_pool, _name))


@operator("QLinearConcat", MICROSOFT)
def _qlinear_concat(call: Call) -> Proxy:
    pieces = [_dequantized(call, at) for at in range(2, max(call.input_count, 3), 3)]
    return _quantized(call, _delegate(call, "Concat", pieces, _OPSET), 0, call.input(1).dtype)


@operator("QLinearWhere", MICROSOFT)
def _qlinear_where(call: Call) -> Proxy:
    operands = [call.input(0), _dequantized(call, 1), _dequantized(call, 4)]
    return _quantized(call, _delegate(call, "Where", operands, _OPSET), 7, call.input(1).dtype)
