"""The operations that NVIDIA GPUs do better than the shared arithmetic would."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel.ir import Type
from fusewright.target.llvm.arithmetic import FAST_FLAGS, PACKED_OPERATIONS, Arithmetic
from fusewright.target.llvm.builder import LlvmValue
from fusewright.target.llvm.pieces import each_element
from fusewright.target.llvm.vectors import join, padded, permute
from fusewright.target.nvidia import ptx
from fusewright.target.nvidia.atoms import TYPE_NAMES
from fusewright.target.nvidia.chips import Generation

_SHIFTS = {Op.SHL: LlvmValue.__lshift__, Op.SHR: LlvmValue.__rshift__}

# A register of 2**mantissa_bits, and selectors whose digits pick a word's bytes (0-3) or its (4-7).
_BYTE_SPREADS = {
    DType.F32: (0x4B000000, (0x7650, 0x7651, 0x7652, 0x7653)),
    DType.F16: (0x64006400, (0x7150, 0x7352)),
}

# The least f32 that rounds past the greatest finite value.
_FLOAT8_OVERFLOWS = {DType.F8E4M3: 464 + 2.0**-15, DType.F8E5M2: 61440.0}
# The least f32 whose exponential overflows. Its correction is positive, so infinity stays.
_EXP_OVERFLOW = 88.72283935546875
_EXP_UNDERFLOW = -105.0
_LN2_NEAREST = float(DType.F32.numpy.type(math.log(2)))


class NvidiaArithmetic(Arithmetic):
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        if generation.is_ampere_or_later:
            halves, operations = {DType.F16, DType.BF16}, PACKED_OPERATIONS
        else:
            halves, operations = {DType.F16}, PACKED_OPERATIONS - {Op.MAX, Op.MIN}
        super().__init__(halves, packed={(dtype, op) for dtype in halves for op in operations})

    def compute(self, op: Op, operands: Sequence[LlvmValue], result: DType) -> LlvmValue:
        if op in _SHIFTS and result.is_integer and result.bits == 64:
            # LLVM drops a guard for PTX's own, which sees only the count's low 32 bits.
            value, count = operands[0], operands[1].bits().at_most(64)
            return _SHIFTS[op](_SHIFTS[op](value, count >> 1), count - (count >> 1))
        return super().compute(op, operands, result)

    def fast(self, op: Op, operands: Sequence[LlvmValue]) -> LlvmValue:
        x, dtype = operands[0], operands[-1].dtype
        if dtype is not DType.F32:
            return super().fast(op, operands)
        match op:
            case Op.DIV if x.text == x.like(1).text:
                return each_element(ptx.QUICK_RECIPROCAL, operands[1])
            case Op.DIV:
                return each_element(ptx.FULL_RANGE_DIVIDE, *operands)
            case Op.EXP:
                return self.exp2(x.binary(f"fmul {FAST_FLAGS}", math.log2(math.e)))
            case Op.LOG:
                return each_element(ptx.QUICK_LOG2, x).binary(f"fmul {FAST_FLAGS}", math.log(2))
            case Op.TANH if self._generation.is_ampere_or_later:
                return join(
                    [ptx.pure(x.builder, ptx.QUICK_TANH, e.type, e)[0] for e in x.elements()]
                )
            case _ if op in ptx.QUICK_FUNCTIONS:
                return each_element(ptx.QUICK_FUNCTIONS[op], x)
        return super().fast(op, operands)

    def cast(self, x: LlvmValue, dtype: DType) -> LlvmValue:
        if dtype is DType.F16 and self.converts_float8(x.dtype):
            return _float8_to_f16(x)
        if x.dtype is DType.F32 and dtype in (DType.I8, DType.U8):
            return saturated(x, dtype)
        # Small integers avoid the conversion unit, which is far slower than the adder.
        is_fast = dtype in (DType.F16, DType.F32) and x.dtype.is_integer
        if not is_fast or x.dtype.bits > dtype.mantissa_bits:
            return super().cast(x, dtype)
        # In a float of this size, the significand's last bit is worth one.
        whole, bias = 2.0**dtype.mantissa_bits, -int(x.dtype.limits[0])
        if x.dtype.bits == 8 and x.width % 4 == 0:
            shifted = _spread_bytes(x.view(DType.U32) ^ bias * 0x01010101, dtype)
        else:
            exponent = x.builder.constant(Type(dtype, x.width), [whole]).bits()
            shifted = (x.bits().convert(exponent.dtype) ^ (exponent | bias)).view(dtype)
        return self.compute(Op.SUB, [shifted, shifted.like(whole + bias)], dtype)

    def widen(self, x: LlvmValue) -> LlvmValue:
        if x.dtype is DType.BF16 and x.width % 2 == 0:
            return _widen_pairs(x)
        return super().widen(_float8_to_f16(x) if self.converts_float8(x.dtype) else x)

    def narrow(self, x: LlvmValue, dtype: DType) -> LlvmValue:
        return _f32_to_float8(x, dtype) if self.converts_float8(dtype) else super().narrow(x, dtype)

    def converts_float8(self, dtype: DType) -> bool:
        return dtype in (DType.F8E4M3, DType.F8E5M2) and self._generation.is_ada_or_later

    def quick_divide(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        return each_element(ptx.QUICK_DIVIDE, a, b) if a.dtype is DType.F32 else a / b

    def exp2(self, x: LlvmValue) -> LlvmValue:
        return each_element(ptx.QUICK_EXP2, x) if x.dtype is DType.F32 else super().exp2(x)

    def exp(self, x: LlvmValue) -> LlvmValue:
        """The hardware's power of two, corrected for the rounding of its argument.

        Within 5 ulp, which only subnormal results come near.
        """
        if x.dtype is not DType.F32:
            return super().exp(x)
        x = self.minimum(self.maximum(x, x.like(_EXP_UNDERFLOW)), x.like(_EXP_OVERFLOW))
        exponent = x * math.log2(math.e)
        lost = x
        for part in (_LN2_NEAREST, math.log(2) - _LN2_NEAREST):
            lost = self.multiply_add(exponent, -part, lost)
        power = each_element(ptx.EXP2, exponent)
        return self.multiply_add(power, lost, power)


def _spread_bytes(words: LlvmValue, dtype: DType) -> LlvmValue:
    """Makes each byte the end of a float's significand, with one instruction for each register."""
    builder, (exponents, selectors) = words.builder, _BYTE_SPREADS[dtype]
    registers = [
        builder.call(word.type, ptx.PICK_BYTES, word, word.like(exponents), word.like(selector))
        for word in words.elements()
        for selector in selectors
    ]
    return join(registers).view(dtype)


def _widen_pairs(x: LlvmValue) -> LlvmValue:
    """A register's upper bf16 takes one mask, where taking it out first takes up to three steps."""
    words = x.view(DType.U32).elements()
    return join([half for word in words for half in (word << 16, word & 0xFFFF0000)]).view(
        DType.F32
    )


def _float8_to_f16(x: LlvmValue) -> LlvmValue:
    """The hardware converts 8-bit floats in pairs."""
    text = ptx.FROM_FLOAT8_PAIR.format(type=TYPE_NAMES[x.dtype])
    pairs = padded(x, 2).view(DType.U16).elements()
    words = [ptx.pure(x.builder, text, Type(DType.U32), pair)[0] for pair in pairs]
    return permute([join(words).view(DType.F16)], range(x.width))


def saturated(x: LlvmValue, dtype: DType) -> LlvmValue:
    """From f32 to 8 bits, with the nearest finite value for any that is out of range.

    ptxas makes one instruction for each pair, and folds a rounding before it into that.
    """
    text = (ptx.TO_FOUR_FLOAT8 if dtype.is_float else ptx.TO_FOUR_BYTES) % {
        "type": TYPE_NAMES[dtype]
    }
    elements = padded(x, 4).elements()
    fours = (elements[n : n + 4] for n in range(0, len(elements), 4))
    words = [ptx.pure(x.builder, text, Type(DType.U32), *each)[0] for each in fours]
    return permute([join(words).view(dtype)], range(x.width))


def _f32_to_float8(x: LlvmValue, dtype: DType) -> LlvmValue:
    """The instruction saturates. The next code up is what an overflow gives: NaN or infinity."""
    codes = saturated(x, dtype).bits()
    return (abs(x) >= _FLOAT8_OVERFLOWS[dtype]).select(codes + 1, codes).view(dtype)
