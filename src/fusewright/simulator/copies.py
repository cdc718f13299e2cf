"""Copies from global to shared memory. Data moves at once, and is poison until it is awaited."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.uses import UNIT_BYTES
from fusewright.simulator import tf32, tiles
from fusewright.simulator.batch import Batch
from fusewright.simulator.flights import End, Flights
from fusewright.simulator.memory import Storage
from fusewright.simulator.shared import Incoming
from fusewright.simulator.threads import Threads

Values = Mapping[ir.Ssa, Array]

_TDM_ALIGNMENT_BYTES = 4


def thread_copy(batch: Batch, threads: Threads, copy: ir.AsyncCopy, values: Values) -> Incoming:
    transfer, count, line = copy.transfer, copy.transfer.count, copy.line
    source, offset = batch.launch.parameters[transfer.source], values[transfer.to]
    if copy.in_order:
        expected = offset[:, :1, 0] + count * np.arange(threads.grid.shape[1])
        if astray := threads.where(offset[..., 0] != expected):
            raise KernelError(
                f"{astray.describe()} at {line} does not copy to just after the lane before it, "
                "as this chip needs: permute the source's offsets instead"
            )
    destination = batch.shared[transfer.destination]
    read = source.cells(threads, values[transfer.start], count, count, line)
    to = destination.cells(threads, offset, count, count, line)
    data = source.read(threads_that_read(threads, copy, values), read, line)
    if copy.valid is not None:
        data = np.where(values[copy.valid], data, np.zeros((), data.dtype))
    return destination.start_copy(threads, to, data, line)


def tensor_copy(batch: Batch, warp: Threads, copy: ir.TensorCopy, values: Values) -> End:
    """A padded box. Lane 0 stands for the TDM."""
    transfer, line, threads = copy.transfer, copy.line, warp.only([0])
    operands = [values[each] for each in (transfer.to, transfer.start, *copy.inside)]
    for operand in operands:
        if odd := warp.where((operand != operand[:, :1])[..., 0]):
            raise KernelError(
                f"{odd.describe()} at {line} disagrees with lane 0 about a tensor copy"
            )
    to, start, rows, columns = (each[:, :1].astype(np.int64) for each in operands)
    source = batch.launch.parameters[transfer.source]
    destination = batch.shared[transfer.destination]
    row, column = np.indices((copy.rows, copy.columns)).reshape(2, -1)
    inside = (row < rows) & (column < columns)
    # Elements outside are not read, so the first one, if that is read, stands in for them.
    offsets = np.where(inside[..., :1], start + inside * (row * copy.stride + column), 0)
    read = source.locate(threads, offsets, row.size, 1, line)
    data = source.read(threads.where(inside[..., 0]), read, line)
    data = np.where(inside, data, np.zeros((), data.dtype))
    alignment = max(1, _TDM_ALIGNMENT_BYTES // transfer.source.dtype.bytes)
    pitch = copy.columns + copy.padding
    first = destination.locate(threads, to, copy.rows * pitch - copy.padding, alignment, line)
    return destination.start_copy(threads, first + row * pitch + column, data, line)


def threads_that_read(threads: Threads, copy: ir.AsyncCopy, values: Values) -> Threads | None:
    return threads if copy.valid is None else threads.where(values[copy.valid][..., 0])


def bulk_copy(batch: Batch, threads: Threads, copy: ir.BulkCopy, values: Values) -> None:
    slots, line = batch.use_mbarrier(threads, copy, values[copy.slot]), copy.line
    needed = batch.phases.arrive(threads, slots, line, copies=True)
    for transfer in copy.transfers:
        source, count = batch.launch.parameters[transfer.source], transfer.count
        destination = batch.shared[transfer.destination]
        if isinstance(transfer, ir.TmaTransfer):
            corners = np.hstack([threads.select(values[each]) for each in transfer.corner])
            extents = transfer.source.extents_for(list(batch.launch.scalars.values()))
            mapped = replace(transfer.source, extents=extents)
            data = _read_boxes(source, mapped, threads, corners.astype(np.int64), copy)
            to = _box_cells(destination, threads, values[transfer.to], transfer, line)
        else:
            read = _run_cells(source, threads, values[transfer.start], count, line)
            to = _run_cells(destination, threads, values[transfer.to], count, line)
            source.check_read(threads, read, line, copy.cache)
            data = source.gather(read)
        destination.receive(threads, to, slots, needed, line)
        destination.scatter(to, data)


def arrive(
    batch: Batch, threads: Threads, arrival: ir.ArriveMbarrier, slot: Array, copies: Flights
) -> None:
    """After `ArrivalKind.COPIES`, the phase stands for the threads' unfinished `copies`."""
    if arrival.by is ir.ArrivalKind.WARP:
        if odd := threads.where((slot != slot[:, :1])[..., 0]):
            raise KernelError(f"{odd.describe()} at {arrival.line} differs from lane 0 in its slot")
        batch.pass_barrier(threads, warp_only=True)
        threads, slot = threads.only([0]), slot[:, :1]
    slots, of_copies = (
        batch.use_mbarrier(threads, arrival, slot),
        arrival.by is ir.ArrivalKind.COPIES,
    )
    needed = batch.phases.arrive(threads, slots, arrival.line, copies=of_copies)
    if of_copies:
        phases = np.zeros((*threads.grid.shape, 2), np.int64)
        phases[threads.active] = np.stack([slots, needed], axis=1)
        for owners, copy in copies.take(threads):
            assert isinstance(copy, Incoming)
            copy.hand_over(owners, *owners.select(phases).T)


def _run_cells(storage: Storage, threads: Threads, offset: Array, count: int, line: str) -> Array:
    alignment = UNIT_BYTES // storage.memory.dtype.bytes
    if count % alignment:
        raise KernelError(
            f"the bulk copy at {line} moves {count} elements of {storage.memory.name}, "
            f"which is not a multiple of {UNIT_BYTES} bytes"
        )
    first = storage.locate(threads, offset, count, alignment, line)
    return np.asarray(threads.select(first) + np.arange(count // storage.granule))


def _box_cells(
    storage: Storage, threads: Threads, offset: Array, box: ir.TmaTransfer, line: str
) -> Array:
    dtype, granule, swizzled = storage.memory.dtype, storage.granule, box.source.swizzled
    row_bytes = box.source.box[0] * dtype.bytes
    alignment = row_bytes * ir.SWIZZLE_ROWS if swizzled else ir.BOX_ALIGNMENT
    first = storage.locate(threads, offset, box.count, alignment // dtype.bytes, line)
    places = np.arange(0, box.count, granule)
    within = (tiles.swizzled(places, dtype, row_bytes) if swizzled else places) // granule
    return np.asarray(threads.select(first) + within)


def _read_boxes(
    storage: Storage,
    source: ir.TensorMapped,
    threads: Threads,
    corners: Array,
    copy: ir.BulkCopy,
) -> Array:
    """Each thread's box, with zeros outside the source's extents."""

    def fault(row: int, problem: str) -> KernelError:
        who, corner = f"{threads.describe(row)} at {copy.line}", corners[row].tolist()
        return KernelError(f"the box of {source.name} at {corner}, used by {who}, {problem}")

    alignment = UNIT_BYTES // source.dtype.bytes
    if (misaligned := corners[:, 0] % alignment != 0).any():
        raise fault(int(misaligned.argmax()), f"is not aligned to {alignment} elements")
    if (astray := ~tiles.is_position(source, corners)).any():
        raise fault(int(astray.argmax()), "is at no position of its windows")
    offsets, inside = tiles.box_offsets(source, corners, storage.granule)
    cells = np.where(inside, offsets // storage.granule, -1)
    last = cells.max(axis=1, keepdims=True)
    if (beyond := last >= len(storage.rows)).any():
        raise fault(int(beyond.argmax()), f"is out of bounds, since the size is {source.size}")
    reads = last[:, 0] >= 0
    if storage.checks_reads and (readers := threads.among(reads)):
        storage.check_read(readers, np.where(inside, cells, last)[reads], copy.line, copy.cache)
    if not len(storage.rows):
        return np.zeros((*cells.shape, storage.granule), storage.rows.dtype)
    data = storage.rows.take(cells, axis=0)
    data[~inside] = 0
    return tf32.rounded(data) if source.rounded else data
