"""A kernel as an HSA entry with a pointer per parameter, and a fixed amount of LDS."""

from __future__ import annotations

from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.target.amd import (
    barriers,
    buffers,
    copies,
    gcn,
    interleaving,
    lanes,
    products,
    variables,
)
from fusewright.target.amd.arithmetic import AmdArithmetic
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.amd.guards import guards
from fusewright.target.amd.occupancy import resident_waves
from fusewright.target.chip import Chip
from fusewright.target.llvm import atomics
from fusewright.target.llvm.builder import UNSIGNED, LlvmValue, Raw, spell
from fusewright.target.llvm.gpu import GLOBAL, GpuLowering
from fusewright.target.llvm.lowering import INVARIANT, is_constant

_LDS = "@__fusewright_lds"
_WIDEST_COHERENT = 8  # LLVM sets the scope's cache bits only on an atomic access


class AmdLowering(GpuLowering):
    positions = gcn.POSITIONS

    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        self._architecture = architecture = ARCHITECTURES[chip.name]
        super().__init__(kernel, chip, AmdArithmetic(architecture))
        self.builder.stack_space = gcn.STACK_SPACE
        self.builder.rare_function = "alwaysinline"  # a call would need scratch memory
        self._barriers = barriers.Barriers(self.builder, kernel, architecture)
        self._copies = copies.Copies(self, architecture)
        self.variables.update(variables.packed_slots(self.builder, kernel))
        self._guards = guards(kernel, architecture) if chip.buffer_accesses else set()
        self._by_buffer = buffers.feeding_products(kernel) if chip.buffer_accesses else set()
        self._valid: LlvmValue | None = None  # the condition of the guard that is being lowered
        self.thread = self.special_register(ir.Coordinate.THREAD)
        if kernel.threads > kernel.lanes:
            self.make_warp_uniform(lanes.uniform)

    def module(self) -> str:
        kernel, builder = self.kernel, self.builder
        builder.add_global(gcn.CODE_OBJECT_VERSION)
        parameters = ", ".join(self._bind_parameters())
        lds = f"internal addrspace(3) global [{kernel.shared_bytes} x i8] poison, align 128"
        self.bind_shared(_LDS, lds)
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
            self.bases[parameter] = Raw(GLOBAL, f"%parameter{index}")
        pointers = [self.bases[parameter].typed for parameter in self.kernel.parameters]
        return pointers + [scalar.typed for scalar in self.scalars.values()]

    def lower(self, body: ir.Body) -> None:
        for place, statement in enumerate(body):
            if isinstance(statement, ir.SchedulingBarrier):
                interleaving.arrange(self, body[:place], self._guards)
            if isinstance(statement, ir.If) and statement in self._guards:
                self._valid = self.values[statement.condition]
                super().lower(statement.then)
                self._valid = None
            else:
                super().lower((statement,))

    def _buffer(self, access: ir.Load | ir.Store | ir.Atomic) -> buffers.BufferAccess:
        return buffers.BufferAccess(self, access.memory, access.offset, self._valid)

    def load(self, load: ir.Load, type: ir.Type) -> LlvmValue:
        if self._valid or load in self._by_buffer:
            return self._buffer(load).load(load, type)
        return super().load(load, type)

    def store(self, store: ir.Store, value: LlvmValue) -> None:
        if self._valid:
            self._buffer(store).store(store, value)
        else:
            super().store(store, value)

    def widest(self, access: ir.Load | ir.Store) -> int:
        return _WIDEST_COHERENT if _is_coherent(access) else super().widest(access)

    def load_words(self, load: ir.Load, pointer: Raw, words: ir.Type) -> LlvmValue:
        size = words.width * words.dtype.bytes
        words = ir.Type(UNSIGNED[8 * size]) if _is_coherent(load) else words
        text = self._access("load", load, f"{spell(words)}, {pointer.typed}", size)
        return self.builder.define(words, text + INVARIANT * is_constant(load.memory))

    def store_words(self, store: ir.Store, pointer: Raw, words: LlvmValue) -> None:
        size = words.width * words.dtype.bytes
        words = words.view(UNSIGNED[8 * size]) if _is_coherent(store) else words
        self.builder.emit(self._access("store", store, f"{words.typed}, {pointer.typed}", size))

    def _access(self, verb: str, access: ir.Load | ir.Store, operands: str, size: int) -> str:
        if _is_coherent(access):
            return f"{verb} atomic {operands} {gcn.DEVICE} monotonic, align {size}"
        streams = gcn.NON_TEMPORAL if access.cache is ir.Cache.STREAM else ""
        notes = self._copies.lds_notes if isinstance(access.memory, ir.Shared) else streams
        return f"{verb} {operands}, align {size}{notes}"

    def count_in(self, counter: Raw, last: LlvmValue) -> LlvmValue:
        """At this scope, the release writes a chiplet's L2 back and the acquire empties it."""
        text = f"atomicrmw uinc_wrap {counter.typed}, {last.typed} {gcn.DEVICE} acq_rel"
        return self.builder.define(last.type, text + gcn.IN_DEVICE_MEMORY)

    def atomic(self, atomic: ir.Atomic) -> LlvmValue:
        # Only a buffer instruction takes a cache policy.
        needs_buffer = self._valid is not None or atomic.cache is ir.Cache.STREAM
        has_instruction = buffers.atomic_name(atomic, self._architecture)
        if needs_buffer and buffers.fits(atomic.memory) and has_instruction:
            operands = [self.values[each] for each in (atomic.value, atomic.expected) if each]
            return self._buffer(atomic).update(atomic, operands)
        address = self.address(atomic.memory, atomic.offset)
        if isinstance(atomic.memory, ir.Shared):
            return atomics.update(self, atomic, address, gcn.WORK_GROUP)
        notes = gcn.IN_DEVICE_MEMORY + gcn.MAY_LOSE_SUBNORMALS * atomic.memory.dtype.is_float
        return atomics.update(self, atomic, address, gcn.DEVICE, notes)

    def define_on_target(self, definition: ir.Producer) -> LlvmValue:
        values, architecture = self.values, self._architecture
        self.require_whole_warps()
        match definition:
            case ir.LaneRead(value=value, lane=lane):
                if (fixed := self.offsets.constant(values[lane])) is not None:
                    return lanes.read_fixed(values[value], fixed % self.kernel.lanes)
                return lanes.read(values[value], values[lane])
            case ir.LaneReduce(op=op, value=value, lanes=group):
                return lanes.reduce(architecture, self.arithmetic, op, values[value], group)
            case ir.LoadTransposed(memory=memory, offset=offset) if self.chip.transposing_loads:
                name, type = gcn.TRANSPOSING_LOADS[memory.dtype.bits]
                call = f"call {spell(type)} @{name}({self.address(memory, offset).typed})"
                return self.builder.define(type, call + self._copies.lds_notes).view(memory.dtype)
            case ir.Mma(atom=atom, a=a, b=b, c=c):
                total = products.mma(architecture, atom, values[a], values[b], values[c])
                if not (architecture.is_cdna or atom.is_fma):
                    # Or LLVM sinks it to the branch that stores it, and spills its operands.
                    self.builder.emit(f"call void (...) @{gcn.USE}({total.typed})")
                return total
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
            case ir.SchedulingBarrier(crossing=crossing, finished=finished):
                for value in finished:
                    self.builder.emit(f"call void (...) @{gcn.USE}({self.values[value].typed})")
                mask = self.builder.int32(gcn.CROSSINGS[crossing])
                self.builder.run(gcn.SCHEDULING_BARRIER, mask)
            case ir.Prefetch(level=level):
                if self._architecture.is_gfx1250:  # it is only a hint, which the others lack
                    scope = self.builder.int32(gcn.PREFETCH_SCOPES[level])
                    self.builder.run(gcn.PREFETCH, self.prefetched(statement), scope)
            case ir.AsyncCopy() if self.chip.async_copy:
                self._copies.start(statement)
            case ir.CommitCopies() if self.chip.async_copy:
                self._copies.commit()
            case ir.AwaitCopies() if self.chip.async_copy:
                self._copies.wait(statement)
            case ir.TensorCopy() if self.chip.tensor_copy:
                copies.start_tensor_copy(self, statement)
            case ir.AwaitTensorCopies() if self.chip.tensor_copy:
                copies.await_tensor_copies(self, statement)
            case _:
                raise self.lacks(statement)


def _is_coherent(access: ir.Load | ir.Store) -> bool:
    return access.cache is ir.Cache.COHERENT and not isinstance(access.memory, ir.Shared)
