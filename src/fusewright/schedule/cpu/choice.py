"""Which of the CPU's own schedules suits a loop nest, if any does."""

from __future__ import annotations

from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.expr import Source
from fusewright.schedule.cpu.attention import CpuAttention
from fusewright.schedule.cpu.matmul import CpuMatmul
from fusewright.schedule.cpu.sliding import Sliding
from fusewright.schedule.cpu.transposing import Transposing
from fusewright.target.chip import Chip, Family


def cpu_config(
    algorithm: Algorithm, chip: Chip, kept: frozenset[Source]
) -> CpuAttention | CpuMatmul | Transposing | Sliding | None:
    if chip.family is not Family.CPU:
        return None
    if algorithm.attention:
        return CpuAttention.choose(algorithm.attention, chip)
    product, nest = algorithm.thin_matmul, algorithm.nest
    return (
        (product and CpuMatmul.choose(product, chip, kept))
        or Transposing.choose(nest, chip)
        or Sliding.choose(nest, chip)
    )
