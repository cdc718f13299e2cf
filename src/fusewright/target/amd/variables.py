"""Variables of narrow elements, kept as whole words.

LLVM would carry a vector of bytes round a loop in a register for each.
"""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.target.llvm.builder import Builder, LlvmValue


class PackedSlot:
    def __init__(self, builder: Builder, type: ir.Type) -> None:
        self._dtype = type.dtype
        self._slot = builder.slot(ir.Type(DType.U32, type.width * type.dtype.bytes // 4))

    def get(self) -> LlvmValue:
        return _frozen(self._slot.get()).view(self._dtype)

    def set(self, value: LlvmValue) -> None:
        self._slot.set(value.view(DType.U32))


def packed_slots(builder: Builder, kernel: ir.Kernel) -> dict[ir.Register, PackedSlot]:
    variables = dict.fromkeys(x.variable for x in ir.walk(kernel.body) if isinstance(x, ir.Set))
    return {each: PackedSlot(builder, each.type) for each in variables if _packs(each.type)}


def _packs(type: ir.Type) -> bool:
    is_narrow = type.dtype.bits < 32 and type.dtype is not DType.BOOL
    return is_narrow and type.width * type.dtype.bytes % 4 == 0


def _frozen(words: LlvmValue) -> LlvmValue:
    """Or LLVM would give the variable its elements' type again."""
    return words.builder.define(words.type, f"freeze {words.typed}")
