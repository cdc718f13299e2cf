"""Products of matrices."""

from fusewright.dtypes import DType
from fusewright.errors import ModelError
from fusewright.frontend.call import Call, operator
from fusewright.graph.builder import Tensor, broadcast_to, einsum, matmul, move_axis
from fusewright.graph.builder.determinant import determinant


@operator("MatMul")
def _matmul(call: Call) -> Tensor:
    return matmul(call.input(0), call.input(1))


@operator("Einsum")
def _einsum(call: Call) -> Tensor:
    return einsum(call.text("equation"), *call.inputs())


def scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return (x.cast(x.dtype.wide if x.dtype.is_float else DType.F64) * factor).cast(x.dtype)


@operator("Gemm")
def gemm(call: Call) -> Tensor:
    a, b, bias = call.input(0), call.input(1), call.optional(2)
    if b.rank != 2 or (a.rank != 2 and call.opset < 29):
        raise ModelError(f"the inputs must be matrices, not {a} and {b}")
    if call.flag("transA") and a.rank > 1:
        a = move_axis(a, -1, -2)
    if call.flag("transB"):
        b = move_axis(b, -1, -2)
    product, beta = scaled(matmul(a, b), call.real("alpha", 1.0)), call.real("beta", 1.0)
    if bias is None or not beta:
        return product
    return product + broadcast_to(scaled(bias, beta), product.shape)


@operator("Det")
def _det(call: Call) -> Tensor:
    return determinant(call.input(0))
