"""Turns sums in panels into a kernel's results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from fusewright import language as lang
from fusewright.core.extents import is_dynamic
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.fusion.cost import operations
from fusewright.fusion.held import held_in
from fusewright.fusion.splitting import periods
from fusewright.schedule.cpu.panel import INTERLEAVED, Panel, Turner, lanes_of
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

    def store(self, rows: Span, columns: Span, sums: Mapping[int, Panel]) -> None:
        emitter = self.emitter
        lanes = min(lanes_of(each.array.dtype, emitter.chip) for each in sums.values())
        found = periods(self.column, [self.place, *e.indices(self.value)])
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

    def store_vector(self, row: Index, column: Index, sums: Mapping[int, lang.Value]) -> None:
        emitter, point = self.emitter, {self.row: row, self.column: column}
        value = e.substitute(self.value, point)
        for load, number in held_in(value).items():
            emitter.known[load] = (
                sums[number] if number in sums else self.per_row[number].read(Index.of(0), row, 1)
            )
        evaluate(emitter, value)
        emitter.store(self.place.substitute(point), value)

    @property
    def is_light(self) -> bool:
        """Whether it may be written out for each vector of a tile."""
        if any(isinstance(node, e.Loop) for node in e.walk(self.value)):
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
