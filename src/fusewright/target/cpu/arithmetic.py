"""What a CPU's instructions offer beyond the portable arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.target.chip import Chip
from fusewright.target.cpu.chips import has_feature, is_arm
from fusewright.target.cpu.erf import PIECES, erf
from fusewright.target.cpu.registers import by_registers
from fusewright.target.elementary import sigmoidal
from fusewright.target.llvm.arithmetic import Arithmetic
from fusewright.target.llvm.builder import LlvmValue, Raw

_LANES = 16
_SCALE = "llvm.x86.avx512.mask.scalef.ps.512"
_EVERY_LANE, _CURRENT_ROUNDING = Raw("i16", "-1"), Raw("i32", "4")


class CpuArithmetic(Arithmetic):
    def __init__(self, chip: Chip) -> None:
        def has(x86_feature: str) -> bool:
            return is_arm(chip.triple) or has_feature(chip.features, x86_feature)

        super().__init__(converts={DType.F16} if has("f16c") else set())
        self.has_fma, self.has_rounding, self.has_max = has("fma"), has("sse4.1"), False
        self._scales = has_feature(chip.features, "avx512bw")
        if has_feature(chip.features, "avx2"):
            self._floating[Op.ERF] = self._erf

    def _erf(self, x: LlvmValue) -> LlvmValue:
        """Every width takes the same steps, so an element's place does not change its bits."""
        if x.dtype is not DType.F32:
            return sigmoidal.erf(self, x)
        lanes = _LANES if self._scales and x.width > PIECES else PIECES
        return by_registers(lambda piece: erf(self, piece), [x], lanes)

    def compute(self, op: Op, operands: Sequence[LlvmValue], result: DType) -> LlvmValue:
        width = operands[0].width
        if op is not Op.SHR or result.bits != 8 or width % _LANES:
            return super().compute(op, operands, result)
        # x86 cannot shift bytes by different counts, and within a piece they are often the same.
        compute = super().compute
        return by_registers(lambda *piece: compute(op, piece, result), operands, _LANES)

    def widen(self, x: LlvmValue) -> LlvmValue:
        """An 8-bit float is the top of an f16, for which there is an instruction."""
        if x.dtype not in (DType.F8E4M3, DType.F8E5M2) or DType.F16 not in self._converts:
            return super().widen(x)
        if x.dtype is DType.F8E5M2:
            return super().widen((x.bits().convert(DType.U16) << 8).view(DType.F16))
        bits = x.view(DType.I8).convert(DType.I16).bits() << 7
        bits ^= (
            bits + 0x80
        ) & 0x4000  # the sign's copy goes, and only a NaN carries into its place
        return super().widen(bits.view(DType.F16)) * 2.0**8

    def doubled(self, x: LlvmValue, times: LlvmValue, count: LlvmValue) -> LlvmValue:
        if not self._scales or x.dtype is not DType.F32 or x.width % _LANES:
            return super().doubled(x, times, count)
        options = _EVERY_LANE, _CURRENT_ROUNDING
        call = x.builder.call
        return by_registers(
            lambda a, b: call(a.type, _SCALE, a, b, a, *options), [x, times], _LANES
        )
