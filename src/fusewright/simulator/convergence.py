"""Checks that the warps of a group reach the same barriers and wgmmas, though each runs alone."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.threads import Threads


@dataclass(frozen=True)
class Visit:
    """A warp has come to a statement that its whole group must come to."""

    what: str
    statement: ir.Statement
    threads: Threads

    def require(self, warp: int, other: Visit | None) -> None:
        """Another warp of the group has come there too, in the same blocks."""
        blocks, numbering = self.threads.active[:, 0], self.threads.numbering
        differ = blocks
        if other and other.statement is self.statement:
            differ = blocks != other.threads.active[:, 0]
        if differ.any():
            row = differ.argmax()
            apart = warp - self.threads.warp if blocks[row] else 0
            raise self.absence(self.threads.grid[row, 0] + (apart << numbering.lane_bits))

    def absence(self, thread: int) -> KernelError:
        return KernelError(
            f"the {self.what} at {self.statement.line} is in divergent control flow: "
            f"{self.threads.numbering.describe(thread)} does not take part"
        )


class Warpgroups:
    def __init__(self) -> None:
        # For each group's warps: what the first to get there started, with the offsets by block
        # and shared operand, and how far each has come.
        self._starts: defaultdict[range, list[tuple[Visit, Array]]] = defaultdict(list)
        self._counts: Counter[tuple[range, int]] = Counter()

    def join(self, threads: Threads, statement: ir.WgmmaBatch, offsets: Array) -> None:
        first_warp = threads.warp - threads.warp % statement.atom.warps
        group = range(first_warp, first_warp + statement.atom.warps)
        starts, place = self._starts[group], self._counts[group, threads.warp]
        self._counts[group, threads.warp] += 1
        own = Visit("wgmma", statement, threads)
        if place == len(starts):
            starts.append((own, offsets))
        first, expected = starts[place]
        first.require(threads.warp, own)
        if (differ := (offsets != expected).any(axis=1) & threads.active[:, 0]).any():
            one, other = (each.threads.grid[differ.argmax(), 0] for each in (first, own))
            raise KernelError(
                f"the shared operands of the wgmma at {statement.line} differ between "
                f"{threads.numbering.describe(one)} and {threads.numbering.describe(other)}"
            )

    def check_level(self, warps: range) -> None:
        """At their barrier and at their end, none of these warps may be behind its group."""
        for group in [each for each in self._starts if each.start in warps]:
            starts = self._starts.pop(group)
            for warp in group:
                for missed, _ in starts[self._counts.pop((group, warp), 0) :]:
                    missed.require(warp, None)
