"""Chooses among the CPU's own schedules."""

from __future__ import annotations

from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.expr import Source
from fusewright.fusion.thin import find_row_dots
from fusewright.schedule.cpu.attention import CpuAttention
from fusewright.schedule.cpu.decoding import CpuAttentionStep
from fusewright.schedule.cpu.matmul import CpuMatmul
from fusewright.schedule.cpu.matvec import FEW_VECTORS, CpuMatvec
from fusewright.schedule.cpu.pixels import Pixels
from fusewright.schedule.cpu.sliding import Sliding
from fusewright.schedule.cpu.transposing import Transposing
from fusewright.target.chip import Chip

CpuSchedule = (
    CpuAttention | CpuAttentionStep | CpuMatvec | CpuMatmul | Transposing | Pixels | Sliding
)


def cpu_schedule(algorithm: Algorithm, chip: Chip, kept: frozenset[Source]) -> CpuSchedule | None:
    if found := algorithm.attention:
        return CpuAttentionStep.choose(found, chip) or CpuAttention.choose(found, chip)
    product, nest = algorithm.thin_matmul, algorithm.nest
    dots = algorithm.matvec and find_row_dots(nest, algorithm.matvec)
    matvec = dots and CpuMatvec.choose(dots, chip, kept)
    is_grouped = product and product.matmul.is_needed  # of which a matmul skips the empty tiles
    if matvec and matvec.product.vector.size <= FEW_VECTORS and not is_grouped:
        return matvec
    return (
        (product and CpuMatmul.choose(product, chip, kept))
        or matvec
        or Transposing.choose(nest, chip)
        or Pixels.choose(nest, algorithm.windows, chip)
        or Sliding.choose(nest, chip)
    )
