"""Accesses through a buffer descriptor. Out of its range, a load gives zeros and a store is lost.

That makes a predicate cost one select, with no branch to cut the code into small blocks.
"""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.ir import AtomicOp, Cache, Type
from fusewright.target.amd import gcn
from fusewright.target.amd.chips import Architecture
from fusewright.target.llvm.builder import Builder, LlvmValue, Raw, listed
from fusewright.target.llvm.pieces import accesses, words_of
from fusewright.target.llvm.vectors import join, permute

_OUT_OF_RANGE = 2**31


def fits(memory: ir.Memory) -> bool:
    """Offsets have 32 bits, and half of them must be out of range."""
    return isinstance(memory, ir.Parameter) and memory.size * memory.dtype.bytes < _OUT_OF_RANGE


def atomic_name(atomic: ir.Atomic) -> str | None:
    """Of the buffer instruction, if every chip has one."""
    op, dtype = atomic.op, atomic.result.type.dtype
    if dtype.is_float:
        return "fadd" if (op, dtype) == (AtomicOp.ADD, DType.F32) else None
    if op in (AtomicOp.MIN, AtomicOp.MAX):
        return f"{'s' if dtype.is_signed else 'u'}{op.value}"
    return {AtomicOp.EXCHANGE: "swap", AtomicOp.COMPARE_EXCHANGE: "cmpswap"}.get(op, op.value)


class BufferResource:
    def __init__(
        self, builder: Builder, architecture: Architecture, memory: ir.Memory, base: Raw
    ) -> None:
        self._builder, self._bits, self._dtype = builder, architecture.cache_bits, memory.dtype
        size = builder.constant(Type(DType.I64), [memory.size * memory.dtype.bytes])
        flags = gcn.buffer_flags(architecture.isa, has_long_descriptors=architecture.is_gfx1250)
        arguments = listed([base, builder.int16(0), size, builder.int32(flags)])
        self._descriptor = builder.raw(
            gcn.BUFFER, f"call {gcn.BUFFER} @{gcn.MAKE_BUFFER}({arguments})"
        )

    def load(
        self, offset: LlvmValue, valid: LlvmValue | None, type: Type, alignment: int, cache: Cache
    ) -> LlvmValue:
        at, parts = self._bytes(offset, valid), []
        policy = self._builder.int32(self._bits.load.of(cache))
        for start, count in accesses(type, alignment):
            place = self._place(at + start * type.dtype.bytes)
            words = words_of(type.dtype, count)
            part = self._builder.call(words, gcn.BUFFER_LOAD, *place, policy)
            parts.append(part.view(type.dtype))
        return join(parts)

    def store(
        self,
        offset: LlvmValue,
        valid: LlvmValue | None,
        value: LlvmValue,
        alignment: int,
        cache: Cache,
    ) -> None:
        at, policy = self._bytes(offset, valid), self._builder.int32(self._bits.store.of(cache))
        for start, count in accesses(value.type, alignment):
            part = permute([value], range(start, start + count))
            words = part.view(words_of(value.dtype, count).dtype)
            place = self._place(at + start * value.dtype.bytes)
            self._builder.run(gcn.BUFFER_STORE, words, *place, policy)

    def update(
        self,
        name: str,
        offset: LlvmValue,
        valid: LlvmValue | None,
        values: list[LlvmValue],
        cache: Cache,
    ) -> LlvmValue:
        policy = self._builder.int32(self._bits.atomic.of(cache))
        place, function = self._place(self._bytes(offset, valid)), gcn.BUFFER_ATOMIC.format(name)
        return self._builder.call(values[0].type, function, *values, *place, policy)

    def copy_to_lds(
        self, offset: LlvmValue, valid: LlvmValue | None, row: Raw, size: int, notes: str
    ) -> None:
        """Each lane's `size` bytes go to its own place in `row`."""
        builder, zero = self._builder, self._builder.int32(0)
        at = self._bytes(offset, valid)
        arguments = (self._descriptor, row, builder.int32(size), at, zero, zero, zero)
        builder.emit(f"call void @{gcn.BUFFER_TO_LDS}({listed(arguments)}){notes}")

    def _bytes(self, offset: LlvmValue, valid: LlvmValue | None) -> LlvmValue:
        at = offset.convert(DType.U32) * self._dtype.bytes
        return at if valid is None else valid.select(at, _OUT_OF_RANGE)

    def _place(self, at: LlvmValue) -> tuple[Raw, LlvmValue, LlvmValue]:
        return self._descriptor, at, self._builder.int32(0)
