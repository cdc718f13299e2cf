"""The contents of arrays, and the checks on each access to them.

An array is kept as rows, or *cells*, of as many elements as every access in the kernel moves
together, so a vector costs no more to check than a scalar.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.faults import UninitialisedError
from fusewright.simulator.history import AccessHistory
from fusewright.simulator.ordering import Ordering
from fusewright.simulator.survey import KernelSurvey
from fusewright.simulator.threads import Threads


class Storage(ABC):
    rows: Array

    def __init__(self, memory: ir.Memory, granule: int, ordering: Ordering) -> None:
        self.memory, self.granule, self._ordering = memory, granule, ordering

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
        return offset if self.granule == 1 else offset // self.granule

    def cells(
        self, threads: Threads, offset: Array, width: int, alignment: int, line: str
    ) -> Array:
        """Checks an instruction's access, and gives all its cells."""
        first, count = self.locate(threads, offset, width, alignment, line), width // self.granule
        return first if count == first.shape[-1] else first + np.arange(count)

    def load(self, threads: Threads, load: ir.Load, offset: Array) -> Array:
        cells = self.cells(threads, offset, load.result.type.width, load.alignment, load.line)
        if self.checks_reads:
            self.check_read(threads, threads.select(cells), load.line, load.cache)
        return self.gather(cells)

    def store(self, threads: Threads, store: ir.Store, offset: Array, value: Array) -> None:
        width, line = store.value.type.width, store.line
        cells = threads.select(self.cells(threads, offset, width, store.alignment, line))
        self.check_write(threads, cells, line)
        self.scatter(cells, threads.select(value))

    def gather(self, cells: Array) -> Array:
        """The elements of the last axis's cells, end to end."""
        return self.rows.take(cells, axis=0).reshape(*cells.shape[:-1], -1)

    def scatter(self, cells: Array, elements: Array) -> None:
        self.rows[cells] = elements.reshape(*cells.shape, self.granule)

    @property
    def checks_reads(self) -> bool:
        return True

    @abstractmethod
    def check_read(self, threads: Threads, cells: Array, line: str, cache: ir.Cache) -> None: ...

    @abstractmethod
    def check_write(self, threads: Threads, cells: Array, line: str) -> None: ...

    @abstractmethod
    def check_update(self, threads: Threads, cells: Array, line: str) -> None: ...

    def _name_cell(self, cell: int) -> str:
        return f"{self.memory.name}[{cell * self.granule}]"

    def _bad_offset(
        self, threads: Threads, offset: Array, span: int, bad: Array, problem: str, line: str
    ) -> KernelError:
        row, column = np.argwhere(threads.select(bad))[0]
        start = int(threads.select(offset)[row, column])
        elements = f"{start}:{start + span}" if span > 1 else start
        who = f"{threads.describe(row)} at {line}"
        return KernelError(f"{self.memory.name}[{elements}], used by {who}, {problem}")


class GlobalStorage(Storage):
    def __init__(
        self,
        parameter: ir.Parameter,
        facts: KernelSurvey,
        ordering: Ordering,
        data: Array,
        initialised: Array | None,
    ) -> None:
        granule = facts.granules.get(parameter, 1)
        super().__init__(parameter, granule, ordering)
        self._access = parameter.access
        whole = parameter.size - parameter.size % granule
        self.rows = data[:whole].reshape(-1, granule)
        self._initialised = (
            None if initialised is None else initialised[:whole].reshape(-1, granule)
        )
        can_race = parameter in facts.changed and parameter.access is ir.Access.WRITE
        self._history = (
            AccessHistory(len(self.rows), ordering, self._name_cell) if can_race else None
        )

    @property
    def checks_reads(self) -> bool:
        return self._history is not None or self._initialised is not None

    def check_read(self, threads: Threads, cells: Array, line: str, cache: ir.Cache) -> None:
        if self._history:
            self._history.read(threads, cells, line, coherent=cache is ir.Cache.COHERENT)
        self._check_initialised(threads, cells, line)

    def check_update(self, threads: Threads, cells: Array, line: str) -> None:
        self.check_writable(threads, cells, line)
        if self._history:
            self._history.update(threads, cells, line)
        self._check_initialised(threads, cells, line)

    def _check_initialised(self, threads: Threads, cells: Array, line: str) -> None:
        if self._initialised is not None and not (known := self._initialised.take(cells, 0)).all():
            row, column, within = np.argwhere(~known)[0]
            raise UninitialisedError(
                f"{self.memory.name}[{cells[row, column] * self.granule + within}] is "
                f"uninitialised when read by {threads.describe(row)} at {line}"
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
                f"{self._name_cell(cells[0, 0])} is written by {threads.describe()} at {line}, "
                f"but its access is {self._access.name}"
            )
