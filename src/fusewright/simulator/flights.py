"""Asynchronous work that a warp's threads have started, and that they await in batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.simulator.threads import Threads

Work = TypeVar("Work")


class Flights(Generic[Work]):
    """Each thread counts its own batches, so one piece of work may finish a part at a time."""

    def __init__(self) -> None:
        self._closed: Array = np.zeros((1, 1), np.int64)
        self._unfinished: list[tuple[Threads, Array, Work]] = []  # with the batch's number

    def __iter__(self) -> Iterator[tuple[Threads, Work]]:
        return ((threads, work) for threads, _, work in self._unfinished)

    def start(self, threads: Threads, work: Work) -> None:
        self._unfinished.append((threads, self._closed, work))

    def commit(self, threads: Threads) -> None:
        self._closed = self._closed + (1 if threads.mask is None else threads.mask)

    def finish(self, threads: Threads, pending: int) -> list[tuple[Threads, Work]]:
        """Takes out all but the latest `pending` closed batches of these threads."""
        finished, unfinished = [], []
        for owners, batch, work in self._unfinished:
            due = batch < self._closed - pending
            if threads.mask is not None:
                due = due & threads.mask
            if done := owners.where(due):
                finished.append((done, work))
            if waiting := owners.where(~due):
                unfinished.append((waiting, batch, work))
        self._unfinished = unfinished
        return finished
