"""Copies from global to shared memory. Data moves at once, and is poison until it is awaited."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.uses import UNIT_BYTES
from fusewright.simulator import tiles
from fusewright.simulator.batch import Batch
from fusewright.simulator.flights import Flights
from fusewright.simulator.memory import GlobalStorage, Storage
from fusewright.simulator.shared import SharedStorage
from fusewright.simulator.threads import Threads

Values = Mapping[ir.Ssa, Array]


@dataclass(frozen=True)
class PendingCopy:
    destination: SharedStorage
    cells: Array
    line: str


class AsyncCopies:
    """Those of one warp's threads."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._flights: Flights[PendingCopy] = Flights()

    def start(self, threads: Threads, copy: ir.AsyncCopy, values: Values) -> None:
        transfer, count, line = copy.transfer, copy.transfer.count, copy.line
        source = self._batch.launch.parameters[transfer.source]
        destination, offset = self._batch.shared[transfer.destination], values[transfer.to]
        if copy.in_order:
            self._check_in_order(threads, offset[..., 0], count, line)
        read = source.cells(
            source.locate(threads, values[transfer.start], count, count, line), count
        )
        to = destination.cells(destination.locate(threads, offset, count, count, line), count)
        data, readers = source.gather(read), threads_that_read(threads, copy, values)
        if readers and source.checks_reads:
            source.check_read(readers, readers.select(read), line, ir.Cache.DEFAULT)
        if copy.valid is not None:
            data = np.where(values[copy.valid], data, np.zeros((), data.dtype))
        cells = threads.select(to)
        destination.start_copy(threads, cells, line)
        destination.scatter(cells, threads.select(data))
        self._batch.launch.banks.access(threads, transfer.destination, offset, count, count, line)
        self._flights.start(threads, PendingCopy(destination, to, line))

    def _check_in_order(self, threads: Threads, offsets: Array, count: int, line: str) -> None:
        expected = offsets[:, :1] + count * np.arange(threads.grid.shape[1])
        if (thread := threads.first(offsets != expected)) is not None:
            who = self._batch.launch.ordering.numbering.describe(thread)
            raise KernelError(
                f"{who} at {line} does not copy to just after the lane before it, "
                "as this chip needs: permute the source's offsets instead"
            )

    def commit(self, threads: Threads) -> None:
        self._flights.commit(threads)

    def wait(self, threads: Threads, wait: ir.AwaitCopies | ir.AwaitTensorCopies) -> None:
        for owners, copy in self._flights.finish(threads, wait.pending):
            copy.destination.end_copy(owners, owners.select(copy.cells), wait.line)

    def check_finished(self) -> None:
        for owners, copy in self._flights:
            who = self._batch.launch.ordering.numbering.describe(owners.ids[0])
            raise KernelError(
                f"the asynchronous copy by {who} at {copy.line} is still in flight when it ends"
            )


def threads_that_read(threads: Threads, copy: ir.AsyncCopy, values: Values) -> Threads | None:
    return threads if copy.valid is None else threads.where(values[copy.valid][..., 0])


def bulk_copy(batch: Batch, threads: Threads, copy: ir.BulkCopy, values: Values) -> None:
    slots, line = batch.use_mbarrier(threads, copy, values[copy.slot]), copy.line
    batch.phases.start(threads, slots, line)
    for transfer in copy.transfers:
        source, count = batch.launch.parameters[transfer.source], transfer.count
        destination = batch.shared[transfer.destination]
        if isinstance(transfer, ir.TmaTransfer):
            corners = np.hstack([threads.select(values[each]) for each in transfer.corner])
            extents = transfer.source.extents_for(list(batch.launch.scalars.values()))
            mapped = replace(transfer.source, extents=extents)
            data = _read_boxes(source, mapped, threads, corners.astype(np.int64), copy)
            to = _box_cells(destination, threads, values[transfer.to], count, line)
        else:
            read = _run_cells(source, threads, values[transfer.start], count, line)
            to = _run_cells(destination, threads, values[transfer.to], count, line)
            source.check_read(threads, read, line, copy.cache)
            data = source.gather(read)
        destination.receive(threads, to, slots, line)
        destination.scatter(to, data)


def _run_cells(storage: Storage, threads: Threads, offset: Array, count: int, line: str) -> Array:
    alignment = UNIT_BYTES // storage.memory.dtype.bytes
    if count % alignment:
        raise KernelError(
            f"the bulk copy at {line} moves {count} elements of {storage.memory.name}, "
            f"which is not a multiple of {UNIT_BYTES} bytes"
        )
    first = storage.locate(threads, offset, count, alignment, line)
    return storage.cells(threads.select(first), count)


def _box_cells(storage: Storage, threads: Threads, offset: Array, count: int, line: str) -> Array:
    dtype, granule = storage.memory.dtype, storage.granule
    first = storage.locate(threads, offset, count, tiles.SWIZZLE_PERIOD // dtype.bytes, line)
    within = tiles.swizzled(np.arange(0, count, granule), dtype) // granule
    return np.asarray(threads.select(first) + within)


def _read_boxes(
    storage: GlobalStorage,
    source: ir.TensorMapped,
    threads: Threads,
    corners: Array,
    copy: ir.BulkCopy,
) -> Array:
    """Each thread's box, with zeros outside the source's extents."""

    def fault(row: int, problem: str) -> KernelError:
        who = storage.who(threads, row, copy.line)
        corner = corners[row].tolist()
        return KernelError(f"the box of {source.name} at {corner}, used by {who}, {problem}")

    alignment = UNIT_BYTES // source.dtype.bytes
    if (misaligned := corners[:, 0] % alignment != 0).any():
        raise fault(int(misaligned.argmax()), f"is not aligned to {alignment} elements")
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
    return data
