"""A stable counting sort on the device, into tiles that each hold members of one group."""

from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph.builder.gathers import gather
from fusewright.graph.builder.reductions import reduce
from fusewright.graph.builder.tensor import (
    Proxy,
    arrange,
    full,
    indices_of,
    minimum,
    positions,
    read,
    where,
)
from fusewright.graph.builder.updates import scatter
from fusewright.graph.builder.views import reshape, slice_axis, unsqueeze

_CHUNK = 128  # counting within chunks and then across them avoids comparing all pairs


@dataclass(frozen=True)
class GroupTiles:
    """There are as many tiles as any choices could need. Slots that are left over name choice 0."""

    tile_group: Proxy  # [tiles]
    slot_choice: Proxy  # [tiles, height]
    slot: Proxy  # where each choice is, among all slots


def _count(test: Proxy) -> Proxy:
    return reduce(Op.ADD, test.cast(DType.I32), -1)


def _sums_before(x: Proxy) -> Proxy:
    """For each place along the last axis, the sum of all earlier ones."""
    shape = (*x.shape, x.shape[-1])
    is_earlier = positions(shape, -1) < positions(shape, -2)
    return reduce(Op.ADD, where(is_earlier, unsqueeze(x, -2), 0), -1)


def tiles_by_group(chosen: Proxy, groups: int, height: int) -> GroupTiles:
    """Sorts a vector of integers below `groups`."""
    size = chosen.size
    chunks = (size + _CHUNK - 1) // _CHUNK
    places = positions((chunks * _CHUNK,), 0)
    sources = minimum(places, size - 1)
    # What fills the last chunks is a group of its own, whose slots come after all that are used.
    members = where(places < size, gather(chosen, sources), groups)
    chunked = reshape(members.cast(DType.I32), (chunks, _CHUNK))

    shape = (groups + 1, chunks, _CHUNK)
    counts = _count(arrange(chunked, shape, [1, 2]).equals(positions(shape, 0).cast(DType.I32)))
    first_tile = _sums_before((reduce(Op.ADD, counts, -1) + (height - 1)) / height)
    first_slot = unsqueeze(first_tile, -1) * height + _sums_before(counts)

    shape = (chunks, _CHUNK, _CHUNK)
    is_peer = unsqueeze(chunked, 1).equals(unsqueeze(chunked, 2))
    ranks = _count(is_peer & (positions(shape, 2) < positions(shape, 1)))
    slot = read(first_slot, places.shape, [members, indices_of(places.shape)[0] // _CHUNK])
    slot += reshape(ranks, places.shape)

    spare = groups * (height - 1)
    tiles = (size + spare) // height
    choices = scatter(full((places.size + spare,), 0, DType.I32), sources.cast(DType.I32), 0, slot)
    has_started = slice_axis(first_tile, 0, 0, groups) <= positions((tiles, 1), 0).cast(DType.I32)
    tile, line = indices_of((tiles, height))
    return GroupTiles(
        _count(has_started) - 1,
        read(choices, (tiles, height), [tile * height + line]),
        slice_axis(slot, 0, 0, size),
    )
