"""Loops along an axis that keep its tests, of padding or of a concatenation, out of most steps."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Iterator

from fusewright import language as lang
from fusewright.core.extents import greatest
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.fusion.splitting import periods
from fusewright.schedule.cpu.matrix import tests_on
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.spans import Span, ceiling

_WIDEST_EDGE = 64
_MOST_PIECES = 8


def intervals(value: e.Expr, axis: Axis) -> list[tuple[int, int]]:
    """Cuts an axis wherever a test on it starts or stops being the same for all other indices."""
    cuts = {0, axis.size}
    for test in tests_on(value, axis):
        rest, moving = test.separate(axis)
        match moving.terms:
            case [(atom, step)] if atom is axis:
                for edge in rest.bounds:
                    cuts.add(ceiling(-edge, step) if step > 0 else edge // -step + 1)
    return list(itertools.pairwise(sorted(cut for cut in cuts if 0 <= cut <= axis.size)))


def margins(value: e.Expr, axis: Axis) -> tuple[int, int]:
    """How many places at each end of an axis meet padding."""
    widest = min(_WIDEST_EDGE, (greatest(axis.size) - 2) // 2)

    def decides(test: Index, front: int, back: int) -> bool:
        clear = Axis.of("clear", axis.size - front - back)
        return isinstance(e.negative(test.substitute({axis: clear.index + front})), e.Const)

    edges = [x for x in tests_on(value, axis) if widest > 0 and decides(x, widest, widest)]
    sizes = range(widest)
    front = bisect_left(sizes, True, key=lambda n: all(decides(x, n, widest) for x in edges))
    return front, bisect_left(sizes, True, key=lambda n: all(decides(x, front, n) for x in edges))


def clear_stretch(
    emitter: Emitter, value: e.Expr, axis: Axis, start: Index, end: Index, width: int
) -> Iterator[tuple[Index, int]]:
    """Places from `start` to `end`: so many at a time where no padding is, and else one.

    The last of the wide ones may overlap the one before it.
    """
    front, back = margins(value, axis)
    first, last = (emitter.index(each) for each in (start, end))
    low = high = last = last.to(first.dtype)
    if greatest(starts := axis.size - front - back - width + 1) > 0:
        low = lang.maximum(first, front)
        high = lang.minimum(last, emitter.index(axis.extent - back).to(first.dtype))
        low, high = (lang.select(high - low >= width, each, last) for each in (low, high))
        with lang.loop(low, high, width) as counter, emitter.scope():
            at = lang.minimum(counter, high - width) if width > 1 else counter
            yield emitter.bind("clear", at - front, starts) + front, width
        if width == 1 and not front + back:
            return
    with lang.loop(first, last - (high - low)) as counter, emitter.scope():
        at = lang.select(counter < low, counter, counter + (high - low))
        yield emitter.bind("edge", at, axis.size), 1


def is_plain_along(value: e.Expr, axis: Axis, lanes: int) -> bool:
    """Whether one code serves every aligned vector along an axis."""
    return len(_pieces(value, axis)) == 1 and not _odd_run(value, axis, lanes)


def _pieces(value: e.Expr, axis: Axis) -> list[tuple[int, int]]:
    found = intervals(value, axis)
    for run in periods(axis, tests_on(value, axis))[:1]:
        cuts = {*range(0, axis.size, run), *(end for _, end in found)}
        found = list(itertools.pairwise(sorted(cuts)))
    return found if len(found) <= _MOST_PIECES else [(0, axis.size)]


def _odd_run(value: e.Expr, axis: Axis, lanes: int) -> int | None:
    """A length that the value divides the axis by, and that vectors would straddle."""
    return next((p for p in periods(axis, e.indices(value)) if p % lanes and 2 * p >= lanes), None)


def channel_vectors(
    emitter: Emitter, value: e.Expr, axis: Axis, lanes: int, unroll: int = 4
) -> Iterator[tuple[Index, int]]:
    """The first place and the width of vectors that straddle no piece of a concatenation."""
    pieces, run = _pieces(value, axis), _odd_run(value, axis, lanes)
    for start, end in pieces:
        span = Span.of(end - start, start)
        if run and not start % run and not end % run:
            with span.pieces(emitter, run) as piece:
                yield from piece.vectors(emitter, lanes, unroll)
        else:
            yield from span.vectors(emitter, lanes, unroll)
