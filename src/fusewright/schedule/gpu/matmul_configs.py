"""The configs that a matmul may have, the likeliest first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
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
from fusewright.schedule.gpu import multiply_adds, wgmma_estimate
from fusewright.schedule.gpu.estimates import MatmulEstimate, StreamedEstimate
from fusewright.schedule.gpu.matmul import Product, Shape, TiledMatmul
from fusewright.schedule.gpu.order import TileOrder
from fusewright.schedule.gpu.products import LONGEST_SUM, product_of, streamed_product
from fusewright.schedule.gpu.streamed_configs import (
    producer_warps,
    streamed_configs,
    streamed_estimate,
)
from fusewright.schedule.gpu.wgmma_estimate import WgmmaEstimate
from fusewright.target.chip import Chip

_MOST_ACCUMULATORS, _MOST_STAGES, _OTHER_REGISTERS = 128, 12, 56
_RESERVED_BYTES = 1024  # of shared memory, for each resident block
_BESIDE_TWO_TILES = 40  # registers
_SMALL_TILE = 128 * 64
_WIDTHS = (32, 48, 64, 96, 128, 160, 192, 256)
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)


def matmul_configs(
    matmul: Matmul, nest: Nest, chip: Chip, kept: frozenset[e.Source] = frozenset()
) -> list[TiledMatmul]:
    streamed = streamed_product(matmul, nest, chip, kept)
    return (streamed and streamed_configs(streamed)) or product_configs(
        product_of(matmul, nest, chip)
    )


def product_configs(product: Product) -> list[TiledMatmul]:
    if product.is_streamed:
        return streamed_configs(product)
    chip = product.chip
    tiles = multiply_adds.tiles(product) if product.atom.warp.is_fma else _tiles(product)
    configs = [each for tile in tiles for each in _variants(product, *tile)]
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


def _tiles(product: Product) -> Iterator[tuple[Shape, int]]:
    """A step is a swizzle row deep, or two where one would be too little work for its waits."""
    atom, warp, matmul = product.atom, product.atom.warp, product.matmul
    row = lang.Staging.ROW_BYTES // warp.operand.bytes
    deep = isinstance(atom, WgmmaAtom) and matmul.depth.size >= 8 * row
    if isinstance(atom, WgmmaAtom):
        stacks = ((1, 1), (2, 1), (3, 1), (2, 2))
        layouts = [(groups * atom.warps, 1, bands) for groups, bands in stacks]
    else:
        layouts = [(2, 1, 1), (2, 2, 1), (2, 2, 2), (4, 1, 2), (4, 2, 2), (2, 2, 4), (2, 4, 4)]
    most = _MOST_ACCUMULATORS * 4 // warp.accumulator.bytes
    for down, across, bands in layouts:
        for columns in _WIDTHS:
            shape = Shape(down * bands * warp.m, columns, (down, across))
            fits = columns % (across * warp.n) == 0 and _accumulators(product, shape) <= most
            small = shape.rows <= 64 or shape.rows < 2 * matmul.row.size
            if fits and small and (columns == _WIDTHS[0] or columns < 2 * matmul.column.size):
                yield shape, row
                if deep and shape.rows * shape.columns <= _SMALL_TILE:
                    yield shape, 2 * row


def _accumulators(product: Product, shape: Shape) -> int:
    threads = math.prod(shape.warps) * product.chip.lanes
    return shape.rows * shape.columns * len(product.operands) // threads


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
    chip, warp = product.chip, product.atom.warp
    if (base := product.outlines.get((shape, depth))) is None:
        base = TiledMatmul(shape, depth, 0, 1, TileOrder(8, chip.chiplets), product)
        base = product.outlines[shape, depth] = _with_tensor_copies(base)
    per_stage = sum(staging.stage_bytes for staging in base.stagings.values())
    registers = _accumulators(product, shape) * warp.accumulator.bytes // 4 + _OTHER_REGISTERS
    registers += 0 if isinstance(product.atom, WgmmaAtom) else _OTHER_REGISTERS
    registers = multiply_adds.registers(base) if warp.is_fma else registers
    fixed = base.shared_bytes
    least, blocks, whole = _least_splits(product), likely(base.tiles), likely(base.steps)
    for splits in (least, *(each for each in _SPLITS if each > least)):
        crowded = blocks * splits > 2 * chip.processors
        if splits > least and (crowded or whole % splits or whole < 4 * splits):
            continue
        steps, seen = -(-whole // splits), set()
        steps = max(steps, 2) if is_dynamic(base.steps) else steps
        if _may_persist(base, splits):
            for config in _persistent(base, splits, registers):
                config.__dict__["stagings"] = base.stagings
                yield config
        for resident in range(min(3, -(-blocks * splits // chip.processors)), 0, -1):
            room = (chip.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES
            stages = min((room - fixed) // max(per_stage, 1), steps, _MOST_STAGES)
            fits = resident * base.threads * registers <= chip.registers or resident == 1
            if fits and stages >= min(steps, 3 if resident > 1 else 2) and stages not in seen:
                seen.add(stages)
                stages = stages if per_stage else min(steps, 2)  # one in registers
                config = replace(base, stages=stages, splits=splits, resident_blocks=resident)
                config = replace(config, is_persistent=bool(product.matmul.is_needed))
                config.__dict__["stagings"] = base.stagings  # they depend on the shape alone
                yield config


def _may_persist(config: TiledMatmul, splits: int) -> bool:
    """Producers gain nothing if each block has one tile, and TMA brings it."""
    stagings, product = config.stagings.values(), config.product
    if not (isinstance(product.atom, WgmmaAtom) and all(each.leaves for each in stagings)):
        return False
    by_threads = any(each.atom is lang.CopyAtom.ASYNC for each in stagings)
    return by_threads or likely(config.tiles) * splits > product.chip.processors


def _persistent(base: TiledMatmul, splits: int, registers: int) -> Iterator[TiledMatmul]:
    """Producers fill the ring with the next tile's steps while this one's epilogue runs."""
    product, stagings = base.product, base.stagings.values()
    chip, per_stage = product.chip, sum(each.stage_bytes for each in stagings)
    tiles, needs = likely(base.tiles) * splits, {False: registers}
    # The steps are dealt out among an epilogue's parts, and must need nothing of its threads.
    is_steady = splits == 1 and not (is_dynamic(base.steps) or product.matmul.is_needed)
    if is_steady and tiles > chip.processors and all(each.is_direct for each in stagings):
        needs[True] = 2 * _accumulators(product, base.shape) + _BESIDE_TWO_TILES
    for resident, overlaps in itertools.product((1, 2), needs):
        room = (chip.shared_bytes + _RESERVED_BYTES) // resident - 2 * _RESERVED_BYTES
        stages = min((room - base.shared_bytes) // per_stage, _MOST_STAGES)
        producers = producer_warps(base, needs[overlaps], resident)
        if producers and stages >= 3 and tiles > (resident - 1) * chip.processors:
            config = replace(base, stages=stages, splits=splits, resident_blocks=resident)
            yield replace(config, is_persistent=True, producers=producers, overlaps=overlaps)


def clocks(config: TiledMatmul) -> float:
    return estimate(config).clocks(likely(config.tiles), likely(config.steps))


def estimate(config: TiledMatmul) -> MatmulEstimate | StreamedEstimate | WgmmaEstimate:
    if config.product.is_streamed:
        return streamed_estimate(config)
    if config.product.atom.warp.is_fma:
        return multiply_adds.estimate(config)
    is_wgmma = isinstance(config.product.atom, WgmmaAtom)
    return _by_warpgroups(config) if is_wgmma else _by_warps(config)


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
        bandwidth=48 if area >= _SMALL_TILE else 36,
        epilogue=area * (1 + product.epilogue_nodes / 8) / 16,
        meeting=3600 + area * warp.accumulator.bytes * (1 + config.splits) / 48
        if config.splits > 1
        else 0,
        has_whole_waves=False,
    )


def _by_warpgroups(config: TiledMatmul) -> WgmmaEstimate:
    product, shape, fit = config.product, config.shape, wgmma_estimate.FIT
    chip, stagings, dots = product.chip, config.stagings.values(), len(product.operands)
    depth = config.depth * product.atom.warp.operand.bytes / lang.Staging.ROW_BYTES
    groups, area = shape.warps[0] // 4, shape.rows * shape.columns
    tensor = dots * depth * max(fit.tensor * area / 32, fit.shared * (shape.rows + area / 64))
    leaves = (x for each in stagings for x in each.leaves if x.atom is lang.CopyAtom.ASYNC)
    copies = fit.copy * sum(leaf.shape.size / leaf.width for leaf in leaves)
    sizes = (x.shape.size * (1 if x.leaves else 3) for x in stagings if not x.is_direct)
    computed, cost = fit.computed * sum(sizes), product.epilogue_cost
    threads = computed + (0 if config.producers else copies + fit.barrier)
    patches = dots * area / groups / (64 * 32)
    partials = fit.meeting + fit.partial * dots * area * (1 + config.splits)
    return WgmmaEstimate(
        *(chip.processors, config.resident_blocks, config.stages),
        work=max(tensor + computed, copies),
        alone=fit.turn + fit.alone * tensor / groups + threads,
        moved=sum(each.stage_bytes or each.shape.bytes for each in stagings),
        epilogue=area * (dots * fit.element + fit.operation * cost.operations) / config.splits,
        waits=patches * (fit.patch + fit.residual * cost.loads + 10 * cost.operations),
        stored=area * fit.stored * cost.bytes / config.splits,
        between=fit.next_tile if config.is_persistent else fit.restart,
        overlaps=config.overlaps,
        traffic=product.traffic / max(likely(config.tiles), 1) / (fit.memory * chip.processors),
        once=fit.launch + fit.roles * bool(config.producers) + partials * (config.splits > 1),
    )
