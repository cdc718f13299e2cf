"""Bounds checks for kernels on the CPU, where a stray access would end the process."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.language.control import when
from fusewright.language.tracer import current, source_line
from fusewright.language.values import Value, fold, literal


class BoundsGuard:
    """An access that is out of bounds is skipped, and leaves its number, from 1, in `flag`."""

    def __init__(self) -> None:
        self.flag = ir.Parameter("out_of_bounds", DType.U32, 1, ir.Access.FLAG)
        self.sizes: dict[ir.Memory, Value] = {}  # those known only at run time
        self.accesses: list[str] = []

    def __call__(self, memory: ir.Memory, offset: ir.Ssa, count: int) -> ir.Ssa:
        start = Value(offset).to(DType.I64)
        size = self.sizes.get(memory, memory.size)
        exists = fold(Op.AND, (start >= 0) & (start <= size - count))
        self.accesses.append(f"{source_line()}: an access to {memory.name}")
        with when(~exists):
            place, number = literal(0, DType.I32), literal(len(self.accesses), DType.U32)
            current().add(ir.Store, self.flag, place.ir, 1, number.ir)
        return exists.ir
