"""Finds the best values of a row, one after another."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.generic.team import Team
from fusewright.schedule.vectors import vector_axis

_HELD_IN_REGISTERS = 8
_NOWHERE = 2**31 - 1


@dataclass(frozen=True)
class Candidate:
    """A greater key is better, and then a lesser position."""

    key: lang.Value
    position: lang.Value

    def beats(self, other: Candidate) -> lang.Value:
        return (self.key > other.key) | (self.key.eq(other.key) & (self.position < other.position))


@dataclass(frozen=True)
class Ranker:
    emitter: Emitter
    ranking: e.Ranking
    team: Team
    evaluate: Callable[[Emitter, e.Expr], lang.Value]  # runs any loops inside a key

    def extreme(self, *, best: bool) -> Candidate:
        """A candidate that beats every real one, or none."""
        wide = self.ranking.body.dtype.bits == 64 or self.ranking.body.dtype is DType.U32
        dtype, axis = DType.I64 if wide else DType.I32, vector_axis(self.ranking.free)
        width = axis.size if axis else 1
        position = lang.spread(-1 if best else _NOWHERE, DType.I32, width)
        return Candidate(lang.spread(dtype.limits[best], dtype, width), position)

    def best_after(self, previous: Candidate | None) -> Candidate:
        emitter, team, extent = self.emitter, self.team, self.ranking.axis.size
        worst = self.extreme(best=False)
        key, position = lang.Variable(worst.key), lang.Variable(worst.position)

        def consider(step: Index | int) -> None:
            # Threads past the end repeat a candidate, which changes nothing.
            at = clamped(team.rank + step * team.size, extent)
            place = emitter.index(at).to(DType.I32)
            new = Candidate(self._key(self.ranking.at(at), worst.key.dtype), place)
            old = Candidate(key.get(), position.get())
            better = new.beats(old) if previous is None else new.beats(old) & previous.beats(new)
            key.set(lang.select(better, new.key, old.key))
            position.set(lang.select(better, new.position, old.position))

        steps = emitter.axis("step", -(-extent // team.size))
        if not is_dynamic(extent) and steps.size <= _HELD_IN_REGISTERS:
            for step in range(steps.size):
                consider(step)
        else:
            with emitter.loop(steps, unroll=4):
                consider(steps.index)
        top = team.combine(Op.MAX, key.get())
        holders = lang.select(key.get().eq(top), position.get(), _NOWHERE)
        return Candidate(top, team.combine(Op.MIN, holders))

    def _key(self, expr: e.Expr, dtype: DType) -> lang.Value:
        """A signed integer that sorts as the value should."""
        self.evaluate(self.emitter, expr)
        value, highest = self.emitter.rounded(expr), dtype.limits[1]
        if value.dtype.is_float:
            bits = (value + 0.0).view(dtype)  # adding zero turns -0 into 0
            key = lang.select(value.eq(value), lang.select(bits < 0, bits ^ highest, bits), highest)
        else:
            key = value.to(dtype) ^ dtype.limits[0] if value.dtype is DType.U64 else value.to(dtype)
        return key if self.ranking.largest else ~key
