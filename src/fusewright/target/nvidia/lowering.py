"""A kernel as a PTX entry with a pointer or tensor map per parameter, and dynamic shared memory."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.target.chip import Chip
from fusewright.target.llvm.builder import UNSIGNED, LlvmValue, Raw, spell
from fusewright.target.llvm.gpu import GLOBAL, SHARED, GpuLowering
from fusewright.target.llvm.lowering import INVARIANT, is_constant
from fusewright.target.llvm.offsets import advance
from fusewright.target.llvm.vectors import join
from fusewright.target.nvidia import atomics, copies, hazards, products, ptx, warp, wgmma
from fusewright.target.nvidia.arithmetic import NvidiaArithmetic
from fusewright.target.nvidia.chips import GENERATIONS
from fusewright.target.nvidia.roles import RoleLowering
from fusewright.target.nvidia.saturation import ByteCasts

_SHARED_MEMORY = "@__fusewright_shared"


class NvidiaLowering(GpuLowering):
    positions = ptx.POSITIONS

    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        self._generation = GENERATIONS[chip.name]
        super().__init__(kernel, chip, arithmetic := NvidiaArithmetic(self._generation))
        self._casts = ByteCasts(kernel.body, arithmetic, self.values)
        waits = (ir.AwaitMbarrier, *[ir.GridDependencyWait] * chip.dependent_launch)
        self._early = _before_a_wait(kernel.body, waits)
        self._fenced = hazards.fenced_barriers(kernel.body) if chip.group_atoms else set()
        self._fenced |= hazards.fenced_releases(kernel.body)
        self._fenced_after = hazards.fenced_waits(kernel.body)
        self._fenced_after |= hazards.fenced_initialisations(kernel.body)
        self._roles = RoleLowering(self)
        self._written = hazards.written_before_copies(kernel.body)
        self._overwriting = hazards.overwriting_batches(kernel.body)
        self._pinned = wgmma.waits_after_work(kernel.body)
        batches = [each for each in ir.walk(kernel.body) if isinstance(each, ir.WgmmaBatch)]
        totals = dict.fromkeys(p.accumulator for batch in batches for p in batch.products)
        self._accumulators = {each: wgmma.Accumulator(self.builder, each.type) for each in totals}
        self.variables.update(self._accumulators)
        self.thread = self.special_register(ir.Coordinate.THREAD)
        if batches or self._roles.most:  # descriptors and roles belong in uniform registers
            self.make_warp_uniform(lambda x: warp.read_lane(x, self.builder.int32(0)))

    def module(self) -> str:
        kernel, builder, generation = self.kernel, self.builder, self._generation
        parameters = ", ".join(self._bind_parameters())
        is_swizzled = any(array.swizzled for array in kernel.shared)
        alignment = ir.SWIZZLE_ROW * (ir.SWIZZLE_ROWS if is_swizzled else 1)
        self.bind_shared(
            _SHARED_MEMORY, f"external addrspace(3) global [0 x i8], align {alignment}"
        )
        self.lower(kernel.body)
        warps = -(-kernel.threads // kernel.lanes)
        fit = min(generation.resident_blocks, generation.resident_threads // kernel.lanes // warps)
        cap = f' "nvvm.maxnreg"="{kernel.most_registers}"' if kernel.most_registers else ""
        return builder.module(
            f"ptx_kernel void @{kernel.name}({parameters}) nounwind convergent "
            f'"no-builtins" "nvvm.reqntid"="{kernel.threads}" '
            f'"nvvm.minctasm"="{max(1, min(kernel.resident_blocks, fit))}"{cap}'
        )

    def _bind_parameters(self) -> list[str]:
        """Gives their declarations."""
        declarations = []
        for index, parameter in enumerate(self.kernel.parameters):
            name, is_map = f"%parameter{index}", isinstance(parameter, ir.TensorMapped)
            self.bases[parameter] = Raw(ptx.GENERIC if is_map else GLOBAL, name)
            declarations.append(f"{ptx.TENSOR_MAP if is_map else GLOBAL} {name}")
        maps = [base for base in self.bases.values() if base.spelling == ptx.GENERIC]
        if maps and self.chip.bulk_copy:
            with self.builder.when(self.thread < self.kernel.lanes):
                for each in maps:
                    ptx.effect(self.builder, ptx.PREFETCH_TENSOR_MAP, each)
        return declarations + [scalar.typed for scalar in self.scalars.values()]

    def _define(self, definition: ir.Producer) -> LlvmValue:
        short = self._casts.shortened(definition) if isinstance(definition, ir.Compute) else None
        return super()._define(definition) if short is None else short

    def merge_bits(self, word: LlvmValue, mask: int, fill: int) -> LlvmValue:
        # LLVM would split this into two instructions, which ptxas does not join again.
        text = ptx.MERGE_BITS.format(mask=mask, fill=fill)
        scalar = ir.Type(word.dtype)
        return join([ptx.pure(self.builder, text, scalar, part)[0] for part in word.elements()])

    def load_words(self, load: ir.Load, pointer: Raw, words: ir.Type) -> LlvmValue:
        # Only a load of a constant may be movable: LLVM and ptxas then take it across any wait.
        is_movable, count = is_constant(load.memory) and load not in self._early, words.width
        if load.cache is ir.Cache.DEFAULT or pointer.spelling == SHARED:
            suffix = f", align {count * words.dtype.bytes}{INVARIANT if is_movable else ''}"
            return self.builder.define(words, f"load {spell(words)}, {pointer.typed}{suffix}")
        qualifiers = ptx.CACHE_OPERATORS[load.cache] + (".nc" if is_movable else "")
        shape, targets = (f".v{count}", ptx.registers(0, count)) if count > 1 else ("", "$0")
        text = f"ld.global{qualifiers}{shape}.u{words.dtype.bits} {targets}, [${count}];"
        register = UNSIGNED[max(words.dtype.bits, 16)]  # there are no registers of one byte
        loaded = ptx.ordered(self.builder, text, ir.Type(register, count), pointer)
        return join(loaded).convert(words.dtype)

    def store_words(self, store: ir.Store, pointer: Raw, words: LlvmValue) -> None:
        count, bits = words.width, words.dtype.bits
        if store.cache is ir.Cache.DEFAULT or pointer.spelling == SHARED:
            self.builder.emit(f"store {words.typed}, {pointer.typed}, align {count * bits // 8}")
            return
        shape, sources = (f".v{count}", ptx.registers(1, count)) if count > 1 else ("", "$1")
        text = f"st.global{ptx.CACHE_OPERATORS[store.cache]}{shape}.u{bits} [$0], {sources};"
        ptx.effect(self.builder, text, pointer, *words.convert(UNSIGNED[max(bits, 16)]).elements())

    def count_in(self, counter: Raw, last: LlvmValue) -> LlvmValue:
        return ptx.ordered(self.builder, ptx.COUNT_IN, last.type, counter, last)[0]

    def atomic(self, atomic: ir.Atomic) -> LlvmValue:
        return atomics.update(self, atomic, self._generation)

    def _print(self, statement: ir.Print) -> None:
        """`vprintf` takes its numbers in memory. Each has 8 bytes."""
        builder = self.builder
        numbers = builder.allocate(f"[{max(len(statement.values), 1)} x i64], align 8")
        for place, value in enumerate(statement.values):
            slot = advance(numbers, builder.int32(place), 8)
            builder.emit(f"store {self.values[value].typed}, {slot.typed}")
        text = builder.string(statement.format, space=1)
        builder.add_global("declare i32 @vprintf(ptr, ptr)")
        generic = builder.raw(ptx.GENERIC, f"addrspacecast {text.typed} to {ptx.GENERIC}")
        builder.call(ir.Type(DType.I32), "vprintf", generic, numbers)

    def define_on_target(self, definition: ir.Producer) -> LlvmValue:
        values = self.values
        self.require_whole_warps()
        match definition:
            case ir.LaneRead():
                return warp.read_lane(values[definition.value], values[definition.lane])
            case ir.LaneReduce(op=op, value=value, lanes=lanes):
                return warp.reduce(self._generation, self.arithmetic, op, values[value], lanes)
            case ir.Mma(atom=atom, a=a, b=b, c=c):
                return products.mma(atom, values[a], values[b], values[c])
            case ir.ScaledMma(atom=scaled) if scaled in self.chip.scaled_atoms:
                return products.scaled_mma(definition, values)
            case ir.LoadMatrices(result=result, transposed=transposed):
                row = self.address(definition.memory, definition.offset)
                return warp.load_matrices(self.builder, row, result.type, transposed)
            case _:
                raise self.lacks(definition)

    def fork(self, roles: ir.Roles) -> None:
        if self.chip.warp_roles:
            self._roles.fork(roles)
        else:
            super().fork(roles)

    def run_on_target(self, statement: ir.Statement) -> None:
        if statement in self._fenced:
            ptx.effect(self.builder, ptx.SHARED_PROXY_FENCE)
        self._run(statement)
        if statement in self._fenced_after:
            ptx.effect(self.builder, ptx.SHARED_PROXY_FENCE)

    def _run(self, statement: ir.Statement) -> None:
        builder = self.builder
        match statement:
            case ir.Barrier():
                ptx.effect(
                    builder, ptx.WARP_BARRIER if statement.warp_only else self._roles.barrier
                )
            case ir.NamedBarrier() if self.chip.warp_roles:
                self._roles.named_barrier(statement)
            case ir.GridDependencyWait() | ir.LaunchDependents() if not self.chip.dependent_launch:
                pass
            case ir.GridDependencyWait():
                ptx.effect(builder, ptx.GRID_DEPENDENCY_WAIT)
            case ir.LaunchDependents():
                ptx.effect(builder, ptx.LAUNCH_DEPENDENTS)
            case ir.Prefetch():
                address = self.prefetched(statement)
                ptx.effect(builder, ptx.PREFETCH.format(level=statement.level.value), address)
            case ir.SchedulingBarrier():
                ptx.effect(builder, ptx.SCHEDULING_FENCE)
            case ir.Print():
                self._print(statement)
            case ir.InitMbarrier() if self.chip.bulk_copy:
                text = ptx.INIT_MBARRIER.format(arrivals=statement.mbarriers.arrivals)
                ptx.effect(builder, text, self.address(statement.mbarriers, statement.slot))
            case ir.ArriveMbarrier() if self.chip.bulk_copy:
                copies.arrive(self, statement)
            case ir.BulkCopy() if self.chip.bulk_copy:
                space = self._generation.copy_space
                copies.bulk_copy(self, statement, self._written[statement], space)
            case ir.AwaitMbarrier() if self.chip.bulk_copy:
                mbarrier = self.address(statement.mbarriers, statement.slot)
                parity = self.values[statement.phase].convert(DType.U32) & 1
                ptx.effect(builder, ptx.AWAIT_MBARRIER, mbarrier, parity)
            case ir.AsyncCopy() if self.chip.async_copy:
                copies.thread_copy(self, statement)
            case ir.CommitCopies() if self.chip.async_copy:
                ptx.effect(builder, ptx.COMMIT_COPIES)
            case ir.AwaitCopies() if self.chip.async_copy:
                ptx.effect(builder, ptx.AWAIT_COPIES.format(pending=statement.pending))
            case ir.WgmmaBatch():
                self._start_products(statement)
            case ir.AwaitWgmma() if self.chip.group_atoms:
                if statement in self._pinned:
                    ptx.effect(builder, ptx.SCHEDULING_FENCE)
                ptx.effect(builder, ptx.AWAIT_PRODUCTS.format(pending=statement.pending))
            case _:
                raise self.lacks(statement)

    def _start_products(self, batch: ir.WgmmaBatch) -> None:
        if batch.atom not in self.chip.group_atoms:
            raise KernelError(f"{self.chip.name} has no matrix instruction {batch.atom.name}")
        if batch in self._overwriting:
            raise KernelError(
                "these products' registers are computed anew before the products are awaited; "
                "wait first, or let two batches take turns in each iteration"
            )
        wgmma.start_batch(self.builder, batch, self._accumulators, self._product_operand)

    def _product_operand(self, operand: ir.Ssa | ir.MatrixDescriptor) -> LlvmValue:
        if isinstance(operand, ir.Ssa):
            return self.values[operand]
        base, offset = self.bases[operand.memory], self.values[operand.offset]
        return wgmma.descriptor_word(base, operand, offset, self.offsets)


def _before_a_wait(body: ir.Body, waits: tuple[type[ir.Statement], ...]) -> set[ir.Statement]:
    """The statements that a wait may follow. Their loads are early on purpose."""
    for end in range(len(body), 0, -1):
        if any(isinstance(statement, waits) for statement in ir.walk(body[end - 1 : end])):
            if isinstance(last := body[end - 1], ir.Roles):
                inside = (_before_a_wait(role.body, waits) for role in last.roles)
                return set(ir.walk(body[: end - 1])).union(*inside)
            return set(ir.walk(body[:end]))
    return set()
