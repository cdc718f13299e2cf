"""The keys of a row's values, and the best of them one after another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic, likely
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.generic.team import Team
from fusewright.schedule.vectors import vector_axis, vector_index, vector_width

_HELD_IN_REGISTERS = 8
NOWHERE = 2**31 - 1


@dataclass(frozen=True)
class Candidate:
    """A greater key is better, and then a lesser position."""

    key: lang.Value
    position: lang.Value

    def beats(self, other: Candidate) -> lang.Value:
        return (self.key > other.key) | (self.key.eq(other.key) & (self.position < other.position))

    def if_else(self, test: lang.Value | bool, other: Candidate) -> Candidate:
        position = lang.select(test, self.position, other.position)
        return Candidate(lang.select(test, self.key, other.key), position)


def _has_own_loops(ranking: e.Ranking) -> bool:
    return any(isinstance(x, e.Loop) and ranking.axis in x.free for x in e.walk(ranking.body))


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
        position = lang.spread(-1 if best else NOWHERE, DType.I32, width)
        return Candidate(lang.spread(dtype.limits[best], dtype, width), position)

    def winners(self) -> list[Candidate]:
        """A thread that holds its candidates sorts them once, and then only offers its first."""
        found: list[Candidate] = []
        if not self._is_held:
            for _ in range(self.ranking.count):
                found.append(self.best_after(found[-1] if found else None))
            return found
        own, worst = self.share(), self.extreme(best=False)
        for first in range(self.ranking.count):
            for at in reversed(range(first, len(own) - 1)):
                earlier, later = own[at : at + 2]
                swaps = later.key > earlier.key  # of equals, the earlier stays ahead
                own[at : at + 2] = later.if_else(swaps, earlier), earlier.if_else(swaps, later)
        for _ in range(self.ranking.count):
            found.append(self._best_of_team(own[0]))
            has_won = own[0].position.eq(found[-1].position)
            own = [new.if_else(has_won, old) for old, new in itertools.pairwise([*own, worst])]
        return found

    @property
    def _is_held(self) -> bool:
        extent = self.ranking.axis.size
        return not is_dynamic(extent) and extent <= _HELD_IN_REGISTERS * self.team.size

    def _best_of_team(self, own: Candidate) -> Candidate:
        top = self.team.combine(Op.MAX, own.key)
        holders = lang.select(own.key.eq(top), own.position, NOWHERE)
        return Candidate(top, self.team.combine(Op.MIN, holders))

    def best_after(self, previous: Candidate | None) -> Candidate:
        worst = self.extreme(best=False)
        key, position = lang.Variable(worst.key), lang.Variable(worst.position)

        def consider(some: list[Candidate]) -> None:
            best = Candidate(key.get(), position.get())
            for new in some:
                better = (
                    new.beats(best) if previous is None else new.beats(best) & previous.beats(new)
                )
                best = new.if_else(better, best)
            key.set(best.key)
            position.set(best.position)

        if self._is_held:
            consider(self.share())
        else:
            with self.stream() as some:
                consider(some)
        return self._best_of_team(Candidate(key.get(), position.get()))

    def share(self) -> list[Candidate]:
        """All of this thread's candidates."""
        return [each for step in range(self._steps) for each in self._at(step)]

    @contextmanager
    def stream(self) -> Iterator[list[Candidate]]:
        """A loop over them, a few at a time."""
        step = self.emitter.axis("step", self._steps)
        with self.emitter.loop(step, unroll=4), self.emitter.scope():
            yield self._at(step.index)

    @cached_property
    def _width(self) -> int:
        """How many neighbours a thread takes at once."""
        ranking, chip = self.ranking, self.emitter.chip
        if chip.lanes == 1 or vector_axis(ranking.free) or _has_own_loops(ranking):
            return 1
        widest = math.gcd(
            vector_width(ranking.body, ranking.axis, chip), ranking.axis.extent.alignment
        )
        return widest if widest * self.team.size <= 2 * likely(ranking.axis.size) else 1

    @property
    def _steps(self) -> int:
        return -(-(self.ranking.axis.size // self._width) // self.team.size)

    def _at(self, step: Index | int) -> list[Candidate]:
        """Threads past the end read some other candidates, and get the worst there is."""
        emitter, worst, width = self.emitter, self.extreme(best=False), self._width
        number, vectors = self.team.rank + step * self.team.size, self.ranking.axis.size // width
        first, exists = clamped(number, vectors) * width, emitter.below(number, vectors)
        keys = self._key(self.ranking.at(first + vector_index(width)), worst.key.dtype)
        start = emitter.index(first).to(DType.I32)
        each = [keys] if width == 1 else list(lang.spread(keys, keys.dtype, width))
        return [Candidate(key, start + n).if_else(exists, worst) for n, key in enumerate(each)]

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
