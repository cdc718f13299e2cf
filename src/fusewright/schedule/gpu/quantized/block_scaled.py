"""Prepares a product of small floats for the instructions that apply powers of two themselves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.matmul import Matmul
from fusewright.kernel.atom import SCALE_BLOCK, Format
from fusewright.schedule.gpu.matvec.forms import Form, e2m1_in, plain_codes
from fusewright.schedule.gpu.narrow import Lines
from fusewright.schedule.gpu.operands import Operand
from fusewright.schedule.gpu.quantized.factors import CodedFactor, exponent_of
from fusewright.schedule.gpu.quantized.gains import Sides, TypedCodes, with_gains
from fusewright.schedule.gpu.quantized.scales import Scaling, in_lines, scale_lines
from fusewright.schedule.gpu.tiling import Product
from fusewright.target.chip import Chip

_FORMATS = {DType.F4E2M1: Format.E2M1, DType.F8E4M3: Format.E4M3, DType.F8E5M2: Format.E5M2}


@dataclass(unsafe_hash=True)
class _Nibbles(Operand):
    """E2M1 codes, two in a byte."""

    def scaled(self, outer: Any, depth: Any) -> tuple[Any, Any]:
        return outer, depth // 2


def block_scaled(matmul: Matmul, sides: Sides, chip: Chip) -> Product | None:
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
    typed = [(TypedCodes(left.centred), TypedCodes(right.centred)) for left, right in sides]
    matmul, scaling = with_gains(matmul, sides, typed), Scaling(SCALE_BLOCK, tables)
    return Product(matmul, atom, operands, chip, is_streamed=True, scaling=scaling)


def _two_in_a_byte(code: e.Expr, depth: Axis) -> e.Expr:
    """At each even column."""
    if load := plain_codes(Form(code, 4, 0, None, ()), depth):
        return load
    following = e.substitute(code, {depth: depth.index // 2 * 2 + 1})
    return e.apply(Op.OR, code, e.apply(Op.SHL, following, e.const(4, DType.U8)))
