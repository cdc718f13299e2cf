"""A user's tensors as sources of tiles: for a pipeline, or for TMA by hand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from fusewright.core.algebra import zipped_divide
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.kernel import ir
from fusewright.language.copies import TileTransfer, tensor_map
from fusewright.language.indices import handed_out, to_index, to_value
from fusewright.language.memory import Array
from fusewright.language.tile.access import passes
from fusewright.language.tile.sources import Box, Fetch, Obstacle, Point, Staged, TileFunction
from fusewright.language.tile.tensor import Tensor, locate
from fusewright.language.tile.tiled_copy import extents
from fusewright.language.tracer import current, error, expect, require
from fusewright.language.values import Value, join, literal, select, spread

_MOST_DIMENSIONS, _FAR_OUTSIDE = 5, -(2**30)


class Computed(TileFunction):
    """The tile of `function(row, columns, *values)`, with a vector of values from each of `tiles`.

    It is zero wherever one of them lies outside its tensor. With no function, it is the one tile.
    """

    def __init__(self, dtype: DType, function: Callable[..., Value] | None, *tiles: Tensor) -> None:
        if any(len(extents(tile)) != 2 or not tile.is_global for tile in tiles):
            raise error("a pipeline's step is a sequence of tiles of two modes in global memory")
        if len(shapes := set(map(extents, tiles))) != 1:
            raise error(f"a tile is computed from tiles of one shape, not of {sorted(shapes)}")
        self.dtype, self._function = expect(dtype, DType), function
        self.outer, self.depth = map(Axis.of, ("row", "column"), shapes.pop())
        self.fetches: Sequence[_ViewFetch] = [
            _ViewFetch(each, self.outer, self.depth) for each in tiles
        ]
        self.plain = None if function else self.fetches[0]

    def jumps(self, axis: Axis) -> int:
        modes = (each.tile.layout.modes[axis is self.depth] for each in self.fetches)
        return sum(mode(1) > 1 for mode in modes)

    def read(self, corner: Point, staged: Staged, outer: Index, depth: Index, width: int) -> Value:
        loaded = [staged.get(fetch, fetch).read(outer, depth, width) for fetch in self.fetches]
        if self._function is None:
            return loaded[0]
        columns = handed_out(depth) + literal(range(width), DType.I32)
        value = spread(self._function(handed_out(outer), columns, *loaded), self.dtype, width)
        points = [self.moved(corner, outer, depth + n) for n in range(width)]
        for fetch in (each for each in self.fetches if each.is_guarded):
            is_inside = join([spread(fetch.holds(each), DType.BOOL) for each in points])
            value = select(is_inside, value, 0)
        return value


class _ViewFetch(Fetch):
    """Its guard is the edges of all that its tile was cut from."""

    def __init__(self, tile: Tensor, outer: Axis, depth: Axis) -> None:
        self.tile, self.dtype, self._place = tile, tile.dtype, (outer.index, depth.index)
        self.offset = tile.view.offset(*self._place)
        self._checks = [(each.position(*self._place), each.extent) for each in tile.view.bounds]
        self.is_guarded = bool(self._checks)
        self._vectors = functools.cache(lambda width: zipped_divide(tile, (1, width)))

    def __str__(self) -> str:
        return str(self.tile)

    def read(self, outer: Index, depth: Index, width: int) -> Value:
        vector: Tensor = self._vectors(width)[None, (outer, depth // width)]
        return vector.load()

    def array(self) -> Array:
        return self.tile.place.array

    def index(self, index: Index) -> Value:
        return to_value(index, wide=self.array().memory.size >= 2**31)

    def holds(self, point: Point) -> Value | bool:
        return passes((position.substitute(point), extent) for position, extent in self._checks)

    def start(self, point: Point) -> tuple[Value, Value | bool]:
        start, valid = self.index(self.offset.substitute(point)), self.holds(point)
        return select(valid, start, 0), valid

    def guard_varies(self, point: Point, axis: Axis) -> bool:
        def varies(position: Index, extent: Index) -> bool:
            runs = (1 << n for n in range(axis.size.bit_length()))
            return all(extent.alignment % run or axis in (position // run).free for run in runs)

        return any(varies(position.substitute(point), end) for position, end in self._checks)

    def box(self, along: Axis, across: Axis, spans: tuple[int, int]) -> Box:
        """A dimension for each mode of its tensor, so that all that lies outside is zero."""
        view, root = self.tile.view, self.tile.view.root
        if root is None or not len(root.leaves) == len(root.modes) <= _MOST_DIMENSIONS:
            raise Obstacle("its tensor does not have at most five flat modes")
        corner = [axis.position(*self._place) for axis in view.axes]
        ends = [axis.extent for axis in view.axes]
        for limit in view.limits:
            position, end = limit.position(*self._place), limit.extent
            mode = corner.index(position) if position in corner else None
            is_known = end in _launch_extents() or (not end.terms and end.constant > 0)
            if mode is None or not is_known or ends[mode].terms or (end - ends[mode]).bounds[1] > 0:
                raise Obstacle("it has an edge that only the kernel knows")
            ends[mode] = end
        moving = [[n for n, at in enumerate(corner) if a in at.free] for a in (along, across)]
        order = [each[0] for each in moving if len(each) == 1]
        if len(set(order)) != 2 or any(
            (corner[n] - axis.index).free & {along, across}
            for n, axis in zip(order, (along, across), strict=True)
        ):
            raise Obstacle("its modes do not take single steps along two modes of its tensor")
        order += sorted(set(range(len(corner))) - set(order), key=lambda n: root.leaves[n][1])
        dimensions: list[tuple[Index, int, Index]] = []
        for n in order:
            (count, stride), at = root.leaves[n], corner[n]
            if ends[n].terms:  # a tensor map has at least one row, so keep out of an empty tensor
                at += to_index(select(to_value(ends[n]) > 0, literal(0, DType.I32), _FAR_OUTSIDE))
            if count == 1 and dimensions:  # no step is taken along it, so any stride will do
                stride = ir.SWIZZLE_UNIT // self.dtype.bytes
            dimensions.append((ends[n], stride, at))
        return Box(*zip(*dimensions, strict=True))

    def tensor_map(self, box: Box, sizes: tuple[int, ...]) -> Array:
        return _tensor_map(self.tile, box, sizes)


def _tensor_map(tensor: Tensor, box: Box, sizes: tuple[int, ...]) -> Array:
    memory, kept = expect(tensor.place.array.memory, ir.Parameter), current().kept
    if (key := (memory, box.extents, box.strides, sizes)) not in kept:
        most = [end.bounds[1] for end in box.extents]
        live = [(n, _launch_extents()[end]) for n, end in enumerate(box.extents) if end.terms]
        kept[key] = tensor_map(memory, most, box.strides, sizes, live)
    return expect(kept[key], Array)


def _launch_extents() -> dict[Index, int]:
    """Those that a launch gives, each with its place among the kernel's scalars."""
    return {to_index(Value(count)): place for count, place in current().counts.items()}


class TileSource:
    """Cuts a whole tensor argument into boxes, for `Signals.copy`.

    `box` and corners are in the tensor's own order. Along its contiguous dimension, a box is 128
    bytes long.
    """

    def __init__(self, tensor: Tensor, box: Sequence[int]) -> None:
        trace, view = current(), expect(tensor, Tensor).view
        require(trace.chip.bulk_copy, "bulk copies")
        if not tensor.is_global or view.root != view.layout or view.limits:
            raise error("a tile source is a whole tensor argument, with fixed extents")
        leaves = view.layout.leaves
        if len(box) != len(leaves) or len(box) > _MOST_DIMENSIONS or min(box) < 1:
            raise error(f"a box of {tuple(box)} does not fit {tensor}, or has over five extents")
        # TMA counts innermost first. An extent of one may have any stride.
        self._order = sorted(range(len(box)), key=lambda n: (leaves[n][0] == 1, leaves[n][1]))
        extents, strides = zip(*(leaves[n] for n in self._order), strict=True)
        unit = ir.SWIZZLE_UNIT // tensor.dtype.bytes
        steps = tuple(s if n > 1 else unit for n, s in zip(extents, strides, strict=True))
        whole, sizes = Box(tuple(map(Index.of, extents)), steps, ()), [box[n] for n in self._order]
        if sizes[0] * tensor.dtype.bytes != ir.SWIZZLE_ROW:
            raise error(f"a box is {ir.SWIZZLE_ROW} bytes wide, not {tuple(box)} of {tensor.dtype}")
        self._source = _tensor_map(tensor, whole, tuple(sizes))

    def transfer(self, corner: Sequence[Value | int], into: Tensor | Array) -> TileTransfer:
        """The box at `corner`, to swizzled shared memory from the first element of `into`."""
        if len(corner) != len(self._order):
            raise error(f"this corner has {len(self._order)} coordinates, not {len(corner)}")
        return TileTransfer(*locate(into, 0), self._source, [corner[n] for n in self._order])
