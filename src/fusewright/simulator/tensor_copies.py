"""A warp's copies of padded boxes. Data moves at once, and is poison until it is awaited."""

from __future__ import annotations

import numpy as np

from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.copies import AsyncCopies, PendingCopy, Values
from fusewright.simulator.threads import Threads

_ALIGNMENT_BYTES = 4


class TensorCopies(AsyncCopies):
    """Each is a batch of its own, and lane 0 stands for the TDM."""

    def start_box(self, warp: Threads, copy: ir.TensorCopy, values: Values) -> None:
        transfer, line, threads = copy.transfer, copy.line, _first_lanes(warp)
        operands = [values[each] for each in (transfer.to, transfer.start, *copy.inside)]
        for operand in operands:
            if (thread := warp.first((operand != operand[:, :1])[..., 0])) is not None:
                who = self._batch.launch.ordering.numbering.describe(thread)
                raise KernelError(f"{who} at {line} disagrees with lane 0 about a tensor copy")
        to, start, rows, columns = (each[:, :1].astype(np.int64) for each in operands)
        source = self._batch.launch.parameters[transfer.source]
        destination = self._batch.shared[transfer.destination]
        row, column = np.indices((copy.rows, copy.columns)).reshape(2, -1)
        inside = (row < rows) & (column < columns)
        # Elements outside are not read, so the first one, if that is read, stands in for them.
        offsets = np.where(inside[..., :1], start + inside * (row * copy.stride + column), 0)
        read = source.locate(threads, offsets, row.size, 1, line)
        if source.checks_reads and (readers := threads.where(inside[..., 0])):
            source.check_read(readers, readers.select(read), line, ir.Cache.DEFAULT)
        data = source.gather(read)
        data = np.where(inside, data, np.zeros((), data.dtype))
        alignment = max(1, _ALIGNMENT_BYTES // transfer.source.dtype.bytes)
        pitch = copy.columns + copy.padding
        first = destination.locate(threads, to, copy.rows * pitch - copy.padding, alignment, line)
        cells = first + row * pitch + column
        destination.start_copy(threads, threads.select(cells), line)
        destination.scatter(threads.select(cells), threads.select(data))
        self._flights.start(threads, PendingCopy(destination, cells, line))
        self.commit(threads)

    def wait_for_boxes(self, warp: Threads, wait: ir.AwaitTensorCopies) -> None:
        self.wait(_first_lanes(warp), wait)


def _first_lanes(warp: Threads) -> Threads:
    return warp.only([0])
