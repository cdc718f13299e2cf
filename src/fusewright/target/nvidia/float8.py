"""The hardware's conversions of 8-bit floats, which work on pairs."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel.ir import Type
from fusewright.target.llvm.builder import LlvmValue
from fusewright.target.llvm.vectors import join, padded, permute
from fusewright.target.nvidia import ptx
from fusewright.target.nvidia.atoms import TYPE_NAMES

# The least f32 that rounds past the greatest finite value.
_OVERFLOWS = {DType.F8E4M3: 464 + 2.0**-15, DType.F8E5M2: 61440.0}


def to_f16(x: LlvmValue) -> LlvmValue:
    text = ptx.FROM_FLOAT8_PAIR.format(type=TYPE_NAMES[x.dtype])
    pairs = padded(x, 2).view(DType.U16).elements()
    words = [ptx.pure(x.builder, text, Type(DType.U32), pair)[0] for pair in pairs]
    return permute([join(words).view(DType.F16)], range(x.width))


def from_f32(x: LlvmValue, dtype: DType) -> LlvmValue:
    """The instruction saturates. The next code up is what an overflow gives: NaN or infinity."""
    text, elements = ptx.TO_FLOAT8_PAIR.format(type=TYPE_NAMES[dtype]), padded(x, 2).elements()
    pairs = []
    for both in zip(elements[::2], elements[1::2], strict=True):
        (pair,) = ptx.pure(x.builder, text, Type(DType.U16), *both)
        for element, step in zip(both, (1, 1 << 8), strict=True):
            pair = (abs(element) >= _OVERFLOWS[dtype]).select(pair + step, pair)
        pairs.append(pair)
    return permute([join(pairs).view(dtype)], range(x.width))
