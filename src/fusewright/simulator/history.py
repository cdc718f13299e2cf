"""Finds races, from who last wrote and read each cell of one memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.simulator.faults import RaceError
from fusewright.simulator.ordering import Ordering
from fusewright.simulator.threads import Threads

_UPDATED = "updated atomically"
_MOST_LOGGED_CELLS = 1 << 22
_LEAST_CELLS_PER_READ = 1 << 8  # what a log entry's own memory counts as


class AccessHistory:
    """Cells come as `[active threads, cells of each]`.

    Reads are only logged, and are entered cell by cell when a write needs them. Mostly a barrier
    comes first, and they are dropped.
    """

    def __init__(self, cells: int, ordering: Ordering, name_cell: Callable[[int], str]) -> None:
        self.writers = np.zeros(cells, np.int64)
        self._ordering, self._name_cell = ordering, name_cell
        self._has_recent_writes = False
        self._log: list[tuple[Threads, Array, int]] = []
        self._logged_cells = 0
        # The last reader, and the farthest from it of the readers that are not ordered before it.
        # With clocks, each warp may be ordered in its own way, and has its own pair.
        self._readers: dict[int, Array] = {}
        # Atomic updates do not race with each other, so a second history keeps them as its reads.
        self._updates: AccessHistory | None = None

    def read(self, threads: Threads, cells: Array, line: str, *, coherent: bool) -> None:
        now = self._ordering.tick(line)
        if self._has_recent_writes and (writers := self.writers[cells]).any():
            ids = threads.ids[:, None]
            self._check(writers, "written", cells, ids, "read", now)
            if not coherent and (stale := self._ordering.in_other_block(writers, ids)).any():
                race = self._describe(stale, writers, "written", cells, ids, "read", now)
                raise RaceError(f"{race}, which needs Cache.COHERENT")
        if self._updates:
            self._updates._check_readers(threads, cells, _UPDATED, "read", now)
        self._log_read(threads, cells, now)

    def update(self, threads: Threads, cells: Array, line: str) -> None:
        now = self._ordering.tick(line)
        if self._has_recent_writes:
            self._check(self.writers[cells], "written", cells, threads.ids[:, None], _UPDATED, now)
        self._check_readers(threads, cells, "read", _UPDATED, now)
        self._updates = self._updates or AccessHistory(
            self.writers.size, self._ordering, self._name_cell
        )
        self._updates._log_read(threads, cells, now)

    def _check_readers(self, threads: Threads, cells: Array, did: str, does: str, now: int) -> None:
        self._enter_reads()
        for readers in itertools.chain(*self._readers.values()):
            if (stamps := readers[cells]).any():
                self._check(stamps, did, cells, threads.ids[:, None], does, now)

    def prolong_read(self, threads: Threads, cells: Array, line: str) -> None:
        """A read that nothing has overwritten lasted until now."""
        self._log_read(threads, cells, self._ordering.tick(line))

    def prolong_write(self, threads: Threads, cells: Array, line: str) -> None:
        """A write that nothing has touched lasted until now."""
        self.writers[cells] = self._ordering.tick(line) + threads.ids[:, None]
        self._has_recent_writes = True

    def write(self, threads: Threads, cells: Array, line: str, *, by_copy: bool) -> None:
        now, ids = self._ordering.tick(line), threads.ids[:, None]
        verb = "overwritten by a bulk copy" if by_copy else "written"
        if self._has_recent_writes and (writers := self.writers[cells]).any():
            self._check(writers, "written", cells, ids, verb, now)
        if self._updates:
            self._updates._check_readers(threads, cells, _UPDATED, verb, now)
        self._check_readers(threads, cells, "read", verb, now)
        for readers in self._readers.values():
            readers[:, cells] = 0
        stamps = now + ids
        self.writers[cells] = stamps
        if ((winners := self.writers[cells]) != stamps).any():
            race = self._describe(winners != stamps, winners, verb, cells, ids, verb, now)
            raise RaceError(f"{race} at once")
        if by_copy:  # its mbarrier orders it, and barriers do not
            self.writers[cells] = -stamps
        self._has_recent_writes = True

    def settle(self) -> None:
        """Every access so far is ordered before all that follow."""
        self._has_recent_writes, self._readers, self._updates = False, {}, None
        self._log, self._logged_cells = [], 0

    def settle_warp(self, warp: int) -> None:
        """One warp's reads are ordered before any write to their cells."""
        self._log = [read for read in self._log if read[0].warp != warp]

    def _log_read(self, threads: Threads, cells: Array, now: int) -> None:
        self._log.append((threads, cells, now))
        self._logged_cells += max(cells.size, _LEAST_CELLS_PER_READ)
        if self._logged_cells > _MOST_LOGGED_CELLS:
            self._enter_reads()

    def _enter_reads(self) -> None:
        ordering = self._ordering
        for threads, cells, time in self._log:
            if (key := threads.warp * ordering.has_clocks) not in self._readers:
                self._readers[key] = np.zeros((2, self.writers.size), np.int64)
            last, rival = self._readers[key]
            stamps = np.repeat(time + threads.ids, cells.shape[1])
            cells = cells.ravel()
            before = last[cells], rival[cells]
            # Where indices repeat the last assignment wins, which gives each cell's two ends.
            last[cells[::-1]] = stamps[::-1]
            farthest = last[cells]
            last[cells] = stamps
            ids = ordering.thread_of(last[cells])
            for readers in before:
                if readers.any():
                    distance = ordering.thread_of(readers) ^ ids
                    farther = distance > (ordering.thread_of(farthest) ^ ids)
                    farther &= ~ordering.by_barriers(readers, ids)
                    farthest = np.where(farther, readers, farthest)
            rival[cells] = farthest
        self._log, self._logged_cells = [], 0

    def _check(
        self, earlier: Array, did: str, cells: Array, ids: Array, does: str, now: int
    ) -> None:
        ordered = self._ordering.by_anything(earlier, ids)
        if not ordered.all():
            race = self._describe(~ordered, earlier, did, cells, ids, does, now)
            raise RaceError(f"{race}, with nothing to order them")

    def _describe(
        self, racing: Array, earlier: Array, did: str, cells: Array, ids: Array, does: str, now: int
    ) -> str:
        row, column = np.argwhere(racing)[0]
        describe = self._ordering.describe
        return (
            f"race on {self._name_cell(int(cells[row, column]))}: "
            f"{did} by {describe(earlier[row, column])} and {does} by {describe(now + ids[row, 0])}"
        )
