"""How a warp multiplies a tile of a matrix by a vector.

A *tile* is a few rows of the matrix, and a *group* is 32 or 16 columns, which may share a scale.
One load of the vector by each lane serves a *unit* of groups, which the warp works through in
*products*. Each product leaves the sums of a few groups, to which their scales are applied once.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.algebra import coalesce, right_inverse
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.layout import Layout
from fusewright.kernel.atom import MmaAtom, run_in
from fusewright.target.chip import Chip

TILE_ROWS = 8
GROUP, SHORT_GROUP = 32, 16
_WORD_CODES = 8


@dataclass(frozen=True)
class Sum:
    """In the product that has its group, a lane's `value` of the result is a row's sum."""

    value: int
    row: Index
    group: Index


def divmod_of(index: Index | int, divisor: int) -> tuple[Index, Index]:
    return Index.of(index) // divisor, Index.of(index) % divisor


def tiling_for(dtype: DType, chip: Chip, group: int = GROUP) -> Tiling | None:
    if chip.lanes < TILE_ROWS:
        return None
    tilings = (Tiling(atom, group) for atom in chip.atoms if atom.operands == (dtype, dtype))
    return next((x for x in tilings if x.works), None) or DotTiling(dtype, chip.lanes, group)


class Tiling:
    """A matrix instruction, with no operand wasted on zeros.

    Its B operand holds a different group of the vector in each column. Its A operand holds a
    tile's weights for a few of those groups, one above the other. Their sums are in the matching
    columns of the result, and the other columns are dropped.

    Rows and columns are dealt out to suit loads, unless it `is_natural`: then they are in the
    instruction's own order, which is the only one in which a matmul can read the same weights.
    For a matmul of bytes, every other field of a word holds four neighbouring columns instead.
    """

    is_natural = False
    byte_run = 0  # of a lane's columns, if they are dealt out for an 8-bit instruction

    def __init__(self, atom: MmaAtom, group: int) -> None:
        self.group = group
        self.atom, self.operand, self.lanes = atom, atom.operand, atom.a.modes[0].size
        self.unit, self.stacked, self.steps = atom.n, atom.m // TILE_ROWS, group // atom.k
        self.a_values, self.b_values = atom.a.modes[1].size, atom.b.modes[1].size
        self.vector_values = self.steps * self.b_values  # that a lane holds for a unit
        self.matrix_values = self.steps * self.a_values  # and for one product

    def natural(self, in_bytes: bool = False) -> Tiling:
        other = copy.copy(self)
        other.is_natural = True
        if in_bytes and self.group == GROUP:
            word = (other.matrix_element(Index.of(0), Index.of(n)) for n in range(_WORD_CODES))
            other.byte_run = sum(int(row) == 0 and int(column) < GROUP for row, column in word)
        return other

    @functools.cached_property
    def _byte_order(self) -> Layout:
        """From a column of a group in the instruction's own order, to the one that it holds."""
        run, holders = self.byte_run, self.group // self.vector_values

        def column(own: int) -> int:
            step, k = divmod_of(own, self.atom.k)
            holder, value = divmod(int(self._dealt(k, step)), self.vector_values)
            return (value // run * holders + holder) * run + self.vector_order[value] % run

        strides = tuple(column(1 << bit) for bit in range(self.group.bit_length() - 1))
        return coalesce(Layout((2,) * len(strides), strides))

    @property
    def vector_order(self) -> list[int]:
        """Where each of a lane's values of the vector is among the runs that it loads."""
        run, values = self.byte_run, range(self.vector_values)
        if not run:
            return list(values)
        return [n - n % run + n % (run // 2) * 2 + n % run // (run // 2) for n in values]

    @property
    def works(self) -> bool:
        """Whether each lane keeps the same values, all of one row, which its neighbours share."""
        row, neighbour = Axis.of("row", TILE_ROWS), Axis.of("neighbour", self.lanes // TILE_ROWS)
        kept = self.sums(row.index * neighbour.size + neighbour.index)
        rows = {each.row for each in kept}
        is_all = len(kept) * neighbour.size == self.unit and self.group % self.atom.k == 0
        return is_all and len(rows) == 1 and neighbour not in rows.pop().free

    def matrix_element(self, lane: Index, number: Index) -> tuple[Index, Index]:
        """The row and the column of the nth weight that a lane feeds to successive products."""
        instruction = number // self.a_values
        place = Index.of(self.atom.a(lane, number % self.a_values))
        m, k = place % self.atom.m, place // self.atom.m
        group = instruction // self.steps * self.stacked + m // TILE_ROWS
        return self._row(m), group * self.group + self._column(k, instruction % self.steps)

    def holder(self, row: Index, column: Index) -> tuple[Index, Index]:
        """The inverse of `matrix_element`, in the natural order."""
        atom, (product, group) = self.atom, divmod_of(column // self.group, self.stacked)
        column %= self.group
        step, k = divmod_of(
            right_inverse(self._byte_order)(column) if self.byte_run else column, atom.k
        )
        value, lane = divmod_of(
            right_inverse(atom.a)(row + group * TILE_ROWS + k * atom.m), self.lanes
        )
        return lane, (product * self.steps + step) * self.a_values + value

    @property
    def vector_run(self) -> int:
        """How many of a lane's columns of a unit are consecutive."""
        own = run_in(self.atom.b, self.atom.n) if self.is_natural else self.vector_values
        return self.byte_run or own

    def vector_starts(self, lane: Index) -> Iterator[Index]:
        """The first column of each such run."""
        for number in range(0, self.vector_values, self.vector_run):
            step, value = divmod(number, self.b_values)
            k, n = divmod_of(self.atom.b(lane, value), self.atom.n)
            yield n * self.group + self._column(k, Index.of(step))

    def sums(self, lane: Index) -> list[Sum]:
        """The result values that a lane keeps."""
        found = []
        for value in range(self.atom.c.modes[1].size):
            place = Index.of(self.atom.c(lane, value))
            m, group = place % self.atom.m, place // self.atom.m
            if ((group - m // TILE_ROWS) % self.stacked).bounds == (0, 0):
                found.append(Sum(value, self._row(m), group))
        return found

    def multiply(self, matrix: lang.Value, vector: lang.Value) -> lang.Value:
        total = lang.spread(0, DType.F32, self.atom.c.modes[1].size)
        for step in range(self.steps):
            a = matrix[step * self.a_values : (step + 1) * self.a_values]
            b = vector[step * self.b_values : (step + 1) * self.b_values]
            total = lang.mma(self.atom, a, b, total)
        return total

    def group_sums(self, vector: lang.Value) -> lang.Value:
        """Of all of a unit's groups at once, in the places that `sums` gives."""
        return self.multiply(lang.spread(1, self.operand, self.matrix_values), vector)

    def _row(self, m: Index) -> Index:
        """Reversed bits put neighbouring lanes' rows in other banks of a swizzled tile."""
        return m % TILE_ROWS if self.is_natural else m % 2 * 4 + m // 2 % 2 * 2 + m // 4 % 2

    def _column(self, k: Index, step: Index) -> Index:
        own = step * self.atom.k + k
        if self.byte_run:
            return Index.of(self._byte_order(own))
        return own if self.is_natural else self._dealt(k, step)

    def _dealt(self, k: Index, step: Index) -> Index:
        """The order of a sum is free, so columns are dealt out to give each lane a run of them."""
        holder, n = right_inverse(self.atom.b), self.atom.n
        lanes = {holder(each * n) % self.lanes for each in range(self.atom.k)}
        place = Index.of(holder(k * n))
        run = place % self.lanes // min(lanes - {0}, default=1)
        return (run * self.steps + step) * self.b_values + place // self.lanes


class DotTiling(Tiling):
    """Each lane has a whole group of one row, and sums it with packed dot products."""

    def __init__(self, dtype: DType, lanes: int, group: int) -> None:
        unit = lanes // TILE_ROWS
        a = Layout(((unit, TILE_ROWS), group), ((TILE_ROWS, 1), lanes))
        b = Layout(((unit, TILE_ROWS), group), ((1, 0), unit))
        c = Layout(((unit, TILE_ROWS), 1), ((TILE_ROWS + lanes, 1), 0))
        super().__init__(MmaAtom("dot2", lanes, unit, group, dtype, DType.F32, a, b, c), group)

    def sums(self, lane: Index) -> list[Sum]:
        return [Sum(0, lane // self.unit, lane % self.unit)]

    def multiply(self, matrix: lang.Value, vector: lang.Value) -> lang.Value:
        total = lang.literal(0, DType.F32)
        for first in range(0, self.group, 2):
            total = lang.dot2(matrix[first : first + 2], vector[first : first + 2], total)
        return total

    def _row(self, m: Index) -> Index:
        return m % TILE_ROWS
