"""The operations that AMD GPUs do better than the shared arithmetic would."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel.ir import Type
from fusewright.target.amd import gcn
from fusewright.target.amd.atoms import FLOAT8_NAMES
from fusewright.target.amd.chips import Architecture
from fusewright.target.llvm.arithmetic import PACKED_OPERATIONS, Arithmetic
from fusewright.target.llvm.builder import LlvmValue, spell
from fusewright.target.llvm.pieces import each_element
from fusewright.target.llvm.vectors import join, padded, permute


class AmdArithmetic(Arithmetic):
    def __init__(self, architecture: Architecture) -> None:
        self._float8 = architecture.float8
        converts = {DType.F16, DType.BF16} if architecture.converts_bf16 else {DType.F16}
        super().__init__(converts, packed={(DType.F16, op) for op in PACKED_OPERATIONS})

    def fast(self, op: Op, operands: Sequence[LlvmValue]) -> LlvmValue:
        x, dtype = operands[0], operands[-1].dtype
        if dtype is DType.F32 and op in gcn.QUICK_FUNCTIONS:
            call = f"call afn {spell(x.type)} @{gcn.QUICK_FUNCTIONS[op]}({x.typed})"
            return x.builder.define(x.type, call)
        return super().fast(op, operands)

    def widen(self, x: LlvmValue) -> LlvmValue:
        if x.dtype not in self._float8:
            return super().widen(x)
        builder, name = x.builder, gcn.FROM_FLOAT8_PAIR.format(type=FLOAT8_NAMES[x.dtype])
        pairs = [
            builder.call(Type(DType.F32, 2), name, word, builder.flag(is_upper))
            for word in padded(x, 4).view(DType.U32).elements()
            for is_upper in (False, True)
        ]
        return permute(pairs, range(x.width))

    def narrow(self, x: LlvmValue, dtype: DType) -> LlvmValue:
        """In the mode that a kernel starts in, the instruction does not saturate."""
        if dtype not in self._float8:
            return super().narrow(x, dtype)
        builder, name = x.builder, gcn.TO_FLOAT8_PAIR.format(type=FLOAT8_NAMES[dtype])
        elements, words = padded(x, 2).elements(), []
        for first in range(0, len(elements), 4):
            word = builder.int32(0)
            for at in range(first, min(first + 4, len(elements)), 2):
                is_upper = builder.flag(at > first)
                word = builder.call(word.type, name, *elements[at : at + 2], word, is_upper)
            words.append(word)
        return permute([join(words).view(dtype)], range(x.width))

    def quick_divide(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        return a * each_element(gcn.RECIPROCAL, b) if a.dtype is DType.F32 else a / b

    def exp2(self, x: LlvmValue) -> LlvmValue:
        return each_element(gcn.EXP2, x) if x.dtype is DType.F32 else super().exp2(x)

    def exp(self, x: LlvmValue) -> LlvmValue:
        """LLVM builds this from the hardware's power of two, but only in f32."""
        return x.intrinsic("exp") if x.dtype is DType.F32 else super().exp(x)
