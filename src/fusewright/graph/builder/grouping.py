"""A stable counting sort on the device, into tiles that each hold members of one group."""

from dataclasses import dataclass

from fusewright.dtypes import DType
from fusewright.graph.builder.gathers import gather
from fusewright.graph.builder.reductions import reduce
from fusewright.graph.builder.tensor import Tensor, arrange, full, positions, where
from fusewright.graph.builder.updates import scatter
from fusewright.graph.builder.views import pad, reshape, slice_axis, unsqueeze
from fusewright.scalar import Op

_CHUNK = 128  # counting within chunks and then across them avoids comparing all pairs


@dataclass(frozen=True)
class Tiling:
    """There are as many tiles as any choices could need. Slots that are left over name row 0."""

    tile_group: Tensor  # [tiles]
    slot_row: Tensor  # [tiles, height]: the row whose choice is in each slot
    slot: Tensor  # [rows, choices]: where each choice is, among all slots


def _count(test: Tensor) -> Tensor:
    return reduce(Op.ADD, test.cast(DType.I32), -1)


def _sums_before(x: Tensor) -> Tensor:
    """For each place along the last axis, the sum of all earlier ones."""
    shape = (*x.shape, x.shape[-1])
    is_earlier = positions(shape, -1) < positions(shape, -2)
    return reduce(Op.ADD, where(is_earlier, unsqueeze(x, -2), 0), -1)


def tiles_by_group(chosen: Tensor, groups: int, height: int) -> Tiling:
    """Sorts [rows, choices] of integers below `groups`."""
    size = chosen.size
    chunks, tiles = (size + _CHUNK - 1) // _CHUNK, (size + groups * (height - 1)) // height
    members = reshape(chosen, (size,)).cast(DType.I32)
    chunked = reshape(pad(members, 0, 0, chunks * _CHUNK - size, fill=groups), (chunks, _CHUNK))

    shape = (groups, chunks, _CHUNK)
    counts = _count(arrange(chunked, shape, [1, 2]).equals(positions(shape, 0).cast(DType.I32)))
    needed = (reduce(Op.ADD, counts, -1) + (height - 1)) / height
    first_tile = _sums_before(needed)
    first_slot = unsqueeze(first_tile, -1) * height + _sums_before(counts)

    shape = (chunks, _CHUNK, _CHUNK)
    is_peer = unsqueeze(chunked, 1).equals(unsqueeze(chunked, 2))
    ranks = _count(is_peer & (positions(shape, 2) < positions(shape, 1)))
    run = members.cast(DType.I64) * chunks + positions((size,), 0) / _CHUNK
    slot = gather(reshape(first_slot, (-1,)), run) + slice_axis(reshape(ranks, (-1,)), 0, 0, size)

    rows = reshape(positions(chosen.shape, 0), (size,)).cast(DType.I32)
    slot_row = scatter(full((tiles * height,), 0, DType.I32), rows, 0, slot)
    started = _count(first_tile <= positions((tiles, groups), 0).cast(DType.I32))
    return Tiling(started - 1, reshape(slot_row, (tiles, height)), reshape(slot, chosen.shape))
