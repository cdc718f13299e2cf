"""Staging by analysis: how a tile gets into shared memory.

Views, transposes, broadcasts and gathers are already in the offsets of a tile's loads. Each load
that can be copied is staged as it lies, so packed weights stay packed, and the arithmetic is done
on the way out of shared memory.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace

from fusewright.core.dtypes import DType
from fusewright.core.extents import identical
from fusewright.core.index import Index
from fusewright.core.strides import is_nonnegative
from fusewright.core.widths import fits_int32
from fusewright.errors import KernelError
from fusewright.kernel.atom import MmaAtom
from fusewright.kernel.ir import SWIZZLE_ROW, SWIZZLE_ROWS, SWIZZLE_UNIT, SWIZZLE_WIDTHS
from fusewright.language.tile.pixels import pixel_box
from fusewright.language.tile.shared_tiles import LONGEST_BOX, TURNED_DEPTH, TileShape, flipped
from fusewright.language.tile.sources import Box, Fetch, Obstacle, Point, TileFunction
from fusewright.language.tile.tiled_copy import CopyAtom
from fusewright.target.chip import Chip

_SHARINGS = 1, 2, 4, 8


@dataclass(frozen=True)
class Leaf:
    """A load that is copied: by each thread, as boxes, or if it is one line, as a whole."""

    fetch: Fetch
    atom: CopyAtom
    shape: TileShape
    sharing: int = 1  # the tile's elements along a line that use the same loaded element
    width: int = 0  # loaded elements in one thread's copy
    box: Box | None = None


class Staging:
    """How tiles of a source travel: by `atom`, or else by the best means. It needs no trace.

    `transposes` says whether their reader can take lines that run along the outer mode. The lines
    of a `dense` tile have no gaps, so that a layout can describe it. One that is not `swizzled` is
    row-major, for a reader whose warps each take a run of one line. With `im2col`, TMA may also
    gather a tile from the pixels under a sliding window. Its lines are cut into `row_bytes`, and
    its swizzle suits the `reader`.
    """

    ROWS = SWIZZLE_WIDTHS  # TMA and wgmma take lines that are multiples of so many bytes
    ROW_BYTES = SWIZZLE_ROW

    def __init__(
        self,
        source: TileFunction,
        extents: tuple[int, int],
        chip: Chip,
        atom: CopyAtom | None = None,
        *,
        transposes: bool = True,
        dense: bool = False,
        swizzled: bool = True,
        im2col: bool = False,
        row_bytes: int = SWIZZLE_ROW,
        reader: MmaAtom | None = None,
    ) -> None:
        self._row = row_bytes
        self.source, self._chip, self._wanted, self._dense = source, chip, atom, dense
        self._swizzled, self._im2col = swizzled, im2col and swizzled and chip.bulk_copy
        self._reader = reader
        self.shape = self._shape(source.dtype, extents, False)
        self.leaves: list[Leaf] = []
        self.is_direct = False  # the one leaf is the tile
        if atom is not CopyAtom.VECTOR:
            self._find_leaves(transposes)
        # Where threads load runs along the outer mode, and turn them in registers: their length.
        self.across = 1 if self.leaves or chip.matrix_loads or not swizzled else self._run_across()
        if self.across > 1:
            self.shape = self.shape.suited_to(chip, reader, is_turned=True)

    def _run_across(self) -> int:
        source, shape = self.source, self.shape
        loads = [x for x in source.fetches if {source.outer, source.depth} <= x.offset.free]
        if (
            not loads
            or any(x.has_runs(source.depth, 2) for x in loads)
            or shape.depth % TURNED_DEPTH
        ):
            return 1
        run = math.gcd(SWIZZLE_UNIT // shape.dtype.bytes, shape.outer)
        while run > 1 and not all(each.has_runs(source.outer, run) for each in loads):
            run //= 2
        return run

    def _find_leaves(self, transposes: bool) -> None:
        source, atom, reasons = self.source, self._wanted, []

        def takes(fetch: Fetch, transposes: bool, sharings: tuple[int, ...]) -> bool:
            try:
                self.leaves.append(self._leaf(fetch, transposes, sharings))
            except Obstacle as obstacle:
                reasons.append(f"{fetch}: {obstacle}")
            return bool(self.leaves)

        if source.plain and takes(source.plain, transposes, (1,)):
            self.shape, self.is_direct = self.leaves[0].shape, True
            return
        for fetch in source.fetches:
            if {source.outer, source.depth} <= fetch.offset.free:
                takes(fetch, True, _SHARINGS)
        if atom and not self.leaves:
            why = "; ".join(dict.fromkeys(reasons)) or "none of its loads varies along both axes"
            raise KernelError(f"this tile cannot travel by CopyAtom.{atom.name}: {why}")

    @property
    def atom(self) -> CopyAtom:
        atoms = {leaf.atom for leaf in self.leaves}
        return CopyAtom.ASYNC if CopyAtom.ASYNC in atoms else next(iter(atoms), CopyAtom.VECTOR)

    @property
    def stage_bytes(self) -> int:
        return sum(leaf.shape.bytes for leaf in self.leaves)

    def of(self, source: TileFunction) -> Staging:
        """The same means for another source, whose loads differ only in where they start."""
        other = copy.copy(self)
        other.source, other.leaves = source, []
        for leaf in self.leaves:
            fetch = source.fetches[self.source.fetches.index(leaf.fetch)]
            box = leaf.box and self._box(fetch, leaf.shape)
            other.leaves.append(replace(leaf, fetch=fetch, box=box))
        return other

    def _shape(self, dtype: DType, extents: tuple[int, int], transposed: bool) -> TileShape:
        chip = self._chip
        if self._swizzled:
            shape = TileShape.of(dtype, *extents, transposed, self._dense, self._row)
            return shape.suited_to(chip, self._reader)
        shape = TileShape.plain(dtype, *extents, transposed)
        if chip.async_copy_in_order:  # only whole warps copy
            return replace(shape, alignment=chip.lanes * chip.vector_bytes // dtype.bytes)
        return shape

    def _leaf(self, fetch: Fetch, transposes: bool, sharings: tuple[int, ...]) -> Leaf:
        chip, wanted, source, tile = self._chip, self._wanted, self.source, self.shape
        turns = (False, True)[: 1 + transposes]
        if wanted is CopyAtom.TILE or (chip.bulk_copy and wanted is None):
            try:
                return self._whole(fetch, turns)
            except Obstacle:
                if wanted:
                    raise
        if not chip.async_copy:
            raise Obstacle(f"{chip.name} has no such copies")
        sizes = sorted(chip.async_copy_bytes, reverse=True)
        if wanted is None and sizes[0] < chip.vector_bytes:
            raise Obstacle("a thread's own loads are wider than its copies")
        widths = [size // fetch.dtype.bytes for size in sizes if size >= fetch.dtype.bytes]
        for width, transposed, n in ((w, t, n) for w in widths for t in turns for n in sharings):
            along, length = (source.outer, tile.outer) if transposed else (source.depth, tile.depth)
            if length % (n * width) == 0 and fetch.has_runs(along, width, n):
                extents = (length // n, tile.depth) if transposed else (tile.outer, length // n)
                shape = self._shape(fetch.dtype, extents, transposed)
                return Leaf(fetch, CopyAtom.ASYNC, shape, n, width)
        raise Obstacle(f"it has no aligned runs of {sizes[-1]} bytes along an axis that suits")

    def _whole(self, fetch: Fetch, turns: tuple[bool, ...]) -> Leaf:
        chip, tile, depth = self._chip, self.shape, self.source.depth
        if not (chip.bulk_copy or chip.tensor_copy):
            raise Obstacle(f"{chip.name} has no TMA")
        unit, start = SWIZZLE_UNIT // fetch.dtype.bytes, fetch.offset - depth.index
        is_line = tile.outer == 1 and identical(tile.depth, depth.size) and depth not in start.free
        if is_line and chip.bulk_copy and not self._dense and fetch.has_runs(depth, unit):
            line = TileShape(fetch.dtype, 1, tile.depth, False, tile.depth)
            return Leaf(fetch, CopyAtom.TILE, line)
        reasons = []  # an exception that is kept would keep every caller's frame
        for transposed in turns:
            shape = TileShape.plain(fetch.dtype, tile.outer, tile.depth, transposed)
            if self._swizzled:
                extents = tile.outer, tile.depth
                shape = TileShape.of(fetch.dtype, *extents, transposed, self._dense, self._row)
                shape = replace(shape, swizzles=(), padding=unit) if chip.tensor_copy else shape
            try:
                return Leaf(fetch, CopyAtom.TILE, shape, box=self._box(fetch, shape))
            except Obstacle as obstacle:
                reasons.append(str(obstacle))
        raise Obstacle(reasons[0])

    def _box(self, fetch: Fetch, shape: TileShape) -> Box:
        along, across = flipped(shape.transposed, self.source.depth, self.source.outer)
        unit = SWIZZLE_UNIT // fetch.dtype.bytes
        fits = shape.has_whole_rows if self._swizzled else shape.pitch % unit == 0
        if not (fits and box_height(shape)):
            row = SWIZZLE_ROW if self._swizzled else SWIZZLE_UNIT
            raise Obstacle(f"its lines are not multiples of {row} bytes, in whole boxes")
        try:
            box = fetch.box(along, across, (shape.pitch, shape.lines))
        except Obstacle:
            if not self._im2col or shape.transposed or shape.lines > LONGEST_BOX:
                raise
            box = pixel_box(fetch, along, across, shape.pitch)
        runs = (*box.corner[2:], *box.taps)
        if shape.length % shape.pitch and any(along in each.free for each in runs):
            raise Obstacle("its tiles straddle the end of a run")
        if box.strides[0] != 1 or any(n <= 0 or n % unit for n in box.strides[1:]):
            raise Obstacle(f"its strides are not 1 and positive multiples of {SWIZZLE_UNIT} bytes")
        if not all(map(fits_int32, box.extents)):
            raise Obstacle("its coordinates may not fit an int32")
        if box.corner[0].substitute({along: 0}).alignment % unit or Index.of(0) in box.extents:
            raise Obstacle(f"it is empty, or its lines are not aligned to {SWIZZLE_UNIT} bytes")
        overruns = (at - end for at, end in zip(box.corner[2:], box.extents[2:], strict=True))
        if self._chip.tensor_copy and not all(
            map(is_nonnegative, (*(-1 - n for n in overruns), *box.corner))
        ):
            raise Obstacle("a tensor copy has zeros only past the ends of its rows and columns")
        return box

    def at(self, point: Point, outer: Index | int, depth: Index | int, **how: int) -> StagedTile:
        """The tile at a corner of the matrix that `point` chooses, for a `Pipeline`."""
        corner = {self.source.outer: Index.of(outer), self.source.depth: Index.of(depth)}
        return StagedTile(self, {**point, **corner}, **how)


@dataclass(frozen=True)
class StagedTile:
    staging: Staging
    corner: Point
    buffers: int = 1  # computed tiles in use at once; with none, it is computed as it is read
    held: int = 0  # the most vectors of the next step that a thread loads ahead
    lag: int = 0  # it arrives so many steps late
    early: int = False  # it may start to travel before the pause in `Pipeline.start`
    streams: int = False  # it is read once, so TMA has it evicted first


def box_height(shape: TileShape) -> int:
    """Lines in each of a panel's boxes, which start at whole periods of the swizzle, or 0."""
    heights = (n for n in range(LONGEST_BOX, 0, -SWIZZLE_ROWS) if shape.lines % n == 0)
    return shape.lines if shape.lines <= LONGEST_BOX else next(heights, 0)
