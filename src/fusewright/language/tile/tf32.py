"""Rounds float32 to TF32. A matrix instruction would only drop the low bits, which biases sums."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel.atom import TF32_BITS, TF32_MANTISSA_BITS
from fusewright.language.tracer import error
from fusewright.language.values import Value, fma

_SIGN_AND_EXPONENT = 0xFF80_0000


def to_tf32(x: Value) -> Value:
    """The nearest float32 that has 10 bits of mantissa. A tie goes away from zero."""
    if x.dtype is not DType.F32:
        raise error(f"only f32 is rounded to TF32, not {x.dtype}")
    # Adding half a step to the bits themselves would turn some NaNs into zeros.
    power = (x.view(DType.U32) & _SIGN_AND_EXPONENT).view(DType.F32)
    beyond = fma(power, 0.5 ** (TF32_MANTISSA_BITS + 1), x)
    return (beyond.view(DType.U32) & TF32_BITS).view(DType.F32)
