"""A stable merge sort, which stands in for a top-k that has too many winners to find one by one.

The first launch sorts short runs by counting, or on a GPU long ones as a top-k. Each later one
merges pairs of runs: a thread finds by bisection where its stretch of the result begins in both, so
every thread has the same work.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import bound, likely
from fusewright.core.index import flatten
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.ops.progressions import keeps_below
from fusewright.ops.routines.launch import MOST_ELEMENTS, launch, live
from fusewright.target.chip import Chip

SORTED_IN_A_BLOCK = 4096  # on a GPU, by the selection schedule
_FIRST_RUN = 32
_GPU_THREADS, _CPU_TASKS = 128, 256  # in a block


def can_sort(x: b.Proxy, chip: Chip) -> bool:
    return keeps_below(math.prod(x.shape[:-1]) * _in_whole_runs(x, chip), MOST_ELEMENTS + 1)


def _first_run(x: b.Proxy, chip: Chip) -> int:
    is_long = chip.lanes > 1 and likely(x.shape[-1]) > SORTED_IN_A_BLOCK
    return SORTED_IN_A_BLOCK if is_long else _FIRST_RUN


def _in_whole_runs(x: b.Proxy, chip: Chip) -> int:
    run = _first_run(x, chip)
    return (x.shape[-1] + run - 1) // run * run


def _sorted_runs(keys: b.Proxy, run: int) -> list[b.Proxy]:
    """The keys and their positions in their rows, as vectors."""
    rows, length = keys.shape
    if run == _FIRST_RUN:
        results = [(each, (keys.size,)) for each in (keys.dtype, DType.I32)]
        flat = b.reshape(keys, [keys.size])
        return launch(sort_runs, _for_each_element, [flat], results, [rows, length])
    keys, within = b.top_k(b.reshape(keys, (rows, length // run, run)), run, largest=False)
    positions = (within + b.positions(within.shape, 1) * run).cast(DType.I32)
    return [b.reshape(each, [keys.size]) for each in (keys, positions)]


def merge_sorted(x: b.Proxy, shape: g.Shape, largest: bool, chip: Chip) -> b.Proxy:
    """Later places lose ties, so no key of the padding comes before a true one."""
    rows, length, count = math.prod(shape[:-1]), _in_whole_runs(x, chip), shape[-1]
    keys = b.reshape(~b.order_keys(x) if largest else b.order_keys(x), (rows, x.shape[-1]))
    keys = b.pad(keys, 1, 0, length - x.shape[-1], fill=keys.dtype.limits[1])
    types, run, longest = (keys.dtype, DType.I32), _first_run(x, chip), bound(x.shape[-1])
    keys, positions = _sorted_runs(keys, run)
    width = length
    while run < longest:
        # The length of a run is data, so that all the passes but the last are one kernel.
        arguments = [keys, positions, b.constant([run], DType.I32)]
        run *= 2
        width = length if run < longest else _stretches(chip, count) * _stretch(chip)
        results, sizes = [(each, (rows * width,)) for each in types], [rows, length, count, width]
        keys, positions = launch(merge_runs, _for_each_stretch, arguments, results, sizes)
    at = b.indices_of(shape)
    return b.read(positions, shape, [flatten(at, (*shape[:-1], width))]).cast(DType.I64)


def _stretch(chip: Chip) -> int:
    """How many results one bisection serves. It divides the length of a pair of runs."""
    return 8 if chip.lanes > 1 else 2 * _FIRST_RUN


def _geometry(chip: Chip, tasks: int) -> tuple[int, int]:
    if chip.lanes > 1:
        return (tasks + _GPU_THREADS - 1) // _GPU_THREADS, _GPU_THREADS
    return (tasks + _CPU_TASKS - 1) // _CPU_TASKS, 1


def _for_each_element(chip: Chip, shape: g.Shape, *_: int) -> tuple[int, int]:
    return _geometry(chip, math.prod(shape))


def _for_each_stretch(chip: Chip, _: g.Shape, rows: int, length: int, *__: int) -> tuple[int, int]:
    return _geometry(chip, rows * _stretches(chip, length))


def _stretches(chip: Chip, length: int) -> int:
    return (length + _stretch(chip) - 1) // _stretch(chip)


@contextmanager
def _task(rows: int, each: int) -> Iterator[tuple[lang.Value, lang.Value]]:
    """A row and a number below `each`: one for a GPU's thread, and many in turn for a CPU's."""
    share = _GPU_THREADS if lang.chip().lanes > 1 else _CPU_TASKS
    first = lang.block() * share
    end = lang.minimum(first + share, live(rows * each))
    with lang.loop(first + lang.thread(), end, lang.threads_per_block()) as task:
        yield task // live(each), task % live(each)


def sort_runs(
    keys: lang.Tensor,
    new_keys: lang.Tensor,
    new_positions: lang.Tensor,
    rows: lang.Const[int],
    length: lang.Const[int],
) -> None:
    with _task(rows, length) as (number, at):
        row = number * live(length)
        key, start = keys[row + at], at & -_FIRST_RUN
        assert isinstance(keys.array, lang.Array)
        rivals = keys.array.load(row + start, _FIRST_RUN, alignment=4)
        is_earlier = lang.literal(list(range(_FIRST_RUN)), lang.int32) < at - start
        precedes = (rivals < key) | (rivals.eq(key) & is_earlier)
        place = start + lang.fold(lang.Op.ADD, precedes.to(lang.int32))
        new_keys[row + place] = key
        new_positions[row + place] = at


def merge_runs(
    keys: lang.Tensor,
    positions: lang.Tensor,
    run_length: lang.Tensor,
    new_keys: lang.Tensor,
    new_positions: lang.Tensor,
    rows: lang.Const[int],
    row_length: lang.Const[int],
    winners: lang.Const[int],
    new_length: lang.Const[int],
) -> None:
    """Only the first `winners` of a run can win, so no more are read or written."""
    length, count = live(row_length), live(winners)
    run, stretch = run_length[0], _stretch(lang.chip())
    with _task(rows, _stretches(lang.chip(), row_length)) as (line, number):
        row, new_row, first = line * length, line * live(new_length), number * stretch
        left = first & -(2 * run)
        right = min(left + run, length)
        lefts, rights = min(right - left, count), min(min(length - right, run), count)
        done = first - left
        size = min(min(lefts + rights, count) - done, stretch)
        if size > 0:
            low, high = max(done - rights, 0), min(done, lefts)
            while low < high:
                middle = (low + high) >> 1
                is_taken = keys[row + left + middle] <= keys[row + right + done - 1 - middle]
                low = lang.select(is_taken, middle + 1, low)
                high = lang.select(is_taken, high, middle)

            def takes_left(i: lang.Value, j: lang.Value) -> lang.Value:
                has_left, has_right = i < left + lefts, j < right + rights
                one = keys[row + lang.select(has_left, i, left)]
                other = keys[row + lang.select(has_right, j, left)]
                is_taken: lang.Value = has_left & (~has_right | (one <= other))
                return is_taken

            def move(source: lang.Value, place: lang.Value) -> None:
                new_keys[new_row + place] = keys[row + source]
                new_positions[new_row + place] = positions[row + source]

            i, j = left + low, right + done - low
            if lang.chip().lanes > 1:  # whole vectors, whose end may repeat some element
                sources = []
                for step in lang.unrolled(stretch):
                    is_left = takes_left(i, j)
                    sources.append(row + lang.select(step < size, lang.select(is_left, i, j), left))
                    i, j = i + is_left.to(lang.int32), j + (~is_left).to(lang.int32)
                for old, new in ((keys, new_keys), (positions, new_positions)):
                    assert isinstance(new.array, lang.Array)
                    moved = lang.join([old[each] for each in sources])
                    new.array.store(new_row + first, moved, alignment=stretch)
            else:
                is_all_left = takes_left(i + size - 1, j)
                is_all_right = (j + size <= right + rights) & ~takes_left(i, j + size - 1)
                if is_all_left | is_all_right:  # as with equal or presorted keys: no step waits
                    for step in range(size):
                        move(lang.select(is_all_left, i, j) + step, first + step)
                else:
                    for step in range(size):
                        is_left = takes_left(i, j)
                        move(lang.select(is_left, i, j), first + step)
                        i, j = i + is_left.to(lang.int32), j + (~is_left).to(lang.int32)
