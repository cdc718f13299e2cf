"""What a processor's instructions offer beyond the portable arithmetic."""

from __future__ import annotations

from fusewright.dtypes import DType
from fusewright.target.chip import Chip
from fusewright.target.cpu.chips import has_feature, is_arm
from fusewright.target.llvm import vectors
from fusewright.target.llvm.arithmetic import Arithmetic
from fusewright.target.llvm.builder import Operand, Raw

_SCALE, _SCALE_LANES = "llvm.x86.avx512.mask.scalef.ps.512", 16
_EVERY_LANE, _CURRENT_ROUNDING = Raw("i16", "-1"), Raw("i32", "4")


class CpuArithmetic(Arithmetic):
    def __init__(self, chip: Chip) -> None:
        def has(x86_feature: str) -> bool:
            return is_arm(chip.triple) or has_feature(chip.features, x86_feature)

        converts = frozenset({DType.F16} if has("f16c") else ())
        super().__init__(has_fma=has("fma"), has_rounding=has("sse4.1"), converts=converts)
        self._scales = has_feature(chip.features, "avx512bw")

    def doubled(self, x: Operand, times: Operand, count: Operand) -> Operand:
        if not self._scales or x.dtype is not DType.F32 or x.width % _SCALE_LANES:
            return super().doubled(x, times, count)
        parts = []
        for first in range(0, x.width, _SCALE_LANES):
            a, b = (vectors.permute([v], range(first, first + _SCALE_LANES)) for v in (x, times))
            parts.append(x.builder.call(a.type, _SCALE, a, b, a, _EVERY_LANE, _CURRENT_ROUNDING))
        return vectors.join(parts)
