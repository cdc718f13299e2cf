"""Spells the instructions that sum neighbouring products of integers."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.target.chip import Chip
from fusewright.target.cpu.registers import by_registers
from fusewright.target.llvm.builder import LlvmValue

_NARROWEST = 16  # bytes
_U8, _I8, _I16 = DType.U8, DType.I8, DType.I16
# By a register's bytes. Those for pairs take no sums to add to.
_PAIRS = {
    _I16: {16: "x86.sse2.pmadd.wd", 32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"},
    _U8: {
        16: "x86.ssse3.pmadd.ub.sw.128",
        32: "x86.avx2.pmadd.ub.sw",
        64: "x86.avx512.pmaddubs.w.512",
    },
}
_QUADS = {
    (_U8, _I8): {size: f"x86.avx512.vpdpbusd.{8 * size}" for size in (16, 32, 64)},
    (_I8, _I8): {16: "aarch64.neon.sdot"},
    (_U8, _U8): {16: "aarch64.neon.udot"},
}


def integer_dot(chip: Chip, a: LlvmValue, b: LlvmValue, c: LlvmValue) -> LlvmValue:
    """Any width, in as few registers as hold it."""
    is_paired, whole = a.width == 2 * c.width, c.width * c.dtype.bytes
    size = min(max(1 << (whole - 1).bit_length(), _NARROWEST), chip.vector_bytes)
    intrinsic = f"llvm.{(_PAIRS[a.dtype] if is_paired else _QUADS[a.dtype, b.dtype])[size]}"

    def added(x: LlvmValue, y: LlvmValue, total: LlvmValue) -> LlvmValue:
        if is_paired:
            return total + c.builder.call(total.type, intrinsic, x, y)
        return c.builder.call(total.type, intrinsic, total, x, y)

    return by_registers(added, [a, b, c], size // c.dtype.bytes)
