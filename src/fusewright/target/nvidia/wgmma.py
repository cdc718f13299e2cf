"""wgmma, the product by a warpgroup: its accumulators, descriptors and batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.atom import WgmmaAtom
from fusewright.target.llvm.builder import Alloca, Builder, LlvmValue, Raw
from fusewright.target.llvm.offsets import Offsets
from fusewright.target.llvm.vectors import join
from fusewright.target.nvidia import ptx

# A descriptor counts in units of 16 bytes. Its low word has the start, and from bit 16 the distance
# between panels. Its high word has the distance between groups of 8 rows, and the kind of swizzle.
_UNIT = 16
_ADDRESS_MASK = 0x3FFFF
_HIGH_WORDS = {
    row: kind << 30 | row * ir.SWIZZLE_ROWS // _UNIT
    for kind, row in enumerate(ir.SWIZZLE_WIDTHS, 1)
}


def waits_after_work(body: ir.Body) -> set[ir.Statement]:
    """The waits with arithmetic before them to hide. ptxas would rather wait first."""
    found: set[ir.Statement] = set()
    has_worked = False
    for statement in ir.walk(body):
        if isinstance(statement, ir.Compute):
            has_worked |= statement.result.type.dtype.is_float
        elif isinstance(statement, ir.WgmmaBatch | ir.AwaitWgmma):
            if has_worked and isinstance(statement, ir.AwaitWgmma):
                found.add(statement)
            has_worked = False
    return found


class Accumulator:
    """A variable as single registers, which products update in place while they are in flight."""

    def __init__(self, builder: Builder, type: ir.Type) -> None:
        self._builder = builder
        self.slots = [builder.slot(ir.Type(type.dtype)) for _ in range(type.width)]

    def get(self) -> LlvmValue:
        """Empty assembly stays below the wait, and so keeps every use of the registers there."""
        ptx.update(self._builder, "", self.slots, [])
        return join([slot.get() for slot in self.slots])

    def set(self, value: LlvmValue) -> None:
        for slot, element in zip(self.slots, value.elements(), strict=True):
            slot.set(element)


def descriptor_word(
    base: Raw, operand: ir.MatrixDescriptor, at: LlvmValue, offsets: Offsets
) -> LlvmValue:
    """The low word, as a part that neighbouring products share plus a constant."""
    builder, per_unit = at.builder, _UNIT // operand.memory.dtype.bytes
    constant = offsets.parts(at).constant // per_unit
    varying = (at - constant * per_unit).convert(DType.I32) >> per_unit.bit_length() - 1
    address = builder.define(ir.Type(DType.I32), f"ptrtoint {base.typed} to i32")
    panel = operand.panel // per_unit if operand.transposed else 1
    return ((address & _ADDRESS_MASK) >> 4) + varying + (constant + (panel << 16))


def start_batch(
    builder: Builder,
    batch: ir.WgmmaBatch,
    accumulators: Mapping[ir.Register, Accumulator],
    lower: Callable[[ir.Ssa | ir.MatrixDescriptor], LlvmValue],
) -> None:
    """One piece of assembly, so that nothing which feeds a product comes after the fence."""
    firsts: dict[ir.Register, ir.Wgmma] = {}
    for product in batch.products:
        firsts.setdefault(product.accumulator, product)
    slots: list[Alloca] = []
    totals = {}
    for variable in firsts:
        totals[variable] = ptx.registers(len(slots), variable.type.width)
        slots += accumulators[variable].slots
    unset = {s for v, first in firsts.items() if first.overwrites for s in accumulators[v].slots}
    inputs: list[LlvmValue] = []
    lines = ["{ .reg .b64 a, b;", ptx.WGMMA_FENCE]
    for product in batch.products:
        names = []
        for name, operand in (("a", product.a), ("b", product.b)):
            words, place = lower(operand).view(DType.U32).elements(), len(slots) + len(inputs)
            inputs += words
            if isinstance(operand, ir.MatrixDescriptor):
                high = _HIGH_WORDS[operand.row_bytes]
                lines.append(f"mov.b64 {name}, {{${place}, {high:#x}}};")
                names.append(name)
            else:
                names.append(ptx.registers(place, len(words)))
        lines.append(_instruction(batch.atom, product, [totals[product.accumulator], *names]))
    ptx.update(builder, "\n\t".join([*lines, ptx.COMMIT_PRODUCTS + " }"]), slots, inputs, unset)


def _instruction(atom: WgmmaAtom, product: ir.Wgmma, operands: list[str]) -> str:
    columns = product.accumulator.type.width * atom.warp.n // atom.warp.c.modes[1].size
    flags = [int(not product.overwrites)]
    if atom.warp.operand.is_float:
        flags += [1, 1]  # the signs of a and b
    if atom.transposes:
        sides = product.a, product.b
        flags += [int(side.transposed) for side in sides if isinstance(side, ir.MatrixDescriptor)]
    return f"{atom.name.replace('N', str(columns))} {', '.join([*operands, *map(str, flags)])};"
