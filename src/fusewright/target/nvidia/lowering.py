"""A kernel as a PTX entry with one pointer for each parameter, and dynamic shared memory."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.target.chip import Chip
from fusewright.target.llvm.builder import Operand, Raw
from fusewright.target.llvm.lowering import Lowering, is_constant
from fusewright.target.llvm.offsets import advance
from fusewright.target.llvm.vectors import join
from fusewright.target.nvidia import memory, ptx, warp
from fusewright.target.nvidia.arithmetic import NvidiaArithmetic
from fusewright.target.nvidia.chips import GENERATIONS

_SHARED_MEMORY = "@__fusewright_shared"


class NvidiaLowering(Lowering):
    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        self._generation = GENERATIONS[chip.name]
        super().__init__(kernel, chip, NvidiaArithmetic(self._generation))
        waits = (ir.AwaitSignal, ir.AwaitProducer) if chip.overlaps_launches else (ir.AwaitSignal,)
        self._early = _before_a_wait(kernel.body, waits)
        self._stored = {s.memory for s in ir.walk(kernel.body) if isinstance(s, ir.Store)}

    def module(self) -> str:
        kernel, builder, generation = self.kernel, self.builder, self._generation
        for index, parameter in enumerate(kernel.parameters):
            self.bases[parameter] = Raw(ptx.GLOBAL, f"%parameter{index}")
        for array, offset in kernel.shared_offsets.items():
            builder.add_global(
                f"{_SHARED_MEMORY} = external addrspace(3) global [0 x i8], align 128"
            )
            self.bases[array] = advance(Raw(ptx.SHARED, _SHARED_MEMORY), builder.int32(offset))
        self.lower(kernel.body)
        parameters = ", ".join(self.bases[parameter].typed for parameter in kernel.parameters)
        warps = -(-kernel.threads // kernel.lanes)
        fit = min(generation.resident_blocks, generation.resident_threads // kernel.lanes // warps)
        return builder.module(
            f"ptx_kernel void @{kernel.name}({parameters}) nounwind convergent "
            f'"no-builtins" "nvvm.reqntid"="{kernel.threads}" '
            f'"nvvm.minctasm"="{max(1, min(kernel.resident_blocks, fit))}"'
        )

    def position(self, place: ir.Place) -> Operand:
        count = self.kernel.threads if place is ir.Place.THREAD else max(self.kernel.blocks, 1)
        call = f"call range(i32 0, {count}) i32 @{ptx.POSITIONS[place]}()"
        return self.builder.define(ir.Type(DType.I32), call)

    def merge_bits(self, word: Operand, mask: int, fill: int) -> Operand:
        # LLVM would split this into two instructions, which ptxas does not join again.
        text = ptx.MERGE_BITS.format(mask=mask, fill=fill)
        scalar = ir.Type(word.dtype)
        return join([ptx.pure(self.builder, text, scalar, part)[0] for part in word.elements()])

    def load(self, load: ir.Load, type: ir.Type) -> Operand:
        movable = is_constant(load.memory) and load not in self._early
        is_gather = load.offset.type.width > 1
        part, alignment = (ir.Type(type.dtype), 1) if is_gather else (type, load.alignment)
        return join(
            [
                memory.load(self.builder, address, part, alignment, load.cache, is_movable=movable)
                for address in self._addresses(load)
            ]
        )

    def store(self, store: ir.Store, value: Operand) -> None:
        is_scatter = store.offset.type.width > 1
        parts, alignment = (value.elements(), 1) if is_scatter else ([value], store.alignment)
        for address, part in zip(self._addresses(store), parts, strict=True):
            memory.store(address, part, alignment)

    def _addresses(self, access: ir.Load | ir.Store) -> Iterator[Raw]:
        for offset in self.values[access.offset].elements():
            yield self.offsets.address(self.bases[access.memory], access.memory, offset)

    def count_in(self, counter: Raw, last: Operand) -> Operand:
        return ptx.ordered(self.builder, ptx.COUNT_IN, last.type, counter, last)[0]

    def define_on_target(self, definition: ir.Definition) -> Operand:
        values = self.values
        if self.kernel.threads % self.kernel.lanes:
            raise KernelError(
                f"this needs whole warps, but there are {self.kernel.threads} threads"
            )
        match definition:
            case ir.LaneRead():
                return warp.read_lane(values[definition.value], values[definition.lane])
            case ir.LaneReduce(op=op, value=value, lanes=lanes):
                return warp.reduce(self._generation, self.arithmetic, op, values[value], lanes)
            case ir.Mma(atom=atom, a=a, b=b, c=c):
                return warp.mma(atom, values[a], values[b], values[c])
            case _:
                raise self.lacks(definition)

    def run_on_target(self, statement: ir.Statement) -> None:
        builder = self.builder
        match statement:
            case ir.Barrier():
                ptx.effect(builder, ptx.WARP_BARRIER if statement.warp_only else ptx.BLOCK_BARRIER)
            case ir.AwaitProducer() | ir.ReleaseConsumer() if not self.chip.overlaps_launches:
                pass
            case ir.AwaitProducer():
                ptx.effect(builder, ptx.AWAIT_PRODUCER)
            case ir.ReleaseConsumer():
                ptx.effect(builder, ptx.RELEASE_CONSUMER)
            case ir.Prefetch(memory=source):
                # PTX does not promise that a prefetch outside any allocation is harmless.
                offset = self.values[statement.offset].convert(DType.U64).at_most(source.size - 1)
                address = self.offsets.address(self.bases[source], source, offset)
                ptx.effect(builder, ptx.PREFETCH, address)
            case ir.InitSignal() if self.chip.bulk_copy:
                ptx.effect(
                    builder, ptx.INIT_SIGNAL, self.address(statement.signals, statement.slot)
                )
            case ir.BulkCopy() if self.chip.bulk_copy:
                self._bulk_copy(statement)
            case ir.AwaitSignal() if self.chip.bulk_copy:
                signal = self.address(statement.signals, statement.slot)
                parity = self.values[statement.phase].convert(DType.U32) & 1
                ptx.effect(builder, ptx.AWAIT_SIGNAL, signal, parity)
            case _:
                raise self.lacks(statement)

    def _bulk_copy(self, copy: ir.BulkCopy) -> None:
        builder, signal = self.builder, self.address(copy.signals, copy.slot)
        if any({t.destination, t.source} & self._stored for t in copy.transfers):
            ptx.effect(builder, ptx.PROXY_FENCE)  # barriers do not order stores before the engine
        sizes = [transfer.count * transfer.source.dtype.bytes for transfer in copy.transfers]
        ptx.effect(builder, ptx.EXPECT_BYTES, signal, builder.int32(sum(sizes)))
        text, policy = ptx.BULK_COPY, []
        if copy.cache is ir.Cache.STREAM:
            text = ptx.BULK_COPY_WITH_POLICY
            policy = ptx.pure(builder, ptx.EVICT_FIRST_POLICY, ir.Type(DType.U64))
        for transfer, size in zip(copy.transfers, sizes, strict=True):
            destination = self.address(transfer.destination, transfer.to)
            source = self.address(transfer.source, transfer.start)
            ptx.effect(builder, text, destination, source, builder.int32(size), signal, *policy)


def _before_a_wait(body: ir.Body, waits: tuple[type[ir.Statement], ...]) -> set[ir.Statement]:
    """The statements that a wait may follow. Their loads are early on purpose."""
    for end in range(len(body), 0, -1):
        if any(isinstance(statement, waits) for statement in ir.walk(body[end - 1 : end])):
            return set(ir.walk(body[:end]))
    return set()
