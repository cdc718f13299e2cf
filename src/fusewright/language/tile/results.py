"""Moves a product's results out of the accumulator's layout: to memory, or into an operand."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fusewright.core.algebra import composition
from fusewright.core.dtypes import DType
from fusewright.core.layout import Layout
from fusewright.core.swizzle import SwizzledLayout
from fusewright.kernel.atom import MmaAtom
from fusewright.kernel.ir import SWIZZLE_ROW
from fusewright.language.indices import thread_axis
from fusewright.language.memory import Array, shared
from fusewright.language.tile.operands import load_together
from fusewright.language.tile.partitions import Arrangement, Side
from fusewright.language.tile.staging import standard_swizzle
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tile.tiled_copy import coalesced, contiguous_mode, copy, extents
from fusewright.language.tracer import current, error
from fusewright.language.values import Value


class Results:
    """Each warp turns its results around on a board in shared memory, a patch at a time."""

    def __init__(self, arrangement: Arrangement) -> None:
        self._arrangement, self._atom = arrangement, arrangement.atom
        self._boards: dict[DType, Array] = {}

    def to_memory(self, values: Value, tile: Tensor) -> None:
        """Whole vectors go out along the tile's contiguous mode."""
        arrangement, atom, lanes = self._arrangement, self._atom, current().chip.lanes
        _, bands, atoms = shape = arrangement.fragment_shape(Side.C, extents(tile))
        _check_width(values, shape)
        if tile.is_shared:
            arrangement.partition(Side.C, tile).store(values)
            return
        columns = math.gcd(atoms * atom.n, self._columns(tile.dtype))
        rows_cut = Layout((atom.m, arrangement.counts[0], bands))
        columns_cut = Layout((columns, atoms * atom.n // columns, arrangement.counts[1]))
        patches, (down, across) = composition(tile, (rows_cut, columns_cut)), arrangement.position()
        board = self._board(tile.dtype, columns, contiguous_mode(tile))
        copier, lane = coalesced(board, lanes), thread_axis().index % lanes
        for band, number in self._write_patches(values, shape, board):
            patch = patches[(None, down, band), (None, number, across)]
            copy(copier.part_of(board, lane), copier.part_of(patch, lane))

    def to_operand(self, values: Value, fragment: Tensor) -> None:
        """In registers, if each lane already has the elements that it needs."""
        atom, (_, bands, steps) = self._atom, extents(fragment)
        if self._arrangement.counts[1] != 1:
            raise error("results become an operand only if each warp has whole rows of them")
        tile = bands * atom.m * self._arrangement.counts[0], steps * atom.k
        count, _, _ = shape = self._arrangement.fragment_shape(Side.C, tile)
        _check_width(values, shape)
        if _feeds_itself(atom):
            together = atom.k // atom.n
            order = Layout(((count, together), bands, steps))
            order = order.with_strides((1, count * bands, count, count * bands * together))
            fragment.store(values[[order(n) for n in range(order.size)]])
            return
        columns = math.gcd(tile[1], self._columns(fragment.dtype))
        board, each = self._board(fragment.dtype, columns, 1), columns // atom.k
        for band, number in self._write_patches(values, shape, board):
            loaded = load_together(self._lanes_part(Side.A, board))
            fragment[:, band, number * each : (number + 1) * each] = loaded

    def _write_patches(
        self, values: Value, shape: tuple[int, int, int], board: Tensor
    ) -> Iterator[tuple[int, int]]:
        """Gives each patch's band and number while it lies on the board."""
        part, numbers = self._lanes_part(Side.C, board), Layout(shape)
        each = extents(part)[2]
        for band in range(shape[1]):
            for first in range(0, shape[2], each):
                atoms = range(first, first + each)
                part.store(values[[numbers(v, band, n) for n in atoms for v in range(shape[0])]])
                yield band, first // each

    def _lanes_part(self, side: Side, board: Tensor) -> Tensor:
        alone = Arrangement(self._atom, Layout((1, 1))).layout_tv(side, extents(board))
        part: Tensor = composition(board, alone)[
            thread_axis().index % current().chip.lanes, :, :, :
        ]
        return part

    def _columns(self, dtype: DType) -> int:
        return max(SWIZZLE_ROW // dtype.bytes, self._atom.n, self._atom.k)

    def _board(self, dtype: DType, columns: int, fast: int) -> Tensor:
        trace, rows = current(), self._atom.m
        warps, area = trace.threads // trace.chip.lanes, rows * self._columns(dtype)
        if dtype not in self._boards:
            name = f"board{len(trace.shared)}"
            self._boards[dtype] = shared(name, dtype, warps * area, per_warp=True, disjoint=True)
        layout = Layout((rows, columns, warps), (*((columns, 1) if fast else (1, rows)), area))
        boards = Tensor(self._boards[dtype], SwizzledLayout(standard_swizzle(dtype), layout))
        board: Tensor = boards[:, :, thread_axis().index // trace.chip.lanes]
        return board


def _check_width(values: Value, shape: tuple[int, int, int]) -> None:
    if values.width != math.prod(shape):
        raise error(f"this takes the {math.prod(shape)} results of a thread, not {values.width}")


def _feeds_itself(atom: MmaAtom) -> bool:
    """Whether a run of result fragments is, lane for lane, an `a` fragment."""
    lanes, count = (mode.size for mode in atom.c.modes)
    return atom.a.modes[1].size * atom.n == count * atom.k and all(
        atom.a(lane, n) == atom.c(lane, n % count) + n // count * atom.m * atom.n
        for lane in range(lanes)
        for n in range(atom.a.modes[1].size)
    )
