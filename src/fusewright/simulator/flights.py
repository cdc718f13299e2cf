"""Asynchronous work that a warp's threads have started, and that they await in batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.threads import Threads

End = Callable[[Threads, str], None]
"""Ends some threads' part in a piece of work, at the line of their wait."""


class _Flight(NamedTuple):
    threads: Threads
    batch: Array
    line: str
    end: End
    accumulator: ir.Register | None


class Flights:
    """Each thread counts its own batches, so one piece of work may finish a part at a time."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._closed: Array = np.zeros((1, 1), np.int64)
        self._unfinished: list[_Flight] = []

    def start(
        self, threads: Threads, line: str, end: End, accumulator: ir.Register | None = None
    ) -> None:
        self._unfinished.append(_Flight(threads, self._closed, line, end, accumulator))

    def commit(self, threads: Threads) -> None:
        self._closed = self._closed + (1 if threads.mask is None else threads.mask)

    def wait(self, threads: Threads, pending: int, line: str) -> None:
        """Ends all but the latest `pending` closed batches of these threads."""
        flights, self._unfinished = self._unfinished, []
        for flight in flights:
            due = flight.batch < self._closed - pending
            if threads.mask is not None:
                due = due & threads.mask
            if done := flight.threads.where(due):
                flight.end(done, line)
            if waiting := flight.threads.where(~due):
                self._unfinished.append(flight._replace(threads=waiting))

    def take(self, threads: Threads) -> Iterator[tuple[Threads, End]]:
        """Gives up these threads' part in all that is unfinished."""
        flights, self._unfinished = self._unfinished, []
        for flight in flights:
            if taken := flight.threads.where(threads.active):
                yield taken, flight.end
            if left := flight.threads.where(~threads.active):
                self._unfinished.append(flight._replace(threads=left))

    def check_idle(self, threads: Threads, variable: ir.Register, verb: str, line: str) -> None:
        for flight in self._unfinished:
            if flight.accumulator is variable and (early := threads.where(flight.threads.active)):
                raise KernelError(
                    f"an accumulator is {verb} by {early.describe()} at {line}, "
                    f"which has not awaited the {self._what} at {flight.line}"
                )

    def check_finished(self) -> None:
        for flight in self._unfinished:
            raise KernelError(
                f"the {self._what} by {flight.threads.describe()} at {flight.line} is still in "
                "flight when it ends"
            )
