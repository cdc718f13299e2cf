"""Pools and depthwise convolutions whose channels lie last, with vectors along the channels.

A few neighbouring pixels are summed in registers, so one load serves each tap that meets it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, is_dynamic, likely
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op, identity
from fusewright.fusion import expr as e
from fusewright.fusion.cost import iterations
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, size_of
from fusewright.fusion.sums import SHORT_LOOP, factors, unwidened
from fusewright.fusion.window import SlidingWindow
from fusewright.schedule.cpu.edges import channel_vectors, is_plain_along, margins
from fusewright.schedule.cpu.filters import Filters
from fusewright.schedule.cpu.matrix import jumps
from fusewright.schedule.cpu.panel import lanes_of
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import LONGEST_CHAIN, evaluate, hoist
from fusewright.schedule.spans import Span, block_coordinates, ceiling, rounded_up
from fusewright.schedule.vectors import vector_axis, vector_index
from fusewright.target.chip import Chip

_FEWEST_CHANNELS, _MOST_CHANNELS = 4, 256
_FEWEST_PIXELS, _MOST_PIXELS = 4, 14
_MOST_EDGES = 4  # groups of a row that each have code of their own
_BLOCK_STEPS = 1 << 12
_TURNING_GROUPS = 16  # that make up for a block's turning of its weights


@dataclass(frozen=True)
class Pixels:
    pixels: int  # of one row, in a group
    groups: int  # in a block
    channels: int  # in a block
    along: Axis = field(repr=False)  # the row. Later axes are the channels.
    windows: tuple[SlidingWindow, ...] = field(repr=False)
    threads = 1

    @staticmethod
    def choose(nest: Nest, windows: Sequence[SlidingWindow], chip: Chip) -> Pixels | None:
        sliding = {slide.axis for window in windows for slide in window.slides}
        along = next((axis for axis in reversed(nest.axes) if axis in sliding), None)
        if along is None or e.lookups(nest.value):
            return None
        inner = nest.axes[nest.axes.index(along) + 1 :]
        folds, count = [window.fold for window in windows], size_of(inner)
        if is_dynamic(count) or count < _FEWEST_CHANNELS or any(map(_has_window, folds)):
            return None
        steps = sum(map(iterations, folds))
        if is_dynamic(steps) or steps > LONGEST_CHAIN:
            return None
        if any(jumps(x.value, inner[-1]) > 0.5 for w in windows for x in w.operands if x.slides):
            return None
        taps = max(size_of(_written_out(window, along)) for window in windows)
        spare = chip.registers * 4 // chip.vector_bytes - taps - 2
        most, length = min(max(spare, _FEWEST_PIXELS), _MOST_PIXELS), likely(along.size)
        pixels, lanes = ceiling(length, ceiling(length, most)), lanes_of(nest.value.dtype, chip)
        channel, value = _merged(nest.value, inner)
        if is_plain := is_plain_along(value, channel, lanes):
            count = rounded_up(ceiling(count, ceiling(count, _MOST_CHANNELS)), 2 * lanes)
        groups = ceiling(_BLOCK_STEPS, steps * pixels * ceiling(count, lanes))
        filters = (x.node for window in windows for x in window.operands if not x.slides)
        if not all(each.is_constant for each in e.tensors(*filters)):
            groups = max(groups, _TURNING_GROUPS)
            count = min(count, 4 * lanes) if is_plain else count
        return Pixels(pixels, groups, count, along, tuple(windows))

    def _axes(self, nest: Nest) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
        """Those before the row, and the channels."""
        place = nest.axes.index(self.along)
        return nest.axes[:place], nest.axes[place + 1 :]

    def _groups(self, nest: Nest) -> int:
        return size_of(self._axes(nest)[0]) * ceiling(self.along.size, self.pixels)

    def _grid(self, nest: Nest) -> tuple[int, int]:
        channels = size_of(self._axes(nest)[1])
        return ceiling(self._groups(nest), self.groups), ceiling(channels, self.channels)

    def blocks(self, nest: Nest) -> int:
        return math.prod(self._grid(nest))

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        emitter.frame.wait()
        (outer, inner), along = self._axes(nest), self.along
        down, across = block_coordinates(emitter, *self._grid(nest))
        groups = Span.of(self._groups(nest)).piece(emitter, self.groups, down)
        channels = Span.of(size_of(inner)).piece(emitter, self.channels, across)
        channel, merged = _merged(nest.value, inner)
        lanes = lanes_of(nest.value.dtype, emitter.chip)
        is_plain = is_plain_along(merged, channel, lanes)
        layout = Filters(emitter, inner, channel, channels, lanes if is_plain else channel.size)
        windows = [layout.reading(window) for window in self.windows]

        def vectors() -> Iterator[tuple[Index, int]]:
            if is_plain:
                return channels.vectors(emitter, lanes, 1)
            return channel_vectors(emitter, merged, channel, lanes, 1)

        def emit_group(row: Index, pixels: list[Index], due: Index | None) -> None:
            for start, width in vectors():
                at = start + vector_index(width)
                point = point_at(row, outer) | point_at(at, inner) | {channel: at}
                places = [point | {along: pixel} for pixel in pixels]
                needed = set(e.walk(e.substitute(nest.value, places[0])))
                for window in (x for x in windows if e.substitute(x.fold, places[0]) in needed):
                    totals = _fold(emitter, window, along, places, width)
                    for place, total in zip(places, totals, strict=True):
                        emitter.known[e.substitute(window.fold, place)] = total
                for pixel, place in zip(pixels, places, strict=True):
                    is_due = due is None or emitter.below(due - pixel, 1)
                    with nullcontext() if is_due is True else emitter.when(is_due):
                        evaluate(emitter, value := e.substitute(nest.value, place))
                        emitter.store((row * along.size + pixel) * channel.size + at, value)

        in_row = ceiling(along.size, self.pixels)
        with (
            groups.runs(emitter, in_row, size_of(outer)) as (row, part),
            part.positions(emitter) as n,
        ):
            for first, count, due in self._cases(emitter, nest.value, n * self.pixels):
                emit_group(row, [first + pixel for pixel in range(count)], due)

    def _cases(
        self, emitter: Emitter, value: e.Expr, start: Index
    ) -> Iterator[tuple[Index, int, Index | None]]:
        """Branches for a group: its first pixel, how many it has, and the first that it stores."""
        size, pixels, at = self.along.size, self.pixels, emitter.index(start)
        front, back = margins(value, self.along)
        clear = size - front - back - pixels + 1
        is_clear: lang.Value | bool = False
        if greatest(clear) > -front % pixels:
            is_clear = (at >= front) & emitter.below(start - front, clear)
            with emitter.when(is_clear):
                yield emitter.bind("clear", at - front, clear) + front, pixels, None
        starts = () if is_dynamic(size) else range(0, size, pixels)
        edges = [first for first in starts if not 0 <= first - front < clear]
        if starts and len(edges) <= _MOST_EDGES:
            for first in edges:
                with emitter.when(at.eq(first)):
                    yield Index.of(first), min(pixels, size - first), None
            return
        with emitter.when(not is_clear if isinstance(is_clear, bool) else ~is_clear):
            # The last group moves back to end with the row, unless that is too short.
            with emitter.when(emitter.below(Index.of(pixels - 1), size)):
                moved = emitter.least(start, size - pixels)
                yield emitter.bind("edge", moved, size - pixels + 1), pixels, start
            if (is_short := emitter.below(Index.of(size), pixels)) is not False:
                with emitter.when(is_short), Span.of(size).positions(emitter) as pixel:
                    yield pixel, 1, None


def _merged(value: e.Expr, inner: Sequence[Axis]) -> tuple[Axis, e.Expr]:
    channel = Axis.of("channel", size_of(inner))
    return channel, e.substitute(value, point_at(channel.index, inner))


def _has_window(fold: e.Fold) -> bool:
    return any(isinstance(x, e.Loop) and x.free >= fold.free for x in e.walk(fold.body))


def _written_out(window: SlidingWindow, along: Axis) -> list[Axis]:
    """The taps that slide along the row, unless they are many."""
    return [x.tap for x in window.slides if x.axis is along and x.tap.size <= SHORT_LOOP]


def _fold(
    emitter: Emitter,
    window: SlidingWindow,
    along: Axis,
    places: Sequence[dict[Axis, Index]],
    width: int,
) -> list[lang.Value]:
    """A window's result at each place."""
    op, dtype, taps = window.fold.op, window.fold.dtype.wide, _written_out(window, along)
    looped = [digit for digit in window.digits if digit not in taps]
    step = emitter.axis("step", size_of(looped))
    body = e.substitute(window.body, point_at(step.index, looped))
    totals = [lang.Variable(lang.spread(identity(op, dtype), dtype, int(width))) for _ in places]
    # In the order of the loads, so that each leaves its register soon.
    stride, gap = next(((x.stride, x.dilation) for x in window.slides if x.tap in taps), (1, 1))
    pairs = itertools.product(range(len(places)), range(size_of(taps)))
    order = sorted(pairs, key=lambda pair: stride * pair[0] + gap * pair[1])

    def term(value: e.Expr, pixel: int, tap: int) -> e.Expr:
        return e.substitute(value, places[pixel] | dict.fromkeys(taps, Index.of(tap)))

    def add_all(value: e.Expr) -> None:
        if along not in value.free:
            shared = lang.spread(identity(op, dtype), dtype, int(width))
            for tap in range(size_of(taps)):
                shared = _combined(emitter, op, shared, term(value, 0, tap))
            for total in totals:
                total.set(lang.compute(op, total.get(), shared))
            return
        for pixel, tap in order:
            totals[pixel].set(_combined(emitter, op, totals[pixel].get(), term(value, pixel, tap)))

    hoist(emitter, [x for x in e.walk(term(body, 0, 0)) if isinstance(x, e.Loop)])
    rows = frozenset(
        x for x, at in places[0].items() if x is not along and not vector_axis(at.free)
    )
    tests = _padding(body, rows | {step})
    passing = {test: e.const(passes, DType.BOOL) for test, passes in tests.items()}
    failing = {rewrite(body, replaced={x: e.const(not y, DType.BOOL)}) for x, y in tests.items()}
    with emitter.loop(step), emitter.scope():
        if len(failing) != 1:
            add_all(body)
        else:
            values = ((emitter.value(term(x, 0, 0)), passes) for x, passes in tests.items())
            with emitter.when(*(x if passes else ~x for x, passes in values)):
                add_all(rewrite(body, replaced=passing))
            with lang.otherwise(), emitter.scope():
                add_all(*failing)
    return [total.get() for total in totals]


def _padding(body: e.Expr, axes: frozenset[Axis]) -> dict[e.Expr, bool]:
    """The tests that put a whole row in the padding, and what each gives for a row of the image."""
    found: dict[e.Expr, bool] = {}
    for node in e.walk(body, enter=lambda node: isinstance(node, e.Apply)):
        match node:
            case e.Apply(_, Op.SELECT, (e.Negative() as test, below, above)) if test.free <= axes:
                if isinstance(below, e.Const) != isinstance(above, e.Const):
                    found[test] = isinstance(above, e.Const)
    return found


def _combined(emitter: Emitter, op: Op, total: lang.Value, term: e.Expr) -> lang.Value:
    is_sum = op is Op.ADD and total.dtype.is_float
    parts = factors(term, lambda part: part is unwidened(term)) if is_sum else [term]
    first, *second = (evaluate(emitter, part).to(total.dtype) for part in parts)
    return lang.fma(first, second[0], total) if second else lang.compute(op, total, first)
