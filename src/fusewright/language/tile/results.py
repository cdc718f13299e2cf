"""Moves a product's results out of the accumulator's layout: to an epilogue, or into an operand.

Each warp turns its results around in shared memory, a patch at a time, so that the epilogue loads
and stores whole vectors along its output's contiguous mode.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fusewright.core.algebra import zipped_divide
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.layout import Layout
from fusewright.kernel.atom import MmaAtom, run_in
from fusewright.kernel.ir import SWIZZLE_ROW
from fusewright.language.control import when
from fusewright.language.indices import IndexEmitter, handed_out
from fusewright.language.memory import Array, shared
from fusewright.language.tile.operands import Fragments
from fusewright.language.tile.partitions import Arrangement, Side
from fusewright.language.tile.shared_tiles import (
    SharedTile,
    TileShape,
    WarpAccess,
    flipped,
    spreading,
)
from fusewright.language.tile.tensor import Tensor, register_tensor
from fusewright.language.tile.tiled_copy import contiguous_mode, extents
from fusewright.language.tracer import current, error
from fusewright.language.values import Value

FragmentShape = tuple[int, int, int]  # a lane's values in an atom, and its bands and atoms
_Patch = tuple[int, int, int]  # its band, its first column in the warp's, and its columns

_LEAST_COLUMNS = 32  # of a patch
_WRITTEN_OUT = 4  # turns of a patch that need no loop
_LOOKAHEAD = 2  # patches whose own loads are under way before they are needed


class Epilogue(ABC):
    """What becomes of results. It gets vectors of `width` along a row, or `down` a column."""

    width: int
    down: bool

    def prefetch(self, places: Sequence[tuple[Index, Index]]) -> None:  # noqa: B027
        """May start the loads that the vectors at these places will need."""

    @abstractmethod
    def __call__(self, row: Index, column: Index, values: Sequence[Value]) -> None:
        """Takes a vector of each result, whose first element is at this place in the tile."""


@dataclass
class Calling(Epilogue):
    function: Callable[..., None]
    width: int = 8
    down: bool = False

    def __call__(self, row: Index, column: Index, values: Sequence[Value]) -> None:
        self.function(handed_out(row), handed_out(column), *values)


def storing(tile: Tensor, most: tuple[int, int]) -> Epilogue:
    """Stores whole vectors along a tile's contiguous mode, which divide `most` of that mode."""
    fast = contiguous_mode(tile)
    width = math.gcd(current().chip.vector_bytes // tile.dtype.bytes, most[fast])
    sizes = flipped(fast == 0, 1, width)
    vectors = zipped_divide(tile, sizes)
    return Calling(
        lambda row, column, value: vectors[None, (row // sizes[0], column // sizes[1])].store(
            value
        ),
        width,
        down=fast == 0,
    )


def patch_columns(dtype: DType) -> int:
    return max(SWIZZLE_ROW // dtype.bytes, _LEAST_COLUMNS)


class Results:
    def __init__(self, arrangement: Arrangement) -> None:
        self._arrangement, self._atom = arrangement, arrangement.atom
        self._indices, self._lanes = IndexEmitter.current(), current().chip.lanes
        self._warp, self._lane = (
            self._indices.thread // self._lanes,
            self._indices.thread % self._lanes,
        )
        self._arrays: dict[tuple[int, DType, int], Array] = {}

    def prefetch(
        self, shape: FragmentShape, epilogue: Epilogue, dtype: DType, done: int = 0
    ) -> None:
        patches = self._patches(shape, patch_columns(dtype))[done : done + _LOOKAHEAD]
        turns = ((patch, self._turns(patch, epilogue)) for patch in patches)
        epilogue.prefetch(
            [
                self._in_tile(
                    shape, patch, self._place(patch, epilogue, self._lane + n * self._lanes)
                )
                for patch, count in turns
                for n in range(count if count <= _WRITTEN_OUT else 0)
            ]
        )

    def to_epilogue(
        self,
        matrices: Sequence[Value],
        vectors: Sequence[Value],
        shape: FragmentShape,
        epilogue: Epilogue,
    ) -> None:
        """`vectors` have a value for each of a lane's rows."""
        atom, indices, down, width = self._atom, self._indices, epilogue.down, epilogue.width
        dtype = max((each.dtype for each in matrices), key=lambda each: each.bytes)
        patches = self._patches(shape, patch_columns(dtype))
        if width < 1 or any((atom.m if down else columns) % width for *_, columns in patches):
            raise error(f"vectors of {width} do not divide each warp's results")
        boards = [
            self._board(n, each.dtype, patch_columns(dtype), patches, epilogue)
            for n, each in enumerate(matrices)
        ]
        lists = [self._by_row(len(boards) + n, each, shape[1]) for n, each in enumerate(vectors)]
        for done, patch in enumerate(patches):
            self.prefetch(shape, epilogue, dtype, done)
            for board, values in zip(boards, matrices, strict=True):
                self._write(board, values, shape, patch)
            count = self._turns(patch, epilogue)
            turn = Axis.of("once", 1) if count <= _WRITTEN_OUT else indices.axis("turn", count)
            with indices.loop(turn, unroll=_WRITTEN_OUT), indices.scope():
                for n in [turn.index] if turn.size > 1 else range(count):
                    number = self._lane + n * self._lanes
                    row, column = place = self._place(patch, epilogue, number)
                    found = [board.read(row, column, width, down=down) for board in boards]
                    row += patch[0] * atom.m
                    found += [each.read(row, column, width, down=down) for each in lists]
                    with when(indices.below(number, atom.m * patch[2] // width)):
                        epilogue(*self._in_tile(shape, patch, place), found)

    def to_fragment(self, values: Value, fragment: Tensor) -> None:
        """In registers, if each lane already has the elements that it needs."""
        atom, (_, bands, steps) = self._atom, extents(fragment)
        shape = self._operand_shape(values, bands, steps * atom.k)
        if atom.feeds_itself:
            count, together = shape[0], atom.k // atom.n
            order = Layout(((count, together), bands, steps))
            order = order.with_strides((1, count * bands, count, count * bands * together))
            fragment.store(values[[order(n) for n in range(order.size)]])
            return
        columns = math.gcd(steps * atom.k, max(patch_columns(values.dtype), atom.k))
        board = self._operand_board(values.dtype, 1, columns)
        alone = Fragments(Arrangement(atom, Layout((1, 1))), Side.A, board)
        for patch in self._patches(shape, columns):
            self._write(board, values, shape, patch)
            for step in range(alone.steps):
                fragment[:, patch[0], patch[1] // atom.k + step] = alone.load([0], step)[0]

    def as_operand(self, values: Value, bands: int) -> Tensor | SharedTile:
        """Results as the A of another product, which reads them before they are next replaced."""
        atom, down = self._atom, self._arrangement.counts[0]
        columns = values.width // (bands * atom.c.modes[1].size) * atom.n
        if atom.feeds_itself:
            sizes = self._arrangement.fragment_shape(Side.A, (bands * down * atom.m, columns))
            self.to_fragment(values, fragment := register_tensor(values.dtype, sizes))
            return fragment
        shape = self._operand_shape(values, bands, columns)
        board = self._operand_board(values.dtype, bands, columns)
        for band in range(bands):
            plain = lambda row, column, first=band * atom.m: board.plain(first + row, column)  # noqa: E731
            self._write(replace(board, plain=plain), values, shape, (band, 0, columns))
        return replace(
            board,
            extents=(bands * down * atom.m, columns),
            plain=lambda row, k: board.plain(row // (down * atom.m) * atom.m + row % atom.m, k),
        )

    def _operand_shape(self, values: Value, bands: int, columns: int) -> FragmentShape:
        down, across = self._arrangement.counts
        if across != 1:
            raise error("results become an operand only if each warp has whole rows of them")
        shape = self._arrangement.fragment_shape(Side.C, (bands * down * self._atom.m, columns))
        check_width(values, shape)
        return shape

    def _patches(self, shape: FragmentShape, columns: int) -> list[_Patch]:
        """The last of a band are narrower by halves."""
        cuts, first, end = [], 0, shape[2] * self._atom.n
        while first < end:
            while first + columns > end:
                columns //= 2
            cuts.append((first, columns))
            first += columns
        return [(band, *cut) for band in range(shape[1]) for cut in cuts]

    def _turns(self, patch: _Patch, epilogue: Epilogue) -> int:
        return -(-self._atom.m * patch[2] // (epilogue.width * self._lanes))

    def _place(self, patch: _Patch, epilogue: Epilogue, number: Index) -> tuple[Index, Index]:
        """Of a patch's nth vector."""
        lines, length = flipped(epilogue.down, self._atom.m, patch[2])
        in_line = length // epilogue.width
        return flipped(epilogue.down, number // in_line % lines, number % in_line * epilogue.width)

    def _in_tile(
        self, shape: FragmentShape, patch: _Patch, place: tuple[Index, Index]
    ) -> tuple[Index, Index]:
        first = self._arrangement.first
        return first(Side.A, shape[1], patch[0]) + place[0], first(Side.B, shape[2], 0) + patch[
            1
        ] + place[1]

    def _write(self, board: SharedTile, values: Value, shape: FragmentShape, patch: _Patch) -> None:
        atom, (band, first, columns), numbers = self._atom, patch, Layout(shape)
        for column in range(0, columns, atom.n):
            for n, (row, within) in _runs(atom, self._lane):
                start = numbers(n, band, (first + column) // atom.n)
                board.write(row, column + within, values[start : start + run_in(atom.c, atom.m)])

    def _array(self, number: int, dtype: DType, size: int) -> tuple[Array, Index]:
        """Scratch of which each warp has so much, and where this warp's starts."""
        trace, key = current(), (number, dtype, size)
        if key not in self._arrays:
            name, size_of_all = f"scratch{len(trace.shared)}", trace.threads // self._lanes * size
            self._arrays[key] = shared(name, dtype, size_of_all, per_warp=True, disjoint=True)
        return self._arrays[key], self._warp * size

    def _board(
        self, number: int, dtype: DType, columns: int, patches: list[_Patch], epilogue: Epilogue
    ) -> SharedTile:
        atom = self._atom
        layout = Layout((atom.m, columns), (1, atom.m) if epilogue.down else (columns, 1))
        stores = lambda n: int(layout(*next(_runs(atom, Index.of(n)))[1]))  # noqa: E731
        accesses: list[WarpAccess] = [(1 if epilogue.down else run_in(atom.c, atom.m), stores)]
        for patch in {patch[2]: patch for patch in patches}.values():
            reads = lambda n, patch=patch: int(layout(*self._place(patch, epilogue, Index.of(n))))  # noqa: E731
            accesses.append((epilogue.width, reads))
        array, start = self._array(number, dtype, layout.size)
        swizzles = spreading(accesses, dtype, layout.size, current().chip)
        return SharedTile(array, (atom.m, columns), layout, swizzles, start)

    def _operand_board(self, dtype: DType, bands: int, columns: int) -> SharedTile:
        shape = TileShape.of(dtype, bands * self._atom.m, columns, False, True)
        shape = shape.suited_to(current().chip)
        array, start = self._array(0, dtype, shape.size)
        return SharedTile(array, (shape.outer, columns), shape.plain, shape.swizzles, start)

    def _by_row(self, number: int, values: Value, bands: int) -> SharedTile:
        """A matrix with one value all along each row."""
        atom = self._atom
        array, start = self._array(number, values.dtype, bands * atom.m)
        tile = SharedTile(array, (bands * atom.m, 1), lambda row, _: row, (), start)
        places = [place for _, place in _runs(atom, self._lane)]
        own = list(dict.fromkeys(row for row, _ in places))
        rows = [row + band * atom.m for band in range(bands) for row in own]
        if values.width != len(rows):
            raise error(f"this takes a value for each of {len(rows)} rows, not {values.width}")
        with when(self._indices.below(places[0][1], 1)):
            for row, value in zip(rows, values, strict=True):
                tile.write(row, Index.of(0), value)
        return tile


def _runs(atom: MmaAtom, lane: Index) -> Iterator[tuple[int, tuple[Index, Index]]]:
    """The number, row and column of the first of each run of a lane's results in an atom."""
    for number in range(0, atom.c.modes[1].size, run_in(atom.c, atom.m)):
        at = Index.of(atom.c(lane, number))
        yield number, (at % atom.m, at // atom.m)


def check_width(values: Value, shape: FragmentShape) -> None:
    if values.width != math.prod(shape):
        raise error(f"this takes the {math.prod(shape)} results of a thread, not {values.width}")
