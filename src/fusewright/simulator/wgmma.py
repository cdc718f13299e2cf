"""One warp's part in its warpgroup's wgmmas. They are computed at once, and held until awaited."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator import collectives, tiles
from fusewright.simulator.batch import Batch
from fusewright.simulator.flights import Flights
from fusewright.simulator.registers import RegisterFile
from fusewright.simulator.threads import Threads

_OPERAND_ALIGNMENT_BYTES = 32


def start(
    batch: Batch,
    threads: Threads,
    mma: ir.WgmmaBatch,
    values: Mapping[ir.Ssa, Array],
    registers: RegisterFile,
    flights: Flights,
) -> None:
    warp, lanes, line = mma.atom.warp, threads.numbering.lanes, mma.line
    offsets = {
        operand: _offset(threads, operand, values[operand.offset], line)
        for operand in ir.held_in(mma, ir.MatrixDescriptor)
    }
    none = np.zeros((len(threads.grid), 0), np.int64)
    batch.warpgroups.join(threads, mma, np.hstack([none, *offsets.values()]))

    def read(operand: ir.MatrixDescriptor, rows: int, total: ir.Register) -> Array:
        """Starts to read an operand, and gives it as `[blocks, rows, k]`."""
        storage, offset = batch.shared[operand.memory], offsets[operand]
        if (offset == offset[0]).all():
            offset = offset[:1]
        dtype, step = operand.memory.dtype, storage.granule
        within = tiles.operand_offsets(
            dtype,
            rows,
            warp.k,
            step,
            transposed=operand.transposed,
            panel=operand.panel,
            row_bytes=operand.row_bytes,
        )
        places = tiles.swizzled(offset + within, dtype, operand.row_bytes)[:, None]
        cells = storage.locate(threads.only([0]), places, rows * warp.k, 1, line)
        flights.start(threads, line, storage.start_reading(threads, cells, line), total)
        if operand.transposed:
            return storage.gather(cells).reshape(-1, warp.k, rows).swapaxes(1, 2)
        return storage.gather(cells).reshape(-1, rows, warp.k)

    first_row = threads.warp % mma.atom.warps * warp.m
    for product in mma.products:
        total = product.accumulator
        if isinstance(product.a, ir.MatrixDescriptor):
            a = read(product.a, mma.atom.m, total)[:, first_row : first_row + warp.m]
        else:
            a = collectives.matrix(values[product.a], warp.a, warp.m, lanes)
        b = read(product.b, total.type.width * lanes // warp.m, total)
        old = None if product.overwrites else registers.get(threads, total, line)
        registers.set(threads, total, collectives.multiply_add(warp, a, b, old, lanes))
    flights.commit(threads)


def _offset(threads: Threads, operand: ir.MatrixDescriptor, offset: Array, line: str) -> Array:
    """Checks an operand's offset, and gives it as `[blocks, 1]`."""
    offset = offset[..., 0].astype(np.int64)
    unit = ir.SWIZZLE_ROW if operand.transposed else _OPERAND_ALIGNMENT_BYTES
    within = offset * operand.memory.dtype.bytes % (operand.row_bytes * ir.SWIZZLE_ROWS)
    for bad, problem in (
        (offset != offset[:, :1], "is not uniform"),
        (within >= operand.row_bytes, f"is not aligned to {ir.SWIZZLE_ROWS} rows"),
        (within % unit != 0, f"is not aligned to {unit} bytes"),
    ):
        if those := threads.where(bad):
            raise KernelError(
                f"the operand at {operand.memory.name}[{those.select(offset[..., None])[0, 0]}]"
                f", used by {those.describe()} at {line}, {problem}"
            )
    return np.broadcast_to(offset[:, :1], (len(threads.grid), 1))
