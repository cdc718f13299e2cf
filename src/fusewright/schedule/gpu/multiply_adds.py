"""The tiles of a matmul that has no matrix instruction, and what they cost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.fusion.matmul import Matmul
from fusewright.kernel.atom import fma_atom
from fusewright.schedule.gpu.atoms import as_operand
from fusewright.schedule.gpu.estimates import MatmulEstimate
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.operands import Operand, repacked
from fusewright.schedule.gpu.tiling import Product, Shape
from fusewright.target.chip import Chip, Family

_Pairs = list[tuple[Operand, Operand]]

_MOST_SUMS, _OTHER_REGISTERS = 64, 96  # of a thread
_MOST_KEPT = 112  # registers of sums and of tiles on their way
_SMALL_TILE = 128 * 64
_WIDTHS = (32, 48, 64, 96, 128, 160, 192, 256)
# The warps down and across a tile, and the rows of each lane.
_LAYOUTS = (
    *((2, 1, 2), (2, 2, 2), (2, 2, 4), (2, 2, 6), (2, 2, 8)),
    *((4, 1, 4), (4, 1, 8), (4, 2, 4), (2, 4, 8)),
)
# Fitted to float32 products and convolutions on an H100.
_MULTIPLY_CLOCKS, _LOAD_CLOCKS, _COPY_CLOCKS = 0.95, 2.2, 0.45
_UNROLLED = 0.96  # times as long for few sums, whose step has no loop
_ALONE = 1.12  # times as long for a warp that has no other to fill its stalls


def prepared(product: Product) -> Product:
    """With B's lines across K, where that is to be had for nothing.

    NVIDIA's registers lie in two banks, and each gives one operand a clock. A sum meets every
    element of a vector along K, half of them in its own bank, but only one of a vector across K.
    """
    chip, pairs = product.chip, [(a.parts[0], b) for a, b in product.operands]
    if product.atom in chip.atoms:  # packed dot products want both operands along K
        return product
    sides = [(product.matmul, pairs), (product.matmul.transposed, [(b, a) for a, b in pairs])]
    if _is_measured(product) and not any(_is_transposed(each, chip) for each in pairs[0]):
        sides = [(matmul, _with_b_across(matmul, own)) for matmul, own in sides]
    matmul, pairs = next((x for x in sides if _is_transposed(x[1][0][1], chip)), sides[0])
    left, right = (_is_transposed(each, chip) for each in pairs[0])
    atom = fma_atom(product.atom.warp.operand, chip.lanes, None, (left, right))
    return replace(product, matmul=matmul, atom=atom, operands=tuple(pairs))


def _is_measured(product: Product) -> bool:
    """Whether it is float32 on NVIDIA, where the larger tiles have been measured."""
    return product.chip.family is Family.NVIDIA and product.atom.warp.operand is DType.F32


def _with_b_across(matmul: Matmul, pairs: _Pairs) -> _Pairs:
    """A constant that would be repacked along K stays as it is, or is repacked across it."""
    found = []
    for dot, (a, b) in zip(matmul.dots, pairs, strict=True):
        if (value := as_operand(dot.right, b.dtype)) is not b.value:
            turned = repacked(Operand(value, matmul.depth, matmul.column), b.dtype)
            b = Operand(turned.value, turned.depth, turned.outer) if turned.plain else b
        found.append((a, b))
    return found


def _is_transposed(operand: Operand, chip: Chip) -> bool:
    line = lang.Staging.ROW_BYTES // operand.dtype.bytes
    return lang.Staging(operand, (line, line), chip).shape.transposed


def tiles(product: Product) -> Iterator[tuple[Shape, int]]:
    """Each with the depth of a step."""
    warp, matmul, chip = product.atom.warp, product.matmul, product.chip
    most = _MOST_SUMS * 4 // warp.accumulator.bytes
    most *= 2 if _is_measured(product) else 1
    for down, across, own in _LAYOUTS:
        for columns in _WIDTHS:
            shape = Shape(down * own * chip.lanes // 4, columns, (down, across))
            is_whole = not (shape.rows % (down * warp.m) or columns % (across * warp.n))
            fits = is_whole and _sums(product, shape) <= most and _has_room_to_copy(product, shape)
            small = shape.rows <= max(64, 2 * warp.m) or shape.rows < 2 * matmul.row.size
            if fits and small and (columns == _WIDTHS[0] or columns < 2 * matmul.column.size):
                yield shape, lang.Staging.ROW_BYTES // warp.operand.bytes


def _has_room_to_copy(product: Product, shape: Shape) -> bool:
    """Beside packed dot products, each thread holds its share of the next step's tiles."""
    lines = shape.rows + shape.columns * len(product.operands)
    held = lines * lang.Staging.ROW_BYTES // 4 // (math.prod(shape.warps) * product.chip.lanes)
    return product.atom not in product.chip.atoms or _sums(product, shape) + held <= _MOST_KEPT


def registers(config: TiledMatmul) -> int:
    """That a thread needs."""
    product = config.product
    words = _sums(product, config.shape) * product.atom.warp.accumulator.bytes // 4
    return words + _OTHER_REGISTERS


def estimate(config: TiledMatmul) -> MatmulEstimate:
    product, shape, stagings = config.product, config.shape, config.stagings.values()
    area = shape.rows * shape.columns * len(product.operands)
    # A lane loads a value for each of its rows and each of its columns.
    loads = (
        shape.warps[0] * product.chip.lanes / 4 / shape.rows + shape.warps[1] * 4 / shape.columns
    )
    packed = 4 // product.atom.warp.operand.bytes if product.atom in product.chip.atoms else 1
    arithmetic = area * config.depth / packed / 128 * (_MULTIPLY_CLOCKS + _LOAD_CLOCKS * loads)
    arithmetic *= _UNROLLED if _sums(product, shape) <= _MOST_SUMS else 1
    arithmetic += _COPY_CLOCKS * sum(map(_thread_copies, stagings))
    for staging in stagings:
        if not staging.is_direct:
            arithmetic += staging.shape.outer * config.depth / (16 if staging.leaves else 6)
    warps = config.threads * config.resident_blocks / 128  # for each of an SM's four schedulers
    arithmetic *= math.ceil(warps) / warps * (_ALONE if warps <= 1 else 1)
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


def _sums(product: Product, shape: Shape) -> int:
    """Of a thread."""
    threads = math.prod(shape.warps) * product.chip.lanes
    return shape.rows * shape.columns * len(product.operands) // threads


def _thread_copies(staging: lang.Staging) -> int:
    """Those of a step, whose addresses take the instructions that multiply-adds could have."""
    leaves = (leaf for leaf in staging.leaves if leaf.atom is lang.CopyAtom.ASYNC)
    return sum(leaf.shape.outer * leaf.shape.depth // leaf.width for leaf in leaves)
