"""Which of the CPU's own schedules suits a loop nest, if any does."""

from __future__ import annotations

from fusewright.fusion.expr import Source
from fusewright.fusion.nest import Nest
from fusewright.schedule.cpu.attention import CpuAttention
from fusewright.schedule.cpu.matmul import CpuMatmul
from fusewright.schedule.cpu.sliding import Sliding
from fusewright.schedule.cpu.transposing import Transposing
from fusewright.target.chip import Chip, Family


def cpu_config(
    nest: Nest, chip: Chip, kept: frozenset[Source]
) -> CpuAttention | CpuMatmul | Transposing | Sliding | None:
    if chip.family is not Family.CPU:
        return None
    return (
        CpuAttention.choose(nest, chip)
        or CpuMatmul.choose(nest, chip, kept)
        or Transposing.choose(nest, chip)
        or Sliding.choose(nest, chip)
    )
