"""Floats to 8-bit codes on x86, where one conversion rounds and two packs clip."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.target.chip import Chip
from fusewright.target.cpu.registers import by_registers
from fusewright.target.llvm.builder import LlvmValue, Raw
from fusewright.target.llvm.makers import Makers

_ROUNDS = {4: "sse2.cvtps2dq", 8: "avx.cvt.ps2dq.256", 16: "avx512.mask.cvtps2dq.512"}
_EVERY_LANE, _TO_NEAREST = Raw("i16", "-1"), Raw("i32", "8")


def requantised(
    cast: ir.Compute, makers: Makers, values: Mapping[ir.Ssa, LlvmValue], chip: Chip
) -> LlvmValue | None:
    """A cast from float32 to a byte, with any clips, zero point and rounding that lead to it."""
    source, dtype = cast.operands[0], cast.result.type.dtype
    if (cast.op, source.type.dtype) != (Op.CAST, DType.F32) or dtype not in (DType.U8, DType.I8):
        return None
    low, high = dtype.limits
    while (clip := makers.clip(source)) and low <= clip[2] <= high and not clip[2] % 1:
        op, source, number = clip
        low, high = (number, high) if op is Op.MAX else (low, number)
    takes_nan = not dtype.is_signed and not low  # to its lowest code, which is then 0
    if steps := makers.steps(source):
        x, zero = (values[each] for each in steps)
        x = _clipped(x, low - zero, high - zero, None if takes_nan else -zero)
        whole = _nearest(x, chip) + zero.convert(DType.I32)
    else:
        rounded = makers.operands(source, Op.ROUND)
        x = values[(*rounded, source)[0]]
        if rounded and takes_nan:  # which converts to the least int32, as whatever is too low does
            x = x.at_most(high)
        else:
            x = _clipped(x, x.like(low), x.like(high), None if takes_nan else x.like(0))
        whole = _nearest(x, chip) if rounded else x.convert(DType.I32)
    return _packed(_packed(whole, DType.I16), dtype)


def _clipped(x: LlvmValue, low: LlvmValue, high: LlvmValue, nan: LlvmValue | None) -> LlvmValue:
    """A NaN becomes `nan`, or else `low`."""
    inside = (x > low).select(x, low).at_most(high)
    return inside if nan is None else x.is_nan().select(nan, inside)


def _nearest(x: LlvmValue, chip: Chip) -> LlvmValue:
    lanes = next(n for n in _ROUNDS if n >= x.width or 4 * n == chip.vector_bytes)
    result = ir.Type(DType.I32, lanes)
    options = (x.builder.constant(result, [0]), _EVERY_LANE, _TO_NEAREST) if lanes == 16 else ()

    def rounded(piece: LlvmValue) -> LlvmValue:
        return x.builder.call(result, f"llvm.x86.{_ROUNDS[lanes]}", piece, *options)

    return by_registers(rounded, [x], lanes)


def _packed(x: LlvmValue, dtype: DType) -> LlvmValue:
    low, high = dtype.limits
    return x.intrinsic("smax", low).intrinsic("smin", high).convert(dtype)
