"""Matrix instructions, and the loads that feed them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.kernel import ir
from fusewright.kernel.atom import MmaAtom, WgmmaAtom
from fusewright.language.control import Variable
from fusewright.language.memory import Array, as_offset
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, spread


def mma(atom: MmaAtom, a: Value, b: Value, c: Value | float) -> Value:
    """`c + a @ b.T`, on fragments in the atom's layouts. The whole warp takes part."""
    chip = current().chip
    if atom not in chip.atoms:
        raise error(f"{chip.name} has no {atom.name}")
    fragments = (
        spread(a, atom.operand, atom.a.size // chip.lanes).ir,
        spread(b, atom.operands[1], atom.b.size // chip.lanes).ir,
        spread(c, atom.accumulator, atom.c.size // chip.lanes).ir,
    )
    return Value(current().define(ir.Mma, fragments[2].type, atom, *fragments))


def load_matrices(array: Array, offset: Value, count: int, *, transposed: bool = False) -> Value:
    """Reads 1, 2 or 4 matrices of 8 rows of 16 bytes; lane `8*i + r` names row `r` of the ith."""
    trace = current()
    if not trace.chip.matrix_loads:
        raise error(f"{trace.chip.name} has no matrix loads")
    if not isinstance(array.memory, ir.Shared) or count not in (1, 2, 4):
        raise error("a matrix load reads 1, 2 or 4 matrices from shared memory")
    if transposed and array.dtype.bits != 16:
        raise error(f"only 16-bit elements can be transposed, not {array.dtype}")
    type_ = ir.Type(array.dtype, count * 4 // array.dtype.bytes)
    return Value(trace.define(ir.LoadMatrices, type_, array.memory, offset.ir, transposed))


@dataclass(frozen=True)
class SharedOperand:
    """An operand in a swizzled array: rows of `k`, or if `transposed`, panels of rows of `mn`."""

    array: Array
    offset: Value | int
    transposed: bool = False
    panel: int = 0

    def _traced(self, atom: WgmmaAtom, side: int) -> ir.MatrixDescriptor:
        memory, dtype = self.array.memory, atom.warp.operands[side]
        if not (isinstance(memory, ir.Shared) and memory.swizzled and memory.dtype is dtype):
            raise error(f"this operand of {atom.name} is a swizzled shared array of {dtype}")
        if self.transposed and not atom.transposes:
            raise error(f"{atom.name} cannot transpose an operand")
        return ir.MatrixDescriptor(memory, as_offset(self.offset).ir, self.transposed, self.panel)


@dataclass(frozen=True)
class WgmmaProduct:
    """`accumulator += a @ b.T`, or `=` if it `overwrites`."""

    accumulator: Variable
    a: Value | SharedOperand
    b: SharedOperand
    overwrites: bool = False

    def _traced(self, atom: WgmmaAtom) -> ir.Wgmma:
        warp, total = atom.warp, self.accumulator.ir
        columns = total.type.width * warp.n // warp.c.modes[1].size
        if total.type.dtype is not warp.accumulator or columns not in atom.widths:
            raise error(f"{total.type} is not an accumulator of {atom.name}")
        a = (
            self.a._traced(atom, 0)
            if isinstance(self.a, SharedOperand)
            else spread(self.a, warp.operand, warp.a.modes[1].size).ir
        )
        return ir.Wgmma(total, a, self.b._traced(atom, 1), self.overwrites)


def wgmma(atom: WgmmaAtom, products: Sequence[WgmmaProduct]) -> None:
    """A group of warps starts a batch of products. `await_wgmma` makes their results readable."""
    trace = current()
    if atom not in trace.chip.group_atoms:
        raise error(f"{trace.chip.name} has no {atom.name}")
    if trace.threads % (atom.warps * trace.chip.lanes):
        raise error(f"{atom.name} needs whole groups of {atom.warps} warps")
    trace.add(ir.WgmmaBatch, atom, tuple(product._traced(atom) for product in products))


def await_wgmma(pending: int = 0) -> None:
    """Waits for all but the latest `pending` batches of products."""
    current().add(ir.AwaitWgmma, pending)
