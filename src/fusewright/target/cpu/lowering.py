"""A kernel as `void name(ptr arguments, i32 first_block, i32 end_block)`.

`arguments` is an array of one pointer for each parameter, and then 8 bytes for each scalar. The
code calls nothing outside itself, unless it prints.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.target.chip import Chip
from fusewright.target.cpu.arithmetic import CpuArithmetic
from fusewright.target.cpu.chips import MOST_THREADS, has_feature, is_arm
from fusewright.target.cpu.integers import integer_dot
from fusewright.target.cpu.registers import by_registers
from fusewright.target.cpu.requantising import requantised
from fusewright.target.cpu.threads import Turns
from fusewright.target.llvm import atomics
from fusewright.target.llvm.builder import LlvmValue, Raw, listed, spell
from fusewright.target.llvm.loops import CountedLoop
from fusewright.target.llvm.lowering import INVARIANT, Lowering, is_constant
from fusewright.target.llvm.makers import Makers
from fusewright.target.llvm.offsets import advance

# On x86-64 the stack probe of a large frame overwrites r11, which is free only on entry. So the
# prologue must stay there, and not sink to the first block that needs the stack.
LLVM_OPTIONS = ("-enable-shrink-wrap=false",)

_INT32 = ir.Type(DType.I32)
_SHARED_ALIGNMENT = 128
_SHUFFLES = {  # by a vector's bytes
    16: "llvm.aarch64.neon.tbl1.v16i8",
    32: "llvm.x86.avx2.pshuf.b",
    64: "llvm.x86.avx512.pshuf.b.512",
}
_WITHOUT_EFFECT = ir.Barrier | ir.GridDependencyWait | ir.LaunchDependents


class CpuLowering(Lowering):
    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        super().__init__(kernel, replace(chip, max_threads=MOST_THREADS), CpuArithmetic(chip))
        self._block = self.builder.slot(_INT32)
        self._turns = Turns(self) if kernel.threads > 1 else None
        self._makers = Makers(kernel.body)

    def module(self) -> str:
        builder = self.builder
        for index, parameter in enumerate(self.kernel.parameters):
            argument = advance(Raw("ptr", "%arguments"), builder.int32(index), 8)
            self.bases[parameter] = builder.raw("ptr", f"load ptr, {argument.typed}")
        for index, (scalar, value) in enumerate(self.scalars.items(), len(self.kernel.parameters)):
            argument = advance(Raw("ptr", "%arguments"), builder.int32(index), 8)
            load = f"load {spell(value.type)}, {argument.typed}"
            self.scalars[scalar] = builder.define(value.type, load)
        for array in self.kernel.shared:
            size = array.size * array.dtype.bytes
            self.bases[array] = builder.allocate(f"[{size} x i8], align {_SHARED_ALIGNMENT}")
        first, end = (LlvmValue(builder, _INT32, name) for name in ("%first_block", "%end_block"))
        # Clamping tells LLVM the range of a block's number.
        first, end = first.at_least(0), end.at_most(self.kernel.blocks)
        CountedLoop(self.offsets, 1, self._run_block).emit(first, end, unroll=1)
        bits = 8 * self.chip.vector_bytes
        return builder.module(
            f"void @{self.kernel.name}(ptr %arguments, i32 %first_block, i32 %end_block) nounwind "
            f'"no-builtins" "probe-stack"="inline-asm" '
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        )

    def _run_block(self, block: LlvmValue) -> None:
        self._block.set(block)
        (self._turns or self).lower(self.kernel.body)

    def _define(self, definition: ir.Producer) -> LlvmValue:
        # Threads that take turns keep only the values that the kernel itself reads.
        if isinstance(definition, ir.Compute) and not (self._turns or is_arm(self.chip.triple)):
            codes = requantised(definition, self._makers, self.values, self.chip)
            if codes is not None:
                return codes
        return super()._define(definition)

    def position(self, place: ir.Coordinate) -> LlvmValue:
        if place is ir.Coordinate.BLOCK:
            return self._block.get()
        return self._turns.thread if self._turns else self.builder.int32(0)

    def permute(self, sources: Sequence[LlvmValue], picks: Sequence[int]) -> LlvmValue:
        """AVX2 is slow to move floats between a register's halves, but a load can fill both."""
        first, lanes = sources[0], self.chip.vector_bytes // 4
        is_spread = len(sources) == 1 and first.width in (2, 4) and len(picks) == lanes == 8
        if not is_spread or first.dtype is not DType.F32 or len(set(picks)) == 1:
            return super().permute(sources, picks)
        copies = super().permute(sources, [n % first.width for n in range(lanes)])
        kept = self.builder.call(copies.type, "llvm.arithmetic.fence", copies)
        return super().permute([kept], [n // 4 * 4 + pick for n, pick in enumerate(picks)])

    def load(self, load: ir.Load, type: ir.Type) -> LlvmValue:
        if (looked_up := self._looked_up(load)) is not None:
            return looked_up
        address = self.address(load.memory, load.offset)
        if load.mask:
            kind = "gather" if load.offset.type.width > 1 else "load"
            given = address, self.values[load.mask], Raw(spell(type), "zeroinitializer")
            return self.builder.call(type, f"llvm.masked.{kind}", *given)
        if load.offset.type.width > 1:
            every, unused = self._first(type.width, type), Raw(spell(type), "poison")
            return self.builder.call(type, "llvm.masked.gather", address, every, unused)
        if whole := self._masked_type(type):
            zeros = Raw(spell(whole), "zeroinitializer")
            mask = self._first(type.width, whole)
            loaded = self.builder.call(whole, "llvm.masked.load", address, mask, zeros)
            return self.permute([loaded], range(type.width))
        suffix = f", align {_alignment(load)}{INVARIANT if is_constant(load.memory) else ''}"
        return self.builder.define(type, f"load {spell(type)}, {address.typed}{suffix}")

    def _looked_up(self, load: ir.Load) -> LlvmValue | None:
        """A shuffle reads 16 bytes of a block's table for all lanes. High bits pick among such."""
        memory, lanes = load.memory, self.chip.vector_bytes
        is_small = isinstance(memory, ir.Shared) and memory.dtype is DType.U8
        is_small = is_small and memory.size in (16, 256)
        shuffle = _SHUFFLES.get(lanes) if lanes > 16 or is_arm(self.chip.triple) else None
        if not (is_small and shuffle and load.offset.type.width > 1) or load.mask:
            return None
        whole = ir.Type(DType.U8, 16)

        def read(places: LlvmValue, first: int, count: int) -> LlvmValue:
            if half := count // 32 * 16:
                low, high = (read(places, first + n, half) for n in (0, half))
                return (places & half).equals(0).select(low, high)
            address = advance(self.bases[memory], self.builder.int32(first))
            piece = self.builder.define(whole, f"load {spell(whole)}, {address.typed}")
            within = places & 15 if memory.size > 16 else places
            copies = self.permute([piece], [n % 16 for n in range(lanes)])
            return self.builder.call(copies.type, shuffle, copies, within)

        places = self.values[load.offset].convert(DType.U8)
        return by_registers(lambda each: read(each, 0, memory.size), [places], lanes)

    def store(self, store: ir.Store, value: LlvmValue) -> None:
        address = self.address(store.memory, store.offset)
        if store.mask:
            kind = "scatter" if store.offset.type.width > 1 else "store"
            self.builder.run(f"llvm.masked.{kind}", value, address, self.values[store.mask])
        elif store.offset.type.width > 1:
            self.builder.run(
                "llvm.masked.scatter", value, address, self._first(value.width, value.type)
            )
        elif whole := self._masked_type(value.type):
            padded = self.permute([value], [min(n, value.width - 1) for n in range(whole.width)])
            self.builder.run("llvm.masked.store", padded, address, self._first(value.width, whole))
        elif value.width * value.dtype.bytes == 3:  # AArch64's back end fails on some of these
            for index, byte in enumerate(value.elements()):
                place = advance(address, self.builder.int32(index))
                self.builder.emit(f"store {byte.typed}, {place.typed}")
        else:
            self.builder.emit(f"store {value.typed}, {address.typed}, align {_alignment(store)}")

    def _masked_type(self, type: ir.Type) -> ir.Type | None:
        """The whole vector that serves an odd width in one access, where masks cost nothing."""
        whole = 1 << (type.width - 1).bit_length()
        is_whole = (
            whole == type.width or type.width * type.dtype.bytes % self.chip.vector_bytes == 0
        )
        if is_whole or not has_feature(self.chip.features, "avx512bw"):
            return None
        return ir.Type(type.dtype, whole)

    def _first(self, count: int, type: ir.Type) -> LlvmValue:
        mask = [n < count for n in range(type.width)]
        return self.builder.constant(ir.Type(DType.BOOL, type.width), mask)

    def count_in(self, counter: Raw, last: LlvmValue) -> LlvmValue:
        instruction = f"atomicrmw uinc_wrap {counter.typed}, {last.typed} acq_rel"
        return self.builder.define(last.type, instruction)

    def atomic(self, atomic: ir.Atomic) -> LlvmValue:
        return atomics.update(self, atomic, self.address(atomic.memory, atomic.offset))

    def _print(self, statement: ir.Print) -> None:
        """Straight to standard output, since Python does not flush C's buffer."""
        builder = self.builder
        text, numbers = builder.string(statement.format), [self.values[v] for v in statement.values]
        builder.add_global("declare i32 @dprintf(i32, ptr, ...)")
        arguments = listed([builder.int32(1), text, *numbers])
        builder.define(_INT32, f"call i32 (i32, ptr, ...) @dprintf({arguments})")

    def _scheduling_barrier(self, crossing: ir.Crossing) -> None:
        """LLVM would load early, or keep one loop's constants in registers, and so spill sums."""
        count = self.chip.registers * 4 // self.chip.vector_bytes
        name = "v" if is_arm(self.chip.triple) else "xmm"
        changed = ",".join(f"~{{{name}{n}}}" for n in range(count))
        if crossing is ir.Crossing.ARITHMETIC:
            changed = "~{memory}"
        self.builder.emit(f'call void asm sideeffect "", "{changed}"() nounwind')

    def define_on_target(self, definition: ir.Producer) -> LlvmValue:
        if isinstance(definition, ir.LaneRead | ir.LaneReduce):
            return self.values[definition.value]
        if isinstance(definition, ir.IntegerDot):
            operands = definition.a, definition.b, definition.c
            return integer_dot(self.chip, *(self.values[each] for each in operands))
        raise self.lacks(definition)

    def run_on_target(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Prefetch):
            for_reading, into_every_level, as_data = map(self.builder.int32, (0, 3, 1))
            address = self.address(statement.memory, statement.offset)
            self.builder.run("llvm.prefetch", address, for_reading, into_every_level, as_data)
        elif isinstance(statement, ir.SchedulingBarrier):
            self._scheduling_barrier(statement.crossing)
        elif isinstance(statement, ir.Print):
            self._print(statement)
        elif not isinstance(statement, _WITHOUT_EFFECT):
            raise self.lacks(statement)


def _alignment(access: ir.Load | ir.Store) -> int:
    size = access.memory.dtype.bytes
    if isinstance(access.memory, ir.Shared):
        return min(access.alignment * size, _SHARED_ALIGNMENT)
    return size
