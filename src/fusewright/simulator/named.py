"""The named barriers of a batch's blocks, at which some warps wait and others only arrive."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.faults import RaceError
from fusewright.simulator.phases import Phases
from fusewright.simulator.threads import Threads


@dataclass
class Round:
    """One use of a barrier in one block."""

    number: int
    warps: int
    stamps: list[int] = field(default_factory=list)  # of the warps that have come
    news: list[Array] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        return len(self.stamps) == self.warps

    def __str__(self) -> str:
        return (
            f"named barrier {self.number}, which has {len(self.stamps)} of its {self.warps} warps"
        )


class Rounds:
    def __init__(self, phases: Phases) -> None:
        self._phases, self._ordering = phases, phases.ordering
        self._filling: dict[tuple[int, int], Round] = {}  # by block and number
        self._opened: dict[tuple[int, int], Round] = {}

    def arrive(self, threads: Threads, barrier: ir.NamedBarrier, number: Array) -> list[Round]:
        """The round that the warp joins in each of its blocks."""
        numbers, describe = threads.select(number)[:, 0], self._ordering.describe
        if (firsts := threads.whole_warps(numbers)) is None:
            raise KernelError(f"the lanes of a warp at {barrier.line} name different barriers")
        stamps = self._ordering.tick(barrier.line) + threads.ids[firsts]
        news = self._phases.news(threads, np.unique(threads.rows, return_inverse=True)[1])
        keys = zip(threads.rows[firsts].tolist(), numbers[firsts].tolist(), strict=True)
        rounds = []
        for key, stamp, own in zip(keys, stamps.tolist(), news, strict=True):
            joined = self._filling.setdefault(key, Round(key[1], barrier.warps))
            if joined.warps != barrier.warps:
                raise KernelError(f"{describe(stamp)} expects {barrier.warps} warps at {joined}")
            self._check_in_turn(key, joined, stamp)
            joined.stamps.append(stamp)
            joined.news.append(own)
            if joined.is_open:
                self._opened[key] = self._filling.pop(key)
            rounds.append(joined)
        return rounds

    def leave(self, threads: Threads, rounds: list[Round]) -> None:
        news = np.array([np.maximum.reduce(each.news) for each in rounds])
        self._phases.learn(threads, news, np.unique(threads.rows, return_inverse=True)[1])

    def _check_in_turn(self, key: tuple[int, int], joined: Round, stamp: int) -> None:
        """A warp that is not ordered after the last round could have been counted in that one."""
        ordering, thread = self._ordering, self._ordering.thread_of(np.array([stamp]))
        rivals = [each for each in joined.stamps if ordering.thread_of(np.array(each)) == thread[0]]
        if not rivals and (last := self._opened.get(key)):
            earlier = np.array(last.stamps)
            rivals = earlier[~ordering.by_barriers(earlier, thread)].tolist()
        if rivals:
            raise RaceError(
                f"race on named barrier {joined.number}: {ordering.describe(stamp)} may come while "
                f"it has yet to open for {ordering.describe(rivals[0])}"
            )
