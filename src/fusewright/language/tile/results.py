"""Moves a product's results out of the accumulator's layout: to an epilogue, or into an operand.

Each warp turns its results around in shared memory, a patch at a time, so that the epilogue loads
and stores whole vectors along its output's contiguous mode.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fusewright.core.algebra import zipped_divide
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.layout import Layout
from fusewright.kernel.atom import run_in
from fusewright.kernel.ir import SWIZZLE_ROW
from fusewright.language.control import when
from fusewright.language.indices import IndexEmitter, handed_out
from fusewright.language.memory import Array, shared
from fusewright.language.tile.operands import Fragments
from fusewright.language.tile.partitions import Partition
from fusewright.language.tile.shared_tiles import SharedTile, TileShape, flipped, spreading
from fusewright.language.tile.tensor import Tensor, register_tensor
from fusewright.language.tile.tiled_copy import contiguous_mode, extents
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, spread

FragmentShape = tuple[int, int, int]  # a lane's values in an atom, and its bands and atoms
_Patch = tuple[int, int, int]  # its band, its first column in the warp's, and its columns
_Place = tuple[Index, Index]  # a row and a column

_LEAST_COLUMNS = 32  # of a patch
_WRITTEN_OUT = 4  # turns of a patch that need no loop
_LOOKAHEAD = 2  # patches whose own loads are under way before they are needed


@dataclass(frozen=True)
class Epilogue:
    """What becomes of results, in vectors of `width` along a row, or `down` a column.

    `take` gets a vector of each result, after the place of its first element in the tile.
    `prefetch` may start the loads that the vectors at some places will need. Results are taken
    in parts, and `meanwhile(n, parts)` is called before the nth, to start other work.

    With `in_place`, a lane's own sums are its vectors. B's rows must be interleaved for that:
    the lanes that share a row of results take turns at runs of `width` columns.
    """

    take: Callable[[Index, Index, Sequence[Value]], None]
    width: int
    down: bool
    prefetch: Callable[[Sequence[_Place]], None] = lambda places: None
    meanwhile: Callable[[int, int], None] = lambda part, parts: None
    in_place: bool = False

    @staticmethod
    def of(function: Callable[..., None], width: int = 8, down: bool = False) -> Epilogue:
        """From `function(row, column, *vectors)`, which takes the place as values."""
        return Epilogue(lambda i, j, xs: function(handed_out(i), handed_out(j), *xs), width, down)


def patch_columns(dtype: DType) -> int:
    return max(SWIZZLE_ROW // dtype.bytes, _LEAST_COLUMNS)


class Results:
    def __init__(self, a: Partition, b: Partition, c: Partition) -> None:
        self._a, self._b, self._c, self._atom = a, b, c, c.atom
        self._indices, self._lanes = IndexEmitter.current(), current().chip.lanes
        self._lane = self._indices.thread % self._lanes
        self._run = run_in(self._atom.c, self._atom.m)
        self._arrays: dict[tuple[int, DType, int], Array] = {}

    def to_memory(self, values: Value, tile: Tensor) -> None:
        """Whole vectors go out along the tile's contiguous mode."""
        shape, down = self._shape(values, extents(tile)), contiguous_mode(tile) == 0
        if tile.is_shared:
            self._c.of(tile).store(values)
            return
        length = self._atom.m if down else shape[2] * self._atom.n
        width = math.gcd(current().chip.vector_bytes // tile.dtype.bytes, length)
        vectors = zipped_divide(tile, sizes := flipped(down, 1, width))

        def store(row: Value, column: Value, vector: Value) -> None:
            vectors[None, (row // sizes[0], column // sizes[1])].store(vector)

        self.to_epilogue([values], (), shape, Epilogue.of(store, width, down))

    def prefetch(
        self, shape: FragmentShape, epilogue: Epilogue, dtype: DType, done: int = 0
    ) -> None:
        places = []
        if epilogue.in_place:
            parts = self._own_vectors(shape, epilogue.width)[done : done + 2 * _LOOKAHEAD]
            epilogue.prefetch([place for part in parts for place, _ in part])
            return
        for patch in self._patches(shape, dtype)[done : done + _LOOKAHEAD]:
            if (turns := self._turns(patch, epilogue)) <= _WRITTEN_OUT:
                numbers = (self._lane + turn * self._lanes for turn in range(turns))
                places += [self._in_tile(shape, patch, epilogue, number) for number in numbers]
        epilogue.prefetch(places)

    def to_epilogue(
        self,
        matrices: Sequence[Value],
        rows: Sequence[Value],
        shape: FragmentShape,
        epilogue: Epilogue,
    ) -> None:
        """Each of `rows` has a value for each of a lane's rows."""
        atom, indices, down, width = self._atom, self._indices, epilogue.down, epilogue.width
        dtype = matrices[0].dtype
        if epilogue.in_place:
            for done, part in enumerate(parts := self._own_vectors(shape, width)):
                self.prefetch(shape, epilogue, dtype, done)
                epilogue.meanwhile(done, len(parts))
                with indices.scope():
                    for place, picks in part:
                        epilogue.take(*place, [each[picks] for each in matrices])
            return
        patches = self._patches(shape, dtype)
        if width < 1 or any((atom.m if down else columns) % width for *_, columns in patches):
            raise error(f"vectors of {width} do not divide each warp's results")
        turned = [self._scratch(n, dtype, patches, epilogue) for n in range(len(matrices))]
        lists = [self._by_row(len(turned) + n, each, shape[1]) for n, each in enumerate(rows)]
        for done, patch in enumerate(patches):
            self.prefetch(shape, epilogue, dtype, done)
            epilogue.meanwhile(done, len(patches))
            for scratch, values in zip(turned, matrices, strict=True):
                self._write(scratch, values, shape, patch)
            count = self._turns(patch, epilogue)
            turn = Axis.of("once", 1) if count <= _WRITTEN_OUT else indices.axis("turn", count)
            with indices.loop(turn, unroll=_WRITTEN_OUT), indices.scope():
                for n in [turn.index] if turn.size > 1 else range(count):
                    number = self._lane + n * self._lanes
                    row, column = self._in_patch(patch, epilogue, number)
                    found = [each.read(row, column, width, down=down) for each in turned]
                    row += patch[0] * atom.m
                    found += [each.read(row, column, width, down=down) for each in lists]
                    with when(indices.below(number, atom.m * patch[2] // width)):
                        epilogue.take(*self._in_tile(shape, patch, epilogue, number), found)

    def to_fragment(self, values: Value, fragment: Tensor) -> None:
        """In registers, if each lane already has the elements that it needs."""
        atom, (_, bands, steps) = self._atom, extents(fragment)
        count, _, _ = shape = self._operand_shape(values, bands, steps * atom.k)
        if atom.feeds_itself:
            together = atom.k // atom.n
            order = Layout(((count, together), bands, steps))
            order = order.with_strides((1, count * bands, count, count * bands * together))
            fragment.store(values[[order(n) for n in range(order.size)]])
            return
        for band in range(bands):
            tile = self._band_as_tile(values, shape, band)
            fragment[:, band, :] = Fragments(self._a, tile).load_all()

    def as_operand(self, values: Value, bands: int) -> Tensor | SharedTile:
        """Results as the A of a product that starts at once."""
        atom = self._atom
        columns = values.width // (bands * self._c.values) * atom.n
        if bands == 1 and not atom.feeds_itself:
            return self._band_as_tile(values, self._operand_shape(values, 1, columns), 0)
        fragment = register_tensor(values.dtype, (self._a.values, bands, columns // atom.k))
        self.to_fragment(values, fragment)
        return fragment

    def _shape(self, values: Value, tile: tuple[int, ...]) -> FragmentShape:
        shape = self._c.fragment_shape(tile)
        if values.width != (wanted := math.prod(shape)):
            raise error(f"this takes the {wanted} results of a thread, not {values.width}")
        return shape

    def _operand_shape(self, values: Value, bands: int, columns: int) -> FragmentShape:
        down, across = self._c.counts
        if across != 1:
            raise error("results become an operand only if each warp has whole rows of them")
        return self._shape(values, (bands * down * self._atom.m, columns))

    def _band_as_tile(self, values: Value, shape: FragmentShape, band: int) -> SharedTile:
        """A tile with one band for each warp, which only that warp may read."""
        rows, columns = self._atom.m, shape[2] * self._atom.n
        own = TileShape.of(values.dtype, rows, columns, False, True).suited_to(current().chip)
        array, start = self._array(0, values.dtype, own.size)
        sizes = rows * self._c.counts[0], columns
        tile = SharedTile(array, sizes, lambda i, k: own.layout(i % rows, k), own.swizzles, start)
        self._write(tile, values, shape, (band, 0, columns))
        return tile

    def _own_vectors(
        self, shape: FragmentShape, width: int
    ) -> list[list[tuple[_Place, list[int]]]]:
        """Each one's place and its elements' numbers, in parts that have the same columns."""
        (count, bands, atoms), numbers, run = shape, Layout(shape), self._run
        if width % run or atoms % (together := width // run):
            raise error(f"vectors of {width} do not divide each lane's results")

        def vector(band: int, first: int, n: int) -> tuple[_Place, list[int]]:
            row, column = self._c.place(self._lane, n)
            place = (
                self._a.first(bands, band) + row,
                self._b.first(atoms, first) + column * together,
            )
            return place, [numbers(n + at % run, band, first + at // run) for at in range(width)]

        return [
            [vector(band, first, n) for n in range(0, count, run)]
            for first, band in itertools.product(range(0, atoms, together), range(bands))
        ]

    def _patches(self, shape: FragmentShape, dtype: DType) -> list[_Patch]:
        """The last of a band are narrower by halves."""
        cuts, first, end, columns = [], 0, shape[2] * self._atom.n, patch_columns(dtype)
        while first < end:
            while first + columns > end:
                columns //= 2
            cuts.append((first, columns))
            first += columns
        return [(band, *cut) for band in range(shape[1]) for cut in cuts]

    def _turns(self, patch: _Patch, epilogue: Epilogue) -> int:
        return -(-self._atom.m * patch[2] // (epilogue.width * self._lanes))

    def _in_patch(self, patch: _Patch, epilogue: Epilogue, number: Index) -> _Place:
        """The place of a patch's nth vector."""
        lines, length = flipped(epilogue.down, self._atom.m, patch[2])
        in_line = length // epilogue.width
        return flipped(epilogue.down, number // in_line % lines, number % in_line * epilogue.width)

    def _in_tile(self, shape: FragmentShape, patch: _Patch, epilogue: Epilogue, n: Index) -> _Place:
        (band, left, _), (row, column) = patch, self._in_patch(patch, epilogue, n)
        return self._a.first(shape[1], band) + row, self._b.first(shape[2], 0) + left + column

    def _write(self, tile: SharedTile, values: Value, shape: FragmentShape, patch: _Patch) -> None:
        (band, first, columns), numbers, step = patch, Layout(shape), self._atom.n
        for column, n in itertools.product(range(0, columns, step), range(0, shape[0], self._run)):
            row, within = self._c.place(self._lane, n)
            start = numbers(n, band, (first + column) // step)
            tile.write(row, column + within, values[start : start + self._run])

    def _array(self, number: int, dtype: DType, size: int) -> tuple[Array, Index]:
        """Scratch of which each warp has so much, and where this warp's starts."""
        trace, key = current(), (number, dtype, size)
        if key not in self._arrays:
            name, size_of_all = f"scratch{len(trace.shared)}", trace.threads // self._lanes * size
            self._arrays[key] = shared(name, dtype, size_of_all, per_warp=True, disjoint=True)
        return self._arrays[key], self._indices.thread // self._lanes * size

    def _scratch(
        self, number: int, dtype: DType, patches: list[_Patch], epilogue: Epilogue
    ) -> SharedTile:
        """Room for a patch, which suits both the atom's stores and the epilogue's loads."""
        sizes = self._atom.m, patches[0][2]
        layout = Layout(sizes, (1, sizes[0]) if epilogue.down else (sizes[1], 1))

        def by_lane(place: Callable[[Index], _Place]) -> Callable[[int], int]:
            return lambda lane: int(layout(*place(Index.of(lane))))

        stores = by_lane(lambda lane: self._c.place(lane, 0))
        accesses = [(1 if epilogue.down else self._run, stores)]
        for patch in {patch[2]: patch for patch in patches}.values():
            accesses.append((epilogue.width, by_lane(partial(self._in_patch, patch, epilogue))))
        swizzles = spreading(accesses, dtype, layout.size, current().chip)
        array, start = self._array(number, dtype, layout.size)
        return SharedTile(array, sizes, layout, swizzles, start)

    def _by_row(self, number: int, values: Value, bands: int) -> SharedTile:
        """A matrix with one value all along each row."""
        height, count = self._atom.m, self._c.values
        array, start = self._array(number, values.dtype, bands * height)
        tile = SharedTile(array, (bands * height, 1), lambda row, _: row, (), start)
        places = [self._c.place(self._lane, n) for n in range(count)]
        own = dict.fromkeys(row for row, _ in places)
        rows = [row + band * height for band in range(bands) for row in own]
        with when(self._indices.below(places[0][1], 1)):
            for row, value in zip(rows, spread(values, values.dtype, len(rows)), strict=True):
                tile.write(row, Index.of(0), value)
        return tile
