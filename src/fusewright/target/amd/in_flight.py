"""How many copies may stay in flight at each wait.

The hardware counts instructions, not batches, and they finish in order. So a wait that spares the
latest batches names the number of copies started since the commit before those. Naming too few is
only slow, which is also all that other loads on the same counter can do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from fusewright.kernel import ir
from fusewright.kernel.uniformity import Uniformity
from fusewright.target.amd.gcn import MOST_PENDING

# The copies started since the latest commit, since the one before it, and so on.
_Counts: TypeAlias = tuple[int, ...]
_Choose: TypeAlias = Callable[[Iterable[int]], int]


def depth(kernel: ir.Kernel) -> int:
    """How many commits the waits look back."""
    waits = (each for each in ir.walk(kernel.body) if isinstance(each, ir.AwaitCopies))
    return 1 + max((wait.pending for wait in waits), default=-1)


def spared_copies(kernel: ir.Kernel) -> dict[ir.AwaitCopies, tuple[int, int]]:
    """For each wait, the number that is right on every path, and the largest on any."""
    if not (commits := depth(kernel)):
        return {}
    uniformity = Uniformity(kernel)
    # Before the first commit there is nothing to wait for, so any number is right.
    least = _Count(uniformity, min, kernel.body, (MOST_PENDING,) * commits).at_waits
    most = _Count(uniformity, max, kernel.body, (0,) * commits).at_waits
    return {wait: (count, max(count, most[wait])) for wait, count in least.items()}


class _Count:
    def __init__(
        self, uniformity: Uniformity, choose: _Choose, body: ir.Body, start: _Counts
    ) -> None:
        self._uniformity, self._choose = uniformity, choose
        self.at_waits: dict[ir.AwaitCopies, int] = {}
        self._after(body, start)

    def _after(self, body: ir.Body, counts: _Counts) -> _Counts:
        for statement in body:
            match statement:
                case ir.AsyncCopy():
                    counts = tuple(min(count + 1, MOST_PENDING) for count in counts)
                case ir.CommitCopies():
                    counts = (0, *counts[:-1])
                case ir.AwaitCopies(pending=pending):
                    before = self.at_waits.get(statement, counts[pending])
                    self.at_waits[statement] = self._choose((before, counts[pending]))
                case ir.If(then=then, otherwise=otherwise):
                    counts = self._either([self._after(each, counts) for each in (then, otherwise)])
                case ir.For() | ir.While():
                    counts = self._after_loop(statement, counts)
        return counts

    def _after_loop(self, loop: ir.Loop, counts: _Counts) -> _Counts:
        trips = self._uniformity.trips(loop) if isinstance(loop, ir.For) else None
        fewest, most = trips or (0, None)
        states = [counts]  # after each number of trips
        while True:
            following = self._after(loop.body, states[-1])
            if following in states:  # from there on they repeat
                return self._either(states[min(fewest, states.index(following)) :])
            states.append(following)
            if most is not None and len(states) > most:
                return self._either(states[fewest : most + 1])

    def _either(self, states: list[_Counts]) -> _Counts:
        return tuple(map(self._choose, zip(*states, strict=True)))
