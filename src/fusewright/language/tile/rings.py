"""One tile's ring of stages in shared memory: the copies into it, and the tiles out of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.index import Index, weighted_sum
from fusewright.core.layout import Layout, make_layout
from fusewright.language.control import Variable, all_of, when
from fusewright.language.copies import PlainBox, TileTransfer, Transfer, copy_async, copy_tensor
from fusewright.language.indices import IndexEmitter
from fusewright.language.memory import Array, shared
from fusewright.language.tile.shared_tiles import SharedTile, TileShape, flipped
from fusewright.language.tile.shares import TileShares
from fusewright.language.tile.staging import Leaf, StagedTile, box_height
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tile.tiled_copy import CopyAtom
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, maximum, minimum


@dataclass(frozen=True)
class LazyTile:
    """A tile that is computed from its staged loads by whoever reads it."""

    dtype: DType
    extents: tuple[int, ...]
    read: Callable[[Index, Index, int], Value]


class Ring:
    """Step `n` uses stage `n % stages`. With `per_warp`, each warp has stages of its own."""

    def __init__(self, sample: StagedTile, stages: int, per_warp: bool) -> None:
        trace, staging = current(), sample.staging
        self.sample, self._stages, self._indices = sample, stages, IndexEmitter.current()
        self._warp = self._thread // trace.chip.lanes
        self._warps = self._warp.bounds[1] + 1
        self._first = self._warp * stages if per_warp else Index.of(0)
        self.slots = stages * (self._warps if per_warp else 1)
        whole = [leaf.shape for leaf in staging.leaves if leaf.atom is CopyAtom.TILE]
        self.uses_tma = bool(whole) and trace.chip.bulk_copy
        self.tensor_copies = (
            sum(each.panels for each in whole) * trace.chip.tensor_copy
        )  # in a step
        if per_warp and not (staging.is_direct and self.uses_tma):
            raise error("a warp's own pipeline takes only tiles that TMA brings")

        def declare(name: str, shape: TileShape, count: int) -> Array:
            name, size = f"{name}{len(trace.shared)}", shape.size * count
            promises = {"per_warp": per_warp, "disjoint": True, "swizzled": bool(shape.swizzles)}
            return shared(name, shape.dtype, size, **promises)

        self._arrays = [declare("shared", leaf.shape, self.slots) for leaf in staging.leaves]
        self._buffers = 0 if staging.is_direct else sample.buffers
        if self._buffers:
            self._computed = declare("computed", staging.shape, self._buffers)
        self._shares = shares = TileShares(staging, trace.threads)
        turns = shares.turns if not staging.leaves and shares.vectors <= sample.held else 0
        (count, width), dtype = shares.loads, staging.shape.dtype
        self.held = [[Variable.unset(dtype, width) for _ in range(count)] for _ in range(turns)]

    @property
    def _thread(self) -> Index:
        """Of the role that is being traced, since one may copy and another receive."""
        return self._indices.thread

    @property
    def _threads(self) -> int:
        return current().threads

    def slot(self, step: Index) -> Index:
        return self._first + step % self._stages

    def transfers(self, tile: StagedTile, step: Index) -> Iterator[Transfer | TileTransfer]:
        """What one thread asks of TMA."""
        for leaf, array in zip(tile.staging.leaves, self._arrays, strict=True):
            fetch, shape, first = leaf.fetch, leaf.shape, self.slot(step) * leaf.shape.size
            if leaf.box:
                sizes = (shape.pitch, box_height(shape), *[1] * (len(leaf.box.extents) - 2))
                source = fetch.tensor_map(leaf.box, sizes if shape.swizzles else PlainBox(sizes))
                for panel in range(shape.panels):
                    for line in range(0, shape.lines, sizes[1]):
                        to = self._indices.index(first + panel * shape.panel + line * shape.pitch)
                        corner = map(fetch.index, _box_corner(tile, leaf, panel, line))
                        yield TileTransfer(array, to, source, list(corner))
            elif leaf.atom is CopyAtom.TILE:
                start, _ = fetch.start(tile.corner)
                yield Transfer(array, self._indices.index(first), fetch.array(), start, shape.size)

    def copy(self, tile: StagedTile, step: Index, is_due: Value | bool = True) -> None:
        """Starts the copies in which all threads take part."""
        for leaf, array in zip(tile.staging.leaves, self._arrays, strict=True):
            first = self.slot(step) * leaf.shape.size
            if leaf.atom is CopyAtom.ASYNC:
                self._copy_runs(tile, leaf, array, first, is_due)
            elif self.tensor_copies:
                with when(is_due):
                    self._copy_slabs(tile, leaf, array, first)

    def hold(self, tile: StagedTile, step: Index) -> None:
        """Loads a tile that goes through registers, for the next `receive`."""
        for number, kept in enumerate(self.held):
            loaded = self._shares.load(tile, self._lazy(tile, step).read, number)
            for variable, vector in zip(kept, loaded, strict=True):
                variable.set(vector)

    def receive(self, tile: StagedTile, step: Index) -> SharedTile | LazyTile:
        """A step's tile, once its copies have arrived."""
        shape, indices, shares = self.sample.staging.shape, self._indices, self._shares
        if self.sample.staging.is_direct:
            return shape.slot(self._arrays[0], self.slot(step))
        if not self._buffers:
            return self._lazy(tile, step)
        result = shape.slot(self._computed, step % self._buffers)
        for number, kept in enumerate(self.held):
            shares.store(result, number, functools.partial(map, Variable.get, kept))
        if not self.held:
            read, turn = self._lazy(tile, step).read, indices.axis("turn", shares.turns)
            with indices.loop(turn, unroll=2):
                shares.store(result, turn.index, lambda: shares.load(tile, read, turn.index))
        return result

    def tensor(self, step: Index) -> Tensor:
        """A dense tile that has been received."""
        shape, slots = self.sample.staging.shape, self._buffers or self.slots
        array = self._computed if self._buffers else self._arrays[0]
        layout = make_layout(*shape.layout.modes, Layout(slots, shape.size))
        stages = Tensor(array, layout, *shape.swizzles)
        tile: Tensor = stages[:, :, step % slots if self._buffers else self.slot(step)]
        return tile

    def _lazy(self, tile: StagedTile, step: Index) -> LazyTile:
        source, shape = tile.staging.source, tile.staging.shape
        staged = {
            leaf.fetch: leaf.shape.slot(array, self.slot(step), leaf.sharing)
            for leaf, array in zip(tile.staging.leaves, self._arrays, strict=True)
        }
        read = functools.partial(source.read, tile.corner, staged)
        return LazyTile(shape.dtype, (shape.outer, shape.depth), read)

    def _copy_runs(
        self, tile: StagedTile, leaf: Leaf, array: Array, first: Index, is_due: Value | bool
    ) -> None:
        """Threads fill a tile in the order of its memory, so the swizzle is in what they fetch."""
        below, shape, count = self._indices.below, leaf.shape, leaf.shape.size // leaf.width
        source = tile.staging.source
        for number in (self._thread + done for done in range(0, count, self._threads)):
            offset = number % count * leaf.width
            line, along = shape.element_at(offset)
            inside = below(line, shape.lines), below(along, shape.length)
            line, along = line % shape.lines, along % shape.length * leaf.sharing
            outer, depth = flipped(shape.transposed, line, along)
            start, holds = leaf.fetch.start(source.moved(tile.corner, outer, depth))
            is_before_end = below(tile.corner[source.depth] + depth, source.depth.size)
            valid = all_of(*inside, holds, is_before_end)
            to = self._indices.index(first + offset)
            with when(all_of(below(number, count), is_due)):
                copy_async(Transfer(array, to, leaf.fetch.array(), start, leaf.width), valid)

    def _copy_slabs(self, tile: StagedTile, leaf: Leaf, array: Array, first: Index) -> None:
        """Each warp asks for an equal share of the lines of each panel."""
        index, shape, box = self._indices.index, leaf.shape, leaf.box
        assert box is not None
        rows, spare = divmod(shape.lines, self._warps)
        if spare:
            raise error(f"{self._warps} warps cannot share a tensor copy of {shape.lines} lines")
        for panel in range(shape.panels):
            along, line, *rest = _box_corner(tile, leaf, panel, 0)
            line += self._warp * rows
            start = weighted_sum(list(zip((along, line, *rest), box.strides, strict=True)))
            to = first + panel * shape.panel + self._warp * rows * (shape.pitch + shape.padding)
            left = (box.extents[1] - line, rows), (box.extents[0] - along, shape.pitch)
            lines, columns = (maximum(minimum(index(n), most), 0) for n, most in left)
            source = leaf.fetch.array(), leaf.fetch.index(start)
            row, stride = Transfer(array, index(to), *source, shape.pitch), box.strides[1]
            copy_tensor(
                row, rows=rows, stride=stride, padding=shape.padding, inside=(lines, columns)
            )


def _box_corner(tile: StagedTile, leaf: Leaf, panel: int, line: int) -> list[Index]:
    point, source = dict(tile.corner), tile.staging.source
    along, across = flipped(leaf.shape.transposed, source.depth, source.outer)
    point[along] += panel * leaf.shape.pitch
    point[across] += line
    assert leaf.box is not None
    return [index.substitute(point) for index in (*leaf.box.corner, *leaf.box.taps)]
