"""The configs of a matmul whose rows are streamed weights, the likeliest first.

Its columns are the tokens, so a tile can be as narrow as one instruction. Blocks are persistent,
and where the chip has warp roles, producers keep the ring full from one tile to the next.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusewright import language as lang
from fusewright.core.extents import likely
from fusewright.fusion import expr as e
from fusewright.fusion.matmul import Matmul
from fusewright.kernel.atom import ScaledAtom, WgmmaAtom
from fusewright.schedule.gpu import waves
from fusewright.schedule.gpu.estimates import StreamedEstimate
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.narrow import NarrowOperand
from fusewright.schedule.gpu.order import TileOrder
from fusewright.schedule.gpu.promoted_steps import PromotedSteps
from fusewright.schedule.gpu.quantized.factors import GROUPS
from fusewright.schedule.gpu.tiling import Product, Shape
from fusewright.target.chip import Family

_WIDTHS = (8, 16, 32, 48, 64, 96, 128, 192, 256)
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_STAGES = 16
_RESERVED_BYTES = 1024  # of shared memory, for each resident block
_WARPGROUP = 4
# Registers: a producer's, a consumer's besides its accumulators, and those to widen one band.
_PRODUCER, _CONSUMER, _WIDENING, _WITHOUT_GROUPS = 40, 42, 16, 48
_MEMORY_BYTES, _CACHE_BYTES = 13, 54  # in a clock, for each SM


def streamed_configs(product: Product) -> list[TiledMatmul]:
    configs = (each for shape in _shapes(product) for each in _variants(product, shape))
    return sorted(
        configs, key=lambda x: streamed_estimate(x).clocks(*map(likely, (x.tiles, x.steps)))
    )


def _shapes(product: Product) -> Iterator[Shape]:
    warp, count = product.atom.warp, likely(product.matmul.column.size)
    offered: Sequence[int] = range(warp.n, _WIDTHS[-1] + 1, warp.n)
    offered = product.atom.widths if isinstance(product.atom, WgmmaAtom) else offered
    whole, half = (
        next((n for n in offered if n * parts >= count), -(-count // warp.n) * warp.n)
        for parts in (1, 2)
    )
    # Partial sums leave room for narrower tiles only.
    widths = {*_WIDTHS, whole, *[half] * (warp.operand.bits == 8)}.intersection(offered)
    fitting = [
        n for n in sorted(widths) if n <= whole and -count % n <= max(count // 4, whole - count)
    ]
    for columns, warps, bands in itertools.product(fitting[-4:], (4, 8, 12, 16), (1, 2)):
        if warps * product.chip.lanes <= product.chip.max_threads // 2:
            yield Shape(warps * bands * warp.m, columns, (warps, 1))


def _depth(product: Product) -> int:
    """Of a step: a row of the activations' tile, and whole chunks of codes and groups of scales."""
    left, atom = product.operands[0][0], product.atom
    if isinstance(left, NarrowOperand):
        return left.depth
    kinds = atom.formats if isinstance(atom, ScaledAtom) else atom.warp.operands
    bits = max(each.bits for each in kinds)
    return max(8 * lang.Staging.ROW_BYTES // bits, GROUPS[-1] if product.scaling else 0)


def _passing_registers(config: TiledMatmul) -> int:
    """Of weights that are being widened, of partial sums, and of their columns' scales."""
    product, shape, kind = config.product, config.shape, config.kind
    bands = shape.rows * len(product.operands) // (shape.warps[0] * product.atom.warp.m)
    if not issubclass(kind, PromotedSteps):
        return product.is_narrow * _WIDENING * bands
    rows, columns, group = kind.partial_shape(config)
    partials = kind.in_flight(config) * rows * columns // config.threads
    is_whole = group == GROUPS[-1]  # else words of codes, and of scales, wait for their groups
    scales = columns // 8 if is_whole else shape.columns // 3
    has_scales = bool(product.scaling and product.scaling.tables[0][1])
    widening = _WIDENING * (1 if product.is_asynchronous and is_whole else bands)
    return product.is_narrow * widening + partials + has_scales * scales


def _variants(product: Product, shape: Shape) -> Iterator[TiledMatmul]:
    chip = product.chip
    base = TiledMatmul(shape, _depth(product), 0, 1, TileOrder(8), product, is_persistent=True)
    stagings = base.stagings.values()
    per_stage, fixed = sum(each.stage_bytes for each in stagings), base.shared_bytes
    rows = shape.rows * len(product.operands)
    registers = rows * shape.columns // base.threads + _CONSUMER + _passing_registers(base)
    registers += 0 if isinstance(product.atom, WgmmaAtom) else _WITHOUT_GROUPS
    # Blocks move in where the launch before ends first, and unequal work must not pile up.
    most = 1 if product.matmul.is_needed and chip.dependent_launch else 4
    for resident, splits in itertools.product(range(1, most + 1), _SPLITS):
        if splits > 1 and (
            likely(base.tiles) * splits > 2 * chip.processors or likely(base.steps) < 3 * splits
        ):
            continue
        producers = producer_warps(base, registers, resident)
        room = (chip.shared_bytes + _RESERVED_BYTES) // resident - 2 * _RESERVED_BYTES - fixed
        stages = min(room // per_stage, _MOST_STAGES) if per_stage else 2 * (room > 0)
        config = replace(base, splits=splits, resident_blocks=resident)
        in_all = likely(config.steps) * -(-likely(config.tiles) // likely(config.blocks()))
        if producers is not None and stages >= (3 if resident > 1 else 2):
            config = replace(config, stages=max(min(stages, in_all), 2), producers=producers)
            config.__dict__["stagings"] = base.stagings  # they depend on the shape alone
            yield config


def producer_warps(config: TiledMatmul, registers: int, resident: int) -> int | None:
    """One warp asks TMA, and a warpgroup makes threads' copies or lends its registers."""
    chip, warps = config.product.chip, config.shape.warps[0]
    room = chip.registers // (resident * chip.lanes * _WARPGROUP)  # for a warp of each warpgroup
    groups = warps // _WARPGROUP
    if registers > chip.thread_registers:
        return None
    if not chip.bulk_copy:
        return 0 if groups * registers <= room else None
    by_tma = all(each.atom is lang.CopyAtom.TILE for each in config.stagings.values())
    if (groups + 1) * registers <= room:
        return 1 if by_tma else _WARPGROUP
    can_lend = isinstance(config.product.atom, WgmmaAtom)
    can_lend &= resident == 1 or not config.product.is_streamed
    return _WARPGROUP if can_lend and groups * registers + _PRODUCER <= room else None


def _used_tiles(matmul: Matmul) -> float:
    """With few choices there is a tile for each, and one is used for each matrix that is chosen."""
    if not matmul.is_needed:
        return 1
    matrices = max((likely(each.extent) for each in e.lookups(matmul.dots[0].left)), default=1)
    tiles = likely(matmul.batch.size)
    return matrices * (1 - (1 - 1 / matrices) ** tiles) / tiles if 0 < tiles <= matrices else 0.75


def streamed_estimate(config: TiledMatmul) -> StreamedEstimate:
    """Fitted to timelines of expert layers, decoders and single products on an H100 and an H200."""
    product, shape, chip = config.product, config.shape, config.product.chip
    rows, groups = shape.rows * len(product.operands), shape.warps[0] // _WARPGROUP
    k = 32 // product.atom.warp.operand.bytes
    fragments = rows * config.depth / (64 * k)  # for each of an SM's four schedulers
    tensor = max(shape.columns / (2 if isinstance(product.atom, WgmmaAtom) else 1), 10)
    left, stagings = product.operands[0][0], config.stagings
    widening: float = (24 if left.floats else 18) if isinstance(left, NarrowOperand) else 0
    if issubclass(config.kind, PromotedSteps):  # each sum is converted, scaled twice and added
        is_scaled = bool(product.scaling and product.scaling.tables[0][1])
        operations = 1 + product.atom.warp.operand.is_integer + 1.5 * is_scaled
        widening += operations * shape.columns / 2 * k / config.kind.partial_shape(config)[2]
    sizes = [
        sum(x.stage_bytes or x.shape.bytes for (s, _), x in stagings.items() if s == side)
        for side in (0, 1)
    ]
    others = 46 * groups + sum(x.shape.bytes / 16 for x in stagings.values() if not x.is_direct)
    others += 120 * any(x.atom is not lang.CopyAtom.TILE for x in stagings.values())
    if chip.family is Family.AMD:  # each wave reads all of the columns' tile
        others += waves.lds_clocks(chip, shape.warps[0] * sizes[1], stagings.values())
    work = max(fragments * math.hypot(tensor, widening) + others, sum(sizes) / _CACHE_BYTES)
    alone = max(fragments / groups * (0.63 * tensor + widening) + 195, 3000 / config.stages)
    # A block that leaves room for others can fill its ring while the launch before still runs.
    early = config.stages / (6 if config.resident_blocks == 1 else 3)
    return StreamedEstimate(
        *(chip.processors, config.resident_blocks, work, alone),
        fetched=sizes[0] / likely(config.grid[1]) / (_MEMORY_BYTES * chip.processors),
        early=0 if product.matmul.is_needed else early,
        used=_used_tiles(product.matmul),
        epilogue=1800 + shape.rows * shape.columns * (1 + product.epilogue_nodes / 8) / 19,
        meeting=1450 + rows * shape.columns * (1 + config.splits) / 12 if config.splits > 1 else 0,
    )
