"""The tiles of a matmul on AMD's matrix cores, their stages, and their estimate.

That counts clocks at published rates, and is fitted to no timing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fusewright import language as lang
from fusewright.core.extents import likely
from fusewright.schedule.gpu import waves
from fusewright.schedule.gpu.estimates import MatmulEstimate
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.tile_sizes import shapes, sum_registers
from fusewright.schedule.gpu.tiling import Product, Shape

_LAYOUTS = (  # the waves down and across, and the bands of each
    *((2, 1, 1), (2, 2, 1), (2, 2, 2), (4, 1, 2), (2, 2, 4)),
    *((4, 2, 2), (2, 4, 4), (2, 4, 8), (4, 2, 4)),
)
_MOST_STAGES = 4
_ADDRESSES, _IRREGULAR = 40, 16  # registers, and more for tiles that are turned, padded or computed
_FEW_HELD = 32  # registers; with more of such tiles, their addresses and tests spill
_CACHE_BYTES = 32  # in a clock, for each CU


def tiles(product: Product) -> Iterator[tuple[Shape, int]]:
    row = lang.Staging.ROW_BYTES // product.atom.warp.operand.bytes
    return ((shape, row) for shape in shapes(product, _LAYOUTS))


def variants(base: TiledMatmul, splits: int, steps: int) -> Iterator[TiledMatmul]:
    """The most stages for each number of blocks that can share a CU."""
    chip, is_persistent = base.product.chip, bool(base.product.matmul.is_needed)

    def variant(stages: int, resident: int = 1) -> TiledMatmul:
        config = replace(base, stages=stages, splits=splits, resident_blocks=resident)
        config = replace(config, is_persistent=is_persistent)
        config.__dict__["stagings"] = base.stagings  # they depend on the shape alone
        return config

    for_each = -(-likely(base.tiles) * splits // chip.processors)
    most, taken = min(for_each, waves.resident_blocks(chip, base.threads, _registers(base))), 0
    deepest = _MOST_STAGES if any(each.leaves for each in base.stagings.values()) else 2
    for stages in range(min(steps, deepest), min(steps, 2) - 1, -1):
        resident = min(most, waves.blocks_in_lds(chip, variant(stages).shared_bytes))
        if resident > taken:
            yield variant(stages, taken := resident)


def _registers(config: TiledMatmul) -> int:
    """For its sums, the fragments that wait, and the next tiles if they go through registers."""
    product, stagings, most = config.product, config.stagings.values(), lang.RollingMma.MOST_BANDS
    held = sum(each.shape.bytes for each in stagings if not each.leaves) // (4 * config.threads)
    fragments = sum(count if side else min(count, most) for side, count in _atoms(config))
    operands = fragments * waves.fragment(product.reader.warp) // 4 + held
    others = _ADDRESSES + 2 * waves.fragment(product.atom.warp) // 4
    if not all(
        x.across == 1 and x.source.plain and not x.source.plain.is_guarded for x in stagings
    ):
        others += _IRREGULAR + 2 * max(held - _FEW_HELD, 0)
    return sum_registers(product, config.shape) + operands + others


def _atoms(config: TiledMatmul) -> list[tuple[int, int]]:
    """Each operand's side, and a wave's atoms along it."""
    height, warps = config.product.atom.warp.m, config.shape.warps
    return [
        (n, each.shape.outer // (warps[n] * height)) for (n, _), each in config.stagings.items()
    ]


def estimate(config: TiledMatmul) -> MatmulEstimate:
    product, shape, chip = config.product, config.shape, config.product.chip
    atom, area = product.atom.warp, shape.rows * shape.columns * len(product.operands)
    stagings, fragments = config.stagings.values(), sum(count for _, count in _atoms(config))
    read = config.threads * fragments * waves.fragment(atom) * config.depth / atom.k
    matrix = waves.matrix_clocks(chip, atom, area * config.depth)
    computed = sum(each.shape.size / 32 for each in stagings if not each.source.plain)
    busy = math.hypot(matrix, waves.lds_clocks(chip, read, stagings)) + computed
    partials = area * atom.accumulator.bytes * (1 + config.splits) / _CACHE_BYTES
    return MatmulEstimate(
        *(chip.processors, config.resident_blocks, config.stages, config.threads),
        arithmetic=waves.slowed(chip, busy, math.prod(shape.warps) * config.resident_blocks),
        moved=sum(each.stage_bytes or each.shape.bytes for each in stagings),
        bandwidth=_CACHE_BYTES,
        epilogue=area * (1 + product.epilogue_nodes / 8) / 16,
        meeting=3600 + partials if config.splits > 1 else 0,
        has_whole_waves=False,
    )
