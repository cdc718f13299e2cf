"""The contents of shared arrays, and what asynchronous work forbids while it is in flight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.banks import Banks
from fusewright.simulator.faults import RaceError
from fusewright.simulator.flights import End
from fusewright.simulator.history import AccessHistory
from fusewright.simulator.memory import Storage
from fusewright.simulator.phases import Phases
from fusewright.simulator.threads import Threads

# Any thread differs from one of these two, so they race with all that the whole warp would.
_END_LANES = [0, -1]


@dataclass(frozen=True)
class Incoming:
    """Threads' copies. They end at the threads' own wait, or with a phase of an mbarrier."""

    end: End
    hand_over: Callable[[Threads, Array, Array], None]  # with each one's slot, and phases to wait

    def __call__(self, owners: Threads, line: str) -> None:
        self.end(owners, line)


class SharedStorage(Storage):
    """The copies of one array in all the blocks of a batch, end to end."""

    history: AccessHistory

    def __init__(
        self, array: ir.Shared, granule: int, phases: Phases, banks: Banks, blocks: int
    ) -> None:
        per_block = array.size // granule
        cells = blocks * per_block
        rows = np.zeros((cells, granule), array.dtype.numpy)
        super().__init__(array, rows, np.zeros((cells, 1), bool), phases.ordering)
        self._phases, self._ordering, self._banks = phases, phases.ordering, banks
        self._bases = np.arange(blocks)[:, None, None] * per_block
        # The stamp of the first use, whose warp then owns the cell.
        self._owners = np.zeros(cells, np.int64) if array.per_warp else None
        # The slot of the bulk copy that filled a cell, and how many phases it takes to see it.
        self._copies: Array | None = None
        # The stamp of the asynchronous copy to a cell, until its thread awaits it.
        self._incoming: Array | None = None
        # How many unfinished wgmmas read a cell, and when the latest one started.
        self._products: Array | None = None

    def locate(
        self, threads: Threads, offset: Array, width: int, alignment: int, line: str
    ) -> Array:
        return np.asarray(super().locate(threads, offset, width, alignment, line) + self._bases)

    def cells(
        self, threads: Threads, offset: Array, width: int, alignment: int, line: str
    ) -> Array:
        cells = super().cells(threads, offset, width, alignment, line)
        self._banks.access(threads, self.memory, offset, width, alignment, line)
        return cells

    def check_write(self, threads: Threads, cells: Array, line: str, *, bulk: bool = False) -> None:
        super().check_write(threads, cells, line, bulk=bulk)
        if self._copies is not None:
            self._copies[1][cells] = 0

    def receive(
        self, threads: Threads, cells: Array, slots: Array, needed: Array, line: str
    ) -> None:
        """A bulk copy starts."""
        self.check_write(threads, cells, line, bulk=True)
        self._poison(cells, slots, needed)

    def _poison(self, cells: Array, slots: Array, needed: Array) -> None:
        """For each thread, until it has awaited so many phases."""
        if self._copies is None:
            self._copies = np.zeros((2, len(self.rows)), np.int32)
        self._copies[0][cells] = slots[:, None]
        self._copies[1][cells] = needed[:, None]

    def start_copy(self, threads: Threads, to: Array, data: Array, line: str) -> Incoming:
        """To everybody else, it is as if each thread stored its cells at its wait."""
        cells = threads.select(to)
        self.check_write(threads, cells, line)
        self.scatter(cells, threads.select(data))
        if self._incoming is None:
            self._incoming = np.zeros(len(self.rows), np.int64)
        incoming = self._incoming
        incoming[cells] = self.history.writers[cells]

        def end(owners: Threads, line: str) -> None:
            incoming[owners.select(to)] = 0
            self.history.prolong_write(owners, owners.select(to), line)

        def hand_over(owners: Threads, slots: Array, needed: Array) -> None:
            own = owners.select(to)
            incoming[own], self.history.writers[own] = 0, -incoming[own]
            self._poison(own, slots, needed)

        return Incoming(end, hand_over)

    def start_reading(self, warp: Threads, cells: Array, line: str) -> End:
        """A warp's threads all read the same cells, `[blocks, 1, cells]`."""
        ends = warp.only(_END_LANES)
        self.check_read(ends, ends.select(cells), line, ir.Cache.DEFAULT)
        if self._products is None:
            self._products = np.zeros((2, len(self.rows)), np.int64)
        counts, starts = self._products
        held = cells[warp.active[:, 0]]
        counts[held] += 1
        starts[held] = self._ordering.tick(line)

        def end(owners: Threads, line: str) -> None:
            counts[cells[owners.active[:, 0]]] -= 1
            ends = owners.only(_END_LANES)
            self.history.prolong_read(ends, ends.select(cells), line)

        return end

    def check_allowed(self, threads: Threads, cells: Array, line: str, verb: str) -> None:
        """Nothing that is in flight, and no other warp's claim, forbids the access."""
        self._claim(threads, cells, line)
        self._check_arrived(threads, cells, line, verb)
        if self._incoming is not None and (copies := self._incoming[cells]).any():
            row, column = np.argwhere(copies)[0]
            raise RaceError(
                f"race on {self._name_cell(cells[row, column])}: {verb} by "
                f"{threads.describe(row)} at {line} while the asynchronous copy by "
                f"{self._ordering.describe(copies[row, column])} is not awaited"
            )
        if verb == "read" or self._products is None:
            return
        if (counts := self._products[0][cells]).any():
            row, column = np.argwhere(counts)[0]
            cell = cells[row, column]
            raise RaceError(
                f"race on {self._name_cell(cell)}: {verb} by {threads.describe(row)} at {line} "
                f"while the wgmma at {self._ordering.line_of(self._products[1][cell])} is not "
                "awaited"
            )

    def _check_arrived(self, threads: Threads, cells: Array, line: str, verb: str) -> None:
        if self._copies is None:
            return
        # A producer hears from the consumers that its last copy has arrived.
        is_told = verb == "copied to" or (verb == "written" and self._ordering.has_clocks)
        seen = self._phases.known if is_told else self._phases.awaited
        slots, needed = self._copies[0][cells], self._copies[1][cells]
        early = seen[slots, self._ordering.numbering.within_block(threads.ids)[:, None]] < needed
        if early.any():
            row, column = np.argwhere(early)[0]
            cell = cells[row, column]
            copier = self._ordering.describe(self.history.writers[cell])
            raise KernelError(
                f"{self._name_cell(cell)} is {verb} by {threads.describe(row)} at {line}, which "
                f"has not awaited the bulk copy by {copier}"
            )

    def _claim(self, threads: Threads, cells: Array, line: str) -> None:
        if self._owners is None:
            return
        owners, ids = self._owners[cells], threads.ids[:, None]
        apart = (self._ordering.thread_of(owners) ^ ids) >> self._ordering.numbering.lane_bits
        if not apart.any() and owners.all():
            return
        if (taken := (owners != 0) & (apart != 0)).any():
            row, column = np.argwhere(taken)[0]
            raise KernelError(
                f"{self._name_cell(cells[row, column])} is per_warp, but two warps use it: "
                f"{self._ordering.describe(owners[row, column])} and "
                f"{threads.describe(row)} at {line}"
            )
        self._owners[cells] = self._ordering.tick(line) + ids
