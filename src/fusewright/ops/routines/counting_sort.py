"""A stable counting sort in one launch, into tiles that each hold members of one group.

Each warp counts a run of the choices, so the order does not depend on which warp comes first.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fusewright import language as lang
from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import is_dynamic, likely, smaller
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.ops.routines.launch import Type, launch, live
from fusewright.target.chip import Chip

MOST_GROUPS = 4096
_MOST_COUNTS = 8192  # in shared memory: one for each group and each warp
_MOST_RANKED, _MOST_CANDIDATES = 512, 512  # past these, a ranking is quicker with many blocks
_NOWHERE = 2**31 - 1


class GroupTiles(NamedTuple):
    """There are as many tiles as any choices could need. A spare slot names some choice."""

    tile_group: b.Proxy  # [tiles]
    slot_choice: b.Proxy  # [tiles * height]
    slot: b.Proxy  # where each choice is, among all slots
    used: b.Proxy  # [1]: the tiles that hold a choice, which come first


def tiles_by_group(chosen: b.Proxy, groups: int, height: int) -> GroupTiles:
    """Sorts a vector of int64 below `groups`."""
    size = chosen.size
    tiles = smaller(size, (size + groups * (height - 1)) // height)
    results: list[Type] = [(DType.I32, (n,)) for n in (tiles, tiles * height, size, 1)]
    meaning = functools.partial(_sorted, groups, height)
    constants = size, tiles, groups, height
    return GroupTiles(*launch(sort_by_group, _for_sorting, [chosen], results, constants, meaning))


def is_sort(node: g.Node) -> bool:
    return isinstance(node, g.Opaque) and node.routine.name == sort_by_group.__name__


def with_ranking(sort: g.Opaque, ranking: g.TopK) -> list[b.Proxy] | None:
    """The results of a sort of a short ranking's winners, and then those, all from one launch."""
    scores, (tiles, slots, *_) = b.Proxy(ranking.source), (n for _, (n,) in sort.routine.results)
    top, groups = ranking.shape[-1], scores.shape[-1]
    if is_dynamic(scores.size, top) or scores.dtype.wide is not DType.F32 or not ranking.largest:
        return None
    if ranking.size > _MOST_RANKED or groups > _MOST_CANDIDATES:
        return None
    results = [*sort.routine.results, (DType.I64, (ranking.size,))]
    constants = ranking.size, tiles, groups, slots // tiles, top
    meaning = functools.partial(_ranked, groups, slots // tiles, top)
    arguments = [b.reshape(scores, [scores.size])]
    return launch(rank_and_sort, _for_ranking, arguments, results, constants, meaning)


def _sorted(groups: int, height: int, chosen: Array) -> Sequence[Array]:
    size = chosen.size
    tiles = min(size, (size + groups * (height - 1)) // height)
    counts, order = np.bincount(chosen, minlength=groups), np.argsort(chosen, kind="stable")
    ends = np.cumsum(own := -(-counts // height))
    shifts = (ends - own) * height - (np.cumsum(counts) - counts)
    slot, slot_choice = np.empty(size, np.int32), np.arange(tiles * height) % max(size, 1)
    slot[order] = np.arange(size) + shifts[chosen[order]]
    slot_choice[slot] = np.arange(size)
    tile_group = np.minimum(np.searchsorted(ends, np.arange(tiles), "right"), groups - 1)
    return [each.astype(np.int32) for each in (tile_group, slot_choice, slot, ends[-1:])]


def _ranked(groups: int, height: int, top: int, scores: Array) -> Sequence[Array]:
    rows = scores.reshape(-1, groups).astype(np.float64)
    chosen = np.lexsort((-rows, ~np.isnan(rows)))[:, :top].reshape(-1)
    return [*_sorted(groups, height, chosen), chosen]


def _counters(chip: Chip, size: int, groups: int) -> int:
    """The warps that count."""
    most = min(chip.max_threads // chip.lanes, _MOST_COUNTS // groups) if chip.lanes > 1 else 1
    return max(1, min(most, -(-likely(size) // chip.lanes)))


def _threads(chip: Chip, warps: int) -> int:
    return min(max(warps, 4) * chip.lanes, chip.max_threads) if chip.lanes > 1 else 1


def _for_sorting(
    chip: Chip, _: g.Shape, size: int, tiles: int, groups: int, height: int
) -> tuple[int, int]:
    return 1, _threads(chip, _counters(chip, size, groups))


def _for_ranking(chip: Chip, _: g.Shape, size: int, *rest: int) -> tuple[int, int]:
    return 1, _threads(chip, max(size // rest[-1], -(-size // chip.lanes)))


@contextmanager
def _shared_out(count: Any) -> Iterator[lang.Value]:
    with lang.loop(lang.thread(), count, lang.threads_per_block()) as number:
        yield number


def sort_by_group(
    chosen: lang.Tensor,
    tile_group: lang.Tensor,
    slot_choice: lang.Tensor,
    slot: lang.Tensor,
    used: lang.Tensor,
    size: lang.Const[int],
    tiles: lang.Const[int],
    groups: lang.Const[int],
    height: lang.Const[int],
) -> None:
    _sort(chosen, tile_group, slot_choice, slot, used, size, tiles, groups, height)


def rank_and_sort(
    scores: lang.Tensor,
    tile_group: lang.Tensor,
    slot_choice: lang.Tensor,
    slot: lang.Tensor,
    used: lang.Tensor,
    winners: lang.Tensor,
    size: lang.Const[int],
    tiles: lang.Const[int],
    groups: lang.Const[int],
    height: lang.Const[int],
    top: lang.Const[int],
) -> None:
    chosen = lang.shared_tensor(lang.int32, lang.Layout(size))
    _rank(scores, (chosen, winners), size // top, groups, top)
    _sort(chosen, tile_group, slot_choice, slot, used, size, tiles, groups, height)


def _rank(
    scores: lang.Tensor, results: Sequence[lang.Tensor], rows: int, groups: int, top: int
) -> None:
    """A warp takes each row. It ranks as `TopK` does, and strikes each winner out."""
    lanes = lang.chip().lanes
    places = lang.join([lang.lane() + first for first in range(0, groups, lanes)])
    with lang.loop(lang.warp(), rows, lang.threads_per_block() // lanes) as row:
        values = lang.join([scores[row * groups + lang.minimum(n, groups - 1)] for n in places])
        values = values.to(DType.F32) + 0.0  # which turns -0 into 0
        bits = values.view(DType.I32)
        keys = lang.select(
            values.eq(values), lang.select(bits < 0, bits ^ _NOWHERE, bits), _NOWHERE
        )
        left = lang.Variable(lang.select(places < groups, keys, -_NOWHERE - 1))
        with lang.loop(0, top) as number:
            best = lang.lane_reduce(lang.Op.MAX, lang.fold(lang.Op.MAX, left.get()), lanes)
            own = lang.fold(lang.Op.MIN, lang.select(left.get().eq(best), places, _NOWHERE))
            winner = lang.lane_reduce(lang.Op.MIN, own, lanes)
            left.set(lang.select(places.eq(winner), -_NOWHERE - 1, left.get()))
            with lang.when(lang.lane().eq(0)):
                for each in results:
                    each[row * top + number] = winner.to(each.dtype)


def _sort(
    chosen: lang.Tensor,
    tile_group: lang.Tensor,
    slot_choice: lang.Tensor,
    slot: lang.Tensor,
    used: lang.Tensor,
    *sizes: int,
) -> None:
    size, tiles, groups, height = sizes
    lang.manual_barriers()
    lanes, warps = lang.chip().lanes, _counters(lang.chip(), size, groups)
    counts = lang.shared("counts", DType.I32, warps * groups)
    spans = lang.shared("spans", DType.I32, groups)  # the tiles of each group
    run = (live(size) + warps * lanes - 1) // (warps * lanes) * lanes
    start = lang.warp() * run
    stop = lang.minimum(start + run, live(size))

    with _shared_out(warps * groups) as number:
        counts.store(number, 0)
    with _shared_out(live(tiles * height)) as number:
        slot_choice[number] = number % live(size)  # so that no one row is read for them all
    lang.barrier()
    with lang.loop(start + lang.lane(), stop, lanes) as choice:
        lang.atomic_add(counts, lang.warp() * groups + chosen[choice].to(DType.I32), 1)
    lang.barrier()
    with _shared_out(groups) as group:
        total = lang.fold(lang.Op.ADD, _column(counts, group, warps, groups))
        spans.store(group, (total + height - 1) // height)
    lang.barrier()
    with _shared_out(groups) as group:
        before = lang.Variable(lang.literal(0, DType.I32))
        with lang.loop(0, groups, unroll=32) as other:
            before.set(before.get() + lang.select(other < group, spans.load(other), 0))
        first, end = before.get() * height, before.get() + spans.load(group)
        for warp, count in enumerate(_column(counts, group, warps, groups)):
            counts.store(warp * groups + group, first)  # now the warp's next slot for the group
            first += count
        is_last = group.eq(groups - 1)
        with lang.loop(before.get(), lang.select(is_last, live(tiles), end)) as tile:
            tile_group[tile] = group
        with lang.when(is_last):
            used[0] = end
    lang.barrier()
    with lang.loop(start, stop, lanes) as first:
        choice = first + lang.lane()
        group = chosen[lang.minimum(choice, stop - 1)].to(DType.I32)
        others = lang.join([lang.lane_read(group, lane) for lane in range(lanes)])
        is_ahead = others.eq(group) & (lang.literal(range(lanes), DType.I32) < lang.lane())
        own = lang.warp() * groups + group
        place = counts.load(own) + lang.fold(lang.Op.ADD, is_ahead.to(DType.I32))
        lang.barrier(warp_only=True)
        with lang.when(choice < stop):
            lang.atomic_add(counts, own, 1)
            slot[choice], slot_choice[place] = place, choice
        lang.barrier(warp_only=True)


def _column(counts: lang.Array, group: lang.Value, warps: int, groups: int) -> lang.Value:
    return lang.join([counts.load(warp * groups + group) for warp in range(warps)])
