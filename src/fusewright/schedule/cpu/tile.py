"""The micro-kernel: a tile of sums in registers, which adds one outer product at each step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum

from fusewright import language as lang
from fusewright.core.index import Index
from fusewright.schedule.cpu.panel import Panel, Read, lanes_of, padded
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.spans import Span, ceiling, rounded_up
from fusewright.schedule.vectors import vector_index
from fusewright.target.chip import Chip

_PORTS, _LATENCY = 2, 4  # of a core's multiply-adds; it loads as many vectors in a cycle
_LOAD_CYCLES = 0.025  # what a scalar's load adds to a step even so, and a vector's twice
_HEIGHTS = 7
_FEW_TAPS = 7
_MOST_VECTORS, _MOST_SCALARS = 4, 14


class MultiplyAdd(Enum):
    """What a lane does in a step. All but the first take a quad of bytes from each operand."""

    PLAIN = "plain"
    DOT = "dot"  # one instruction, as with VNNI
    WIDENED = "widened"  # two dots of int16
    GUARDED = "guarded"  # summed in int16 wherever the scalars are small enough: see `guard.py`


# The registers for each vector and those to spare, and the time beside a plain multiply-add's.
_NEEDS = {
    MultiplyAdd.PLAIN: (1, 1, 1.0),
    MultiplyAdd.DOT: (1, 1, 1.0),
    MultiplyAdd.WIDENED: (2, 4, 3.6),
    MultiplyAdd.GUARDED: (2, 4, 1.5),
}


@dataclass(frozen=True)
class RegisterTile:
    """Each of `scalars` lines of one operand is spread, and multiplies `vectors` of the other."""

    scalars: int
    vectors: int
    lanes: int
    kind: MultiplyAdd = MultiplyAdd.PLAIN

    @staticmethod
    def fitting(
        chip: Chip, lanes: int, kind: MultiplyAdd = MultiplyAdd.PLAIN
    ) -> Iterator[RegisterTile]:
        """The tiles that use a fair part of the chip's registers."""
        registers = chip.registers * 4 // chip.vector_bytes
        each, spare, _ = _NEEDS[kind]
        for vectors in range(1, _MOST_VECTORS + 1):
            most = min((registers - each * vectors - spare) // vectors, _MOST_SCALARS)
            for scalars in range(most, most // 2, -1):
                yield RegisterTile(scalars, vectors, lanes, kind)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, scalars: int, width: int) -> float:
        """An estimate for one step over a whole matrix of this size."""
        (down, rows), (across, columns) = divmod(scalars, self.scalars), divmod(width, self.width)
        last, total = ceiling(columns, self.lanes), 0.0
        cost = _NEEDS[self.kind][2]
        for count, height in ((down, self.scalars), (rows > 0, rows)):
            total += across * count * _step_cycles(height, self.vectors, cost)
            total += (last > 0) * count * _step_cycles(height, last, cost)
        return total


@functools.cache
def _step_cycles(scalars: int, vectors: int, cost: float) -> float:
    busiest = max(scalars * vectors * cost, 1.25 * (scalars + vectors))
    # Integer additions fill the ports that are left, so that loads no longer hide.
    loads = (scalars + 2 * vectors) * _LOAD_CYCLES if cost == 1 else (scalars + vectors) / _PORTS**2
    return max(busiest / _PORTS, _LATENCY) + loads


Part = tuple[Index, int]  # a vector's first line, and its width
EachStep = Callable[[Index, int], None]  # is told a step's first depth, and how many it takes


@dataclass(frozen=True)
class Totals:
    """A tile's sums, in vectors that are all `wide`."""

    lines: Sequence[Index]
    parts: Sequence[Part]
    wide: int
    sums: dict[tuple[Index, Part], lang.Variable]


@dataclass(frozen=True)
class Factors:
    """Both are read by depth and line."""

    scalars: Read
    vectors: Read
    stretch: int | None = None  # so many depths get a loop of their own, which then divides nothing

    def add(
        self, emitter: Emitter, totals: Totals, depths: Span, unrolls: bool, each_step: EachStep
    ) -> None:
        with self._steps(emitter, depths, unrolls, each_step) as depth:
            vectors = [padded(self.vectors(depth, *part), totals.wide) for part in totals.parts]
            for line in totals.lines:
                scalar = self.scalars(depth, line, 1)
                for part, vector in zip(totals.parts, vectors, strict=True):
                    total = totals.sums[line, part]
                    total.set(self._multiply_add(scalar, vector, total.get()))

    def _multiply_add(
        self, scalar: lang.Value, vector: lang.Value, total: lang.Value
    ) -> lang.Value:
        return lang.fma(scalar, vector, total)

    @property
    def _step(self) -> int:
        """The depths that a multiply-add takes."""
        return 1

    @contextmanager
    def _steps(
        self, emitter: Emitter, depths: Span, unrolls: bool, each_step: EachStep
    ) -> Iterator[Index]:
        stretch, step = self.stretch, self._step
        with depths.pieces(emitter, stretch) if stretch else nullcontext(depths) as inner:
            # Neighbouring taps load the same scalars, which LLVM would keep, and spill sums for.
            is_long = not stretch or stretch > _FEW_TAPS * step
            with starts(emitter, inner, step, 2 if unrolls and is_long else 1) as depth:
                each_step(depth, step)
                yield depth


def _at_most(emitter: Emitter, number: int, limit: Index) -> Index:
    return emitter.bind("line", emitter.least(number, limit), number + 1)


@contextmanager
def starts(emitter: Emitter, span: Span, size: int, unroll: int = 1) -> Iterator[Index]:
    """A loop over the first positions of a span's pieces."""
    with span.pieces(emitter, size, unroll) as piece, emitter.scope():
        yield piece.first


def multiply(
    emitter: Emitter,
    factors: Factors,
    spans: tuple[Span, Span, Span],
    sums: Panel,
    *,
    resumes: lang.Value | bool = False,
    each_step: EachStep = lambda *_: None,
    finish: Callable[[Index, Index, lang.Value], None] | None = None,
) -> None:
    """One tile, over spans of scalars, vectors and depth.

    Its sums start from zero even if it `resumes`, so that a deep product is summed in blocks.
    `finish` takes each line's vectors from their registers, in place of `sums`.
    """
    rows, columns, depths = spans
    lanes = lanes_of(sums.array.dtype, emitter.chip)
    # Code for every ragged height would be long, so the last rows of some are done twice.
    step = ceiling(rows.most, _HEIGHTS // (1 + columns.is_ragged)) if rows.is_ragged else 1
    for height in rows.cases(emitter, step):
        height = min(height, rows.most)
        sure = rounded_up(height, step) - step + 1
        lines = [
            rows.first + (n if n < sure else _at_most(emitter, n, rows.count - 1))
            for n in range(height)
        ]
        for width in columns.cases(emitter, lanes):
            firsts = range(0, width, lanes)
            parts = [(columns.first + n, columns.width(n, lanes, width)) for n in firsts]
            # Accumulators of two widths would be moved from register to register at each step.
            wide = int(parts[0][1])
            totals = {
                (line, part): lang.Variable(lang.spread(0, sums.array.dtype, wide))
                for line in lines
                for part in parts
            }
            is_whole = (height, width) == (rows.most, columns.most)
            factors.add(emitter, Totals(lines, parts, wide, totals), depths, is_whole, each_step)
            if resumes is not False:
                with emitter.when(resumes):
                    for (line, part), total in totals.items():
                        total.set(total.get() + padded(sums.read(line, *part), wide))
            for (line, part), total in totals.items():
                result = total.get()[: part[1]] if part[1] < wide else total.get()
                if finish:
                    finish(line, part[0] + vector_index(part[1]), result)
                else:
                    sums.write(line, part[0], result)
