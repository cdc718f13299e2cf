"""Attention's weights and row state, on scores that lie in a warp's accumulator."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.fusion.attention import FIRST_DOT, ROW_MAX, ROW_SUM, Attention
from fusewright.fusion.held import held, held_in
from fusewright.fusion.normal import ONE
from fusewright.fusion.rewrite import rewrite
from fusewright.schedule.gpu.epilogue import TileStore
from fusewright.schedule.loops import evaluate, finite_or_zero
from fusewright.schedule.vectors import vector_index


def power(score: lang.Value, rate: float | None) -> lang.Value:
    return lang.compute(Op.EXP2, score * (math.log2(math.e) * (rate or 1)))


class RowState:
    """Keeps each row's max so far, and this lane's part of its row sum.

    Attention with no rate has a row max of zero, which scales nothing.
    """

    def __init__(
        self, attention: Attention, results: TileStore, mma: lang.TiledMma, shape: tuple[int, int]
    ) -> None:
        self.attention, self.results, self.mma = attention, results, mma
        self._weights = mma.make_fragment_C(shape)
        self._rows = len({mma.place(self._weights, n)[0] for n in range(self._weights.shape[0])})
        self._least = -math.inf if attention.rate else 0
        self.row_max = lang.Variable(lang.spread(self._least, DType.F32, self._rows))
        self.row_sum = lang.Variable(lang.spread(0, DType.F32, self._rows))
        self._shrink = lang.spread(1, DType.F32, self._rows)

    def weigh(self, dots: Sequence[lang.Tensor], first_key: Index) -> lang.Value:
        """A tile's weights times their gates, by the row max that now holds."""
        found, mma, tile = self.attention, self.mma, self._weights
        tile.store(self._tile(found.score, [each.load() for each in dots], first_key, self._least))
        if found.rate:
            old = self.row_max.get()
            self.row_max.set(new := lang.maximum(old, mma.reduce_rows(Op.MAX, tile)))
            base = finite_or_zero(new)
            tile.store(self._exp(tile.load() - mma.broadcast_rows(base, tile)))
            self._shrink = self._exp(old - base)
        own, weights = mma.reduce_rows(Op.ADD, tile, lanes=False), tile.load()
        self.row_sum.set(lang.fma(self.row_sum.get(), self._shrink, own))
        return weights if found.gate is ONE else weights * self._tile(found.gate, (), first_key, 0)

    def correct(self, pv: lang.Tensor) -> None:
        """Brings earlier sums to the latest tile's row max."""
        pv.store(pv.load() * self.mma.broadcast_rows(self._shrink, pv))

    def finish(self) -> dict[int, lang.Value]:
        """The row max and the row sum, for each of this lane's rows."""
        row_sum = self.mma.reduce_lanes(Op.ADD, self.row_sum.get())
        return {ROW_MAX: self.row_max.get(), ROW_SUM: row_sum}

    def _exp(self, value: lang.Value) -> lang.Value:
        return power(value, self.attention.rate)

    def _tile(
        self, value: e.Expr, dots: Sequence[lang.Value], first_key: Index, fill: float
    ) -> lang.Value:
        """A function of the dots at each place of a tile, or `fill` past the last key."""
        emitter, found, width = self.results.emitter, self.attention, self._weights.size
        pairs = []
        with emitter.scope():
            for n in range(0, width, 2):
                (row, key), (_, other) = (self.mma.place(self._weights, n + m) for m in range(2))
                key += first_key + vector_index(2) * int(other - key)
                row += self.results.corner[0]
                point = {**self.results.point, found.row: row, found.key: key}
                placed = _wrapped(value, point, (found.row, found.key))
                # Past the end, two places can have the same stand-in, so each pair gets its own.
                own: dict[e.Expr, e.Expr] = {}
                for load, number in held_in(placed).items():
                    own[load] = held(number * width + n, load.dtype, vector_index(2).free)
                    emitter.known[own[load]] = dots[number - FIRST_DOT][n : n + 2]
                pair = lang.spread(evaluate(emitter, rewrite(placed, replaced=own)), DType.F32, 2)
                pairs.append(lang.select(emitter.below(key, found.key.size), pair, fill))
        return lang.join(pairs)


def _wrapped(score: e.Expr, point: Mapping[Axis, Index], ragged: Sequence[Axis]) -> e.Expr:
    """The score at a point that may lie past the end, which matters only if it loads something."""
    loads = set(e.tensors(score)) - {load.tensor for load in held_in(score)}
    return e.substitute(
        score, {**point, **{axis: clamped(point[axis], axis.extent) for axis in ragged if loads}}
    )
