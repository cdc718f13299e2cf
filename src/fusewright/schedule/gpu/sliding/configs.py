"""Which nests with windows get the sliding schedule, and their tilings, ranked."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.extents import divides, is_dynamic, likely
from fusewright.core.index import Axis
from fusewright.fusion import expr as e
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import size_of
from fusewright.fusion.window import SlidingWindow, find_windows
from fusewright.schedule.gpu.sliding.costs import ThreadRun, TileCosts, WindowWork
from fusewright.schedule.gpu.sliding.kernel import TiledSliding, written_taps
from fusewright.schedule.loops import LONGEST_CHAIN
from fusewright.schedule.spans import ceiling
from fusewright.target.chip import Chip

_MOST_THREADS, _MOST_TOTALS, _MOST_CONFIGS = 512, 32, 8
_DEEPEST = 16  # a group's channels, in or out; more make a matrix product
_MOST_COLUMNS = 8  # results that share all their windows, as the pieces of a concatenation do
_SHORTEST_SPLIT = 8
_RUNS, _WIDTHS = (1, 2, 4, 7, 8, 14, 16), (1, 2, 4, 8)
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)  # of threads along one axis


def sliding_configs(algorithm: Algorithm, chip: Chip) -> list[TiledSliding]:
    """The best tile for each kind of thread, the quickest first, if the nest is for them."""
    nest, windows = algorithm.nest, algorithm.windows
    if not windows or not all(_suits(each, nest) for each in windows):
        return []
    if is_dynamic(columns := size_of(nest.columns)) or columns > _MOST_COLUMNS:
        return []
    work = WindowWork(*_separated(nest, windows), chip)
    found = filter(None, (_best(_tiles(each)) for each in _threads(work)))
    return [config for _, config in sorted(found, key=lambda pair: pair[0])[:_MOST_CONFIGS]]


def _suits(window: SlidingWindow, nest: Nest) -> bool:
    images = (own for each in window.operands if each.slides for own in each.axes)
    used = {axis for own in images for axis in own.index.free}
    filters = likely(size_of(axis for axis in nest.rows if axis not in used))
    trips = window.fold.axis.size // min(written_taps(each.tap.size) for each in window.slides)
    return max(window.depth, filters) <= _DEEPEST and trips <= LONGEST_CHAIN


def _separated(
    nest: Nest, windows: tuple[SlidingWindow, ...]
) -> tuple[Nest, tuple[SlidingWindow, ...]]:
    """A pool has no need to tell pixels from their channels, which then look like a dilation."""
    *outer, last = nest.axes
    period = math.gcd(*(x.dilation for each in windows for x in each.slides if x.axis is last))
    if period < _SHORTEST_SPLIT or not divides(period, last.size):
        return nest, windows
    high, low = Axis.of(f"{last}h", last.size // period), Axis.of(f"{last}l", period)
    value = e.substitute(nest.value, {last: high.index * period + low.index})
    split = Nest((*outer, high, low), value, nest.stores)
    return (split, found) if (found := find_windows(split)) else (nest, windows)


def _threads(work: WindowWork) -> Iterator[ThreadRun]:
    axes = work.nest.rows
    sliding = {slide.axis for each in work.windows for slide in each.slides}
    widths = [each for each in _WIDTHS if divides(each, axes[-1].size)]
    for along in (axis for axis in axes if axis in sliding):
        length = work.length(along)
        runs = {*_RUNS, *(_evened(length, each) for each in _RUNS)}
        for run in sorted(each for each in runs if each < 2 * length):
            widest = max(width for width in widths if run % width == 0)
            for width in [widest] if along is axes[-1] else widths:
                thread = ThreadRun(work, along, run, width)
                if thread.results == 1 or thread.results * work.words <= _MOST_TOTALS:
                    yield thread


def _tiles(thread: ThreadRun) -> TileCosts:
    counts = np.ones((1, 0), int)
    for axis, own in thread.own.items():
        options = _counts(ceiling(thread.work.length(axis), own))
        rows, columns = np.nonzero(np.outer(counts.prod(1), options) <= _MOST_THREADS)
        counts = np.column_stack([counts[rows], options[columns]])
    tiles = {axis: counts[:, n] * own for n, (axis, own) in enumerate(thread.own.items())}
    return TileCosts(thread, tiles)


@functools.cache
def _counts(needed: int) -> Array:
    """The numbers of threads along an axis that waste few of them, or that fill warps."""
    powers = {count for count in _COUNTS if count < needed and count.bit_count() == 1}
    return np.array(sorted(powers | {_evened(needed, count) for count in _COUNTS}))


def _evened(length: int, size: int) -> int:
    """The least size of which no more pieces cover a length."""
    return ceiling(length, ceiling(length, size))


def _best(costs: TileCosts) -> tuple[float, TiledSliding] | None:
    thread, work, place = costs.thread, costs.thread.work, int(np.argmin(costs.cycles))
    if not (resident := int(costs.resident[place])):
        return None
    tile = tuple(int(each[place]) for each in costs.tiles.values())
    shape = tile, work.nest.rows.index(thread.along), thread.run, thread.width
    return float(costs.cycles[place]), TiledSliding(
        *shape, resident, work.nest, work.windows, work.chip
    )
