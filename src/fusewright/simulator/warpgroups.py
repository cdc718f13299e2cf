"""Checks that the warps of a group start the same products, although each runs on its own."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.threads import Numbering, Threads


@dataclass(frozen=True)
class _Start:
    statement: ir.WgmmaBatch
    threads: Threads
    offsets: Array  # by block and shared operand


class Warpgroups:
    def __init__(self, numbering: Numbering) -> None:
        self._numbering = numbering
        # For each group's warps: what the first to get there started, and how far each has come.
        self._starts: defaultdict[range, list[_Start]] = defaultdict(list)
        self._counts: Counter[tuple[range, int]] = Counter()

    def join(self, threads: Threads, statement: ir.WgmmaBatch, offsets: Array) -> None:
        first_warp = threads.warp - threads.warp % statement.atom.warps
        group = range(first_warp, first_warp + statement.atom.warps)
        starts, place = self._starts[group], self._counts[group, threads.warp]
        self._counts[group, threads.warp] += 1
        own = _Start(statement, threads, offsets)
        if place == len(starts):
            starts.append(own)
        else:
            self._compare(starts[place], own)

    def check_level(self) -> None:
        """At a block's barrier and at its end, no warp may be behind its group."""
        for group, starts in self._starts.items():
            for warp in group:
                if (count := self._counts[group, warp]) < len(starts):
                    missed = starts[count]
                    raise self._absent(missed, warp, int(missed.threads.rows[0]))
        self._starts.clear()
        self._counts.clear()

    def _compare(self, first: _Start, own: _Start) -> None:
        blocks, warp = first.threads.active[:, 0], own.threads.warp
        if own.statement is not first.statement:
            raise self._absent(first, warp, int(blocks.argmax()))
        if (differ := own.threads.active[:, 0] != blocks).any():
            row = int(differ.argmax())
            present, absent = (first, own) if blocks[row] else (own, first)
            raise self._absent(present, absent.threads.warp, row)
        if (differ := (own.offsets != first.offsets).any(axis=1) & blocks).any():
            one, other = (each.threads.grid[differ.argmax(), 0] for each in (first, own))
            raise KernelError(
                f"the shared operands of the wgmma at {own.statement.line} differ between "
                f"{self._numbering.describe(one)} and {self._numbering.describe(other)}"
            )

    def _absent(self, start: _Start, warp: int, row: int) -> KernelError:
        apart = (warp - start.threads.warp) << self._numbering.lane_bits
        return KernelError(
            f"the wgmma at {start.statement.line} is in divergent control flow: "
            f"{self._numbering.describe(start.threads.grid[row, 0] + apart)} does not take part"
        )
