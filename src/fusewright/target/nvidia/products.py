"""The operands of a warp's matrix instructions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.atom import SCALE_BLOCK, Format, MmaAtom
from fusewright.target.llvm.builder import LlvmValue
from fusewright.target.llvm.vectors import join
from fusewright.target.nvidia import ptx
from fusewright.target.nvidia.atoms import TURING_ATOMS

_Registers = Sequence[LlvmValue]
_MIDDLE_NIBBLES = 0x3C3C_3C3C  # where a 4-bit float lies in a byte of its own
_INTERLEAVINGS = (0x5140, 0x7362)  # of two words' low bytes, and of their high ones


def mma(atom: MmaAtom, a: LlvmValue, b: LlvmValue, c: LlvmValue) -> LlvmValue:
    left, right, sums = _words(a), _words(b), c.elements()
    if atom not in TURING_ATOMS:
        return join(_instruction(atom.name, left, right, sums))
    # Each takes half of `k`. For integers it also takes only eight rows, which are one register.
    rows = 2 if atom.operand.is_float else 1
    for half in (0, 1):
        for row in range(0, 2, rows):
            own, first = slice(2 * row, 2 * (row + rows)), 2 * half + row
            sums[own] = _instruction(
                atom.name, left[first : first + rows], [right[half]], sums[own]
            )
    return join(sums)


def scaled_mma(product: ir.ScaledMma, values: Mapping[ir.Ssa, LlvmValue]) -> LlvmValue:
    atom = product.atom
    left, right = _words(values[product.a]), _words(values[product.b])
    if atom.formats[0].bits != atom.formats[1].bits:
        left, right = map(_as_bytes, (left, right), atom.formats)
        left = left[::2] + left[1::2]  # the registers of the two rows take turns
    scales = [
        (values[registers].view(DType.U32), chosen.value * (atom.k // SCALE_BLOCK))
        for registers, chosen in zip(product.scales, product.sets, strict=True)
    ]
    return join(_instruction(atom.name, left, right, values[product.c].elements(), scales))


def _words(fragment: LlvmValue) -> list[LlvmValue]:
    return fragment.view(DType.U32).elements()


def _as_bytes(words: list[LlvmValue], kind: Format) -> list[LlvmValue]:
    if kind.bits == 8:
        return words
    pairs = (((word << 2) & _MIDDLE_NIBBLES, (word >> 2) & _MIDDLE_NIBBLES) for word in words)
    return [
        even.builder.call(even.type, ptx.PICK_BYTES, even, odd, even.like(picks))
        for even, odd in pairs
        for picks in _INTERLEAVINGS
    ]


def _instruction(
    name: str,
    a: _Registers,
    b: _Registers,
    c: _Registers,
    scales: Sequence[tuple[LlvmValue, int]] = (),
) -> list[LlvmValue]:
    """A scale is a register and its first byte, which the first lanes of each quad supply."""
    operands, first = [], 0
    for count in map(len, (c, a, b, c)):
        operands.append(ptx.registers(first, count))
        first += count
    operands += [f"${first + n}, {{{byte}, 0}}" for n, (_, byte) in enumerate(scales)]
    text, sums = f"{name} {', '.join(operands)};", ir.Type(c[0].dtype, len(c))
    inputs = (*a, *b, *c, *(register for register, _ in scales))
    return ptx.pure(c[0].builder, text, sums, *inputs, warp_wide=True)
