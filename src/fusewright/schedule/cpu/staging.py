"""Evaluates an operand into a panel, once for each element, in vectors that follow its memory."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, is_dynamic
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.schedule.cpu.codes import CodedMatrix
from fusewright.schedule.cpu.edges import intervals
from fusewright.schedule.cpu.matrix import Matrix, tests_on
from fusewright.schedule.cpu.panel import Panel, Read, Turner, copy, lanes_of
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate, run_loops
from fusewright.schedule.spans import Span, ceiling, rounded_up
from fusewright.schedule.vectors import Ragged, vector_index

CODED_WIDTH = 32  # depths of a quantised matrix that are widened at once
_MOST_UNCLEAR = 8  # vectors at each end of a row


def in_place(emitter: Emitter, matrix: Matrix, dtype: DType) -> Read:
    """Evaluates a matrix wherever it is asked for, in vectors along its lines."""

    def read(depth: Index, line: Index, width: int) -> lang.Value:
        value = evaluate(emitter, matrix.at(depth, line + vector_index(width)))
        return lang.spread(value.to(dtype), dtype, width)

    return read


def look_up(emitter: Emitter, matrix: Matrix, line: Index) -> None:
    """The indices that a line settles. Their checks keep LLVM from taking them out of loops."""
    for each in e.lookups(e.substitute(matrix.value, {matrix.line: line})):
        if emitter.is_bound(each.free):
            run_loops(emitter, [each.value])
            emitter.atom(each)


def staged(
    emitter: Emitter,
    matrix: Matrix,
    dtype: DType,
    spans: tuple[Span, Span],
    *,
    for_vectors: bool,
    by_runs: bool = False,
) -> Read:
    """Fills a panel over spans of depths and lines.

    `by_runs` promises that the lines are whole runs, or one of the equal pieces of a run.
    """
    depths, lines = spans
    lanes = lanes_of(dtype, emitter.chip)
    if matrix.lies_along_depth and for_vectors:
        return turned(emitter, matrix, dtype, spans).read_whole
    if matrix.lies_along_depth:
        rows = Panel.new(emitter, "panel", dtype, lines.most, depths.most)
        rows = rows.at(lines.first, depths.first)
        read, width = _along_depth(emitter, matrix, dtype)
        copy(emitter, lines, depths, width, read, rows.write, partial(look_up, emitter, matrix))
        return lambda depth, line, _: rows.read(line, depth, 1)
    if matrix.run is not None and is_dynamic(matrix.run, matrix.line.size):
        return _stage_ragged_runs(emitter, matrix, matrix.run, dtype, spans).read_whole
    panel = Panel.new(emitter, "panel", dtype, depths.most, lines.most)
    panel = panel.at(depths.first, lines.first)
    if by_runs and matrix.run:
        _stage_runs(emitter, matrix, matrix.run, spans, panel)
    else:
        read, begin = in_place(emitter, matrix, dtype), partial(look_up, emitter, matrix.crosswise)
        copy(emitter, depths, lines, lanes, read, panel.write, begin)
    return panel.read_whole


def turned(emitter: Emitter, matrix: Matrix, dtype: DType, spans: tuple[Span, Span]) -> Panel:
    """A panel with vectors along the lines, from vectors along the depth."""
    (depths, lines), turner = spans, Turner(emitter, dtype)
    panel = Panel.new(emitter, "panel", dtype, rounded_up(depths.most, turner.lanes), lines.most)
    panel = panel.at(depths.first, lines.first)
    turner.turn(lines, depths, _along_depth(emitter, matrix, dtype)[0], panel)
    return panel


def _along_depth(emitter: Emitter, matrix: Matrix, dtype: DType) -> tuple[Read, int]:
    """A reader by line and depth, and its best width. Codes' scales serve several registers."""
    plain, lanes = in_place(emitter, matrix.crosswise, dtype), lanes_of(dtype, emitter.chip)
    if not (coded := CodedMatrix.find(matrix.value, matrix.depth, emitter.chip)):
        return plain, lanes
    coded.prepare(emitter)
    widest = min(CODED_WIDTH, coded.in_word * lanes)

    def read(line: Index, depth: Index, width: int) -> lang.Value:
        is_aligned = width <= math.gcd(depth.alignment, widest) and not width % 8
        if is_aligned and not isinstance(width, Ragged):
            point = {matrix.line: line, matrix.depth: depth}
            number = e.substitute(coded.number, point | {matrix.depth: depth + vector_index(width)})
            emitter.known[number] = coded.in_order(emitter, point, width)
        return plain(line, depth, width)

    return read, widest


def _stage_runs(
    emitter: Emitter, matrix: Matrix, run: int, spans: tuple[Span, Span], panel: Panel
) -> None:
    """Within an interval of one run, the index algebra drops every division and padding test."""
    depths, lines = spans
    dtype = panel.array.dtype
    read, lanes = in_place(emitter, matrix, dtype), lanes_of(dtype, emitter.chip)
    with depths.pieces(emitter, matrix.taps) as taps:
        for first, known, count in _runs(emitter, lines, run):
            along = emitter.axis("along", count)
            for depth in (taps.first + tap for tap in range(matrix.taps)):
                for start, end in intervals(matrix.at(depth, known + along.index), along):
                    for at, width in Span.of(end - start, start).vectors(emitter, lanes):
                        panel.write(depth, first + at, read(depth, known + at, width))


def _stage_ragged_runs(
    emitter: Emitter, matrix: Matrix, run: int, dtype: DType, spans: tuple[Span, Span]
) -> Panel:
    """Each run is taken in its own whole vectors, for which the panel has room at both ends."""
    (depths, lines), lanes = spans, lanes_of(dtype, emitter.chip)
    panel = Panel.new(emitter, "panel", dtype, depths.most, lines.most + 2 * lanes)
    panel = panel.at(depths.first, lines.first - lanes)
    taps = 1 if depths.is_ragged else math.gcd(matrix.window, *depths.counts)
    with depths.positions(emitter) as depth:
        panel.write(depth, lines.first + lines.count, lang.spread(0, dtype, lanes))
    with lines.runs(emitter, run, matrix.line.size // run) as (number, part):
        along = emitter.axis("along", run)
        row = e.substitute(matrix.value, {matrix.line: number * run + along.index})
        first, end = part.first // lanes, (part.first + part.count - 1) // lanes + 1
        with lang.loop(emitter.index(first), emitter.index(end)) as counter:
            for start, at in vector_in_row(emitter, row, along, counter, lanes):
                with depths.pieces(emitter, taps) as piece:
                    for depth in (piece.first + tap for tap in range(taps)):
                        value = evaluate(
                            emitter, e.substitute(row, {matrix.depth: depth, along: at})
                        )
                        vector = lang.spread(value.to(dtype), dtype, lanes)
                        panel.write(depth, number * run + start, vector)
    return panel


def vector_in_row(
    emitter: Emitter, value: e.Expr, along: Axis, number: lang.Value, width: int
) -> Iterator[tuple[Index, Index]]:
    """The start and the places of the nth vector along a run-time extent, in two branches.

    In the first it is clear of the row's ends, so that no test of the padding and no mask is left.
    """

    def clear(lead: int, margin: int) -> Axis:
        return Axis.of("clear", (along.size - margin) // width - lead)

    def decides(test: Index, lead: int, margin: int) -> bool:
        at = (clear(lead, margin).index + lead) * width + vector_index(width)
        return isinstance(e.negative(test.substitute({along: at})), e.Const)

    def is_clear(lead: int, margin: int) -> bool:
        return all(decides(test, lead, margin) for test in edges)

    edges = [x for x in tests_on(value, along) if decides(x, _MOST_UNCLEAR, _MOST_UNCLEAR * width)]
    lead = next(n for n in range(_MOST_UNCLEAR + 1) if is_clear(n, n * width))
    is_inside: lang.Value | None = None
    if greatest(along.size) >= (2 * lead + 1) * width:
        margin = bisect_left(range(lead * width), True, key=partial(is_clear, lead))
        inside = clear(lead, margin)
        is_inside = (number >= lead) & (
            number - lead < emitter.index(inside.extent).to(number.dtype)
        )
        with emitter.when(is_inside):
            emitter.known[inside] = number - lead
            start = (inside.index + lead) * width
            yield start, start + vector_index(width)
    with emitter.when(is_inside is None or ~is_inside):
        start = emitter.bind("vector", number, ceiling(along.size, width)) * width
        count = Span.between(
            emitter, start, emitter.least(along.extent - start, width), width
        ).count
        yield start, start + vector_index(Ragged.of(width, count))


def _runs(emitter: Emitter, lines: Span, run: int) -> Iterator[tuple[Index, Index, int]]:
    """Each stretch within one run: its first line, that with a tighter range, and its length."""
    size = lines.most
    if size >= run:
        with lines.pieces(emitter, run) as whole:
            yield whole.first, whole.first, run
        return
    start, pieces = lines.first % run, ceiling(run, size)
    number = emitter.index(start // size)
    for low, high in itertools.pairwise(sorted({0, 1, pieces - 1, pieces})):
        with emitter.when(number >= low, number < high):
            known = (emitter.bind("piece", number - low, high - low) + low) * size
            yield lines.first, lines.first - start + known, min(size, run - low * size)
