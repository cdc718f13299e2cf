"""Dots of a few rows with a few vectors, in registers that lie along the columns."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.index import Axis, Index, in_runs
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.matmul import Dot
from fusewright.fusion.thin import RowDots
from fusewright.schedule.cpu.codes import CodedMatrix
from fusewright.schedule.cpu.matrix import QUAD, Matrix
from fusewright.schedule.cpu.panel import Panel, lane_sums, lanes_of, padded
from fusewright.schedule.cpu.prefetch import CACHE_LINE
from fusewright.schedule.cpu.quads import along_depth, flat_rows
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate, hoist
from fusewright.schedule.spans import Span, ceiling, rounded_up
from fusewright.schedule.vectors import contiguous_bytes, vector_index

_F32 = DType.F32
_AHEAD = 2048  # bytes
_SHARED_RUN = 256  # columns that a scale of scales serves
_LOAD_REGISTERS = 2  # that a matrix's elements are widened in at once
_SUBNORMAL_UNIT = 2.0**-45  # with which elements up to 2**24 stay finite
_WIDEST = 2.0**14  # a ratio of elements past which the sums are repaired
LEAST_EXACT = 2.0**-56  # a sum in that unit which is smaller may have lost bits

Totals = dict[tuple[Index, Index], lang.Variable]  # by vector and row


@dataclass
class _Dots:
    """For one chunk of the columns. Making one stages the vectors."""

    emitter: Emitter
    product: RowDots
    dot: Dot
    columns: Span

    @property
    def lanes(self) -> int:
        return lanes_of(_F32, self.emitter.chip)

    def add_tile(self, rows: Mapping[Index, Index], width: int, sums: Panel) -> None:
        """Rows, by their places in `sums`, times all the vectors, `width` of them at a time."""
        emitter, lines = self.emitter, [*rows.values()]
        with Span.of(self.product.vector.size).pieces(emitter, width) as group:
            for count in group.cases(emitter, 1):
                vectors = [group.first + n for n in range(count)]
                zeros = lang.spread(0, self.product.dtype, self.lanes)
                totals = {at: lang.Variable(zeros) for at in itertools.product(vectors, lines)}
                self._accumulate(vectors, lines, totals)
                for vector in vectors:
                    made = lane_sums([totals[vector, row].get() for row in lines])
                    for place, total in zip(rows, made, strict=True):
                        sums.write(vector, place, sums.read(vector, place, 1) + total)

    def _accumulate(self, vectors: Sequence[Index], rows: Sequence[Index], totals: Totals) -> None:
        raise NotImplementedError

    def _panel(self, name: str, lines: int, sharing: int = 1) -> Panel:
        """With a column for each `sharing` of the chunk's."""
        size = ceiling(rounded_up(self.columns.most, self._step), sharing)
        panel = Panel.new(self.emitter, name, _F32, lines, size)
        return panel.at(Index.of(0), self.columns.first // sharing)

    @property
    def _step(self) -> int:
        raise NotImplementedError

    def _steps(self, vector: Index) -> Iterator[tuple[Index, lang.Value]]:
        """A loop over a vector's steps: each one's first column, and its elements."""
        emitter, product = self.emitter, self.product
        hoist(emitter, [own := e.substitute(self.dot.left, {product.vector: vector})])
        for start, count in self.columns.vectors(emitter, self._step, 1):
            yield start, padded(self._evaluated(own, {product.column: start}, count), self._step)

    def _evaluated(
        self, value: e.Expr, point: dict[Axis, Index], count: int, stride: int = 1
    ) -> lang.Value:
        """At so many columns from a point on."""
        column = self.product.column
        along = point | {column: point[column] + vector_index(count) * stride}
        made = evaluate(self.emitter, e.substitute(value, along))
        return lang.spread(made.to(_F32), _F32, count)

    def _prefetch(self, value: e.Expr, rows: Sequence[Index], start: Index, count: int) -> None:
        """What follows so many columns. Some cores' own prefetchers stop at each page's end."""
        emitter, product = self.emitter, self.product
        down, onward = (0, _AHEAD) if self.columns.most == product.column.size else (1, 0)
        for load in Matrix(value, product.row, product.column).loads:
            item, step = load.dtype.bytes, contiguous_bytes(load, product.column)[load] or 0
            is_small = likely(load.tensor.size) * item <= emitter.chip.cache_bytes
            if is_small and not load.tensor.is_constant:
                continue
            for row, skip in itertools.product(rows, range(0, math.ceil(count * step), CACHE_LINE)):
                at = load.offset.substitute({product.row: row + down, product.column: start})
                ahead = emitter.index(at + (onward + skip) // item)
                emitter.frame.array(load.tensor).prefetch(ahead)


def _is_shared(load: e.Element, column: Axis) -> bool:
    """Whether it is a scale of scales, which would be widened alone if it had no table."""
    point, within = in_runs(column, _SHARED_RUN)
    is_whole = load.dtype.wide is _F32 and not column.size % _SHARED_RUN
    return is_whole and within not in e.substitute(load, point).free


class PlainDots(_Dots):
    """Of any matrix, which is evaluated as it is read."""

    def __init__(self, emitter: Emitter, product: RowDots, dot: Dot, columns: Span) -> None:
        super().__init__(emitter, product, dot, columns)
        if (key := (PlainDots, dot.left)) not in emitter.known:
            emitter.known[key] = self._panel("vectors", product.vector.size)
            with Span.of(product.vector.size).positions(emitter) as vector:
                for start, elements in self._steps(vector):
                    emitter.known[key].write(vector, start, elements)
        self._staged: Panel = emitter.known[key]

    @property
    def _step(self) -> int:
        return 2 * _LOAD_REGISTERS * self.lanes

    def _accumulate(self, vectors: Sequence[Index], rows: Sequence[Index], totals: Totals) -> None:
        product, lanes, width = self.product, self.lanes, _LOAD_REGISTERS * self.lanes
        for start, count in self.columns.vectors(self.emitter, self._step, 1):
            self._prefetch(self.dot.right, rows, start, count)
            for first, row in itertools.product(range(0, count, width), rows):
                point, size = {product.row: row, product.column: start + first}, count - first
                weights = self._evaluated(self.dot.right, point, min(size, width))
                for at, vector in itertools.product(range(0, weights.width, lanes), vectors):
                    elements = self._staged.read(vector, start + first + at, lanes)
                    total, own = totals[vector, row], padded(weights[at : at + lanes], lanes)
                    total.set(lang.fma(own, elements, total.get()))


class ByteDots(_Dots):
    """Of bytes, of which a lane takes four at a time."""

    def __init__(self, emitter: Emitter, product: RowDots, dot: Dot, columns: Span) -> None:
        super().__init__(emitter, product, dot, columns)
        left = Matrix(dot.left, product.vector, product.column)
        spans = columns, Span.of(product.vector.size)
        self._staged = flat_rows(emitter, left, along_depth(emitter, left), spans, None)

    def _accumulate(self, vectors: Sequence[Index], rows: Sequence[Index], totals: Totals) -> None:
        product, width = self.product, QUAD * self.lanes
        read = along_depth(self.emitter, Matrix(self.dot.right, product.row, product.column))
        for start, count in self.columns.vectors(self.emitter, max(width, CACHE_LINE), 1):
            self._prefetch(self.dot.right, rows, start, count)
            for first, row in itertools.product(range(0, count, width), rows):
                weights = padded(read(start + first, row, min(count - first, width)), width)
                for vector in vectors:
                    elements = self._staged.read(vector, start + first, width)
                    total = totals[vector, row]
                    total.set(lang.integer_dot(elements, weights, total.get()))


class CodedDots(_Dots):
    """Of a quantised matrix. A weight costs a mask, a conversion and a multiply-add.

    All else is done to the vectors: they are put in the order of the words' fields and divided by
    the fields' gains, and their sums stand in for the centre and the rest.
    """

    def __init__(
        self, emitter: Emitter, product: RowDots, dot: Dot, columns: Span, coded: CodedMatrix
    ) -> None:
        super().__init__(emitter, product, dot, columns)
        self.coded = coded
        coded.prepare(emitter)
        key = CodedDots, dot.left, coded.gains, coded.centre, coded.rest and coded.run
        if key not in emitter.known:
            emitter.known[key] = self._stage()
        self._staged, self._starts, self._sums = emitter.known[key]

    @property
    def _step(self) -> int:
        return self.coded.in_word * self.lanes

    @property
    def _unit(self) -> float:
        """Of the sums. Elements are only ever made larger, so that none loses a bit."""
        return _SUBNORMAL_UNIT if self.coded.is_subnormal else max(self.coded.gains)

    def _stage(self) -> tuple[Panel, Panel, Panel | None]:
        coded, count = self.coded, self.product.vector.size
        staged, starts = self._panel("vectors", count), self._panel("starts", count, coded.in_word)
        sums = self._panel("run_sums", count, coded.run) if coded.rest else None
        with Span.of(count).positions(self.emitter) as vector:
            peaks = lang.Variable(lang.spread(0, _F32, self.lanes))
            for start, elements in self._steps(vector):
                total = self._put_in_order(elements, functools.partial(staged.write, vector), start)
                peaks.set(lang.select(abs(total) > peaks.get(), abs(total), peaks.get()))
                starts.write(vector, start // coded.in_word, total * -coded.centre)
                if sums:
                    while total.width > self._step // coded.run:
                        total = total[::2] + total[1::2]
                    sums.write(vector, start // coded.run, total)
            # An element that dwarfs the others would leave its rounding where its weight is zero.
            is_dwarfed = (peaks.get() > 0) & (
                peaks.get() * _WIDEST < lang.fold(Op.MAX, peaks.get())
            )
            with self.emitter.when(lang.fold(Op.OR, is_dwarfed)):
                starts.write(
                    vector, self.columns.first // coded.in_word, lang.literal(math.nan, _F32)
                )
        return staged, starts, sums

    def _put_in_order(
        self, elements: lang.Value, write: Callable[[Index, lang.Value], None], start: Index
    ) -> lang.Value:
        """Gives the sum of each lane's elements, in the sums' unit."""
        coded, unit = self.coded, self._unit
        fields = [elements[n :: coded.in_word] for n in range(coded.in_word)]
        for n, (each, gain) in enumerate(zip(fields, coded.gains, strict=True)):
            write(start + n * self.lanes, each * (unit / gain))
        # If a thread takes subnormal numbers for zero, all is zero, which is then repaired.
        total = functools.reduce(operator.add, fields) * (unit / coded.gains[0])
        return lang.fma(total, coded.code([lang.literal(1, DType.U32)], 0), 0)

    def add_tile(self, rows: Mapping[Index, Index], width: int, sums: Panel) -> None:
        coded, product, lines = self.coded, self.product, [*rows.values()]
        tables = [coded.scale, *filter(None, [coded.rest])]
        self._prefetch(e.together(tables), lines, self.columns.first, self.columns.most)
        shared = {
            load: self._tabulate([load], lines, _SHARED_RUN, self.lanes, {})[0]
            for load in Matrix(e.together(tables), product.row, product.column).loads
            if coded.run < _SHARED_RUN and _is_shared(load, product.column)
        }
        runs = _SHARED_RUN // coded.run if shared else self.lanes
        self._tables = self._tabulate(tables, lines, coded.run, runs, shared)
        super().add_tile(rows, width, sums)

    def _tabulate(
        self,
        values: Sequence[e.Expr],
        rows: Sequence[Index],
        run: int,
        width: int,
        known: Mapping[e.Element, Panel],
    ) -> list[Panel]:
        """Each value for each row and each run of columns, `width` runs at a time."""
        product, panels = self.product, [self._panel("scales", len(rows), run) for _ in values]
        for first, count in self._runs(run, width):
            for line, row in zip(map(Index.of, itertools.count()), rows, strict=False):
                point = {product.row: row, product.column: first * run}
                for load, panel in known.items():
                    entry = panel.read(line, first * run // _SHARED_RUN, 1)
                    self.emitter.known[e.substitute(load, point)] = entry
                for value, panel in zip(values, panels, strict=True):
                    panel.write(line, first, self._evaluated(value, point, count, run))
        return panels

    def _runs(self, run: int, width: int) -> Iterator[tuple[Index, int]]:
        for start, count in self.columns.vectors(self.emitter, run * width, 1):
            yield start // run, count // run

    def _accumulate(self, vectors: Sequence[Index], rows: Sequence[Index], totals: Totals) -> None:
        for run, count in self._runs(self.coded.run, self.lanes) if self._sums else ():
            for vector, (line, row) in itertools.product(vectors, enumerate(rows)):
                rests = padded(self._tables[1].read(Index.of(line), run, count), self.lanes)
                elements = padded(self._sums.read(vector, run, count), self.lanes)
                totals[vector, row].set(lang.fma(rests, elements, totals[vector, row].get()))
        codes, step = e.together([each.load for each in self.coded.planes]), self._step
        # A line of each row at a time, where that leaves registers enough.
        steps = max(CACHE_LINE // (4 * self.lanes * len(vectors)), 1)
        for start, count in self.columns.vectors(self.emitter, steps * step, 1):
            self._prefetch(codes, rows, start, count)
            for first in range(0, count, step):
                self._add_step(vectors, rows, start + first, min(count - first, step), totals)
        for total in totals.values():
            total.set(total.get() * (1 / self._unit))

    def _add_step(
        self,
        vectors: Sequence[Index],
        rows: Sequence[Index],
        start: Index,
        count: int,
        totals: Totals,
    ) -> None:
        emitter, coded, product, lanes = self.emitter, self.coded, self.product, self.lanes
        points = ({product.row: row, product.column: start} for row in rows)
        words = [coded.words(emitter, point, count // coded.in_word, lanes) for point in points]
        starts = {each: self._starts.read(each, start // coded.in_word, lanes) for each in vectors}
        partial = {(vector, row): starts[vector] for vector, row in totals}
        for n in range(coded.in_word):
            elements = {each: self._staged.read(each, start + n * lanes, lanes) for each in vectors}
            for row, own in zip(rows, words, strict=True):
                code = coded.code(own, n)
                for vector in vectors:
                    partial[vector, row] = lang.fma(code, elements[vector], partial[vector, row])
        runs = count // coded.run
        picks = [min(lane * coded.in_word // coded.run, runs - 1) for lane in range(lanes)]
        for line, row in enumerate(rows):
            scales = self._tables[0].read(Index.of(line), start // coded.run, runs)[picks]
            for vector in vectors:
                total = totals[vector, row]
                total.set(lang.fma(partial[vector, row], scales, total.get()))
