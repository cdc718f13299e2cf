"""The state that the warps of a batch of blocks have in common, and the operations on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.uses import UNIT_BYTES
from fusewright.simulator import collectives
from fusewright.simulator.banks import Banks
from fusewright.simulator.convergence import Warpgroups
from fusewright.simulator.memory import Storage
from fusewright.simulator.named import Rounds
from fusewright.simulator.ordering import Ordering
from fusewright.simulator.phases import Phases
from fusewright.simulator.shared import SharedStorage
from fusewright.simulator.survey import KernelSurvey
from fusewright.simulator.threads import Threads

_MbarrierUse = ir.InitMbarrier | ir.BulkCopy | ir.ArriveMbarrier | ir.AwaitMbarrier


@dataclass(frozen=True)
class LaunchState:
    """What lasts from one batch to the next."""

    kernel: ir.Kernel
    survey: KernelSurvey
    ordering: Ordering
    parameters: Mapping[ir.Parameter, Storage]
    banks: Banks
    scalars: Mapping[ir.Scalar, float]
    early_reads: set[ir.Parameter] = field(default_factory=set)


class Batch:
    def __init__(self, launch: LaunchState, blocks: range) -> None:
        self.launch, self.blocks = launch, blocks
        granules, count = launch.survey.granules, len(blocks)
        launch.ordering.begin(blocks)
        self.phases = Phases(launch.kernel, launch.ordering, count)
        self.warpgroups, self.named = Warpgroups(), Rounds(self.phases)
        self.shared = {
            array: SharedStorage(array, granules.get(array, 1), self.phases, launch.banks, count)
            for array in launch.kernel.shared
        }

    def load_matrices(self, threads: Threads, load: ir.LoadMatrices, offset: Array) -> Array:
        """Each row counts as read by the lane that names it."""
        storage, width = self.shared[load.memory], UNIT_BYTES // load.memory.dtype.bytes
        rows = load.result.type.width * self.launch.kernel.lanes // width
        namers = threads.only(list(range(rows)))
        offset = np.broadcast_to(offset[:, :rows], (len(offset), rows, 1))
        cells = storage.cells(namers, offset, width, width, load.line)
        read = storage.read(namers, cells, load.line)
        return collectives.distribute_matrices(read, transposed=load.transposed)

    def load_transposed(self, threads: Threads, load: ir.LoadTransposed, offset: Array) -> Array:
        storage, width = self.shared[load.memory], load.result.type.width
        offset = np.broadcast_to(offset, (len(offset), self.launch.kernel.lanes, 1))
        cells = storage.cells(threads, offset, width, width, load.line)
        read = storage.read(threads, cells, load.line)
        matrices = read.reshape(len(read), -1, width, ir.TRANSPOSED_COLUMNS)
        return matrices.swapaxes(2, 3).reshape(read.shape)

    def pass_barrier(self, threads: Threads, *, warp_only: bool) -> None:
        """For a block's barrier, any one of its warps stands for the rest."""
        ordering, blocks = self.launch.ordering, threads.active[:, 0]
        warp_only = warp_only and ordering.numbering.warps > 1
        ordering.synchronise(threads.grid[blocks, 0], warp_only=warp_only)
        self.phases.share(blocks, threads.warp if warp_only else None)
        if blocks.all():
            for array, storage in self.shared.items():
                if not warp_only:
                    storage.history.settle()
                elif array.per_warp:
                    storage.history.settle_warp(threads.warp)

    def pass_role_barrier(self, warps: Sequence[Threads]) -> None:
        blocks = np.unique(warps[0].rows, return_inverse=True)[1]
        news = np.maximum.reduce([self.phases.news(each, blocks) for each in warps])
        for each in warps:
            self.phases.learn(each, news, blocks)

    def arrive(self, threads: Threads, arrive: ir.Arrive, offset: Array) -> Array:
        counters, ordering = self.launch.parameters[arrive.counters], self.launch.ordering
        cells = threads.select(counters.locate(threads, offset, 1, 1, arrive.line))
        counters.check_allowed(threads, cells, arrive.line, "written")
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

    def use_mbarrier(self, threads: Threads, use: _MbarrierUse, slot: Array) -> Array:
        """Checks that each thread may use its slot, and gives the slots' numbers in `phases`."""
        storage = self.shared[use.mbarriers]
        cells = threads.select(storage.locate(threads, slot, 1, 1, use.line))
        if isinstance(use, ir.InitMbarrier):
            storage.check_write(threads, cells, use.line)
        else:
            storage.check_read(threads, cells, use.line, ir.Cache.DEFAULT)
        return self.phases.slots(threads, use.mbarriers, slot)

    def storage(self, memory: ir.Memory) -> Storage:
        if isinstance(memory, ir.Shared):
            return self.shared[memory]
        assert isinstance(memory, ir.Parameter)
        return self.launch.parameters[memory]
