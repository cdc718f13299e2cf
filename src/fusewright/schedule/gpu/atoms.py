"""Chooses the matrix instruction for a dot: the narrowest that loses nothing."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.ranges import integer_range
from fusewright.kernel.atom import MmaAtom, ScaledAtom, WgmmaAtom, fma_atom
from fusewright.target.chip import Chip

Atom = MmaAtom | WgmmaAtom

_SIXTEEN_BITS = (DType.F16, DType.BF16)
_E4M3 = (DType.F8E4M3, DType.F8E4M3FNUZ)
_DEEPEST_INTEGER_SUM = 1 << 15  # of products of bytes, that an int32 is sure to hold
_LEAST_TF32_DEPTH = 16  # a shorter sum gains little, and may transform coordinates


def choose_atom(
    lefts: Sequence[e.Expr], rights: Sequence[e.Expr], total: DType, depth: int, chip: Chip
) -> Atom:
    """Falls back on multiply-adds, so float32 stays exact, unless the chip was given TF32."""
    exact = [(n, _exact_types(value)) for n, side in enumerate((lefts, rights)) for value in side]

    def suits(atom: Atom) -> bool:
        holds = all(atom.warp.operands[side] in types for side, types in exact)
        return holds and can_sum(atom.warp, total, depth)

    def cost(atom: Atom) -> tuple[int, int]:
        """Its conversions, and then its width."""
        operands = atom.warp.operands
        return sum(operands[side] is not types[0] for side, types in exact), operands[0].bits

    atoms: list[Atom] = [*chip.group_atoms, *chip.atoms]
    found = [atom for atom in atoms if suits(atom) and not atom.warp.is_tf32]
    best = min(found, key=cost, default=None) or fma_atom(total.wide, chip.lanes)
    if best.warp.operand is DType.F32 and depth >= _LEAST_TF32_DEPTH:
        return next((atom for atom in atoms if atom.warp.is_tf32 and suits(atom)), best)
    return best


def can_sum(atom: MmaAtom, total: DType, depth: int) -> bool:
    if atom.accumulator.is_float:
        return total.wide is atom.accumulator
    return total is atom.accumulator or depth <= _DEEPEST_INTEGER_SUM


def float32_atom(depth: int, chip: Chip) -> MmaAtom:
    """For single warps, which can read their operands along either axis."""
    atoms = (atom for atom in chip.atoms if atom.is_tf32 and depth >= _LEAST_TF32_DEPTH)
    return next(atoms, fma_atom(DType.F32, chip.lanes))


def transposes(atom: Atom | ScaledAtom, chip: Chip) -> bool:
    """Whether it is well fed from a tile whose lines run across K."""
    if isinstance(atom, WgmmaAtom):
        return atom.transposes
    if isinstance(atom, ScaledAtom):
        return False
    if atom.is_fma:
        return atom not in chip.atoms  # which are packed dot products along K
    if chip.transposing_loads:
        return atom.operand.bits <= 16
    return chip.matrix_loads and (atom.operand.bits == 16 or atom.is_tf32)


def as_operand(value: e.Expr, dtype: DType) -> e.Expr:
    narrow = narrowed(value)
    return narrow if narrow.dtype is dtype else e.cast(value, dtype)


def narrowed(value: e.Expr) -> e.Expr:
    """The value under casts that widen it."""
    while isinstance(value, e.Apply) and value.op is Op.CAST:
        source, wider = value.operands[0].dtype, value.dtype
        holds = wider.is_float or (source.is_integer and (wider.is_signed or not source.is_signed))
        if source.bits != 8 or wider.bits == 8 or source is DType.BOOL or not holds:
            break
        value = value.operands[0]
    return value


def _exact_types(value: e.Expr) -> list[DType]:
    """The types that hold an operand as the model defines it, its own first."""
    own = narrowed(value).dtype
    if own.is_float and own.bits == 8:
        return [own, *_SIXTEEN_BITS]
    if not (found := integer_range(value)):
        return [own]
    low, high = found
    integers = (d for d in (DType.I8, DType.U8) if d.limits[0] <= low and high <= d.limits[1])
    floats = (*_E4M3, *_SIXTEEN_BITS)
    return [own, *integers, *(d for d in floats if max(-low, high) <= 2 << d.mantissa_bits)]
