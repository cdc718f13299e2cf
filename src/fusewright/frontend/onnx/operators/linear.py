"""Products of matrices, and determinants."""

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, Repeated, operator
from fusewright.graph.builder import Proxy, broadcast_to, constant, einsum, full, matmul, move_axis
from fusewright.ops.determinant import eliminate
from fusewright.ops.elementary import scaled

_MOST_UNROLLED = 4  # rows of a determinant


@operator("MatMul")
def _matmul(call: Call) -> Proxy:
    return matmul(call.input(0), call.input(1))


@operator("Einsum")
def _einsum(call: Call) -> Proxy:
    return einsum(call.text("equation"), *call.inputs())


@operator("Gemm")
def gemm(call: Call) -> Proxy:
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
def _det(call: Call) -> Proxy | Repeated:
    x = call.input(0)
    if x.rank < 2 or x.shape[-1] != x.shape[-2] or not x.dtype.is_float:
        raise ModelError(f"the input must be square matrices of floats, not {x}")
    size, carried = x.shape[-1], [x.widened(), full(x.shape[:-2], 1, x.dtype.wide)]
    if is_dynamic(size) or size > _MOST_UNROLLED:
        return Repeated(
            lambda step: eliminate(*step.inputs()),
            constant(size, DType.I64),
            carried,
            fixed=[],
            stacked=[],
            finish=lambda last: last.inputs()[1].cast(x.dtype),
        )
    for step in range(size):
        carried = eliminate(constant(step, DType.I64), *carried)
    return carried[1].cast(x.dtype)
