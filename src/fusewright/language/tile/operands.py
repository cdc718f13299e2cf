"""Feeds a warp's matrix instructions: from fragments, by plain loads, by ldmatrix or in place."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fusewright.core.index import Axis, Index, has_runs
from fusewright.kernel.atom import WgmmaAtom, run_in
from fusewright.kernel.ir import (
    SWIZZLE_ROW,
    SWIZZLE_ROWS,
    SWIZZLE_UNIT,
    SWIZZLE_WIDTHS,
    TRANSPOSED_BYTES,
    TRANSPOSED_COLUMNS,
    MatrixDescriptor,
)
from fusewright.language.indices import thread_index, to_value
from fusewright.language.matrices import descriptor, load_matrices, load_transposed
from fusewright.language.tile.access import Registers
from fusewright.language.tile.partitions import Partition
from fusewright.language.tile.rings import LazyTile
from fusewright.language.tile.shared_tiles import SharedTile, standard_swizzle
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tile.tiled_copy import extents
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, join, permute

Tile = Tensor | SharedTile | LazyTile

_MATRIX_ROWS, _MOST_MATRICES, _REGISTER_BYTES = 8, 4, 4  # of ldmatrix


class Fragments:
    """A warp's part of an operand: `count` atoms along its outer mode, and `steps` along K."""

    def __init__(self, partition: Partition, tile: Tile) -> None:
        self._partition, self._lane = partition, thread_index() % current().chip.lanes
        sizes = tile.extents if isinstance(tile, SharedTile | LazyTile) else extents(tile)
        if isinstance(tile, Tensor) and (len(sizes) != 2 or isinstance(tile.array, Registers)):
            if len(sizes) != 3 or sizes[0] != partition.values:
                raise error(f"{tile} is neither a tile nor a fragment of {partition.side}")
            _, self.count, self.steps = sizes
        else:
            _, self.count, self.steps = partition.fragment_shape(sizes)
            if isinstance(tile, Tensor) and tile.is_shared and not tile.view.bounds:
                offset = tile.view.offset
                tile = SharedTile(tile.place.array, sizes, offset, tile.swizzles, Index.of(0))
            elif isinstance(tile, Tensor):
                tile = partition.of(tile)
        self.tile = tile

    def load(self, numbers: Sequence[int], step: Index | int) -> list[Value]:
        """The vectors of some neighbouring atoms, at a step along K."""
        tile, own = self.tile, self._partition
        if isinstance(tile, Tensor):
            return [tile[:, number, step].load() for number in numbers]
        firsts = [self._partition.first(self.count, number) for number in numbers]
        start = Index.of(step) * self._partition.atom.k
        if isinstance(tile, SharedTile) and self._matrices is not None:
            return self._load_matrices(tile, firsts, start, self._matrices)
        if isinstance(tile, SharedTile) and self._transposes:
            return [self._load_transposed(tile, top, start) for top in firsts]
        if isinstance(tile, SharedTile) and own.atom.is_fma and _is_transposed(tile):
            return [self._load_down(tile, top, start) for top in firsts]
        run = min(run_in(own.layout, own.extents[0]), max(SWIZZLE_UNIT // tile.dtype.bytes, 1))
        places = [own.place(self._lane, n) for n in range(0, own.values, run)]
        return [join([tile.read(top + i, start + k, run) for i, k in places]) for top in firsts]

    def load_all(self) -> Value:
        return join([x for step in range(self.steps) for x in self.load(range(self.count), step)])

    def in_place(self, atom: WgmmaAtom, number: int, step: int) -> MatrixDescriptor | None:
        """A warpgroup's band of A or all its B, at a step along K, if wgmma can read it there."""
        tile, depth = self.tile, atom.warp.k
        if not isinstance(tile, SharedTile):
            return None
        widths = (n for n in SWIZZLE_WIDTHS if tile.swizzles == (standard_swizzle(tile.dtype, n),))
        if not (row_bytes := next(widths, 0)):
            return None
        lines = atom.m if self._partition.side == "A" else self.count * atom.warp.n
        first = self._partition.first(self.count, number) // lines * lines
        row, start = row_bytes // tile.dtype.bytes, Index.of(step * depth)
        line, k = Axis.of("line", lines).index, Axis.of("k", depth).index
        corner, period = tile.plain(first, start), row * SWIZZLE_ROWS
        offset, moves = tile.start + corner, tile.plain(first + line, start + k) - corner
        within = offset.constant % period
        if (offset - offset.constant).alignment % period:
            return None
        if moves is line * row + k:
            fits = within % depth == 0 and within < row
            return descriptor(tile.array, to_value(offset), row_bytes=row_bytes) if fits else None
        panel = (tile.plain(first + row, start) - corner).constant if lines > row else period
        is_transposed = moves is line // row * panel + line % row + k * row
        is_transposed &= row_bytes == SWIZZLE_ROW
        if atom.transposes and is_transposed and not within and panel % period == 0:
            return descriptor(tile.array, to_value(offset), True, panel)
        return None

    @functools.cached_property
    def _matrices(self) -> bool | None:
        """Whether ldmatrix has to transpose the tile, or None if it cannot read it."""
        tile, atom = self.tile, self._partition.atom
        assert isinstance(tile, SharedTile)
        unit = SWIZZLE_UNIT // tile.dtype.bytes
        suits = current().chip.matrix_loads and tile.dtype.bits == atom.operand.bits
        run = run_in(self._partition.layout, self._partition.extents[0]) * tile.dtype.bytes
        if not suits or atom.is_fma or tile.unit < unit or run > _REGISTER_BYTES:
            return None
        outer, depth = map(Axis.of, ("outer", "depth"), tile.extents)
        offset = tile.start + tile.plain(outer.index, depth.index)
        axes = (depth, outer)[: 1 + (tile.dtype.bits == 16)]
        return next((axis is outer for axis in axes if has_runs(offset, axis, unit)), None)

    @functools.cached_property
    def _transposes(self) -> bool:
        """Whether its lines run along the outer mode, and transposing loads can read them."""
        tile, own = self.tile, self._partition
        assert isinstance(tile, SharedTile)
        if not current().chip.transposing_loads or own.atom.is_fma or tile.dtype.bits > 16:
            return False
        width = TRANSPOSED_BYTES // tile.dtype.bytes
        outer, depth = map(Axis.of, ("outer", "depth"), tile.extents)
        offset = tile.start + tile.plain(outer.index, depth.index)
        fits = tile.unit >= width and run_in(own.layout, own.extents[0]) % width == 0
        return fits and has_runs(offset, outer, width)

    def _load_transposed(self, tile: SharedTile, top: Index, start: Index) -> Value:
        own, width = self._partition, TRANSPOSED_BYTES // tile.dtype.bytes
        within, parts = self._lane % TRANSPOSED_COLUMNS, []
        line, along = (within * width // TRANSPOSED_COLUMNS, within * width % TRANSPOSED_COLUMNS)
        for number in range(0, own.values, width):
            row, k = own.place(self._lane - within, number)
            offset = tile.offset(top + row + along, start + k + line)
            parts.append(load_transposed(tile.array, to_value(offset)))
        return join(parts)

    def _load_down(self, tile: SharedTile, top: Index, start: Index) -> Value:
        """For multiply-adds, from lines that run along the outer mode."""
        own, depth = self._partition, self._partition.atom.k
        count = own.values // depth
        rows = [top + own.place(self._lane, n * depth)[0] for n in range(count)]
        run = count if rows[1] is rows[0] + 1 else 1
        lines = [
            tile.read(row, start + k, run, down=True) for k in range(depth) for row in rows[::run]
        ]
        return permute(lines, [k * count + n for n in range(count) for k in range(depth)])

    def _load_matrices(
        self, tile: SharedTile, firsts: Sequence[Index], start: Index, transposed: bool
    ) -> list[Value]:
        run, count = _REGISTER_BYTES // tile.dtype.bytes, self._partition.values
        registers, lane, found = count // run, self._lane, []
        together = _MOST_MATRICES // registers
        for done in range(0, len(firsts), together):
            matrices = min(together, len(firsts) - done) * registers
            matrix, line = lane // _MATRIX_ROWS % matrices, lane % _MATRIX_ROWS
            row, k = self._partition.place(0, matrix % registers * run)
            outer = firsts[done] + matrix // registers * self._partition.extents[0] + row
            depth = start + k
            corner = (outer, depth + line) if transposed else (outer + line, depth)
            offset = to_value(tile.offset(*corner))
            loaded = load_matrices(tile.array, offset, matrices, transposed=transposed)
            found += [loaded[n : n + count] for n in range(0, loaded.width, count)]
        return found


def _is_transposed(tile: SharedTile) -> bool:
    first = Index.of(0)
    return tile.plain(first + 1, first) is tile.plain(first, first) + 1
