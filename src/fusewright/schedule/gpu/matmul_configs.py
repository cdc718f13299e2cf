"""The configs that a matmul may have, the likeliest first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import bound, is_dynamic, likely
from fusewright.errors import KernelError
from fusewright.fusion import expr as e
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import WgmmaAtom
from fusewright.schedule.gpu import multiply_adds, wave_configs, wgmma_configs
from fusewright.schedule.gpu.estimates import MatmulEstimate, StreamedEstimate
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.order import TileOrder
from fusewright.schedule.gpu.products import LONGEST_SUM, product_of, streamed_product
from fusewright.schedule.gpu.streamed_configs import (
    streamed_configs,
    streamed_estimate,
)
from fusewright.schedule.gpu.tile_sizes import (
    MOST_STAGES,
    OTHER_REGISTERS,
    RESERVED_BYTES,
    SMALL_TILE,
    shapes,
    sum_registers,
)
from fusewright.schedule.gpu.tiling import Product, Shape
from fusewright.schedule.gpu.wgmma_estimate import WgmmaEstimate
from fusewright.target.chip import Chip

_LAYOUTS = (2, 1, 1), (2, 2, 1), (2, 2, 2), (4, 1, 2), (4, 2, 2), (2, 2, 4), (2, 4, 4)
_FEW_COLUMNS = 64  # with more, waves that each read them all are bound by LDS
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)


def matmul_configs(
    matmul: Matmul, nest: Nest, chip: Chip, kept: frozenset[e.Source] = frozenset()
) -> list[TiledMatmul]:
    streamed = streamed_product(matmul, nest, chip, kept)
    if streamed and streamed.is_deferred and likely(streamed.matmul.column.size) > _FEW_COLUMNS:
        return product_configs(replace(streamed, is_streamed=False))
    return (streamed and streamed_configs(streamed)) or product_configs(
        product_of(matmul, nest, chip, kept)
    )


def product_configs(product: Product) -> list[TiledMatmul]:
    if product.is_streamed:
        return streamed_configs(product)
    chip = product.chip
    configs = [each for tile in _tiles(product) for each in _variants(product, *tile)]
    if not configs:
        raise KernelError(f"no tiles of this product fit the shared memory of {chip.name}")
    best, *others = sorted(configs, key=clocks)
    waves = best.tiles > chip.processors * best.resident_blocks
    groups = (group for group in (4, 16) if waves and min(group, best.order.group) < best.grid[0])
    return [
        best,
        *(replace(best, order=replace(best.order, group=group)) for group in groups),
        *others,
    ]


def _tiles(product: Product) -> Iterable[tuple[Shape, int]]:
    if product.atom.warp.is_fma:
        return multiply_adds.tiles(product)
    if isinstance(product.atom, WgmmaAtom):
        return wgmma_configs.tiles(product)
    if product.is_deferred:
        return wave_configs.tiles(product)
    row = lang.Staging.ROW_BYTES // product.atom.warp.operand.bytes
    return ((shape, row) for shape in shapes(product, _LAYOUTS))


def _registers(config: TiledMatmul) -> int:
    if config.product.atom.warp.is_fma:
        return multiply_adds.registers(config)
    if isinstance(config.product.atom, WgmmaAtom):
        return wgmma_configs.registers(config)
    return sum_registers(config.product, config.shape) + 2 * OTHER_REGISTERS


def _with_tensor_copies(config: TiledMatmul) -> TiledMatmul:
    """Asks for them on each side that can have them."""
    for side in range(2 * config.product.chip.tensor_copy):
        left, right = (
            lang.CopyAtom.TILE if n == side else copy for n, copy in enumerate(config.copies)
        )
        with suppress(KernelError):
            if (wanted := replace(config, copies=(left, right))).stagings:
                config = wanted
    return config


def _least_splits(product: Product) -> int:
    """A very deep sum is made in blocks, since rounding errors pile up in one accumulator."""
    warp, depth = product.atom.warp, product.matmul.depth.size
    longest = LONGEST_SUM * (1 if warp.operand.bits >= 32 else 8)
    depth = bound(depth, longest)
    if warp.accumulator is not DType.F32 or depth <= longest:
        return 1
    return -(-depth // (longest // 4))


def _variants(product: Product, shape: Shape, depth: int) -> Iterator[TiledMatmul]:
    chip = product.chip
    if (base := product.outlines.get((shape, depth))) is None:
        base = TiledMatmul(shape, depth, 0, 1, TileOrder(8, chip.chiplets), product)
        base = product.outlines[shape, depth] = _with_tensor_copies(base)
    per_stage = sum(staging.stage_bytes for staging in base.stagings.values())
    registers, fixed = _registers(base), base.shared_bytes
    least, blocks, whole = _least_splits(product), likely(base.tiles), likely(base.steps)
    for splits in (least, *(each for each in _SPLITS if each > least)):
        crowded = blocks * splits > 2 * chip.processors
        if splits > least and (crowded or whole % splits or whole < 4 * splits):
            continue
        steps, seen = -(-whole // splits), set()
        steps = max(steps, 2) if is_dynamic(base.steps) else steps
        if product.is_deferred:
            yield from wave_configs.variants(base, splits, steps)
            continue
        if isinstance(product.atom, WgmmaAtom):
            for config in wgmma_configs.persistent(base, splits):
                config.__dict__["stagings"] = base.stagings
                yield config
        for resident in range(min(3, -(-blocks * splits // chip.processors)), 0, -1):
            room = (chip.shared_bytes + RESERVED_BYTES) // resident - RESERVED_BYTES
            stages = min((room - fixed) // max(per_stage, 1), steps, MOST_STAGES)
            fits = resident * base.threads * registers <= chip.registers or resident == 1
            if fits and stages >= min(steps, 3 if resident > 1 else 2) and stages not in seen:
                seen.add(stages)
                stages = stages if per_stage else min(steps, 2)  # one in registers
                config = replace(base, stages=stages, splits=splits, resident_blocks=resident)
                config = replace(config, is_persistent=bool(product.matmul.is_needed))
                config.__dict__["stagings"] = base.stagings  # they depend on the shape alone
                yield config


def clocks(config: TiledMatmul) -> float:
    return estimate(config).clocks(likely(config.tiles), likely(config.steps))


def estimate(config: TiledMatmul) -> MatmulEstimate | StreamedEstimate | WgmmaEstimate:
    if config.product.is_streamed:
        return streamed_estimate(config)
    if config.product.atom.warp.is_fma:
        return multiply_adds.estimate(config)
    if config.product.is_deferred:
        return wave_configs.estimate(config)
    is_wgmma = isinstance(config.product.atom, WgmmaAtom)
    return wgmma_configs.estimate(config) if is_wgmma else _by_warps(config)


def _by_warps(config: TiledMatmul) -> MatmulEstimate:
    product, shape, chip = config.product, config.shape, config.product.chip
    warp, area = product.atom.warp, shape.rows * shape.columns * len(product.operands)
    arithmetic = max(area / 20, shape.rows * shape.warps[1] + shape.columns * shape.warps[0])
    stagings = config.stagings.values()
    for staging in stagings:
        if not staging.is_direct:
            arithmetic += staging.shape.outer * config.depth / (16 if staging.leaves else 6)
    warps = config.threads * config.resident_blocks / 128  # for each of an SM's four schedulers
    arithmetic *= max(1, 1 / warps)
    return MatmulEstimate(
        *(chip.processors, config.resident_blocks, config.stages, config.threads, arithmetic),
        moved=sum(staging.stage_bytes or staging.shape.bytes for staging in stagings),
        # Large tiles ask for the same lines at the same time more often, which the cache rewards.
        bandwidth=48 if area >= SMALL_TILE else 36,
        epilogue=area * (1 + product.epilogue_nodes / 8) / 16,
        meeting=3600 + area * warp.accumulator.bytes * (1 + config.splits) / 48
        if config.splits > 1
        else 0,
        has_whole_waves=False,
    )
