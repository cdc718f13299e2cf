"""How many waves share a SIMD, which decides how many registers each may have."""

from __future__ import annotations

import re
from dataclasses import replace

from fusewright.kernel.ir import Kernel
from fusewright.target.amd.chips import SIMDS, Architecture


def resident_waves(kernel: Kernel, architecture: Architecture) -> int:
    """Those of the blocks that are asked for, as far as LDS and the wave slots let them fit."""
    waves = -(-kernel.threads // kernel.lanes)
    blocks = min(
        kernel.resident_blocks,
        architecture.processor_lds_kib * 1024 // max(kernel.shared_bytes, 1),
        architecture.resident_waves * SIMDS // waves,
    )
    return -(-max(blocks, 1) * waves // SIMDS)


def relaxed(kernel: Kernel, architecture: Architecture, assembly: str) -> Kernel | None:
    """If the code spills, the kernel with as many fewer resident blocks as gives it more room."""
    if not re.search(r"\.vgpr_spill_count: +[1-9]", assembly):
        return None
    waves = resident_waves(kernel, architecture)
    for blocks in range(min(kernel.resident_blocks, waves * SIMDS) - 1, 0, -1):
        fewer = replace(kernel, resident_blocks=blocks)
        if resident_waves(fewer, architecture) <= waves * 3 // 4:
            return fewer
    return None
