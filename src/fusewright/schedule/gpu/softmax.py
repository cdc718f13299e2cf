"""The online softmax, on scores that lie in a warp's accumulator."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.attention import Attention
from fusewright.fusion.held import held, held_in
from fusewright.fusion.rewrite import rewrite
from fusewright.schedule.emitter import masked
from fusewright.schedule.gpu.engines import Engine
from fusewright.schedule.gpu.splits import Visit
from fusewright.schedule.loops import evaluate
from fusewright.schedule.vectors import vector_index


class OnlineSoftmax:
    """Keeps each row's greatest score so far, and this lane's part of the sum of its weights."""

    def __init__(
        self, engine: Engine, attention: Attention, point: Mapping[Axis, Index], first_row: Index
    ) -> None:
        self.engine, self.attention, self.point = engine, attention, point
        self.first_row = first_row + engine.first_row(0)
        self.rows = list(dict.fromkeys(engine.place(n)[0] for n in range(engine.values)))
        atom, lanes = engine.atom, engine.emitter.chip.lanes
        distances = (1 << n for n in range(lanes.bit_length() - 1))
        self.partners = [each for each in distances if atom.c(each, 0) % atom.m == 0]  # in a row
        self.peaks = lang.Variable(lang.spread(-math.inf, DType.F32, len(self.rows)))
        self.totals = lang.Variable(lang.spread(0, DType.F32, len(self.rows)))

    def weigh(self, dots: lang.Value, first_key: Index) -> lang.Value:
        """`exp(score - peak)` for a tile's dots, with the peaks that now hold."""
        scores, old = self._scores(dots, first_key), self.peaks.get()
        peaks = lang.maximum(old, self._across_lanes(Op.MAX, self._by_row(Op.MAX, scores)))
        base = _base(peaks)
        weights = _exp(scores - self._spread(base, self.engine))
        self._shrink = _exp(old - base)
        self.peaks.set(peaks)
        self.totals.set(lang.fma(self.totals.get(), self._shrink, self._by_row(Op.ADD, weights)))
        return weights

    def correction(self, engine: Engine) -> lang.Value:
        """What the latest tile's peaks make of each earlier sum in an accumulator."""
        return self._spread(self._shrink, engine)

    def part(self, sums: lang.Value, counts: lang.Value | bool) -> lang.Value:
        """All that a block has found, as one vector for `merged`."""
        found = lang.join([sums, self.totals.get(), self.peaks.get()])
        nothing = [0] * (sums.width + len(self.rows)) + [-math.inf] * len(self.rows)
        return masked(counts, found, lang.literal(nothing, DType.F32))

    def merged(self, engine: Engine, each_part: Callable[[Visit], None]) -> lang.Value:
        """Takes on the state of several parts together, and gives their sums."""
        width, rows = engine.width, len(self.rows)
        sums = lang.Variable(lang.spread(0, DType.F32, width))
        self.peaks.set(-math.inf)
        self.totals.set(0)

        def add(part: lang.Value) -> None:
            old, new = self.peaks.get(), part[width + rows :]
            self.peaks.set(peaks := lang.maximum(old, new))
            shrink, weight = (_exp(each - _base(peaks)) for each in (old, new))
            self.totals.set(self.totals.get() * shrink + part[width : width + rows] * weight)
            earlier = sums.get() * self._spread(shrink, engine)
            sums.set(lang.fma(part[:width], self._spread(weight, engine), earlier))

        each_part(add)
        return sums.get()

    def finish(
        self, engine: Engine
    ) -> tuple[dict[Index, lang.Value], dict[Index, lang.Value], lang.Value]:
        """Each row's peak and total, and for an accumulator, NaN where there is no peak, else 1."""
        peaks = self.peaks.get()
        poison = lang.select(peaks.eq(-math.inf), math.nan, lang.spread(1, DType.F32, peaks.width))
        totals = self._across_lanes(Op.ADD, self.totals.get()) * poison
        by_row = ({row: each[n] for n, row in enumerate(self.rows)} for each in (peaks, totals))
        return next(by_row), next(by_row), self._spread(poison, engine)

    def _scores(self, dots: lang.Value, first_key: Index) -> lang.Value:
        engine, emitter, found = self.engine, self.engine.emitter, self.attention
        pairs = []
        with emitter.scope():
            for n in range(0, engine.width, 2):
                row, key = engine.place(vector_index(2) + n)
                row, key = self.first_row + row, first_key + key
                point = {**self.point, found.row: row, found.key: key}
                score = _wrapped(found.score, point, (found.row, found.key))
                # Past the end, two places can have the same stand-in, so each pair gets its own.
                own: dict[e.Expr, e.Expr] = {
                    d: held(n, d.dtype, vector_index(2).free) for d in held_in(score)
                }
                score = rewrite(score, replaced=own)
                emitter.known.update(dict.fromkeys(own.values(), dots[n : n + 2]))
                value = lang.spread(evaluate(emitter, score), DType.F32, 2)
                nothing = lang.spread(-math.inf, DType.F32, 2)
                pairs.append(masked(emitter.below(key, found.key.size), value, nothing))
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


def _base(peaks: lang.Value) -> lang.Value:
    """A row that has met only masked keys must not subtract one infinity from another."""
    return lang.select(peaks.eq(-math.inf), 0, peaks)


def _exp(value: lang.Value) -> lang.Value:
    return lang.compute(Op.EXP2, value * math.log2(math.e))
