"""Dense and expert layers that quantise their activations, as standard ONNX operators.

A scheme is a type of codes, and how many columns share a scale: all of a row if that is None.
Each function returns (model, feeds).
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from fusewright.core.dtypes import DType
from tests.models.building import ModelBuilder


class Scheme(NamedTuple):
    codes: DType
    block: int | None = None
    powers: bool = False  # its scales are E8M0
    zeros: bool = False  # it has zero points
    static: bool = False  # activations have one scale, which is a constant

    @property
    def largest(self):
        if self.codes.is_float or self.codes is DType.F4E2M1:
            return self.codes.largest_finite
        return 7 if self.codes.code_bits == 4 else 127


INT8, FP8 = Scheme(DType.I8), Scheme(DType.F8E4M3)
MXFP8, MXFP4 = (Scheme(each, 32, powers=True) for each in (DType.F8E4M3, DType.F4E2M1))
FP8_BLOCKS = Scheme(DType.F8E4M3, 128)


def _kind(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def quantized(b, x, columns, scheme):
    """[a, b, columns], rounded to the scheme's codes. Without a scheme it stays as it is."""
    if scheme is None:
        return x
    kind = _kind(scheme.codes.numpy)
    if scheme.static:
        scale = 4.0 / scheme.largest
        zero = [np.array(3 + 128 * (scheme.codes is DType.U8), scheme.codes.numpy)] * scheme.zeros
        codes = b.op("QuantizeLinear", x, scale, *zero, output_dtype=kind)
        return b.op("DequantizeLinear", codes, scale, *zero)
    block = scheme.block or columns
    whole = b.op("Pad", x, [0, -columns % block], "", [2]) if columns % block else x
    blocks = b.op("Reshape", b.op("Abs", whole), [0, 0, -1, block])
    peak = b.op("Max", b.op("ReduceMax", blocks, [3], keepdims=0), 0.01)
    scale = b.op("Div", peak, float(scheme.largest))
    if scheme.powers:
        scale = b.op("Cast", scale, to=TensorProto.FLOAT8E8M0)
    options = {"axis": 2, "block_size": block}
    codes = b.op("QuantizeLinear", x, scale, output_dtype=kind, **options)
    return b.op("DequantizeLinear", codes, scale, output_dtype=_kind(b.dtype), **options)


def weights(b, shape, scheme):
    """[..., rows, columns], dequantised. Its products are about as large as their vectors."""
    *rows, columns = shape
    block, dtype = scheme.block or columns, scheme.codes

    def drawn(*sizes):
        octets = b.octets(*sizes)
        if dtype.is_float:  # neither NaN nor far below the largest
            return (octets & 0xAF | 0x40).view(dtype.numpy)
        return (octets & (1 << dtype.code_bits) - 1).view(dtype.numpy)

    table = *rows, -(-columns // block)
    typical = np.sqrt(np.mean(drawn(256).astype(np.float32) ** 2) * columns)
    scales = b.rng.uniform(0.5, 2, table).astype(np.float32) / typical
    scales = scales.astype(DType.F8E8M0.numpy if scheme.powers else b.dtype)
    options = {"axis": len(rows), "block_size": block, "output_dtype": _kind(b.dtype)}
    zeros = [drawn(*table)] if scheme.zeros else []
    return b.op("DequantizeLinear", drawn(*shape), scales, *zeros, **options)


def _finish(b, y, result, *shape):
    """`result` is the output's type, if that is not the model's."""
    b.dtype = np.dtype(result or b.dtype)
    return b.finish_several({"y": b.op("Cast", y, to=_kind(b.dtype)) if result else y}, shape, 24)


def dense(weight, activation, tokens, rows, columns, dtype=np.float16, result=None):
    b = ModelBuilder(dtype)
    x = quantized(b, b.input("x", 1, tokens, columns), columns, activation)
    product = b.op("MatMul", x, b.op("Transpose", weights(b, (rows, columns), weight)))
    return _finish(b, b.op("Add", product, b.normal(rows)), result, 1, tokens, rows)


def experts(weight, activation, tokens, count, top, hidden, inner, dtype=np.float16, result=None):
    """SwiGLU experts. The router's logits are an input, so that no rounding changes its choices."""
    b = ModelBuilder(dtype)
    x, logits = b.input("x", tokens, 1, hidden), b.input("logits", tokens, count)
    scores, chosen = b.op_with_outputs("TopK", 2, logits, [top])

    def project(x, rows, columns):
        matrices = b.op("Gather", weights(b, (count, rows, columns), weight), chosen)
        return b.op("Squeeze", b.op("MatMul", matrices, b.op("Unsqueeze", x, [3])), [3])

    rounded = quantized(b, x, hidden, activation)
    gate, up = (project(rounded, inner, hidden) for _ in range(2))
    active = b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up)
    outputs = project(quantized(b, active, inner, activation), hidden, inner)
    shares = b.op("Unsqueeze", b.op("Softmax", scores), [2])
    mixed = b.op("ReduceSum", b.op("Mul", outputs, shares), [1])
    return _finish(b, b.op("Add", x, mixed), result, tokens, 1, hidden)
