"""Accesses through a buffer descriptor. Out of its range, a load gives zeros and a store is lost.

That makes a predicate cost one select, with no branch to cut the code into small blocks.
"""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.ir import AtomicOp, Type
from fusewright.kernel.uniformity import Scope, Uniformity
from fusewright.target.amd import gcn
from fusewright.target.amd.chips import ARCHITECTURES, Architecture
from fusewright.target.llvm.builder import LlvmValue, Raw, Typed, listed
from fusewright.target.llvm.lowering import Lowering
from fusewright.target.llvm.pieces import accesses, words_of
from fusewright.target.llvm.vectors import join, permute

_OUT_OF_RANGE = 2**31


def fits(memory: ir.Memory) -> bool:
    """Offsets have 32 bits, and half of them must be out of range."""
    return isinstance(memory, ir.Parameter) and memory.size * memory.dtype.bytes < _OUT_OF_RANGE


def feeding_products(kernel: ir.Kernel) -> set[ir.Load]:
    """The loads that move on with each trip of a loop of matrix instructions, and differ by lane.

    A buffer's offset takes one register and one addition, where an address takes two of each.
    """
    loads: set[ir.Load] = set()
    for loop in (each for each in ir.walk(kernel.body) if isinstance(each, ir.For)):
        if any(isinstance(each, ir.Mma) for each in loop.body):
            moving = {loop.counter}
            for each in ir.walk(loop.body):
                if isinstance(each, ir.Producer) and not moving.isdisjoint(
                    ir.held_in(each, ir.Ssa)
                ):
                    moving.add(each.result)
                    loads |= {each} if isinstance(each, ir.Load) else set()
    loads = {x for x in loads if fits(x.memory) and x.offset.type.width == 1 and not x.mask}
    if not loads:
        return loads
    uniformity = Uniformity(kernel)
    return {load for load in loads if uniformity.of(load.offset) is Scope.THREAD}


def atomic_name(atomic: ir.Atomic, architecture: Architecture) -> str | None:
    """Of the buffer instruction, if there is one."""
    op, dtype = atomic.op, atomic.result.type.dtype
    if dtype.is_float:
        is_sum = (op, dtype) == (AtomicOp.ADD, DType.F32)
        return "fadd" if is_sum and architecture.adds_floats else None
    if op in (AtomicOp.MIN, AtomicOp.MAX):
        return f"{'s' if dtype.is_signed else 'u'}{op.value}"
    return {AtomicOp.EXCHANGE: "swap", AtomicOp.COMPARE_EXCHANGE: "cmpswap"}.get(op, op.value)


class BufferAccess:
    """Each lane's access from an offset. Where it is not `valid`, that is out of range."""

    def __init__(
        self, lowering: Lowering, memory: ir.Memory, offset: ir.Ssa, valid: LlvmValue | None
    ) -> None:
        builder, architecture = lowering.builder, ARCHITECTURES[lowering.chip.name]
        self._builder, self._architecture = builder, architecture
        size = builder.constant(Type(DType.I64), [memory.size * memory.dtype.bytes])
        flags = gcn.buffer_flags(architecture.isa, has_long_descriptors=architecture.is_gfx1250)
        arguments = listed([lowering.bases[memory], builder.int16(0), size, builder.int32(flags)])
        self._descriptor = builder.raw(
            gcn.BUFFER, f"call {gcn.BUFFER} @{gcn.MAKE_BUFFER}({arguments})"
        )
        self._offset, self._valid, self._size = lowering.values[offset], valid, memory.dtype.bytes

    def load(self, load: ir.Load, type: Type) -> LlvmValue:
        at, parts = self._bytes(), []
        for start, count in accesses(type, load.alignment):
            place = self._place(load, at + start * self._size)
            part = self._builder.call(words_of(type.dtype, count), gcn.BUFFER_LOAD, *place)
            parts.append(part.view(type.dtype))
        return join(parts)

    def store(self, store: ir.Store, value: LlvmValue) -> None:
        at = self._bytes()
        for start, count in accesses(value.type, store.alignment):
            part = permute([value], range(start, start + count))
            words = part.view(words_of(value.dtype, count).dtype)
            place = self._place(store, at + start * self._size)
            self._builder.run(gcn.BUFFER_STORE, words, *place)

    def update(self, atomic: ir.Atomic, values: list[LlvmValue]) -> LlvmValue:
        function = gcn.BUFFER_ATOMIC.format(atomic_name(atomic, self._architecture))
        place = self._place(atomic, self._bytes())
        return self._builder.call(values[0].type, function, *values, *place)

    def copy_to_lds(self, row: Raw, size: int, notes: str) -> None:
        """Each lane's `size` bytes go to its own place in `row`."""
        builder, zero = self._builder, self._builder.int32(0)
        arguments = (self._descriptor, row, builder.int32(size), self._bytes(), zero, zero, zero)
        builder.emit(f"call void @{gcn.BUFFER_TO_LDS}({listed(arguments)}){notes}")

    def _bytes(self) -> LlvmValue:
        at = self._offset.convert(DType.U32) * self._size
        return at if self._valid is None else self._valid.select(at, _OUT_OF_RANGE)

    def _place(self, access: ir.Load | ir.Store | ir.Atomic, at: LlvmValue) -> list[Typed]:
        policy = gcn.CACHE_BITS[self._architecture.isa][type(access)].get(access.cache, 0)
        return [self._descriptor, at, self._builder.int32(0), self._builder.int32(policy)]
