"""Attention's weights and row state, on scores that lie in a warp's accumulator."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.attention import FIRST_DOT, ROW_MAX, ROW_SUM, Attention
from fusewright.fusion.held import held, held_in
from fusewright.fusion.normal import ONE
from fusewright.fusion.rewrite import rewrite
from fusewright.schedule.emitter import masked
from fusewright.schedule.gpu.engines import Engine
from fusewright.schedule.gpu.splits import Visit
from fusewright.schedule.loops import evaluate, finite_or_zero
from fusewright.schedule.vectors import vector_index


class RowState:
    """Keeps each row's max so far, and this lane's part of its row sum.

    Attention with no rate has a row max of zero, which scales nothing.
    """

    def __init__(
        self, engine: Engine, attention: Attention, point: Mapping[Axis, Index], first_row: Index
    ) -> None:
        self.engine, self.attention, self.point = engine, attention, point
        self.first_row = first_row + engine.first_row(0)
        self.rows = list(dict.fromkeys(engine.place(n)[0] for n in range(engine.values)))
        atom, lanes = engine.atom, engine.emitter.chip.lanes
        distances = (1 << n for n in range(lanes.bit_length() - 1))
        self.partners = [each for each in distances if atom.c(each, 0) % atom.m == 0]  # in a row
        self._least = -math.inf if attention.rate else 0
        self.row_max = lang.Variable(lang.spread(self._least, DType.F32, len(self.rows)))
        self.row_sum = lang.Variable(lang.spread(0, DType.F32, len(self.rows)))
        self._shrink = lang.spread(1, DType.F32, len(self.rows))

    def weigh(self, dots: Sequence[lang.Value], first_key: Index) -> lang.Value:
        """A tile's weights times their gates, by the row max that now holds."""
        found = self.attention
        weights = self._tile(found.score, dots, first_key, self._least)
        if found.rate:
            old, own = self.row_max.get(), self._by_row(Op.MAX, weights)
            self.row_max.set(new := lang.maximum(old, self._across_lanes(Op.MAX, own)))
            base = finite_or_zero(new)
            weights = self._exp(weights - self._spread(base, self.engine))
            self._shrink = self._exp(old - base)
        self.row_sum.set(lang.fma(self.row_sum.get(), self._shrink, self._by_row(Op.ADD, weights)))
        return weights if found.gate is ONE else weights * self._tile(found.gate, (), first_key, 0)

    def correction(self, engine: Engine) -> lang.Value:
        """What the latest tile's row max makes of each earlier sum in an accumulator."""
        return self._spread(self._shrink, engine)

    def part(self, sums: lang.Value, counts: lang.Value | bool) -> lang.Value:
        """All that a block has found, as one vector for `merged`."""
        found = lang.join([sums, self.row_sum.get(), self.row_max.get()])
        nothing = [0] * (sums.width + len(self.rows)) + [self._least] * len(self.rows)
        return masked(counts, found, lang.literal(nothing, DType.F32))

    def merged(self, engine: Engine, each_part: Callable[[Visit], None]) -> lang.Value:
        """Takes on the state of several parts together, and gives their sums."""
        width, rows = engine.width, len(self.rows)
        sums = lang.Variable(lang.spread(0, DType.F32, width))
        self.row_max.set(self._least)
        self.row_sum.set(0)

        def add(part: lang.Value) -> None:
            old, new = self.row_max.get(), part[width + rows :]
            self.row_max.set(most := lang.maximum(old, new))
            shrink, weight = (self._exp(each - finite_or_zero(most)) for each in (old, new))
            self.row_sum.set(self.row_sum.get() * shrink + part[width : width + rows] * weight)
            earlier = sums.get() * self._spread(shrink, engine)
            sums.set(lang.fma(part[:width], self._spread(weight, engine), earlier))

        each_part(add)
        return sums.get()

    def finish(self) -> dict[int, dict[Index, lang.Value]]:
        """The row max and the row sum, for each of this lane's rows."""
        whole = {
            ROW_MAX: self.row_max.get(),
            ROW_SUM: self._across_lanes(Op.ADD, self.row_sum.get()),
        }
        return {
            number: {row: each[n] for n, row in enumerate(self.rows)}
            for number, each in whole.items()
        }

    def _exp(self, value: lang.Value) -> lang.Value:
        return lang.compute(Op.EXP2, value * (math.log2(math.e) * (self.attention.rate or 1)))

    def _tile(
        self, value: e.Expr, dots: Sequence[lang.Value], first_key: Index, fill: float
    ) -> lang.Value:
        """A function of the dots at each place of a tile, or `fill` past the last key."""
        engine, emitter, found = self.engine, self.engine.emitter, self.attention
        pairs = []
        with emitter.scope():
            for n in range(0, engine.width, 2):
                row, key = engine.place(vector_index(2) + n)
                row, key = self.first_row + row, first_key + key
                point = {**self.point, found.row: row, found.key: key}
                placed = _wrapped(value, point, (found.row, found.key))
                # Past the end, two places can have the same stand-in, so each pair gets its own.
                own: dict[e.Expr, e.Expr] = {}
                for load, number in held_in(placed).items():
                    own[load] = held(number * engine.width + n, load.dtype, vector_index(2).free)
                    emitter.known[own[load]] = dots[number - FIRST_DOT][n : n + 2]
                pair = lang.spread(evaluate(emitter, rewrite(placed, replaced=own)), DType.F32, 2)
                nothing = lang.spread(fill, DType.F32, 2)
                pairs.append(masked(emitter.below(key, found.key.size), pair, nothing))
        return lang.join(pairs)

    def _row_numbers(self, engine: Engine) -> list[int]:
        numbers = [self.rows.index(engine.place(n)[0]) for n in range(engine.values)]
        return numbers * (engine.width // engine.values)

    def _spread(self, by_row: lang.Value, engine: Engine) -> lang.Value:
        return by_row[self._row_numbers(engine)]

    def _by_row(self, op: Op, values: lang.Value) -> lang.Value:
        numbers = self._row_numbers(self.engine)
        rows = (
            [n for n, each in enumerate(numbers) if each == row] for row in range(len(self.rows))
        )
        return lang.join([lang.fold(op, values[picks]) for picks in rows])

    def _across_lanes(self, op: Op, by_row: lang.Value) -> lang.Value:
        for distance in self.partners:
            others = [
                lang.lane_read(by_row[n], lang.lane() ^ distance) for n in range(by_row.width)
            ]
            by_row = lang.compute(op, by_row, lang.join(others))
        return by_row


def _wrapped(score: e.Expr, point: Mapping[Axis, Index], ragged: Sequence[Axis]) -> e.Expr:
    """The score at a point that may lie past the end, which matters only if it loads something."""
    loads = set(e.tensors(score)) - {load.tensor for load in held_in(score)}
    return e.substitute(
        score, {**point, **{axis: point[axis] % axis.size for axis in ragged if loads}}
    )
