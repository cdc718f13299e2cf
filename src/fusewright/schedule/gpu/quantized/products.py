"""Prepares a product of codes for 8-bit or scaled instructions, with the weights as its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.held import held_in
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.normal import uncast
from fusewright.kernel.atom import MmaAtom, WgmmaAtom
from fusewright.schedule.gpu.atoms import as_operand, can_sum, narrowed
from fusewright.schedule.gpu.matvec.tiling import GROUP
from fusewright.schedule.gpu.narrow import Lines, packed_operands
from fusewright.schedule.gpu.operands import Operand
from fusewright.schedule.gpu.quantized.block_scaled import block_scaled
from fusewright.schedule.gpu.quantized.factors import CodedFactor, coded_factor, times
from fusewright.schedule.gpu.quantized.gains import Sides, TypedCodes, TypedPair, with_gains
from fusewright.schedule.gpu.quantized.scales import Scaling, in_lines, scale_lines
from fusewright.schedule.gpu.quantized.widening import ByteOperand
from fusewright.schedule.gpu.tiling import Product
from fusewright.target.chip import Chip


def weights_first(matmul: Matmul) -> tuple[Matmul, Sides] | None:
    """The product with its weights as rows, if all its operands are codes."""
    pairs = [[coded_factor(x, matmul.depth) for x in (d.left, d.right)] for d in matmul.dots]
    sides = [(left, right) for left, right in pairs if left and right]
    if len(sides) < len(pairs):
        return None

    def claim(factor: CodedFactor, outer: Axis) -> tuple[int, ...]:
        is_whole = all(outer not in each.free for each in e.lookups(factor.centred))
        return is_constant(factor.centred), is_whole, factor.is_nibbles, likely(outer.size)

    if claim(sides[0][0], matmul.row) >= claim(sides[0][1], matmul.column):
        return matmul, sides
    return matmul.transposed, [(right, left) for left, right in sides]


def quantized_product(
    matmul: Matmul, sides: Sides, total: DType, chip: Chip, kept: frozenset[e.Source]
) -> Product | None:
    """None if the chip has no instruction for these codes, and 16 bits hold their products."""
    if {load.dtype.wide for load in held_in(matmul.value)} not in ({DType.F32}, {DType.I32}):
        return None
    if total.is_float and (found := block_scaled(matmul, sides, chip)):
        return found
    group = min(each.group for pair in sides for each in pair)
    is_scaled = any(each.scales for pair in sides for each in pair)
    depth = group if is_scaled else matmul.depth.size
    atoms = (each for each in _atoms(chip, group, total) if can_sum(each.warp, total, depth))
    options = {x: typed for x in atoms if (typed := _all_typed(sides, x.warp, matmul.depth, total))}

    def cost(atom: MmaAtom | WgmmaAtom) -> tuple[int, ...]:
        """Activations are best as they lie, and an integer sum must be converted."""
        warp, (_, right) = atom.warp, options[atom][0]
        is_computed, is_too_deep = not isinstance(right.value, e.Element), warp.k > group
        return warp.operand.bits, is_computed, warp.operand.is_integer, warp.m, is_too_deep, -warp.k

    if not options:
        return None
    atom = min(options, key=cost)
    product = _prepared(matmul, sides, options[atom], atom, chip, kept)
    return product if is_scaled else replace(product, scaling=None)


def _prepared(
    matmul: Matmul,
    sides: Sides,
    typed: Sequence[TypedPair],
    atom: MmaAtom | WgmmaAtom,
    chip: Chip,
    kept: frozenset[e.Source],
) -> Product:
    row, column, depth = matmul.row, matmul.column, matmul.depth

    def tables(factor: CodedFactor, outer: Axis) -> list[Lines]:
        """A thread has few rows and many columns, and would decode each column's scale."""
        return [scale_lines(each, outer, depth, decoded=outer is column) for each in factor.scales]

    lefts: Sequence[Operand | ByteOperand]
    downs: Sequence[Sequence[Lines]]
    if packed := _packed(matmul, sides, atom.warp, chip, kept):
        lefts, downs = [replace(x, scales=()) for x in packed], [x.scales for x in packed]
        typed = [(a._replace(gain=x.gain), b) for x, (a, b) in zip(packed, typed, strict=True)]
    else:
        lefts = [in_lines(a.value, row, depth) for a, _ in typed]
        downs = [tables(left, row) for left, _ in sides]
    operands = tuple((lefts[n], in_lines(b.value, column, depth)) for n, (_, b) in enumerate(typed))
    both = tuple(zip(downs, (tables(right, column) for _, right in sides), strict=True))
    scaling = Scaling(min(each.group for pair in sides for each in pair), both)
    matmul = with_gains(matmul, sides, typed)
    return Product(matmul, atom, operands, chip, is_streamed=True, scaling=scaling)


def _atoms(chip: Chip, group: int, total: DType) -> list[MmaAtom | WgmmaAtom]:
    """Float16 is the last resort of a model whose own types have no instruction."""

    def suits(atom: MmaAtom) -> bool:
        if atom.operand.bits == 8:
            return atom.k <= (2 * group if group >= GROUP else group)
        return total is DType.F32 and atom.operand is DType.F16 and atom.k <= group

    atoms: list[MmaAtom | WgmmaAtom] = [*chip.group_atoms, *chip.atoms]
    return [each for each in atoms if suits(each.warp) and not each.warp.is_fma]


def _all_typed(sides: Sides, atom: MmaAtom, depth: Axis, total: DType) -> list[TypedPair] | None:
    found = []
    for left, right in sides:
        a, b = map(_typed, (left, right), atom.operands)
        if not b and total.is_float:
            b = _uncentred(right, left, atom.operands[1], depth)
        if not (a and b):
            return None
        found.append((a, b))
    return found


def _typed(factor: CodedFactor, dtype: DType) -> TypedCodes | None:
    if not factor.fits(dtype):
        return None
    if factor.floats is DType.F4E2M1 and dtype.is_integer:
        return TypedCodes(e.cast(times(factor.centred, 2), dtype), 0.5)
    return TypedCodes(as_operand(factor.centred, dtype))


def _uncentred(
    factor: CodedFactor, other: CodedFactor, dtype: DType, depth: Axis
) -> TypedCodes | None:
    """Raw bytes, if their zero point can multiply sums of the other side that are made at load."""
    if factor.floats or factor.scales or not dtype.is_integer:
        return None
    code, zero = factor.centred, None
    if isinstance(centred := uncast(code), e.Apply) and centred.op is Op.SUB:
        code, zero = centred.operands[0], e.cast(centred.operands[1], DType.F32)
    code, are_known = narrowed(code), all(map(is_constant, (other.centred, *other.scales)))
    if code.dtype not in (DType.I8, DType.U8) or (zero and depth in zero.free) or not are_known:
        return None
    if code.dtype is dtype:
        return TypedCodes(code, 1, zero)
    turned = e.apply(Op.XOR, e.cast(code, DType.U8), e.const(0x80, DType.U8))
    shift = e.const(dtype.limits[0] - code.dtype.limits[0], DType.F32)
    return TypedCodes(e.cast(turned, dtype), 1, e.apply(Op.ADD, zero, shift) if zero else shift)


def _packed(
    matmul: Matmul, sides: Sides, atom: MmaAtom, chip: Chip, kept: frozenset[e.Source]
) -> list[ByteOperand]:
    """Constants in the layout that the matvec reads too, unless other kernels read them."""
    matrices = [(left.centred, *left.scales) for left, _ in sides]
    codes = [left.centred for left, _ in sides]
    if atom.operand.bits != 8 or not kept.isdisjoint(e.tensors(*codes)):
        return []
    found = packed_operands(matrices, matmul, DType.F16, chip, in_bytes=True)
    if not all(each.bits in (4, 8) for each in found):
        return []
    return [replace(ByteOperand(**vars(each)), dtype=atom.operand) for each in found]
