"""The contents of global and shared arrays, and the checks on each access to them.

An array is kept as rows, or *cells*, of as many elements as every access in the kernel moves
together, so a vector costs no more to check than a scalar.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from fusewright.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.simulator.faults import UninitialisedError
from fusewright.kernel.simulator.history import History
from fusewright.kernel.simulator.ordering import Ordering
from fusewright.kernel.simulator.phases import Phases
from fusewright.kernel.simulator.threads import Threads


class Storage(ABC):
    rows: Array

    def __init__(self, memory: ir.Memory, granule: int, ordering: Ordering) -> None:
        self.memory, self._granule, self._ordering = memory, granule, ordering

    def locate(
        self, threads: Threads, offset: Array, width: int, alignment: int, line: str
    ) -> Array:
        """Checks an access, and gives its first cell. Inactive threads get one that exists."""
        offset = offset.astype(np.int64)
        if threads.mask is not None:
            offset = np.where(threads.mask[..., None], offset, 0)
        span = width // offset.shape[2]
        if offset.min() < 0 or offset.max() > self.memory.size - span:
            outside = (offset < 0) | (offset > self.memory.size - span)
            problem = f"is out of bounds, since the size is {self.memory.size}"
            raise self._bad_offset(threads, offset, span, outside, problem, line)
        if alignment > 1 and offset.shape[2] == 1 and (spare := offset & (alignment - 1)).any():
            problem = f"is not aligned to {alignment} elements"
            raise self._bad_offset(threads, offset, span, spare != 0, problem, line)
        return offset if self._granule == 1 else offset // self._granule

    def cells(self, first: Array, width: int) -> Array:
        count = width // self._granule
        return first if count == first.shape[-1] else first + np.arange(count)

    def load(self, threads: Threads, load: ir.Load, offset: Array) -> Array:
        width = load.result.type.width
        cells = self.cells(self.locate(threads, offset, width, load.alignment, load.line), width)
        if self.checks_reads:
            self.check_read(threads, threads.select(cells), load.line, load.cache)
        return self.rows.take(cells, axis=0).reshape(*cells.shape[:2], width)

    def store(self, threads: Threads, store: ir.Store, offset: Array, value: Array) -> None:
        width = store.value.type.width
        first = self.locate(threads, offset, width, store.alignment, store.line)
        cells = self.cells(threads.select(first), width)
        self.check_write(threads, cells, store.line)
        self.rows[cells] = threads.select(value).reshape(*cells.shape, self._granule)

    @property
    def checks_reads(self) -> bool:
        return True

    @abstractmethod
    def check_read(self, threads: Threads, cells: Array, line: str, cache: ir.Cache) -> None: ...

    @abstractmethod
    def check_write(self, threads: Threads, cells: Array, line: str) -> None: ...

    def _name_cell(self, cell: int) -> str:
        return f"{self.memory.name}[{cell * self._granule}]"

    def _who(self, threads: Threads, row: int, line: str) -> str:
        return f"{self._ordering.numbering.describe(threads.ids[row])} at {line}"

    def _bad_offset(
        self, threads: Threads, offset: Array, span: int, bad: Array, problem: str, line: str
    ) -> KernelError:
        row, column = np.argwhere(threads.select(bad))[0]
        start = int(threads.select(offset)[row, column])
        elements = f"{start}:{start + span}" if span > 1 else start
        who = self._who(threads, row, line)
        return KernelError(f"{self.memory.name}[{elements}], used by {who}, {problem}")


class GlobalStorage(Storage):
    def __init__(
        self,
        parameter: ir.Parameter,
        granule: int,
        ordering: Ordering,
        data: Array,
        initialised: Array | None,
        *,
        is_stored_to: bool,
    ) -> None:
        super().__init__(parameter, granule, ordering)
        self._access = parameter.access
        whole = parameter.size - parameter.size % granule
        self.rows = data[:whole].reshape(-1, granule)
        self._initialised = (
            None if initialised is None else initialised[:whole].reshape(-1, granule)
        )
        can_race = is_stored_to and parameter.access is ir.Access.WRITE
        self._history = History(len(self.rows), ordering, self._name_cell) if can_race else None

    @property
    def checks_reads(self) -> bool:
        return self._history is not None or self._initialised is not None

    def check_read(self, threads: Threads, cells: Array, line: str, cache: ir.Cache) -> None:
        if self._history:
            self._history.read(threads, cells, line, coherent=cache is ir.Cache.COHERENT)
        if self._initialised is not None and not (known := self._initialised.take(cells, 0)).all():
            row, column, within = np.argwhere(~known)[0]
            raise UninitialisedError(
                f"{self.memory.name}[{cells[row, column] * self._granule + within}] is "
                f"uninitialised when read by {self._who(threads, row, line)}"
            )

    def check_write(self, threads: Threads, cells: Array, line: str) -> None:
        self.check_writable(threads, cells, line)
        if self._history:
            self._history.write(threads, cells, line)
        if self._initialised is not None:
            self._initialised[cells] = True

    def check_writable(self, threads: Threads, cells: Array, line: str) -> None:
        if self._access in (ir.Access.CONSTANT, ir.Access.READ):
            raise KernelError(
                f"{self._name_cell(cells[0, 0])} is written by {self._who(threads, 0, line)}, "
                f"but its access is {self._access.name}"
            )


class SharedStorage(Storage):
    """The copies of one array in all the blocks of a batch, end to end."""

    def __init__(
        self, array: ir.Shared, granule: int, ordering: Ordering, phases: Phases, blocks: int
    ) -> None:
        super().__init__(array, granule, ordering)
        self._phases = phases
        self._cells_per_block = array.size // granule
        self._bases = np.arange(blocks)[:, None, None] * self._cells_per_block
        cells = blocks * self._cells_per_block
        self.rows = np.zeros((cells, granule), array.dtype.numpy)
        self.history = History(cells, ordering, self._name_cell)
        # The stamp of the first use, whose warp then owns the cell.
        self._owners = np.zeros(cells, np.int64) if array.per_warp else None
        # The slot of the bulk copy that filled a cell, and how many phases it takes to see it.
        self._copies: Array | None = None

    def locate(
        self, threads: Threads, offset: Array, width: int, alignment: int, line: str
    ) -> Array:
        return np.asarray(super().locate(threads, offset, width, alignment, line) + self._bases)

    def check_read(self, threads: Threads, cells: Array, line: str, cache: ir.Cache) -> None:
        self._claim(threads, cells, line)
        self._check_arrived(threads, cells, line, self._phases.awaited, "read")
        self.history.read(threads, cells, line)
        if not (writers := self.history.writers[cells]).all():
            row, column = np.argwhere(writers == 0)[0]
            use = "used before InitSignal" if isinstance(self.memory, ir.Signals) else "read"
            raise UninitialisedError(
                f"{self._name_cell(cells[row, column])} is uninitialised when {use} by "
                f"{self._who(threads, row, line)}"
            )

    def check_write(self, threads: Threads, cells: Array, line: str) -> None:
        self._claim(threads, cells, line)
        self._check_arrived(threads, cells, line, self._phases.awaited, "written")
        self.history.write(threads, cells, line)
        if self._copies is not None:
            self._copies[1][cells] = 0

    def receive(self, threads: Threads, cells: Array, slots: Array, line: str) -> None:
        """Poisons a bulk copy's destination for each thread, until it awaits the latest phase."""
        self._claim(threads, cells, line)
        self._check_arrived(threads, cells, line, self._phases.known, "copied to")
        self.history.write(threads, cells, line, by_copy=True)
        if self._copies is None:
            self._copies = np.zeros((2, len(self.rows)), np.int32)
        self._copies[0][cells] = slots[:, None]
        self._copies[1][cells] = self._phases.started[slots, None]

    def _check_arrived(
        self, threads: Threads, cells: Array, line: str, seen: Array, verb: str
    ) -> None:
        if self._copies is None:
            return
        slots, needed = self._copies[0][cells], self._copies[1][cells]
        early = seen[slots, self._ordering.numbering.within_block(threads.ids)[:, None]] < needed
        if early.any():
            row, column = np.argwhere(early)[0]
            cell = cells[row, column]
            copier = self._ordering.describe(self.history.writers[cell])
            raise KernelError(
                f"{self._name_cell(cell)} is {verb} by {self._who(threads, row, line)}, which has "
                f"not awaited the bulk copy by {copier}"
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
                f"{self._who(threads, row, line)}"
            )
        self._owners[cells] = self._ordering.tick(line) + ids

    def _name_cell(self, cell: int) -> str:
        return super()._name_cell(cell % self._cells_per_block)
