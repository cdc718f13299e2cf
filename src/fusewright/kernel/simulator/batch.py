"""The state that the warps of a batch of blocks have in common, and the operations on it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fusewright.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.simulator.banks import Banks
from fusewright.kernel.simulator.memory import GlobalStorage, SharedStorage, Storage
from fusewright.kernel.simulator.ordering import Ordering
from fusewright.kernel.simulator.phases import Phases
from fusewright.kernel.simulator.survey import COPY_ALIGNMENT_BYTES, Survey
from fusewright.kernel.simulator.threads import Threads


@dataclass(frozen=True)
class Launch:
    """What lasts from one batch to the next."""

    kernel: ir.Kernel
    survey: Survey
    ordering: Ordering
    parameters: Mapping[ir.Parameter, GlobalStorage]
    banks: Banks
    early_reads: set[ir.Parameter] = field(default_factory=set)


class Batch:
    def __init__(self, launch: Launch, blocks: range) -> None:
        self.launch, self.blocks = launch, blocks
        kernel, ordering, granules = launch.kernel, launch.ordering, launch.survey.granules
        self.phases = Phases(kernel, ordering, len(blocks))
        self._shared = {
            array: SharedStorage(array, granules.get(array, 1), ordering, self.phases, len(blocks))
            for array in kernel.shared
        }

    def load(self, threads: Threads, load: ir.Load, offset: Array) -> Array:
        value = self._storage(load.memory).load(threads, load, offset)
        if isinstance(load.memory, ir.Shared):
            self.launch.banks.access(threads, load, offset, load.result.type.width)
        return value

    def store(self, threads: Threads, store: ir.Store, offset: Array, value: Array) -> None:
        self._storage(store.memory).store(threads, store, offset, value)
        if isinstance(store.memory, ir.Shared):
            self.launch.banks.access(threads, store, offset, store.value.type.width)

    def pass_barrier(self, threads: Threads, *, warp_only: bool) -> None:
        """For a block's barrier, any one of its warps stands for the rest."""
        ordering, blocks = self.launch.ordering, threads.active[:, 0]
        warp_only = warp_only and ordering.numbering.warps > 1
        ordering.synchronise(threads.grid[blocks, 0], warp_only=warp_only)
        self.phases.share(blocks, threads.warp if warp_only else None)
        if blocks.all():
            for array, storage in self._shared.items():
                if not warp_only:
                    storage.history.settle()
                elif array.per_warp:
                    storage.history.settle_warp(threads.warp)

    def arrive(self, threads: Threads, arrive: ir.Arrive, offset: Array) -> Array:
        counters, ordering = self.launch.parameters[arrive.counters], self.launch.ordering
        cells = threads.select(counters.locate(threads, offset, 1, 1, arrive.line))
        counters.check_writable(threads, cells, arrive.line)
        # Like reads, arrivals race with stores and not with each other.
        counters.check_read(threads, cells, arrive.line, ir.Cache.COHERENT)
        now, lasts = ordering.tick(arrive.line), []
        for cell, thread in zip(cells[:, 0].tolist(), threads.ids.tolist(), strict=True):
            count = int(counters.rows[cell, 0]) + 1
            if count > arrive.expected:
                raise KernelError(
                    f"{arrive.counters.name}[{cell}] already holds {count - 1} when "
                    f"{ordering.describe(now + thread)} arrives as one of {arrive.expected}"
                )
            lasts.append(count == arrive.expected)
            counters.rows[cell, 0] = count % arrive.expected
            ordering.arrive((arrive.counters, cell), now + thread, last=lasts[-1])
        result = np.zeros((*threads.grid.shape, 1), bool)
        result[threads.active, 0] = lasts
        return result

    def use_signal(
        self, threads: Threads, use: ir.InitSignal | ir.BulkCopy | ir.AwaitSignal, slot: Array
    ) -> Array:
        """Checks that each thread may use its slot, and gives the slots' numbers in `phases`."""
        storage = self._shared[use.signals]
        cells = threads.select(storage.locate(threads, slot, 1, 1, use.line))
        if isinstance(use, ir.InitSignal):
            storage.check_write(threads, cells, use.line)
        else:
            storage.check_read(threads, cells, use.line, ir.Cache.DEFAULT)
        return self.phases.slots(threads, use.signals, slot)

    def copy(self, threads: Threads, copy: ir.BulkCopy, values: Mapping[ir.Value, Array]) -> None:
        slots = self.use_signal(threads, copy, values[copy.slot])
        self.phases.start(threads, slots, copy.line)
        for transfer in copy.transfers:
            source = self.launch.parameters[transfer.source]
            destination = self._shared[transfer.destination]
            read = _copied_cells(source, threads, values[transfer.start], transfer.count, copy.line)
            to = _copied_cells(destination, threads, values[transfer.to], transfer.count, copy.line)
            source.check_read(threads, read, copy.line, copy.cache)
            destination.receive(threads, to, slots, copy.line)
            destination.rows[to] = source.rows.take(read, axis=0).reshape(*to.shape, -1)

    def _storage(self, memory: ir.Memory) -> Storage:
        if isinstance(memory, ir.Shared):
            return self._shared[memory]
        assert isinstance(memory, ir.Parameter)
        return self.launch.parameters[memory]


def _copied_cells(
    storage: Storage, threads: Threads, offset: Array, count: int, line: str
) -> Array:
    alignment = COPY_ALIGNMENT_BYTES // storage.memory.dtype.bytes
    if count % alignment:
        raise KernelError(
            f"the bulk copy at {line} moves {count} elements of {storage.memory.name}, "
            f"which is not a multiple of {COPY_ALIGNMENT_BYTES} bytes"
        )
    first = storage.locate(threads, offset, count, alignment, line)
    return storage.cells(threads.select(first), count)
