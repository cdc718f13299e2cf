"""Exact products of bytes at the speed of x86's `pmaddubsw`, whose int16 sums can saturate.

Four products with int8 fit an int16 if their uint8 add up to 256 at most. Quantised activations
mostly do, once their common *floor* is taken off. So a block sorts each tile's steps of eight
depths: *small* ones are summed in int16 first, and the others are widened, at half the speed.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import ZERO, Index
from fusewright.core.scalar import Op
from fusewright.schedule.cpu.matrix import OCTET, QUAD
from fusewright.schedule.cpu.panel import Panel, Read, filling, padded
from fusewright.schedule.cpu.quads import QuadFactors
from fusewright.schedule.cpu.tile import EachStep, Factors, Totals, multiply, starts
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.spans import Span, ceiling, rounded_up

_U8, _I8, _I16, _I32, _WORD = DType.U8, DType.I8, DType.I16, DType.I32, DType.U32
_MOST_SUM = 256
_LEAST_MEAN, _BELOW_MEAN = 56, 32  # from which bytes get a floor, and how far down it lies
_EVEN_AND_ODD = (0, 2, 1, 3, 4, 6, 5, 7)


class Guard:
    """Takes the floor off `flat_rows` of uint8, and sorts the steps of each tile of so many."""

    def __init__(self, emitter: Emitter, rows: Panel, spans: tuple[Span, Span], height: int):
        self.emitter, self.rows, self.height = emitter, rows, height
        self.depths, self.lines = depths, lines = spans
        self.lanes = filling(_U8, emitter.chip)
        self.steps = emitter.index((depths.count + OCTET - 1) // OCTET).to(_I32)
        self.most_steps = most = ceiling(depths.most, OCTET)
        tiles = ceiling(lines.most, height)
        # For each tile: its small steps, then the others from the back, then how many are small.
        self.order = Panel.new(emitter, "order", _I32, tiles, most + 1)
        self.widened = Panel.new(emitter, "widened", _I16, tiles, most * height * OCTET)
        self.floor = self._floor()
        with lines.pieces(emitter, height) as tile:
            own = [tile.first + self._held(n, tile) for n in range(height)]
            self._sort(self.tile_of(tile.first), self._lowered(own))
            self._widen(self.tile_of(tile.first), own)

    def tile_of(self, line: Index) -> Index:
        return (line - self.lines.first) // self.height

    @contextmanager
    def small_steps(self, tile: Index, unroll: int) -> Iterator[Index]:
        """A loop over their first depths."""
        with lang.loop(0, self._small(tile), unroll=unroll) as counter, self.emitter.scope():
            yield self._depth(tile, counter)

    @contextmanager
    def other_steps(self, tile: Index) -> Iterator[tuple[Index, Index]]:
        """A loop over their first depths, and where their widened bytes begin."""
        emitter = self.emitter
        with lang.loop(0, self.steps - self._small(tile)) as counter, emitter.scope():
            place = emitter.bind("place", counter, self.most_steps) * self.height * OCTET
            yield self._depth(tile, self.steps - 1 - counter), place

    def _small(self, tile: Index) -> lang.Value:
        return self.order.read(tile, Index.of(self.most_steps), 1)

    def _depth(self, tile: Index, place: lang.Value) -> Index:
        bind, most = self.emitter.bind, self.most_steps
        step = self.order.read(tile, bind("place", place, most), 1)
        return self.depths.first + bind("step", step, most) * OCTET

    def _held(self, number: int, tile: Span) -> Index:
        """A short tile has its last line again."""
        if number < min(tile.counts):
            return Index.of(number)
        return self.emitter.bind("line", self.emitter.least(number, tile.count - 1), number + 1)

    def _floor(self) -> lang.Value:
        """Any is right. It is judged by one line, from the middle, where no padding is."""
        emitter, lines, ones = self.emitter, self.lines, lang.spread(1, _I8, self.lanes)
        line = lines.first + emitter.bind("line", emitter.index(lines.count // 2), lines.most)
        total = lang.Variable(lang.spread(0, _I32, self.lanes // QUAD))
        with starts(emitter, self.depths, self.lanes) as depth:
            total.set(lang.integer_dot(self.rows.read(line, depth, self.lanes), ones, total.get()))
        mean = lang.fold(Op.ADD, total.get()) // emitter.index(self.depths.count).to(_I32)
        return lang.select(mean >= _LEAST_MEAN, mean - _BELOW_MEAN, 0).to(_U8)

    def _lowered(self, lines: list[Index]) -> Panel:
        """Gives two words for each step, of which the first is zero if the step is small."""
        emitter, lanes, first = self.emitter, self.lanes, self.depths.first
        flags = Panel.new(emitter, "flags", _WORD, 1, rounded_up(self.depths.most, lanes) // QUAD)
        ones, zeros = lang.spread(1, _I8, lanes), lang.spread(0, _I16, lanes // 2)
        with starts(emitter, self.depths, lanes) as depth:
            vectors = [self.rows.read(line, depth, lanes) for line in lines]
            fours = []
            for line, vector in zip(lines, vectors, strict=True):
                self.rows.write(line, depth, vector - self.floor)
                pairs = lang.integer_dot(vector - self.floor, ones, zeros)
                fours.append(pairs + (pairs.view(DType.U64) >> 32).view(_I16))
            is_large = functools.reduce(lang.maximum, fours) > _MOST_SUM
            is_under = functools.reduce(lang.minimum, vectors) < self.floor
            under = lang.select(is_under, lang.spread(1, _U8, lanes), 0).view(DType.U64)
            large = lang.select(is_large, lang.spread(1, _I16, lanes // 2), 0).view(DType.U64)
            flags.write(ZERO, (depth - first) // QUAD, (large | under | under >> 32).view(_WORD))
        return flags

    def _sort(self, tile: Index, flags: Panel) -> None:
        emitter, small = self.emitter, lang.Variable(lang.literal(0, _I32))
        with lang.loop(0, self.steps, unroll=2) as step, emitter.scope():
            is_small = flags.read(ZERO, emitter.bind("step", step, self.most_steps) * 2, 1) == 0
            place = small.get() + lang.select(is_small, 0, self.steps - 1 - step)
            self.order.write(tile, emitter.bind("place", place, self.most_steps), step)
            small.set(small.get() + is_small)
        self.order.write(tile, Index.of(self.most_steps), small.get())

    def _widen(self, tile: Index, lines: list[Index]) -> None:
        with self.other_steps(tile) as (depth, place):
            for number, line in enumerate(lines):
                raw = self.rows.read(line, depth, OCTET) + self.floor
                wide = raw[_EVEN_AND_ODD].to(_I16) - self.floor.to(_I16)
                self.widened.write(tile, place + number * OCTET, wide)

    def factors(self, vectors: Read, columns: Span, width: int) -> GuardedFactors:
        """With vectors of int8, in tiles of that width. Their sums make up for the floor."""
        emitter = self.emitter
        sums = Panel.new(emitter, "floors", _I32, 1, columns.most).at(ZERO, columns.first)
        with emitter.when(self.floor != 0), columns.pieces(emitter, width) as tile:
            floors = _Floors(lambda *_: self.floor.to(_I16), vectors)
            multiply(emitter, floors, (Span.of(1), tile, self.depths), sums)
        return GuardedFactors(self._quad, vectors, guard=self, floors=sums)

    def _quad(self, depth: Index, line: Index, width: int) -> lang.Value:
        return self.rows.read(line, depth, QUAD).view(_WORD)


class _Floors(QuadFactors):
    """Its scalar is the same at every depth, so it multiplies sums of two bytes."""

    def _multiply_add(
        self, scalar: lang.Value, vector: lang.Value, total: lang.Value
    ) -> lang.Value:
        ones, zeros = lang.spread(1, _U8, QUAD * total.width), lang.spread(0, _I16, 2 * total.width)
        return lang.integer_dot(lang.integer_dot(ones, vector.view(_I8), zeros), scalar, total)


@dataclass(frozen=True, kw_only=True)
class GuardedFactors(Factors):
    guard: Guard
    floors: Panel

    def add(
        self, emitter: Emitter, totals: Totals, depths: Span, unrolls: bool, each_step: EachStep
    ) -> None:
        guard, wide = self.guard, totals.wide
        tile = guard.tile_of(totals.lines[0])

        def vectors(depth: Index) -> list[lang.Value]:
            return [padded(self.vectors(depth, *part), wide).view(_I8) for part in totals.parts]

        with emitter.when(guard.floor != 0):
            for (_, part), total in totals.sums.items():
                total.set(padded(self.floors.read_whole(ZERO, *part), wide))
        with guard.other_steps(tile) as (depth, place):
            each_step(depth, OCTET)
            with starts(emitter, Span.of(OCTET), QUAD) as quad:  # written out, it would spill sums
                halves = [*map(lang.even_and_odd, vectors(depth + quad))]
                for number, line in enumerate(totals.lines):
                    at = place + number * OCTET + quad
                    pairs = (guard.widened.read(tile, at + n, 2).view(_WORD) for n in (0, 2))
                    scalars = [lang.spread(each, _WORD, wide).view(_I16) for each in pairs]
                    for part, own in zip(totals.parts, halves, strict=True):
                        total = totals.sums[line, part]
                        total.set(total.get() + _dots(scalars, own, _I32))
        with guard.small_steps(tile, 1) as depth:
            each_step(depth, OCTET)
            both = list(zip(vectors(depth), vectors(depth + QUAD), strict=True))
            for line in totals.lines:
                quads = (self.scalars(depth + quad, line, 1) for quad in (0, QUAD))
                scalars = [lang.spread(each, _WORD, wide).view(_U8) for each in quads]
                for part, own in zip(totals.parts, both, strict=True):
                    total, ones = totals.sums[line, part], lang.spread(1, _I16, 2 * wide)
                    total.set(lang.integer_dot(_dots(scalars, own, _I16), ones, total.get()))


def _dots(scalars: Sequence[lang.Value], vectors: Sequence[lang.Value], dtype: DType) -> lang.Value:
    """The sum of their products, two to an element."""
    total = lang.spread(0, dtype, vectors[0].width // 2)
    for scalar, vector in zip(scalars, vectors, strict=True):
        total = lang.integer_dot(scalar, vector, total)
    return total
