"""A kernel as an HSA entry with a pointer per parameter, and a fixed amount of LDS."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.target.amd import (
    atomics,
    barriers,
    buffers,
    gcn,
    lanes,
    memory,
    products,
    tensor_copies,
)
from fusewright.target.amd.arithmetic import AmdArithmetic
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.amd.copies import Copies
from fusewright.target.amd.guards import guards
from fusewright.target.amd.occupancy import resident_waves
from fusewright.target.chip import Chip
from fusewright.target.llvm.builder import LlvmValue, Raw
from fusewright.target.llvm.lowering import INVARIANT, Lowering, is_constant
from fusewright.target.llvm.offsets import advance
from fusewright.target.llvm.vectors import join

_LDS = "@__fusewright_lds"


class AmdLowering(Lowering):
    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        self._architecture = architecture = ARCHITECTURES[chip.name]
        super().__init__(kernel, chip, AmdArithmetic(architecture))
        self.builder.stack_space = gcn.STACK_SPACE
        self.builder.rare_function = "alwaysinline"  # a call would need scratch memory
        self._barriers = barriers.Barriers(self.builder, kernel, architecture)
        self._copies = Copies(self, architecture)
        self._guards = guards(kernel) if chip.buffer_accesses else set()
        self._valid: LlvmValue | None = None  # the condition of the guard that is being lowered
        thread = self._register(gcn.THREAD, kernel.threads)
        self._thread = lanes.with_uniform_wave(thread, kernel.threads, kernel.lanes)

    def module(self) -> str:
        kernel, builder = self.kernel, self.builder
        builder.add_global(gcn.CODE_OBJECT_VERSION)
        parameters = ", ".join(self._bind_parameters())
        self._bind_shared()
        self.lower(kernel.body)
        return builder.module(
            f"protected amdgpu_kernel void @{kernel.name}({parameters}) nounwind convergent "
            f'"no-builtins" "uniform-work-group-size"="true" '
            f'"amdgpu-flat-work-group-size"="{kernel.threads},{kernel.threads}" '
            f'"amdgpu-waves-per-eu"="{resident_waves(kernel, self._architecture)}" '
            f"{self._register_cap()}"
            f"!reqd_work_group_size !{{i32 {kernel.threads}, i32 1, i32 1}}"
        )

    def _register_cap(self) -> str:
        """On CDNA, LLVM doubles the number, to leave as many for accumulation."""
        count = self.kernel.most_registers // (2 if self._architecture.is_cdna else 1)
        return f'"amdgpu-num-vgpr"="{count}" ' if count else ""

    def _bind_parameters(self) -> list[str]:
        """Gives their declarations."""
        for index, parameter in enumerate(self.kernel.parameters):
            if isinstance(parameter, ir.TensorMapped):
                raise KernelError(f"{self.chip.name} has no TMA for {parameter.name}")
            self.bases[parameter] = Raw(gcn.GLOBAL, f"%parameter{index}")
        pointers = [self.bases[parameter].typed for parameter in self.kernel.parameters]
        return pointers + [scalar.typed for scalar in self.scalars.values()]

    def _bind_shared(self) -> None:
        size = self.kernel.shared_bytes
        for array, offset in self.kernel.shared_offsets.items():
            self.builder.add_global(
                f"{_LDS} = internal addrspace(3) global [{size} x i8] poison, align 128"
            )
            self.bases[array] = advance(Raw(gcn.SHARED, _LDS), self.builder.int32(offset))

    def position(self, place: ir.Coordinate) -> LlvmValue:
        if place is ir.Coordinate.THREAD:
            return self._thread
        return self._register(gcn.BLOCK, max(self.kernel.blocks, 1))

    def _register(self, intrinsic: str, count: int) -> LlvmValue:
        call = f"call range(i32 0, {count}) i32 @{intrinsic}()"
        return self.builder.define(ir.Type(DType.I32), call)

    def lower(self, body: ir.Body) -> None:
        for statement in body:
            if isinstance(statement, ir.If) and statement in self._guards:
                self._valid = self.values[statement.condition]
                super().lower(statement.then)
                self._valid = None
            else:
                super().lower((statement,))

    def _buffer(self, array: ir.Memory) -> buffers.BufferResource:
        return buffers.BufferResource(self.builder, self._architecture, array, self.bases[array])

    def load(self, load: ir.Load, type: ir.Type) -> LlvmValue:
        if self._valid is not None:
            buffer, offset = self._buffer(load.memory), self.values[load.offset]
            return buffer.load(offset, self._valid, type, load.alignment, load.cache)
        cache, notes = load.cache, INVARIANT if is_constant(load.memory) else ""
        if isinstance(load.memory, ir.Shared):
            cache, notes = ir.Cache.DEFAULT, self._copies.lds_notes
        is_gather = load.offset.type.width > 1
        part, alignment = (ir.Type(type.dtype), 1) if is_gather else (type, load.alignment)
        return join(
            [
                memory.load(self.builder, at, part, alignment, cache, notes)
                for at in self._addresses(load)
            ]
        )

    def store(self, store: ir.Store, value: LlvmValue) -> None:
        if self._valid is not None:
            buffer, offset = self._buffer(store.memory), self.values[store.offset]
            buffer.store(offset, self._valid, value, store.alignment, store.cache)
            return
        cache, notes = store.cache, ""
        if isinstance(store.memory, ir.Shared):
            cache, notes = ir.Cache.DEFAULT, self._copies.lds_notes
        is_scatter = store.offset.type.width > 1
        parts, alignment = (value.elements(), 1) if is_scatter else ([value], store.alignment)
        for address, part in zip(self._addresses(store), parts, strict=True):
            memory.store(address, part, alignment, cache, notes)

    def _addresses(self, access: ir.Load | ir.Store) -> list[Raw]:
        base, offsets = self.bases[access.memory], self.values[access.offset].elements()
        return [self.offsets.address(base, access.memory, offset) for offset in offsets]

    def count_in(self, counter: Raw, last: LlvmValue) -> LlvmValue:
        return atomics.count_in(counter, last)

    def atomic(self, atomic: ir.Atomic) -> LlvmValue:
        value = self.values[atomic.value]
        expected = None if atomic.expected is None else self.values[atomic.expected]
        # Only a buffer instruction takes a cache policy.
        needs_buffer = self._valid is not None or atomic.cache is ir.Cache.STREAM
        if (
            needs_buffer
            and buffers.fits(atomic.memory)
            and (name := atomics.buffer_operation(atomic))
        ):
            operands = [value] if expected is None else [value, expected]
            buffer, offset = self._buffer(atomic.memory), self.values[atomic.offset]
            return buffer.update(name, offset, self._valid, operands, atomic.cache)
        address = self.address(atomic.memory, atomic.offset)
        return atomics.update(self.arithmetic, atomic.op, address, value, expected)

    def define_on_target(self, definition: ir.Producer) -> LlvmValue:
        values, architecture = self.values, self._architecture
        if self.kernel.threads % self.kernel.lanes:
            raise KernelError(
                f"this needs whole warps, but there are {self.kernel.threads} threads"
            )
        match definition:
            case ir.LaneRead(value=value, lane=lane):
                if (fixed := self.offsets.constant(values[lane])) is not None:
                    return lanes.read_fixed(values[value], fixed % self.kernel.lanes)
                return lanes.read(values[value], values[lane])
            case ir.LaneReduce(op=op, value=value, lanes=group):
                return lanes.reduce(architecture, self.arithmetic, op, values[value], group)
            case ir.Mma(atom=atom, a=a, b=b, c=c):
                return products.mma(architecture, atom, values[a], values[b], values[c])
            case ir.ScaledMma(atom=scaled) if scaled in self.chip.scaled_atoms:
                return products.scaled_mma(architecture, definition, values)
            case ir.Dot2(a=a, b=b, c=c) if a.type.dtype in self.chip.packed_dots:
                return products.packed_dot(values[a], values[b], values[c])
            case _:
                raise self.lacks(definition)

    def run_on_target(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Barrier():
                self._barriers.emit(statement)
            case ir.GridDependencyWait() | ir.LaunchDependents():
                pass  # there is no programmatic dependent launch
            case ir.SchedulingBarrier(crossing=crossing):
                mask = self.builder.int32(gcn.CROSSINGS[crossing])
                self.builder.run(gcn.SCHEDULING_BARRIER, mask)
            case ir.Prefetch():
                self._prefetch(statement)
            case ir.AsyncCopy() if self.chip.async_copy:
                self._copies.start(statement)
            case ir.CommitCopies() if self.chip.async_copy:
                self._copies.commit()
            case ir.AwaitCopies() if self.chip.async_copy:
                self._copies.wait(statement)
            case ir.TensorCopy() if self.chip.tensor_copy:
                tensor_copies.start(self, statement)
            case ir.AwaitTensorCopies() if self.chip.tensor_copy:
                tensor_copies.wait(self, statement)
            case _:
                raise self.lacks(statement)

    def _prefetch(self, prefetch: ir.Prefetch) -> None:
        """It is only a hint, and the other chips have no instruction for it."""
        if self._architecture.is_gfx1250:
            source = prefetch.memory
            offset = self.values[prefetch.offset].convert(DType.U64).at_most(source.size - 1)
            address = self.offsets.address(self.bases[source], source, offset)
            self.builder.run(
                gcn.PREFETCH, address, self.builder.int32(gcn.PREFETCH_SCOPES[prefetch.level])
            )
