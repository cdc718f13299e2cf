"""Asynchronous copies to shared memory, by a thread or by TMA, and their waits."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.target.llvm.builder import Typed
from fusewright.target.llvm.lowering import Lowering
from fusewright.target.nvidia import ptx


def thread_copy(lowering: Lowering, copy: ir.AsyncCopy) -> None:
    builder, transfer = lowering.builder, copy.transfer
    size = transfer.count * transfer.source.dtype.bytes
    arguments: list[Typed] = [
        lowering.address(transfer.destination, transfer.to),
        lowering.address(transfer.source, transfer.start),
    ]
    text = f"{ptx.THREAD_COPIES[size]} [$0], [$1], {size}"
    if copy.valid is not None:
        arguments.append(lowering.values[copy.valid].select(builder.int32(size), 0))
        text += ", $2"  # how many bytes to read; the rest are zeros
    ptx.effect(builder, text + ";", *arguments)


def arrive(lowering: Lowering, arrival: ir.ArriveMbarrier) -> None:
    builder, mbarrier = lowering.builder, lowering.address(arrival.mbarriers, arrival.slot)
    if arrival.by is ir.ArrivalKind.WARP:
        lane = lowering.position(ir.Coordinate.THREAD) & lowering.kernel.lanes - 1
        ptx.effect(builder, ptx.WARP_BARRIER)
        ptx.effect(builder, ptx.ARRIVE_IN_LANE_ZERO, mbarrier, lane)
    else:
        text = ptx.ARRIVE if arrival.by is ir.ArrivalKind.THREAD else ptx.ARRIVE_AFTER_COPIES
        ptx.effect(builder, text, mbarrier)


def bulk_copy(lowering: Lowering, copy: ir.BulkCopy, written: set[ir.Memory], space: str) -> None:
    """`written` are those of its memories that need a fence first."""
    builder, mbarrier = lowering.builder, lowering.address(copy.mbarriers, copy.slot)
    if written:
        is_shared = all(isinstance(memory, ir.Shared) for memory in written)
        ptx.effect(builder, ptx.SHARED_PROXY_FENCE if is_shared else ptx.PROXY_FENCE)
    sizes = [transfer.count * transfer.source.dtype.bytes for transfer in copy.transfers]
    ptx.effect(builder, ptx.EXPECT_BYTES, mbarrier, builder.int32(sum(sizes)))
    policy = []
    if copy.cache is ir.Cache.STREAM:
        policy = ptx.pure(builder, ptx.EVICT_FIRST_POLICY, ir.Type(DType.U64))
    for transfer, size in zip(copy.transfers, sizes, strict=True):
        source: list[Typed]
        if isinstance(transfer, ir.TmaTransfer):
            rank, values = len(transfer.source.extents), lowering.values
            corner, taps = transfer.corner[:rank], transfer.corner[rank:]
            source = [lowering.bases[transfer.source], *(values[each] for each in corner)]
            source += (values[each].convert(DType.I16) for each in taps)
            name = ptx.TILE_COPY.format(rank=rank, space=space, mode=".im2col" * bool(taps))
            place = f"[$2, {ptx.registers(3, rank)}], [$1]"
            place += f", {ptx.registers(3 + rank, len(taps))}" * bool(taps)
        else:
            source = [lowering.address(transfer.source, transfer.start), builder.int32(size)]
            name, place = ptx.BULK_COPY.format(space=space), "[$2], $3, [$1]"
        hint, last = (".L2::cache_hint", f", ${2 + len(source)}") if policy else ("", "")
        to = lowering.address(transfer.destination, transfer.to)
        ptx.effect(builder, f"{name}{hint} [$0], {place}{last};", to, mbarrier, *source, *policy)
