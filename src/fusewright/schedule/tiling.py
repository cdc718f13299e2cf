"""How a matrix instruction multiplies a matrix by one vector, with no operand wasted on zeros.

A *tile* is a few rows of the matrix, and a *group* is 32 columns, which may share a scale. The
instruction's B operand holds a different group of the vector in each of its columns, so one load
for each lane serves a whole *unit* of groups. Its A operand holds a tile's weights for a few of
those groups, one above the other. Each such *product* leaves one group's sums in each matching
column of the result, where the scale is applied once; the other columns are dropped.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.index import Axis, Index
from fusewright.kernel.algebra import right_inverse
from fusewright.kernel.atom import MmaAtom

TILE_ROWS = 8
GROUP = 32


@dataclass(frozen=True)
class Tiling:
    atom: MmaAtom

    @property
    def lanes(self) -> int:
        return self.atom.a.modes[0].size

    @property
    def stacked(self) -> int:
        """Groups in a product."""
        return self.atom.m // TILE_ROWS

    @property
    def steps(self) -> int:
        """Instructions in a product."""
        return GROUP // self.atom.k

    @property
    def matrix_values(self) -> int:
        """What a lane holds of the matrix for one instruction."""
        return self.atom.a.modes[1].size

    @property
    def vector_values(self) -> int:
        """What a lane holds of the vector for one instruction."""
        return self.atom.b.modes[1].size

    def matrix_element(self, lane: Index, number: Index) -> tuple[Index, Index]:
        """The row and the column of the nth weight that a lane feeds to successive products."""
        instruction = number // self.matrix_values
        place = Index.of(self.atom.a(lane, number % self.matrix_values))
        m, k = place % self.atom.m, place // self.atom.m
        group = instruction // self.steps * self.stacked + m // TILE_ROWS
        return m % TILE_ROWS, group * GROUP + self._column(k, instruction % self.steps)

    def vector_start(self, lane: Index) -> Index:
        """The first of the consecutive columns that a lane holds of a unit."""
        place = Index.of(self.atom.b(lane, 0))
        return place % self.atom.n * GROUP + self._column(place // self.atom.n, Index.of(0))

    def sums(self, lane: Index) -> list[Sum]:
        """The result values that a lane keeps."""
        found = []
        for value in range(self.atom.c.modes[1].size):
            place = Index.of(self.atom.c(lane, value))
            m, group = place % self.atom.m, place // self.atom.m
            if ((group - m // TILE_ROWS) % self.stacked).bounds == (0, 0):
                found.append(Sum(value, m % TILE_ROWS, group))
        return found

    @property
    def works(self) -> bool:
        """Whether every lane keeps the same values, and these are all the sums."""
        kept = self.sums(Axis.of("lane", self.lanes).index)
        return GROUP % self.atom.k == 0 and len(kept) * self.lanes == TILE_ROWS * self.atom.n

    def _column(self, k: Index, step: Index) -> Index:
        """The order of a sum is free, so columns are dealt out to give each lane a run of them."""
        holder, n = right_inverse(self.atom.b), self.atom.n
        lanes = {holder(each * n) % self.lanes for each in range(self.atom.k)}
        place = Index.of(holder(k * n))
        run = place % self.lanes // min(lanes - {0}, default=1)
        return (run * self.steps + step) * self.vector_values + place // self.lanes


@dataclass(frozen=True)
class Sum:
    """A lane's `value` of the result is the sum for a row and a group."""

    value: int
    row: Index
    group: Index
