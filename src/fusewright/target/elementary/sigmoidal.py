"""The hyperbolic tangent and the error function, in f32 and f64."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.target.elementary import polynomials
from fusewright.target.elementary.primitives import Primitives, polynomial
from fusewright.target.llvm.builder import LlvmValue

_ERF_IS_ONE_FROM = {DType.F32: 4.0, DType.F64: 6.0}


def tanh(unit: Primitives, x: LlvmValue) -> LlvmValue:
    """Within 2 ulp, or 5 in f32 on NVIDIA GPUs."""
    size, square = abs(x), x * x
    series = polynomial(unit, square, polynomials.TANH[x.dtype])
    near = unit.multiply_add(size * square, series, size)
    far = 1 - unit.quick_divide(x.like(2), unit.exp(size * 2) + 1)
    return (size < 0.625).select(near, far).intrinsic("copysign", x)


def erf(unit: Primitives, x: LlvmValue) -> LlvmValue:
    """Within 2 ulp, or 3 in f32 on NVIDIA GPUs."""
    size = abs(x).at_most(_ERF_IS_ONE_FROM[x.dtype])
    near = unit.multiply_add(size, polynomial(unit, x * x, polynomials.ERF[x.dtype]), size)
    far = 1 - unit.exp(polynomial(unit, size - 1, polynomials.LOG_ERFC[x.dtype]))
    return (size < 1).select(near, far).intrinsic("copysign", x)
