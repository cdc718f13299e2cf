"""Copies from global memory to LDS that pass no register, and the waits for them."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.target.amd import buffers, gcn, in_flight, lanes
from fusewright.target.amd.chips import Architecture
from fusewright.target.llvm.builder import LlvmValue, Raw, listed, spell
from fusewright.target.llvm.gpu import GLOBAL
from fusewright.target.llvm.lowering import Lowering
from fusewright.target.llvm.vectors import join

_ZEROS = "@__fusewright_zeros"
_ENABLED, _IS_TENSOR = 1, 2 << 62  # in a descriptor of the TDM


class Copies:
    def __init__(self, lowering: Lowering, architecture: Architecture) -> None:
        self._lowering, self._architecture = lowering, architecture
        self._builder = builder = lowering.builder
        self._spared = in_flight.spared_copies(lowering.kernel)
        # Where the number depends on the path, the thread keeps count. LLVM drops what is unused.
        self._counts = [
            builder.slot_holding(builder.int32(gcn.MOST_PENDING))
            for _ in range(in_flight.depth(lowering.kernel))
        ]
        # LLVM would wait for every copy before any use of LDS, unless told that they are apart.
        self.lds_notes = self._copy_notes = ""
        if self._spared and architecture.is_cdna:
            domain = builder.distinct_metadata()
            scope = builder.distinct_metadata(domain)
            self.lds_notes = f", !noalias !{{{scope}}}"
            self._copy_notes = f", !alias.scope !{{{scope}}}"

    def start(self, copy: ir.AsyncCopy) -> None:
        lowering, builder, transfer = self._lowering, self._builder, copy.transfer
        size, chip = transfer.count * transfer.source.dtype.bytes, lowering.chip
        if size not in chip.async_copy_bytes or copy.in_order < chip.async_copy_in_order:
            raise KernelError(f"{chip.name} cannot copy {size} bytes to any place in shared memory")
        valid = None if copy.valid is None else lowering.values[copy.valid]
        zero = builder.int32(0)
        if not self._architecture.is_cdna:
            to = lowering.address(transfer.destination, transfer.to)
            name = gcn.ASYNC_TO_LDS.format(bits=8 * size)
            builder.run(name, self._source(transfer, valid), to, zero, zero)
        elif buffers.fits(transfer.source):
            access = buffers.BufferAccess(lowering, transfer.source, transfer.start, valid)
            access.copy_to_lds(self._row(transfer), size, self._copy_notes)
        else:
            source, row = self._source(transfer, valid), self._row(transfer)
            arguments = listed([source, row, builder.int32(size), zero, zero])
            builder.emit(f"call void @{gcn.GLOBAL_TO_LDS}({arguments}){self._copy_notes}")
        for count in self._counts:
            count.set(count.get() + 1)

    def commit(self) -> None:
        counts = [self._builder.int32(0), *(count.get() for count in self._counts)]
        for slot, count in zip(self._counts, counts, strict=False):
            slot.set(count)

    def wait(self, wait: ir.AwaitCopies) -> None:
        builder, (least, most) = self._builder, self._spared[wait]
        self._spare(most)
        if least < most:
            with builder.when(self._counts[wait.pending].get() < most):
                self._spare(least)
        builder.emit(f"fence {gcn.WAVE} acq_rel")  # no access to LDS moves across the wait

    def _spare(self, copies: int) -> None:
        builder = self._builder
        if self._architecture.is_cdna:
            builder.run(gcn.WAIT, builder.int32(gcn.cdna_wait(memory=copies)))
        else:
            builder.run(gcn.WAIT_FOR_ASYNC, builder.int16(copies))

    def _row(self, transfer: ir.RangeTransfer) -> Raw:
        """Where lane 0 writes. The hardware adds each lane's distance."""
        lowering, array = self._lowering, transfer.destination
        first = lanes.uniform(lowering.values[transfer.to])
        return lowering.offsets.address(lowering.bases[array], array, first)

    def _source(self, transfer: ir.RangeTransfer, valid: LlvmValue | None) -> Raw:
        """With no range to fall out of, a lane that is not valid copies constant zeros."""
        address = self._lowering.address(transfer.source, transfer.start)
        if valid is None:
            return address
        self._builder.add_global(
            f"{_ZEROS} = internal addrspace(1) constant [16 x i8] zeroinitializer, align 16"
        )
        choices = f"{address.typed}, {GLOBAL} {_ZEROS}"
        return self._builder.raw(GLOBAL, f"select {valid.typed}, {choices}")


def start_tensor_copy(lowering: Lowering, copy: ir.TensorCopy) -> None:
    """gfx1250's Tensor Data Mover (TDM) takes a descriptor in a wave's scalar registers."""
    builder, transfer = lowering.builder, copy.transfer

    def word(value: int) -> LlvmValue:
        return builder.constant(ir.Type(DType.U32), [value])

    def number(address: Raw, dtype: DType) -> LlvmValue:
        type = ir.Type(dtype)
        return lanes.uniform(builder.define(type, f"ptrtoint {address.typed} to {spell(type)}"))

    to = number(lowering.address(transfer.destination, transfer.to), DType.U32)
    source = number(lowering.address(transfer.source, transfer.start), DType.U64) | _IS_TENSOR
    rows, columns = (
        lanes.uniform(lowering.values[extent].at_least(0)).view(DType.U32) for extent in copy.inside
    )
    shape = [  # the extents have 32 bits, the box 16 and the stride 48, packed with no gaps
        word(_format(copy)),
        columns << 16,
        columns >> 16 | rows << 16,
        rows >> 16 | copy.columns << 16,
        word(copy.rows),
        word(copy.stride % 2**32),
        word(copy.stride >> 32),
        word(0),
    ]
    places = join([word(_ENABLED), to, source.view(DType.U32)])
    builder.run(gcn.TENSOR_TO_LDS, places, join(shape), builder.int32(0))


def await_tensor_copies(lowering: Lowering, wait: ir.AwaitTensorCopies) -> None:
    builder = lowering.builder
    builder.run(gcn.WAIT_FOR_TENSORS, builder.int16(min(wait.pending, gcn.MOST_PENDING)))
    builder.emit(f"fence {gcn.WAVE} acq_rel")


def _format(copy: ir.TensorCopy) -> int:
    """The size of an element, and the gap after each row. Lengths count 4-byte words."""
    size = copy.transfer.source.dtype.bytes
    fields = size.bit_length() - 1 << 16
    if copy.padding:
        interval, gap = copy.columns * size // 4, copy.padding * size // 4
        fields |= 1 << 20 | interval.bit_length() - 2 << 22 | gap - 1 << 25
    return fields
