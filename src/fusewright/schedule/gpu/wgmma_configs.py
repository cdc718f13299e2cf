"""The tiles of a matmul by wgmma, its persistent configs, and their estimate."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusewright import language as lang
from fusewright.core.extents import divides, identical, is_dynamic, likely
from fusewright.kernel.atom import run_in
from fusewright.schedule.gpu import wgmma_estimate
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.promoted_steps import is_promoted, partial_columns
from fusewright.schedule.gpu.rows import run_of
from fusewright.schedule.gpu.streamed_configs import producer_warps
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

_LAYOUTS = (4, 1, 1), (8, 1, 1), (12, 1, 1), (8, 1, 2)
_TALL = 4, 1, 2  # of which two blocks take turns at epilogues, which last longer beside bytes
_BESIDE_TWO_TILES = 40  # registers


def tiles(product: Product) -> Iterator[tuple[Shape, int]]:
    atom = product.atom.warp
    group = max(product.lane_width // run_in(atom.c, atom.m), 1) * atom.n
    layouts = (*_LAYOUTS, *[_TALL] * (atom.operand.bits == 8))
    depths, chip = _depths(product), product.chip
    for shape in shapes(product, layouts):
        room = chip.registers // (shape.warps[0] * chip.lanes)
        if shape.columns % group == 0 and _sums(product, shape) + _BESIDE_TWO_TILES <= room:
            is_small = shape.rows * shape.columns <= SMALL_TILE
            yield from ((shape, depth) for depth in depths[: 1 + is_small])


def _depths(product: Product) -> list[int]:
    """Of a step: a swizzle row, or two where one would be too little work for its waits.

    A step has several short rows. None may be past a window's last tap, where TMA finds no zeros.
    """
    size, depth = product.atom.warp.operand.bytes, product.matmul.depth.size
    row, full = product.row_bytes // size, lang.Staging.ROW_BYTES // size
    if row == full:
        run = run_of(product.matmul)
        overruns = not identical(run, depth) and divides(row, run) and not divides(2 * row, depth)
        return [row, 2 * row] if depth >= 8 * row and not overruns else [row]
    whole = [n for n in range(row, 3 * full, row) if depth % n == 0] or [row]
    return [n for n in whole if 2 * n > full][:2] or whole[-1:]


def registers(config: TiledMatmul) -> int:
    others = _BESIDE_TWO_TILES if is_promoted(config.product) else OTHER_REGISTERS
    return _sums(config.product, config.shape) + others


def _sums(product: Product, shape: Shape) -> int:
    """The registers of the totals, and of any partial sums."""
    partial = partial_columns(shape) // 2 if is_promoted(product) else 0
    return sum_registers(product, shape) + partial


def _may_persist(config: TiledMatmul, splits: int) -> bool:
    """Producers gain nothing if each block has one tile, and TMA brings it."""
    stagings, product = config.stagings.values(), config.product
    if not all(each.leaves for each in stagings):
        return False
    by_threads = any(each.atom is lang.CopyAtom.ASYNC for each in stagings)
    return by_threads or likely(config.tiles) * splits > product.chip.processors


def persistent(base: TiledMatmul, splits: int) -> Iterator[TiledMatmul]:
    """Producers fill the ring with the next tile's steps while this one's epilogue runs."""
    if not _may_persist(base, splits):
        return
    product, stagings = base.product, base.stagings.values()
    chip, per_stage = product.chip, sum(each.stage_bytes for each in stagings)
    tiles, needs = likely(base.tiles) * splits, {False: registers(base)}
    # The steps are dealt out among an epilogue's parts, and must need nothing of its threads.
    is_steady = splits == 1 and not (is_dynamic(base.steps) or product.matmul.is_needed)
    # Beside bytes, a second set of sums gains nothing, and makes ptxas serialise integer wgmma.
    is_steady &= product.atom.warp.operand.bits > 8
    if is_steady and tiles > chip.processors and all(each.is_direct for each in stagings):
        needs[True] = 2 * sum_registers(product, base.shape) + _BESIDE_TWO_TILES
    for resident, overlaps in itertools.product((1, 2), needs):
        room = (chip.shared_bytes + RESERVED_BYTES) // resident - 2 * RESERVED_BYTES
        stages = min((room - base.shared_bytes) // per_stage, MOST_STAGES)
        producers = producer_warps(base, needs[overlaps], resident)
        # One instruction's sums must fit the registers that a thread starts with.
        first = chip.registers // resident // (base.threads + (producers or 0) * chip.lanes)
        if (
            producers
            and stages >= 3
            and base.shape.columns // 2 < first
            and tiles > (resident - 1) * chip.processors
        ):
            config = replace(base, stages=stages, splits=splits, resident_blocks=resident)
            yield replace(config, is_persistent=True, producers=producers, overlaps=overlaps)


def estimate(config: TiledMatmul) -> WgmmaEstimate:
    product, shape = config.product, config.shape
    of_bytes = wgmma_estimate.INTERLEAVED_FIT if product.lane_width else wgmma_estimate.BYTE_FIT
    fit = of_bytes if product.atom.warp.operand.bits == 8 else wgmma_estimate.FIT
    chip, stagings, dots = product.chip, config.stagings.values(), len(product.operands)
    depth = config.depth * product.atom.warp.operand.bytes / lang.Staging.ROW_BYTES
    groups, area = shape.warps[0] // 4, shape.rows * shape.columns
    tensor = dots * depth * max(fit.tensor * area / 32, fit.shared * (shape.rows + area / 64))
    leaves = (x for each in stagings for x in each.leaves if x.atom is lang.CopyAtom.ASYNC)
    copies = fit.copy * sum(leaf.shape.size / leaf.width for leaf in leaves)
    boxes = [(x.box, x.shape) for each in stagings for x in each.leaves if x.box]
    is_short = product.row_bytes < lang.Staging.ROW_BYTES and any(box.windows for box, _ in boxes)
    rows = is_short * fit.short_row * sum(each.lines * each.panels for _, each in boxes)
    sizes = (x.shape.size * (1 if x.leaves else 3) for x in stagings if not x.is_direct)
    computed, cost = fit.computed * sum(sizes), product.epilogue_cost
    threads = computed + (0 if config.producers else copies + fit.barrier)
    threads += is_promoted(product) * fit.promotion * dots * depth * area / groups
    patches = dots * area / groups / (64 * 32)
    partials = fit.meeting + fit.partial * dots * area * (1 + config.splits)
    return WgmmaEstimate(
        *(chip.processors, config.resident_blocks, config.stages),
        work=max(tensor + computed, copies, rows),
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
