"""Feeds a scaled atom: operands whose 4-bit floats lie two in a byte, and their blocks' scales."""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.layout import Layout, make_layout
from fusewright.kernel.atom import SCALE_BLOCK, MmaAtom, ScaledAtom, ScaleSet
from fusewright.language.indices import thread_index
from fusewright.language.tile.operands import Fragments, Tile
from fusewright.language.tile.partitions import Partition
from fusewright.language.tile.rings import LazyTile
from fusewright.language.tile.shared_tiles import SharedTile
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tile.tiled_copy import extents
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, join, permute, spread

_ONE, _REGISTER_BYTES = 127, 4


def in_bytes(atom: ScaledAtom, side: int) -> MmaAtom:
    """The atom as the tiles of one side see it, whose elements are bytes."""
    warp, sharing = atom.warp, 8 // atom.formats[side].bits

    def packed(layout: Layout, rows: int) -> Layout:
        strides = (step // sharing if step > rows else step for _, step in layout.leaves)
        lanes, values = layout.with_strides(strides).modes
        (run, *sizes), steps = zip(*values.leaves, strict=True)
        return make_layout(lanes, Layout((run // sharing, *sizes), steps))

    return replace(warp, k=atom.k // sharing, a=packed(atom.a, atom.m), b=packed(atom.b, atom.n))


class BlockScales:
    """A warp's part of a tile of scales, for an operand. Without a tile, they are all 1."""

    def __init__(
        self, atom: ScaledAtom, partition: Partition, operand: Fragments, tile: Tile | None
    ) -> None:
        self._partition, self._count, self._tile = partition, operand.count, tile
        self._layout, self._blocks = atom.scales[partition.side == "B"], atom.k // SCALE_BLOCK
        ((_, apart),), ((sets, stride),) = (mode.leaves for mode in self._layout.modes[1:])
        # Where a lane's register is a run of its row's scales, one load serves several steps.
        self._sets = math.gcd(sets, operand.steps) if stride == self._blocks else 1
        self._run = self._sets * self._blocks if apart == 1 else 1
        self._loaded: dict[tuple[int, int], Value] = {}
        if tile is not None:
            sizes = tile.extents if isinstance(tile, SharedTile | LazyTile) else extents(tile)
            warps = partition.counts[partition.side == "B"]
            wanted = operand.count * warps * partition.extents[0], operand.steps * self._blocks
            if tile.dtype is not DType.U8 or sizes != wanted:
                raise error(f"the scales of {partition.side} are a tile of uint8 and {wanted}")

    def load(self, number: int, step: int) -> tuple[Value, ScaleSet]:
        """The register of the warp's nth atom, and which part of it serves a step."""
        which = step % self._sets
        if (key := (number, step - which)) not in self._loaded:
            self._loaded[key] = self._register(*key)
        return self._loaded[key], ScaleSet(which)

    def _register(self, number: int, step: int) -> Value:
        if (tile := self._tile) is None:
            return spread(_ONE, DType.U8, _REGISTER_BYTES)
        first = thread_index() % current().chip.lanes * _REGISTER_BYTES
        row, block = (_coordinate(mode, first) for mode in self._layout.modes[:2])
        row, block = row + self._partition.first(self._count, number), block + step * self._blocks
        if isinstance(tile, Tensor):
            run = join([tile[row, block + n] for n in range(self._run)])
        else:
            run = tile.read(row, block, self._run)
        unused = spread(0, DType.U8)
        return permute([run, unused], (min(n, self._run) for n in range(_REGISTER_BYTES)))


def _coordinate(mode: Layout, offset: Index) -> Index:
    """The part of an offset that one mode of a layout accounts for."""
    found, weight = Index.of(0), 1
    for extent, stride in mode.leaves:
        found, weight = found + offset // stride % extent * weight, weight * extent
    return found
