"""Turns sums in panels into a kernel's results."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fusewright import language as lang
from fusewright.core.extents import is_dynamic
from fusewright.core.index import ZERO, Axis, Index
from fusewright.fusion import expr as e
from fusewright.fusion.cost import operations
from fusewright.fusion.held import held_in
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import periods
from fusewright.schedule.cpu.panel import INTERLEAVED, Panel, Turner, lanes_of
from fusewright.schedule.cpu.tables import CodeTable
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate
from fusewright.schedule.spans import Span, ceiling, rounded_up
from fusewright.schedule.vectors import floor_power_of_two, vector_index, within

_LIGHT = 12  # operations


@dataclass(frozen=True)
class CpuEpilogue:
    """`value` is stored at `place`. Held tensors are given by their numbers."""

    emitter: Emitter
    value: e.Expr
    place: Index
    row: Axis
    column: Axis
    per_row: Mapping[int, Panel] = field(default_factory=dict)  # each is one line, of all rows
    tables: Sequence[CodeTable] = ()

    def store(self, rows: Span, columns: Span, sums: Mapping[int, Panel]) -> None:
        emitter = self.emitter
        lanes = min(lanes_of(each.array.dtype, emitter.chip) for each in sums.values())
        found = periods(self.column, [self.place, *e.indices(self.value)])
        if self._is_narrow(columns, lanes):
            self._store_narrow(rows, sums, INTERLEAVED // 2 * lanes, min([*found, columns.most]))
            return
        # Between blocks of code, LLVM carries three vectors in one as single elements.
        most = floor_power_of_two(ceiling(columns.most, lanes))
        native = lanes
        lanes *= 1 if found else min(INTERLEAVED, most)

        def store(row: Index, start: Index, width: int, column: Index) -> None:
            self.store_vector(row, column, {n: x.read(row, start, width) for n, x in sums.items()})

        # A vector that stays within a run needs no division of its own.
        for run in [p for p in found if is_dynamic(p)][:1]:
            with (
                columns.runs(emitter, run, self.column.size // run) as (number, part),
                rows.positions(emitter) as row,
            ):
                for start, width in part.vectors(emitter, lanes, 1):
                    along = within(start, width, run)
                    store(row, number * run + start, width, number * run + along)
            return
        for count in [0] if columns.is_ragged else columns.cases(emitter, lanes):
            with rows.positions(emitter) as row:
                own = Span.of(count, columns.first) if count else columns
                for start, width in own.vectors(emitter, lanes, 1, native):
                    store(row, start, width, start + vector_index(width))

    def _is_narrow(self, columns: Span, lanes: int) -> bool:
        """Whether rows are short, and differ only in their sums, so that they can share vectors."""
        if is_dynamic(self.column.size) or not 1 < columns.most == self.column.size <= lanes // 2:
            return False
        if self.per_row or self.is_light or len(e.apart(self.value)) > 1 or e.lookups(self.value):
            return False
        blanks: dict[e.Expr, e.Expr] = {x: e.load(x.tensor, ZERO) for x in held_in(self.value)}
        return self.row not in rewrite(self.value, replaced=blanks).free

    def _store_narrow(self, rows: Span, sums: Mapping[int, Panel], width: int, run: int) -> None:
        """Results lie side by side in runs of that length."""
        emitter, size = self.emitter, self.column.size
        with rows.pieces(emitter, count := width // size) as band, emitter.scope():
            last = (emitter.least(n, band.count - 1) for n in range(count))
            lines = [band.first + emitter.bind("line", each, count) for each in last]
            joined = {
                number: lang.join([panel.read(line, Index.of(0), size) for line in lines])
                for number, panel in sums.items()
            }
            point = {self.row: band.first, self.column: vector_index(count * size) % size}
            whole = evaluate(emitter, self._given(point, joined))
            for (n, line), start in itertools.product(enumerate(lines), range(0, size, run)):
                point = {self.row: line, self.column: start + vector_index(run)}
                value = e.substitute(self.value, point)
                emitter.known[value] = whole[n * size + start : n * size + start + run]
                emitter.store(self.place.substitute(point), value)

    def store_vector(self, row: Index, column: Index, sums: Mapping[int, lang.Value]) -> None:
        point = {self.row: row, self.column: column}
        evaluate(self.emitter, value := self._given(point, sums))
        self.emitter.store(self.place.substitute(point), value)

    def _given(self, point: Mapping[Axis, Index], sums: Mapping[int, lang.Value]) -> e.Expr:
        """The value at a point, whose held tensors are now known."""
        value, row = e.substitute(self.value, point), point[self.row]
        for load, number in held_in(value).items():
            self.emitter.known[load] = (
                sums[number] if number in sums else self.per_row[number].read(Index.of(0), row, 1)
            )
        for table in self.tables:
            table.look_up(self.emitter, point)
        return value

    @property
    def is_light(self) -> bool:
        """Whether it may be written out for each vector of a tile."""
        if any(isinstance(node, e.Loop) for node in e.walk(self.value)):
            return False
        if self.value.dtype.bits == 8:  # several vectors are packed into one
            return False
        divides = periods(self.column, [self.place, *e.indices(self.value)])
        return not divides and operations(self.value) <= _LIGHT

    def store_turned(self, columns: Span, rows: Span, sums: Mapping[int, Panel]) -> None:
        """From sums whose vectors lie along the rows."""
        emitter, dtype = self.emitter, next(iter(sums.values())).array.dtype
        turner = Turner(emitter, dtype)
        with rows.pieces(emitter, turner.lanes) as band:
            turned = {}
            for number, panel in sums.items():
                size = turner.lanes, rounded_up(columns.most, turner.lanes)
                strip = Panel.new(emitter, "turned", dtype, *size).at(band.first, columns.first)
                turner.turn(columns, band, panel.read, strip)
                turned[number] = strip
            self.store(band, columns, turned)
