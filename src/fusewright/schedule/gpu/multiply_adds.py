"""The tiles of a matmul that has no matrix instruction, and what they cost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fusewright import language as lang
from fusewright.kernel.atom import fma_atom
from fusewright.schedule.gpu.estimates import MatmulEstimate
from fusewright.schedule.gpu.matmul import Product, Shape, TiledMatmul
from fusewright.schedule.gpu.operands import Operand
from fusewright.target.chip import Chip

_MOST_ACCUMULATORS, _OTHER_REGISTERS = 64, 112
_SMALL_TILE = 128 * 64
_WIDTHS = (32, 48, 64, 96, 128, 160, 192, 256)
_LAYOUTS = ((2, 1, 1), (2, 2, 1), (2, 2, 2), (4, 1, 2), (4, 2, 2), (2, 2, 4), (2, 4, 4))
_COPY_CLOCKS, _STALLED_WARPS = 0.45, 0.45  # fitted to float32 products and convolutions on Hopper


def prepared(product: Product) -> Product:
    """With its operands as multiply-adds want them."""
    warp, chip = product.atom.warp, product.chip
    left, right = (_is_transposed(each, chip) for each in product.operands[0])
    return replace(product, atom=fma_atom(warp.operand, chip.lanes, None, (left, right)))


def _is_transposed(operand: Operand, chip: Chip) -> bool:
    line = lang.Staging.ROW_BYTES // operand.dtype.bytes
    return lang.Staging(operand, (line, line), chip).shape.transposed


def tiles(product: Product) -> Iterator[tuple[Shape, int]]:
    """Each with the depth of a step."""
    warp, matmul = product.atom.warp, product.matmul
    most = _MOST_ACCUMULATORS * 4 // warp.accumulator.bytes
    for down, across, bands in _LAYOUTS:
        for columns in _WIDTHS:
            shape = Shape(down * bands * warp.m, columns, (down, across))
            fits = columns % (across * warp.n) == 0 and _accumulators(product, shape) <= most
            small = shape.rows <= 64 or shape.rows < 2 * matmul.row.size
            if fits and small and (columns == _WIDTHS[0] or columns < 2 * matmul.column.size):
                yield shape, lang.Staging.ROW_BYTES // warp.operand.bytes


def registers(config: TiledMatmul) -> int:
    """That a thread needs."""
    product = config.product
    words = _accumulators(product, config.shape) * product.atom.warp.accumulator.bytes // 4
    return words + _OTHER_REGISTERS


def estimate(config: TiledMatmul) -> MatmulEstimate:
    product, shape, stagings = config.product, config.shape, config.stagings.values()
    area = shape.rows * shape.columns * len(product.operands)
    arithmetic = area * config.depth / 128 * (1 + 24 / _accumulators(product, shape))
    arithmetic += _COPY_CLOCKS * sum(map(_thread_copies, stagings))
    for staging in stagings:
        if not staging.is_direct:
            arithmetic += staging.shape.outer * config.depth / (16 if staging.leaves else 6)
    warps = config.threads * config.resident_blocks / 128  # for each of an SM's four schedulers
    arithmetic *= (math.ceil(warps) + _STALLED_WARPS) / warps
    sums = area * product.atom.warp.accumulator.bytes
    return MatmulEstimate(
        *(product.chip.processors, config.resident_blocks, config.stages, config.threads),
        arithmetic=arithmetic,
        moved=sum(staging.stage_bytes or staging.shape.bytes for staging in stagings),
        bandwidth=48 if area >= _SMALL_TILE else 36,
        epilogue=area * (1 + product.epilogue_nodes / 8) / 16,
        meeting=3600 + sums * (1 + config.splits) / 48 if config.splits > 1 else 0,
        has_whole_waves=True,
    )


def _accumulators(product: Product, shape: Shape) -> int:
    threads = math.prod(shape.warps) * product.chip.lanes
    return shape.rows * shape.columns * len(product.operands) // threads


def _thread_copies(staging: lang.Staging) -> int:
    """Those of a step, whose addresses take the instructions that multiply-adds could have."""
    leaves = (leaf for leaf in staging.leaves if leaf.atom is lang.CopyAtom.ASYNC)
    return sum(leaf.shape.outer * leaf.shape.depth // leaf.width for leaf in leaves)
