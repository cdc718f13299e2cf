"""Prepares a matmul for tiles: its atom, which side is which, and the operands as they travel."""

from __future__ import annotations

from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, likely
from fusewright.core.index import Axis
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.matmul import LARGE_MATRIX, Matmul, long_sums
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import WgmmaAtom
from fusewright.schedule.activations import contracted
from fusewright.schedule.gpu import multiply_adds, tf32
from fusewright.schedule.gpu.atoms import Atom, as_operand, choose_atom
from fusewright.schedule.gpu.interleaving import interleaved
from fusewright.schedule.gpu.narrow import narrow_operands
from fusewright.schedule.gpu.operands import Operand, repacked
from fusewright.schedule.gpu.quantized.products import quantized_product, weights_first
from fusewright.schedule.gpu.rows import in_whole_rows, travels_by_tma
from fusewright.schedule.gpu.tiling import Product
from fusewright.target.chip import Chip

_FEW_COLUMNS, _MOST_SLOTS = 64, 256  # of any product, and of a tile of a grouped one
_LEAST_DEPTH = 512  # of dense weights that stream
LONGEST_SUM = 1 << 15  # of float32 terms


def product_of(matmul: Matmul, nest: Nest, chip: Chip, kept: frozenset[e.Source]) -> Product:
    product = _prepared(matmul, nest, chip)
    if product.atom.warp.is_fma:
        return multiply_adds.prepared(product)
    cuts = (replace(_prepared(x, nest, chip), row_bytes=row) for x, row in in_whole_rows(product))
    product = next(filter(travels_by_tma, cuts), product)
    matmul = product.matmul
    if tf32.is_needed(product):
        return tf32.prepared(product)
    left, right = (isinstance(x.parts[0].value, e.Element) for x in product.operands[0])
    # Only the first operand can come from registers, so it should be the one that is computed.
    if left and not right and isinstance(product.atom, WgmmaAtom):
        product = _prepared(matmul.transposed, nest, chip)
    weights = e.tensors(*(right.value for _, right in product.operands))
    return interleaved(product) if kept.isdisjoint(weights) else product


def _atom(matmul: Matmul, nest: Nest, chip: Chip) -> Atom:
    lefts, rights = [d.left for d in matmul.dots], [d.right for d in matmul.dots]
    return choose_atom(lefts, rights, _total(nest), greatest(matmul.depth.size), chip)


def _total(nest: Nest) -> DType:
    return max((each.dtype for each in long_sums(nest) or nest.loops), key=lambda x: x.bits)


def _is_large(side: Matmul) -> bool:
    count = len(side.dots) * (likely(side.batch.size) if side.is_needed else 1)
    return count * likely(side.row.size * side.depth.size) >= LARGE_MATRIX


def _has_few_columns(side: Matmul) -> bool:
    most = _MOST_SLOTS if side.is_needed else _FEW_COLUMNS
    return likely(side.column.size) <= most < likely(side.row.size)


def _of_codes(matmul: Matmul, nest: Nest, chip: Chip, kept: frozenset[e.Source]) -> Product | None:
    """Plain bytes with many vectors are an ordinary product."""
    if not (found := weights_first(matmul)) or matmul.depth.size > LONGEST_SUM * 2:
        return None
    side, pairs = found
    is_plain = all(
        not (x.scales or x.gains or x.floats is DType.F4E2M1) for xs in pairs for x in xs
    )
    is_few = _has_few_columns(side) and (side.depth.size >= _LEAST_DEPTH or side.is_needed)
    if is_plain and not (_is_large(side) and (is_few or pairs[0][0].is_nibbles)):
        return None
    return quantized_product(side, pairs, _total(nest), chip, kept)


def _operand(value: e.Expr, outer: Axis, depth: Axis, dtype: DType) -> Operand:
    return repacked(Operand(as_operand(value, dtype), outer, depth), dtype)


def _prepared(matmul: Matmul, nest: Nest, chip: Chip) -> Product:
    atom, depth = _atom(matmul, nest, chip), matmul.depth
    a, b = atom.warp.operands
    if a.bits == 8:  # the product is over so soon that each of the epilogue's instructions shows
        matmul = replace(matmul, value=contracted(matmul.value))
    operands = (
        (_operand(dot.left, matmul.row, depth, a), _operand(dot.right, matmul.column, depth, b))
        for dot in matmul.dots
    )
    return Product(matmul, atom, tuple(operands), chip)


def streamed_product(
    matmul: Matmul, nest: Nest, chip: Chip, kept: frozenset[e.Source]
) -> Product | None:
    """The product with a large matrix as its rows, if that is narrow or has few vectors."""
    if product := _of_codes(matmul, nest, chip, kept):
        return product
    for side in (matmul, matmul.transposed):
        depth, is_few = likely(side.depth.size), _has_few_columns(side)
        is_computed = not isinstance(side.dots[0].left, e.Element)
        if not (_is_large(side) and (is_few or is_computed)):
            continue
        atom = _atom(side, nest, chip)
        if atom.warp.is_fma or atom.warp.operand.bits != 16 or depth > LONGEST_SUM * 8:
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
