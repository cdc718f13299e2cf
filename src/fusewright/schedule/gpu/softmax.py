"""Attention's weights and row state, on scores that lie in a warp's accumulator."""

from __future__ import annotations

import math
from functools import partial

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion.attention import ROW_MAX, ROW_SUM
from fusewright.schedule.loops import finite_or_zero

_SLACK = 8  # doublings: a weight may reach 256 before its row is rescaled
# The largest exponent of a base that the multiply-add takes, by the bits of a weight.
_FAR = {16: 4096, 32: 64}


def power(score: lang.Value, rate: float | None) -> lang.Value:
    return lang.compute(Op.EXP2, score * (math.log2(math.e) * (rate or 1)))


def own_rows(mma: lang.TiledMma, tile: lang.Tensor) -> list[Index]:
    """Those of a lane's scores, in the block's tile."""
    return list({mma.place(tile, n)[0]: 0 for n in range(tile.shape[0] * tile.shape[1])})


class RowSums:
    """The state of attention with no rate, whose weights are its scores."""

    def __init__(self, mma: lang.TiledMma, tile: lang.Tensor) -> None:
        self._mma, self._tile = mma, tile
        rows = len(own_rows(mma, tile))
        self._filled = partial(lang.spread, dtype=DType.F32, width=rows)
        self._sum = lang.Variable(self._filled(0))  # this lane's part
        self.top = lang.Variable(self._filled(0))

    def weigh(self, scores: lang.Value, scale: lang.Value, *, is_first: bool) -> lang.Value:
        """A tile's weights."""
        self._tile.store(scores)
        self._sum.set(self._sum.get() + self._mma.reduce_rows(Op.ADD, self._tile, lanes=False))
        return scores

    def correct(self, pv: lang.Tensor) -> None:
        """Brings the sums of earlier tiles to the scale of the latest weights."""

    def finish(self, pv: lang.Tensor) -> dict[int, lang.Value]:
        """The row max and the row sum, for each of this lane's rows. PV comes to suit them."""
        return {ROW_MAX: self.top.get(), ROW_SUM: self._mma.reduce_lanes(Op.ADD, self._sum.get())}


class Softmax(RowSums):
    """Online softmax of scores that come without their `scale`.

    Weights are relative to `top`, a row's max when it was last rescaled. That is seldom, so most
    tiles take a max, a multiply-add, a power and an addition for each score, and no shuffle.
    """

    def __init__(self, mma: lang.TiledMma, tile: lang.Tensor, rate: float) -> None:
        super().__init__(mma, tile)
        self._rate, self._doublings = rate, math.log2(math.e) * rate
        self.top.set(-math.inf)
        self._max, self._limit = (lang.Variable(self._filled(-math.inf)) for _ in range(2))
        self._shrink = lang.Variable(self._filled(0))
        self._is_stale = lang.Variable(lang.literal(False, DType.BOOL))  # PV awaits `_shrink`

    def weigh(self, scores: lang.Value, scale: lang.Value, *, is_first: bool) -> lang.Value:
        mma, tile = self._mma, self._tile
        tile.store(scores)
        own = mma.reduce_rows(Op.MAX, tile, lanes=False) * scale
        self._max.set(lang.maximum(self._max.get(), own))
        if is_first:
            self._rebase(own, scale)
        else:
            self._is_stale.set(is_stale := in_any_lane(~(own <= self._limit.get())))
            with lang.when(is_stale):
                old = self.top.get()
                self._shrink.set(power(old - self._rebase(own, scale), self._rate))
                self._sum.set(self._sum.get() * self._shrink.get())
        factor = scale * self._doublings
        is_near = abs(self._limit.get()) < math.inf
        offset = lang.select(is_near, self.top.get() * -self._doublings, 0)
        exponents = lang.fma(tile.load(), factor, mma.broadcast_rows(offset, tile))
        return super().weigh(lang.compute(Op.EXP2, exponents), scale, is_first=is_first)

    def correct(self, pv: lang.Tensor) -> None:
        with lang.when(self._is_stale.get()):
            pv.store(pv.load() * self._mma.broadcast_rows(self._shrink.get(), pv))

    def finish(self, pv: lang.Tensor) -> dict[int, lang.Value]:
        row_max = self._mma.reduce_lanes(Op.MAX, self._max.get())
        shrink = power(finite_or_zero(self.top.get()) - finite_or_zero(row_max), self._rate)
        pv.store(pv.load() * self._mma.broadcast_rows(shrink, pv))
        return {ROW_MAX: row_max, ROW_SUM: super().finish(pv)[ROW_SUM] * shrink}

    def _rebase(self, own: lang.Value, scale: lang.Value) -> lang.Value:
        """Takes a tile's max into `top`, and gives what is subtracted from scores from now on.

        A base that is far from zero, such as a finite mask, would leave its rounding error in the
        exponent. So it is subtracted here, which the row asks for again in every tile.
        """
        mma, tile = self._mma, self._tile
        self.top.set(top := lang.maximum(self.top.get(), mma.reduce_lanes(Op.MAX, own)))
        base = finite_or_zero(top)
        is_far = abs(base) > _FAR[mma.atom.warp.operand.bits] / self._doublings
        self._limit.set(lang.select(is_far, -math.inf, top + _SLACK / self._doublings))
        with lang.when(in_any_lane(is_far)):
            shift = mma.broadcast_rows(lang.select(is_far, base, 0), tile)
            with lang.fast_math():
                inverse = 1 / scale
            tile.store((tile.load() * scale - shift) * inverse)
        return base


def in_any_lane(tests: lang.Value) -> lang.Value:
    own = lang.fold(Op.OR, tests).to(DType.I32)
    return lang.lane_reduce(Op.MAX, own, lang.chip().lanes) > 0
