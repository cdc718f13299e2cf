"""The contents of arrays, and the checks on each access to them.

An array is kept as rows, or *cells*, of as many elements as every access in the kernel moves
together, so a vector costs no more to check than a scalar.
"""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.faults import UninitialisedError
from fusewright.simulator.history import AccessHistory
from fusewright.simulator.ordering import Ordering
from fusewright.simulator.survey import KernelSurvey
from fusewright.simulator.threads import Threads


class Storage:
    """Given no `ordering` it looks for no races, and given no `initialised` all is defined."""

    def __init__(
        self, memory: ir.Memory, rows: Array, initialised: Array | None, ordering: Ordering | None
    ) -> None:
        self.memory, self.rows, self.granule = memory, rows, rows.shape[1]
        self._initialised, self.size = initialised, memory.size
        self.history = ordering and AccessHistory(len(rows), ordering, self._name_cell)
        self.checks_reads = initialised is not None or ordering is not None

    def locate(
        self, threads: Threads, offset: Array, width: int, alignment: int, line: str
    ) -> Array:
        """Checks an access, and gives its first cell. Inactive threads get one that exists."""
        offset = offset.astype(np.int64)
        if threads.mask is not None:
            offset = np.where(threads.mask[..., None], offset, 0)
        span = width // offset.shape[2]
        if offset.min() < 0 or offset.max() > self.size - span:
            outside = (offset < 0) | (offset > self.size - span)
            problem = f"is out of bounds, since the size is {self.size}"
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
        return self.read(threads, cells, load.line, load.cache)

    def read(
        self, readers: Threads | None, cells: Array, line: str, cache: ir.Cache = ir.Cache.DEFAULT
    ) -> Array:
        """Gives every thread's cells, but only `readers` count as having read theirs."""
        if readers and self.checks_reads:
            self.check_read(readers, readers.select(cells), line, cache)
        return self.gather(cells)

    def store(self, threads: Threads, store: ir.Store, offset: Array, value: Array) -> None:
        width, line = store.value.type.width, store.line
        cells = threads.select(self.cells(threads, offset, width, store.alignment, line))
        self.check_write(threads, cells, line)
        self.scatter(cells, threads.select(value))

    def load_masked(self, threads: Threads, load: ir.Load, offset: Array, mask: Array) -> Array:
        readers, offsets, _ = _unmasked(threads, offset, mask)
        zeros = np.zeros(offsets.shape, self.rows.dtype)
        return np.where(mask, self.load(readers, load, offsets), zeros) if readers else zeros

    def store_masked(
        self, threads: Threads, store: ir.Store, offset: Array, value: Array, mask: Array
    ) -> None:
        writers, offsets, places = _unmasked(threads, offset, mask)
        if writers:
            value = np.take_along_axis(np.broadcast_to(value, places.shape), places, -1)
            self.store(writers, store, offsets, value)

    def gather(self, cells: Array) -> Array:
        """The elements of the last axis's cells, end to end."""
        return self.rows.take(cells, axis=0).reshape(*cells.shape[:-1], -1)

    def scatter(self, cells: Array, elements: Array) -> None:
        self.rows[cells] = elements.reshape(*cells.shape, self.granule)

    def check_read(self, threads: Threads, cells: Array, line: str, cache: ir.Cache) -> None:
        self.check_allowed(threads, cells, line, "read")
        if self.history:
            coherent = cache is ir.Cache.COHERENT or isinstance(self.memory, ir.Shared)
            self.history.read(threads, cells, line, coherent=coherent)
        self._check_initialised(threads, cells, line)

    def check_update(self, threads: Threads, cells: Array, line: str) -> None:
        self.check_allowed(threads, cells, line, "written")
        if self.history:
            self.history.update(threads, cells, line)
        self._check_initialised(threads, cells, line)

    def check_write(self, threads: Threads, cells: Array, line: str, *, bulk: bool = False) -> None:
        self.check_allowed(threads, cells, line, "copied to" if bulk else "written")
        if self.history:
            self.history.write(threads, cells, line, by_copy=bulk)
        if self._initialised is not None:
            self._initialised[cells] = True

    def check_allowed(self, threads: Threads, cells: Array, line: str, verb: str) -> None:
        access = self.memory.access if isinstance(self.memory, ir.Parameter) else None
        if verb != "read" and access in (ir.Access.CONSTANT, ir.Access.READ):
            raise KernelError(
                f"{self._name_cell(cells[0, 0])} is written by {threads.describe()} at {line}, "
                f"but its access is {access.name}"
            )

    def _check_initialised(self, threads: Threads, cells: Array, line: str) -> None:
        if self._initialised is not None and not (known := self._initialised.take(cells, 0)).all():
            row, column, within = np.argwhere(~known)[0]
            use = "used before InitMbarrier" if isinstance(self.memory, ir.Mbarriers) else "read"
            raise UninitialisedError(
                f"{self._name_cell(cells[row, column], within)} is uninitialised when {use} by "
                f"{threads.describe(row)} at {line}"
            )

    def _name_cell(self, cell: int, within: int = 0) -> str:
        """The blocks' copies of a shared array lie end to end."""
        first = cell % (self.memory.size // self.granule) * self.granule
        return f"{self.memory.name}[{first + within}]"

    def _bad_offset(
        self, threads: Threads, offset: Array, span: int, bad: Array, problem: str, line: str
    ) -> KernelError:
        row, column = np.argwhere(threads.select(bad))[0]
        start = int(threads.select(offset)[row, column])
        elements = f"{start}:{start + span}" if span > 1 else start
        who = f"{threads.describe(row)} at {line}"
        return KernelError(f"{self.memory.name}[{elements}], used by {who}, {problem}")


def _unmasked(threads: Threads, offset: Array, mask: Array) -> tuple[Threads | None, Array, Array]:
    """The threads that access anything, and offsets in which a masked place repeats another."""
    steps = np.arange(mask.shape[-1])
    offsets, mask = np.broadcast_arrays(offset + steps * (offset.shape[-1] == 1), mask)
    places = np.where(mask, steps, mask.argmax(-1)[..., None])
    return threads.where(np.asarray(mask.any(-1))), np.take_along_axis(offsets, places, -1), places


def global_storage(
    parameter: ir.Parameter,
    facts: KernelSurvey,
    ordering: Ordering,
    data: Array,
    known: Array | None,
) -> Storage:
    """Stores go to `data` in place, and to `known`, which says what has been written."""
    granule = facts.granules.get(parameter, 1)

    def rows(array: Array) -> Array:
        return array[: array.size - array.size % granule].reshape(-1, granule)

    can_race = parameter in facts.changed and parameter.access is ir.Access.WRITE
    initialised = None if known is None else rows(known)
    storage = Storage(parameter, rows(data), initialised, ordering if can_race else None)
    storage.size = min(parameter.size, data.size)
    return storage
