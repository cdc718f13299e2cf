"""Exact products of bytes at the speed of x86's `pmaddubsw`, whose int16 sums can saturate.

Products with int8 fit an int16 together if their uint8 add up to 256 at most. Quantised activations
mostly do, once their common *floor* is taken off. So a block sorts each tile's steps of eight
depths by how many products it may sum in int16, and each kind has a loop of its own.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import ZERO, Index
from fusewright.core.scalar import Op
from fusewright.schedule.cpu.matrix import OCTET, QUAD
from fusewright.schedule.cpu.panel import Panel, Read, filling, padded
from fusewright.schedule.cpu.quads import QuadFactors
from fusewright.schedule.cpu.tile import EachStep, Factors, RegisterTile, Totals, multiply, starts
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.spans import Span, ceiling, rounded_up

_U8, _I8, _I16, _I32, _WORD, _U64 = DType.U8, DType.I8, DType.I16, DType.I32, DType.U32, DType.U64
_KINDS = _FOURS, _PAIRS, _WIDENED = range(3)  # which take 5, 6 and about 10 instructions
_MOST_SUM = 256
_FIELD = 16  # bits of one kind's count
# The floor lies some mean deviations below the mean, within these bounds. A low one is left out.
_DEVIATIONS, _NEAREST, _FARTHEST, _LEAST_FLOOR = 3.5, 32, 80, 24
_EVEN_AND_ODD = (0, 2, 1, 3, 4, 6, 5, 7)


class Guard:
    """Takes the floor off `flat_rows` of uint8, and sorts the steps of each tile."""

    def __init__(self, emitter: Emitter, rows: Panel, spans: tuple[Span, Span], tile: RegisterTile):
        self.emitter, self.rows, self.height, self.width = emitter, rows, tile.scalars, tile.width
        height = tile.scalars
        self.depths, self.lines = depths, lines = spans
        self.lanes = filling(_U8, emitter.chip)
        self.most_steps = most = ceiling(depths.most, OCTET)
        tiles = ceiling(lines.most, height)
        # For each tile: a list of steps for each kind, and then where each list ends.
        self.order = Panel.new(emitter, "order", _I16, tiles, len(_KINDS) * most + 64 // _FIELD)
        self.widened = Panel.new(emitter, "widened", _I16, tiles, most * height * OCTET)
        # Each sum reads its own ones. LLVM would keep common ones in a register, and spill a sum.
        self.ones = Panel.new(emitter, "ones", _I16, height * tile.vectors, self.lanes // 2)
        with Span.of(height * tile.vectors).positions(emitter) as each:
            self.ones.write(each, ZERO, lang.spread(1, _I16, self.lanes // 2))
        self.floor = self._floor()
        with lines.pieces(emitter, height) as piece:
            own = [piece.first + self._held(n, piece) for n in range(height)]
            self._sort(self.tile_of(piece.first), self._lowered(own))
            self._widen(self.tile_of(piece.first), own)

    def tile_of(self, line: Index) -> Index:
        return (line - self.lines.first) // self.height

    @contextmanager
    def steps(self, tile: Index, kind: int) -> Iterator[tuple[Index, Index]]:
        """A loop over a kind's first depths, and where each step's bytes begin if widened."""
        emitter, most = self.emitter, self.most_steps
        end = self.order.read(tile, Index.of(len(_KINDS) * most + kind), 1).to(_I32)
        with lang.loop(0, end - kind * most) as counter, emitter.scope():
            place = emitter.bind("place", counter, most)
            step = emitter.bind(
                "step", self.order.read(tile, place + kind * most, 1).to(_I32), most
            )
            yield self.depths.first + step * OCTET, place * self.height * OCTET

    def factors(self, scalars: Read, vectors: Read, columns: Span) -> GuardedFactors:
        """With vectors of int8, whose sums make up for the floor."""
        emitter = self.emitter
        sums = Panel.new(emitter, "floors", _I32, 1, columns.most).at(ZERO, columns.first)
        with emitter.when(self.floor != 0), columns.pieces(emitter, self.width) as tile:
            floors = _Floors(lambda *_: self.floor.to(_I16), vectors)
            multiply(emitter, floors, (Span.of(1), tile, self.depths), sums)
        return GuardedFactors(scalars, vectors, guard=self, floors=sums)

    def _held(self, number: int, tile: Span) -> Index:
        """A short tile has its last line again."""
        if number < min(tile.counts):
            return Index.of(number)
        return self.emitter.bind("line", self.emitter.least(number, tile.count - 1), number + 1)

    def _floor(self) -> lang.Value:
        """Any is right. It is judged by one line, from the middle, where no padding is."""
        emitter, lines, ones = self.emitter, self.lines, lang.spread(1, _I8, self.lanes)
        line = lines.first + emitter.bind("line", emitter.index(lines.count // 2), lines.most)

        def mean_of(part: Callable[[lang.Value], lang.Value]) -> lang.Value:
            total = lang.Variable(lang.spread(0, _I32, self.lanes // QUAD))
            with starts(emitter, self.depths, self.lanes) as depth:
                own = part(self.rows.read(line, depth, self.lanes))
                total.set(lang.integer_dot(own, ones, total.get()))
            count = emitter.index(self.depths.count).to(DType.F32)
            return lang.fold(Op.ADD, total.get()).to(DType.F32) / count

        mean = mean_of(lambda x: x)
        deviation = 2 * mean_of(lambda x: x - lang.minimum(x, mean.to(_U8)))
        floor = mean - lang.minimum(lang.maximum(_DEVIATIONS * deviation, _NEAREST), _FARTHEST)
        return lang.select(floor >= _LEAST_FLOOR, floor, 0).to(_U8)

    def _lowered(self, lines: list[Index]) -> Panel:
        """Gives each step's kind, times `_FIELD`."""
        emitter, lanes, first = self.emitter, self.lanes, self.depths.first
        kinds = Panel.new(emitter, "kinds", _U64, 1, rounded_up(self.depths.most, lanes) // OCTET)
        ones, zeros = lang.spread(1, _I8, lanes), lang.spread(0, _I16, lanes // 2)

        def excess(sums: list[lang.Value]) -> lang.Value:
            largest = functools.reduce(lang.maximum, sums)
            return (largest - lang.minimum(largest, _MOST_SUM)).view(_U64)

        with starts(emitter, self.depths, lanes) as depth:
            vectors = [self.rows.read(line, depth, lanes) for line in lines]
            for line, vector in zip(lines, vectors, strict=True):
                self.rows.write(line, depth, vector - self.floor)
            pairs = [lang.integer_dot(each - self.floor, ones, zeros) for each in vectors]
            fours = [each + (each.view(_U64) >> 32).view(_I16) for each in pairs]
            under = self.floor - functools.reduce(lang.minimum, vectors, self.floor)
            kind = lang.spread(_FOURS * _FIELD, _U64, lanes // OCTET)
            kind = lang.select(excess(fours) == 0, kind, _PAIRS * _FIELD)
            kind = lang.select((excess(pairs) | under.view(_U64)) == 0, kind, _WIDENED * _FIELD)
            kinds.write(ZERO, (depth - first) // OCTET, kind)
        return kinds

    def _sort(self, tile: Index, kinds: Panel) -> None:
        """The lists' ends are fields of one register, so that no step takes a branch."""
        emitter, most = self.emitter, self.most_steps
        ends = lang.Variable(lang.literal(sum(n * most << n * _FIELD for n in _KINDS), _U64))
        with starts(emitter, self.depths, OCTET, 2) as depth:
            step = (depth - self.depths.first) // OCTET
            field = kinds.read(ZERO, step, 1) & 63
            end = (ends.get() >> field).to(DType.U16).to(_I32)
            place = emitter.bind("place", end, len(_KINDS) * most)
            self.order.write(tile, place, emitter.index(step).to(_I16))
            ends.set(ends.get() + (1 << field))
        self.order.write(tile, Index.of(len(_KINDS) * most), ends.get().view(_I16))

    def _widen(self, tile: Index, lines: list[Index]) -> None:
        with self.steps(tile, _WIDENED) as (depth, place):
            for number, line in enumerate(lines):
                raw = self.rows.read(line, depth, OCTET) + self.floor
                wide = raw[_EVEN_AND_ODD].to(_I16) - self.floor.to(_I16)
                self.widened.write(tile, place + number * OCTET, wide)


class _Floors(QuadFactors):
    """Its scalar is the same at every depth, so it multiplies sums of two bytes."""

    def _multiply_add(
        self, scalar: lang.Value, vector: lang.Value, total: lang.Value
    ) -> lang.Value:
        ones = lang.spread(1, _U8, QUAD * total.width)
        return lang.integer_dot(_dots([ones], [vector.view(_I8)], _I16), scalar, total)


@dataclass(frozen=True, kw_only=True)
class GuardedFactors(Factors):
    guard: Guard
    floors: Panel

    def add(
        self, emitter: Emitter, totals: Totals, depths: Span, unrolls: bool, each_step: EachStep
    ) -> None:
        guard, tile = self.guard, self.guard.tile_of(totals.lines[0])
        with emitter.when(guard.floor != 0):
            for (_, part), total in totals.sums.items():
                total.set(padded(self.floors.read_whole(ZERO, *part), totals.wide))
        with guard.steps(tile, _WIDENED) as (depth, place):
            each_step(depth, OCTET)
            with starts(emitter, Span.of(OCTET), QUAD) as quad:  # written out, it would spill sums
                self._add_widened(totals, depth + quad, tile, place + quad)
        with guard.steps(tile, _PAIRS) as (depth, _):
            each_step(depth, OCTET)
            for first in (depth, depth + QUAD):
                self._add_short(totals, [first])
        with guard.steps(tile, _FOURS) as (depth, _):
            each_step(depth, OCTET)
            self._add_short(totals, [depth, depth + QUAD])

    def _vectors(self, totals: Totals, depth: Index) -> list[lang.Value]:
        return [padded(self.vectors(depth, *part), totals.wide).view(_I8) for part in totals.parts]

    def _add_short(self, totals: Totals, quads: Sequence[Index]) -> None:
        """These share a sum of int16."""
        vectors = [*zip(*(self._vectors(totals, depth) for depth in quads), strict=True)]
        numbers = map(Index.of, itertools.count())
        for line in totals.lines:
            lang.scheduling_barrier(lang.Crossing.ARITHMETIC)  # every register is taken
            words = (self.scalars(depth, line, 1) for depth in quads)
            scalars = [lang.spread(each, _WORD, totals.wide).view(_U8) for each in words]
            for part, own in zip(totals.parts, vectors, strict=True):
                ones = self.guard.ones.read(next(numbers), ZERO, 2 * totals.wide)
                total = totals.sums[line, part]
                total.set(lang.integer_dot(_dots(scalars, own, _I16), ones, total.get()))

    def _add_widened(self, totals: Totals, depth: Index, tile: Index, place: Index) -> None:
        vectors = [*map(lang.even_and_odd, self._vectors(totals, depth))]
        for number, line in enumerate(totals.lines):
            lang.scheduling_barrier(lang.Crossing.ARITHMETIC)
            pairs = (self.guard.widened.read(tile, place + number * OCTET + n, 2) for n in (0, 2))
            scalars = [lang.spread(x.view(_WORD), _WORD, totals.wide).view(_I16) for x in pairs]
            for part, own in zip(totals.parts, vectors, strict=True):
                total = totals.sums[line, part]
                total.set(total.get() + _dots(scalars, own, _I32))


def _dots(scalars: Sequence[lang.Value], vectors: Sequence[lang.Value], dtype: DType) -> lang.Value:
    """The sum of their products, two to an element."""
    total = lang.spread(0, dtype, vectors[0].width // 2)
    for scalar, vector in zip(scalars, vectors, strict=True):
        total = lang.integer_dot(scalar, vector, total)
    return total
