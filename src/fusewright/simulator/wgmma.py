"""One warp's part in its warpgroup's wgmmas. They are computed at once, and held until awaited."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator import collectives, tiles
from fusewright.simulator.batch import Batch
from fusewright.simulator.flights import Flights
from fusewright.simulator.registers import RegisterFile
from fusewright.simulator.shared import SharedStorage
from fusewright.simulator.threads import Threads

_OPERAND_ALIGNMENT_BYTES = 32
# Any thread differs from one of these two, so they race with all that the whole warp would.
_END_LANES = [0, -1]


@dataclass(frozen=True)
class _Started:
    statement: ir.WgmmaBatch
    reads: list[tuple[SharedStorage, Array]]


class WgmmaQueue:
    def __init__(self, batch: Batch, registers: RegisterFile) -> None:
        self._batch, self._registers = batch, registers
        self._numbering = batch.launch.ordering.numbering
        self._flights: Flights[_Started] = Flights()

    def start(self, threads: Threads, mma: ir.WgmmaBatch, values: Mapping[ir.Ssa, Array]) -> None:
        offsets = {
            operand: self._offset(threads, operand, values[operand.offset], mma.line)
            for operand in ir.held_in(mma, ir.MatrixDescriptor)
        }
        none = np.zeros((len(threads.grid), 0), np.int64)
        self._batch.warpgroups.join(threads, mma, np.hstack([none, *offsets.values()]))
        started, warp, lanes = _Started(mma, []), mma.atom.warp, self._numbering.lanes
        ends, first_row = threads.only(_END_LANES), threads.warp % mma.atom.warps * warp.m
        for product in mma.products:
            if isinstance(product.a, ir.MatrixDescriptor):
                whole = self._read(ends, started, product.a, offsets[product.a], mma.atom.m)
                a = whole[:, first_row : first_row + warp.m]
            else:
                a = collectives.matrix(values[product.a], warp.a, warp.m, lanes)
            columns = product.accumulator.type.width * lanes // warp.m
            b = self._read(ends, started, product.b, offsets[product.b], columns)
            total = product.accumulator
            old = None if product.overwrites else self._registers.get(threads, total, mma.line)
            self._registers.set(threads, total, collectives.multiply_add(warp, a, b, old, lanes))
        self._flights.start(threads, started)
        self._flights.commit(threads)

    def wait(self, threads: Threads, wait: ir.AwaitWgmma) -> None:
        for owners, started in self._flights.finish(threads, wait.pending):
            ends = owners.only(_END_LANES)
            for storage, cells in started.reads:
                storage.end_reading(ends, cells, wait.line)

    def check_idle(self, threads: Threads, variable: ir.Register, verb: str, line: str) -> None:
        for owners, started in self._flights:
            if not any(each.accumulator is variable for each in started.statement.products):
                continue
            if (thread := threads.first(owners.active)) is not None:
                raise KernelError(
                    f"an accumulator is {verb} by {self._numbering.describe(thread)} at {line}, "
                    f"which has not awaited the wgmma at {started.statement.line}"
                )

    def check_finished(self) -> None:
        for owners, started in self._flights:
            if started.statement.products:
                raise KernelError(
                    f"the wgmma by {self._numbering.describe(owners.ids[0])} at "
                    f"{started.statement.line} is still in flight when it ends"
                )

    def _offset(
        self, threads: Threads, operand: ir.MatrixDescriptor, offset: Array, line: str
    ) -> Array:
        """Checks an operand's offset, and gives it as `[blocks, 1]`."""
        offset = offset[..., 0].astype(np.int64)
        unit = ir.SWIZZLE_ROW if operand.transposed else _OPERAND_ALIGNMENT_BYTES
        within = offset * operand.memory.dtype.bytes % tiles.SWIZZLE_PERIOD
        for bad, problem in (
            (offset != offset[:, :1], "is not uniform"),
            (within >= ir.SWIZZLE_ROW, f"is not aligned to {ir.SWIZZLE_ROWS} rows"),
            (within % unit != 0, f"is not aligned to {unit} bytes"),
        ):
            if those := threads.where(bad):
                raise KernelError(
                    f"the operand at {operand.memory.name}[{those.select(offset[..., None])[0, 0]}]"
                    f", used by {self._numbering.describe(those.ids[0])} at {line}, {problem}"
                )
        return np.broadcast_to(offset[:, :1], (len(threads.grid), 1))

    def _read(
        self,
        ends: Threads,
        started: _Started,
        operand: ir.MatrixDescriptor,
        offset: Array,
        rows: int,
    ) -> Array:
        """Starts to read an operand, and gives it as `[blocks, rows, k]`."""
        storage, dtype = self._batch.shared[operand.memory], operand.memory.dtype
        depth, line = started.statement.atom.warp.k, started.statement.line
        within = tiles.operand_offsets(
            dtype, rows, depth, storage.granule, transposed=operand.transposed, panel=operand.panel
        )
        if (offset == offset[0]).all():
            offset = offset[:1]
        offsets = tiles.swizzled(offset + within, dtype)[:, None]
        cells = storage.locate(ends, offsets, rows * depth, 1, line)
        storage.start_reading(ends, cells, line)
        started.reads.append((storage, cells))
        if operand.transposed:
            return storage.gather(cells).reshape(-1, depth, rows).swapaxes(1, 2)
        return storage.gather(cells).reshape(-1, rows, depth)
