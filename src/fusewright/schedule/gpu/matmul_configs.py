"""The configs that a matmul may have, the likeliest first."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import bound, greatest, is_dynamic, likely
from fusewright.core.index import Axis
from fusewright.errors import KernelError
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.matmul import LARGE_MATRIX, Matmul, long_sums
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import WgmmaAtom
from fusewright.schedule.gpu import multiply_adds, tf32
from fusewright.schedule.gpu.atoms import Atom, as_operand, choose_atom
from fusewright.schedule.gpu.estimates import MatmulEstimate, StreamedEstimate
from fusewright.schedule.gpu.matmul import Product, Shape, TiledMatmul
from fusewright.schedule.gpu.narrow import narrow_operands
from fusewright.schedule.gpu.operands import Operand, repacked
from fusewright.schedule.gpu.order import TileOrder
from fusewright.schedule.gpu.streamed_configs import streamed_configs, streamed_estimate
from fusewright.target.chip import Chip

_MOST_ACCUMULATORS, _MOST_STAGES, _OTHER_REGISTERS = 128, 12, 56
_RESERVED_BYTES = 1024  # of shared memory, for each resident block
_SMALL_TILE = 128 * 64
_WIDTHS = (32, 48, 64, 96, 128, 160, 192, 256)
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)
_FEW_COLUMNS, _MOST_SLOTS = 64, 256  # of any product, and of a tile of a grouped one
_LEAST_DEPTH = 512  # of dense weights that stream
_LONGEST_SUM = 1 << 15  # of float32 terms


def matmul_configs(
    matmul: Matmul, nest: Nest, chip: Chip, kept: frozenset[e.Source] = frozenset()
) -> list[TiledMatmul]:
    streamed = _streamed(matmul, nest, chip, kept)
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


def product_of(matmul: Matmul, nest: Nest, chip: Chip) -> Product:
    product = _prepared(matmul, nest, chip)
    if product.atom.warp.is_fma:
        return multiply_adds.prepared(product)
    if tf32.is_needed(product):
        return tf32.prepared(product)
    left, right = (isinstance(x.parts[0].value, e.Element) for x in product.operands[0])
    # Only the first operand can come from registers, so it should be the one that is computed.
    if left and not right and isinstance(product.atom, WgmmaAtom):
        return _prepared(matmul.transposed, nest, chip)
    return product


def _atom(matmul: Matmul, nest: Nest, chip: Chip) -> Atom:
    lefts, rights = [d.left for d in matmul.dots], [d.right for d in matmul.dots]
    total = max((each.dtype for each in long_sums(nest)), key=lambda dtype: dtype.bits)
    return choose_atom(lefts, rights, total, greatest(matmul.depth.size), chip)


def _operand(value: e.Expr, outer: Axis, depth: Axis, dtype: DType) -> Operand:
    return repacked(Operand(as_operand(value, dtype), outer, depth), dtype)


def _prepared(matmul: Matmul, nest: Nest, chip: Chip) -> Product:
    atom, depth = _atom(matmul, nest, chip), matmul.depth
    a, b = atom.warp.operands
    operands = (
        (_operand(dot.left, matmul.row, depth, a), _operand(dot.right, matmul.column, depth, b))
        for dot in matmul.dots
    )
    return Product(matmul, atom, tuple(operands), chip)


def _streamed(matmul: Matmul, nest: Nest, chip: Chip, kept: frozenset[e.Source]) -> Product | None:
    """The product with a large matrix as its rows, if that is narrow or has few vectors."""
    for side in (matmul, matmul.transposed):
        rows, columns, depth = (likely(axis.size) for axis in (side.row, side.column, side.depth))
        is_few = columns <= (_MOST_SLOTS if side.is_needed else _FEW_COLUMNS) < rows
        is_computed = not isinstance(side.dots[0].left, e.Element)
        count = len(side.dots) * (likely(side.batch.size) if side.is_needed else 1)
        if count * rows * depth < LARGE_MATRIX or not (is_few or is_computed):
            continue
        atom = _atom(side, nest, chip)
        if atom.warp.is_fma or atom.warp.operand.bits != 16 or depth > _LONGEST_SUM * 8:
            continue
        product = replace(_prepared(side, nest, chip), is_streamed=True)
        if narrow := narrow_operands(side, atom.warp, chip, kept):
            rights = (right for _, right in product.operands)
            return replace(product, operands=tuple(zip(narrow, rights, strict=True)))
        # Tall activations beside a few columns of weights are an ordinary product.
        is_weights = is_constant(side.dots[0].left) or not is_constant(side.dots[0].right)
        if is_few and is_weights and not is_computed and (depth >= _LEAST_DEPTH or side.is_needed):
            return product
    return None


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
    longest = _LONGEST_SUM * (1 if warp.operand.bits >= 32 else 8)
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


def clocks(config: TiledMatmul) -> float:
    return estimate(config).clocks(likely(config.tiles), likely(config.steps))


def estimate(config: TiledMatmul) -> MatmulEstimate | StreamedEstimate:
    if config.product.is_streamed:
        return streamed_estimate(config)
    if config.product.atom.warp.is_fma:
        return multiply_adds.estimate(config)
    product, shape, chip = config.product, config.shape, config.product.chip
    warp, area = product.atom.warp, shape.rows * shape.columns * len(product.operands)
    rows_deep = config.depth * warp.operand.bytes // lang.Staging.ROW_BYTES
    if isinstance(product.atom, WgmmaAtom):
        arithmetic = rows_deep * max(area / 32, shape.rows * (64 + shape.columns) / 64)
    else:
        fragments = shape.rows * shape.warps[1] + shape.columns * shape.warps[0]
        arithmetic = max(area / 20, fragments)
    stagings = config.stagings.values()
    for staging in stagings:
        if not staging.is_direct:
            slow = not staging.leaves
            arithmetic += staging.shape.outer * config.depth / (6 if slow else 16)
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
