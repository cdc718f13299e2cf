"""Prepares a product of codes for 8-bit or scaled instructions, with the weights as its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.held import held_in
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.nest import Nest
from fusewright.fusion.normal import uncast
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import position_of
from fusewright.fusion.sums import product
from fusewright.kernel.atom import SCALE_BLOCK, Format, MmaAtom, WgmmaAtom
from fusewright.schedule.frame import Packed
from fusewright.schedule.gpu.atoms import as_operand, can_sum, narrowed
from fusewright.schedule.gpu.matvec.forms import Form, e2m1_in, plain_codes
from fusewright.schedule.gpu.matvec.packing import enumerated
from fusewright.schedule.gpu.matvec.tiling import GROUP
from fusewright.schedule.gpu.narrow import Lines, packed_operands
from fusewright.schedule.gpu.operands import Operand
from fusewright.schedule.gpu.quantized.factors import CodedFactor, coded_factor, exponent_of, times
from fusewright.schedule.gpu.quantized.scales import Scaling, in_lines, scale_lines
from fusewright.schedule.gpu.quantized.widening import ByteOperand
from fusewright.schedule.gpu.tiling import Product
from fusewright.target.chip import Chip

_FORMATS = {DType.F4E2M1: Format.E2M1, DType.F8E4M3: Format.E4M3, DType.F8E5M2: Format.E5M2}

Sides = Sequence[tuple[CodedFactor, CodedFactor]]  # of each dot


class _Typed(NamedTuple):
    """A factor's codes are `(value - zero) * gain`."""

    value: e.Expr
    gain: float = 1
    zero: e.Expr | None = None


_Pair = tuple[_Typed, _Typed]


@dataclass(unsafe_hash=True)
class _Nibbles(Operand):
    """E2M1 codes, two in a byte."""

    def scaled(self, outer: Any, depth: Any) -> tuple[Any, Any]:
        return outer, depth // 2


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
    if total.wide is DType.F32 and (found := _block_scaled(matmul, sides, chip)):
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
    lefts = _packed(matmul, sides, atom.warp, chip, kept)
    operands, tables, typed = [], [], []
    for dot, ((left, right), (a, b)) in enumerate(zip(sides, options[atom], strict=True)):
        down, across = (
            tuple(scale_lines(each, outer, matmul.depth) for each in factor.scales)
            for factor, outer in ((left, matmul.row), (right, matmul.column))
        )
        weights = (
            replace(lefts[dot], scales=()) if lefts else in_lines(a.value, matmul.row, matmul.depth)
        )
        operands.append((weights, in_lines(b.value, matmul.column, matmul.depth)))
        tables.append((lefts[dot].scales if lefts else down, across))
        typed.append((a._replace(gain=lefts[dot].gain) if lefts else a, b))
    scaling = Scaling(group, tuple(tables)) if is_scaled else None
    matmul = _with_gains(matmul, sides, typed)
    return Product(matmul, atom, tuple(operands), chip, is_streamed=True, scaling=scaling)


def _atoms(chip: Chip, group: int, total: DType) -> list[MmaAtom | WgmmaAtom]:
    """Float16 is the last resort of a model whose own types have no instruction."""

    def suits(atom: MmaAtom) -> bool:
        if atom.operand.bits == 8:
            return atom.k <= (2 * group if group >= GROUP else group)
        return total is DType.F32 and atom.operand is DType.F16 and atom.k <= group

    atoms: list[MmaAtom | WgmmaAtom] = [*chip.group_atoms, *chip.atoms]
    return [each for each in atoms if suits(each.warp) and not each.warp.is_fma]


def _all_typed(sides: Sides, atom: MmaAtom, depth: Axis, total: DType) -> list[_Pair] | None:
    found = []
    for left, right in sides:
        a, b = map(_typed, (left, right), atom.operands)
        if not b and total.is_float:
            b = _uncentred(right, left, atom.operands[1], depth)
        if not (a and b):
            return None
        found.append((a, b))
    return found


def _typed(factor: CodedFactor, dtype: DType) -> _Typed | None:
    if not factor.fits(dtype):
        return None
    if factor.floats is DType.F4E2M1 and dtype.is_integer:
        return _Typed(e.cast(times(factor.centred, 2), dtype), 0.5)
    return _Typed(as_operand(factor.centred, dtype))


def _uncentred(factor: CodedFactor, other: CodedFactor, dtype: DType, depth: Axis) -> _Typed | None:
    """Raw bytes, if their zero point can multiply sums of the other side that are made at load."""
    if factor.floats or factor.scales or not dtype.is_integer:
        return None
    code, zero = factor.centred, e.const(0, DType.F32)
    if isinstance(centred := uncast(code), e.Apply) and centred.op is Op.SUB:
        code, zero = centred.operands[0], e.cast(centred.operands[1], DType.F32)
    code, are_known = narrowed(code), all(map(is_constant, (other.centred, *other.scales)))
    if code.dtype not in (DType.I8, DType.U8) or depth in zero.free or not are_known:
        return None
    if code.dtype is dtype:
        return _Typed(code, 1, zero)
    turned = e.apply(Op.XOR, e.cast(code, DType.U8), e.const(0x80, DType.U8))
    shift = e.const(dtype.limits[0] - code.dtype.limits[0], DType.F32)
    return _Typed(e.cast(turned, dtype), 1, e.apply(Op.ADD, zero, shift))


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
    return [ByteOperand(**vars(each) | {"dtype": atom.operand}) for each in found]


def _block_scaled(matmul: Matmul, sides: Sides, chip: Chip) -> Product | None:
    """If each side is small floats, whose scales are powers of two. Plain fp8 has ones."""
    formats = {tuple(_FORMATS.get(each.floats or DType.I8) for each in pair) for pair in sides}
    atom = next((each for each in chip.scaled_atoms if formats == {each.formats}), None)
    factors, depth = [each for pair in sides for each in pair], matmul.depth
    powers = {x: exponent_of(x) for each in factors for x in each.scales}
    if not (atom and all(powers.values())) or any(each.scales[1:] for each in factors):
        return None
    if depth.size % 2 or any(each.group < SCALE_BLOCK for each in factors):
        return None
    if not (powers or Format.E2M1 in atom.formats):
        return None

    def codes(factor: CodedFactor, outer: Axis) -> Operand:
        if not (found := e2m1_in(factor.centred, depth)):
            return in_lines(factor.centred, outer, depth)
        lines = in_lines(_two_in_a_byte(found[0], depth), outer, depth, 2)
        return _Nibbles(lines.value, outer, lines.depth)

    def scales(factor: CodedFactor, outer: Axis) -> list[Lines]:
        exponents = (powers[each] for each in factor.scales)
        return [scale_lines(each, outer, depth, SCALE_BLOCK) for each in exponents if each]

    row, column = matmul.row, matmul.column
    operands = tuple((codes(left, row), codes(right, column)) for left, right in sides)
    tables = tuple((scales(left, row), scales(right, column)) for left, right in sides)
    typed = [(_Typed(left.centred), _Typed(right.centred)) for left, right in sides]
    matmul, scaling = _with_gains(matmul, sides, typed), Scaling(SCALE_BLOCK, tables)
    return Product(matmul, atom, operands, chip, is_streamed=True, scaling=scaling)


def _two_in_a_byte(code: e.Expr, depth: Axis) -> e.Expr:
    """At each even column."""
    if load := plain_codes(Form(code, 4, 0, None, ()), depth):
        return load
    following = e.substitute(code, {depth: depth.index // 2 * 2 + 1})
    return e.apply(Op.OR, code, e.apply(Op.SHL, following, e.const(4, DType.U8)))


def _with_gains(matmul: Matmul, sides: Sides, typed: Sequence[_Pair]) -> Matmul:
    """Whatever does not vary along the sums joins the epilogue."""
    replaced: dict[e.Expr, e.Expr] = {}
    for load, dot in held_in(matmul.value).items():
        (left, right), (a, b) = sides[dot], typed[dot]
        if load.dtype.is_integer:
            replaced[load] = e.apply(Op.DIV, load, e.const(round(1 / a.gain), load.dtype))
            continue
        total = times(load, a.gain * b.gain)
        if b.zero:
            total = e.apply(Op.SUB, total, e.apply(Op.MUL, b.zero, _row_sums(left, matmul.depth)))
        total = e.apply(Op.MUL, total, product([*left.gains, *right.gains], DType.F32))
        if total is not e.cast(load, DType.F32):
            assert isinstance(total, e.Apply)
            replaced[load] = e.Apply(load.dtype, total.op, total.operands)  # which rounds nothing
    return replace(matmul, value=rewrite(matmul.value, replaced=replaced))


def _row_sums(weights: CodedFactor, depth: Axis) -> e.Expr:
    terms, chosen = enumerated(product([weights.centred, *weights.scales], DType.F32))
    sums = e.reduce(Op.ADD, depth, terms, 0)
    axes = sorted(sums.free, key=str)
    return e.load(Packed(Nest.over(axes, sums)), position_of(axes).substitute(chosen))
