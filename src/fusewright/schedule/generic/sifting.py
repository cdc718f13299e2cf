"""Finds a row's best values all at once, in a GPU's block.

Bisection finds a bar that enough of them pass, but no more than shared memory has slots for. Those
take slots in any order, and a bitonic sort then gives the one order that there is.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, is_dynamic
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.schedule.generic.ranking import NOWHERE, Candidate, Ranker

HELD = 16  # keys that a thread keeps in registers

Test = Callable[[Candidate], lang.Value]


def slots_for(count: int, length: int) -> int:
    """With room to spare, so that a rough bar will do."""
    return 1 << (min(max(3 * count // 2, 32), greatest(length)) - 1).bit_length()


@dataclass(frozen=True)
class _Bar:
    """What passes it has a greater key, or that key and no later position."""

    key: lang.Value
    position: lang.Value

    def __call__(self, each: Candidate) -> lang.Value:
        return (each.key > self.key) | (each.key.eq(self.key) & (each.position <= self.position))


class Sifter:
    def __init__(self, ranker: Ranker, slots: int) -> None:
        self.ranker, self.slots, self.emitter = ranker, slots, ranker.emitter
        self.worst, self.threads = ranker.extreme(best=False), ranker.team.size
        self.length, self.count = ranker.ranking.axis.size, ranker.ranking.count
        self.keys = lang.shared("keys", self.worst.key.dtype, slots, disjoint=True)
        self.positions = lang.shared("positions", DType.I32, slots, disjoint=True)
        is_held = not is_dynamic(self.length) and self.length <= HELD * self.threads
        self._held = ranker.share() if is_held else None

    def winners(self) -> lang.Array:
        """Their positions, the best first."""
        taken = self._take_all() if greatest(self.length) <= self.slots else self._take(self._bar())
        with lang.loop(taken + lang.thread(), self.slots, self.threads) as slot:
            self._put(slot, self.worst)
        self._sort()
        return self.positions

    @contextmanager
    def _candidates(self) -> Iterator[Sequence[Candidate]]:
        """This thread's, all at once or in a loop. Some may be nowhere."""
        if self._held is not None:
            yield self._held
        else:
            with self.ranker.stream() as some:
                yield some

    def _passing(self, test: Test) -> lang.Value:
        total = lang.Variable(lang.literal(0, DType.I32))
        with self._candidates() as some:
            total.set(
                functools.reduce(operator.add, (test(x).to(DType.I32) for x in some), total.get())
            )
        return self.ranker.team.combine(Op.ADD, total.get())

    def _bar(self) -> _Bar:
        lowest, last = self.worst.key, self.emitter.index(Index.of(self.length) - 1).to(DType.I32)
        key, position = lang.Variable(lowest), lang.Variable(last)
        passed = lang.Variable(last + 1)
        if 2 * self.count <= self.threads:
            key.set(self._rough_bar())
            bar = _Bar(key.get(), last)
            passed.set(self._passing(bar))
        with lang.when(passed.get() > self.slots):
            passed.set(last + 1)
            key.set(lowest)
            self._bisect(key, passed, lambda bar: self._passing(lambda x: x.key >= bar))
            # If too many still pass, they have equal keys, and the later ones must go.
            tied, cut = key.get(), lang.Variable(lang.literal(0, DType.I32))
            self._bisect(
                cut,
                passed,
                lambda dropped: self._passing(_Bar(tied, last - dropped)),
                min(greatest(self.length), NOWHERE).bit_length(),
            )
            position.set(last - cut.get())
        return _Bar(key.get(), position.get())

    def _rough_bar(self) -> lang.Value:
        """One that enough threads' best keys pass, which is quicker to find and mostly as good."""
        best = lang.Variable(self.worst.key)
        with self._candidates() as some:
            best.set(functools.reduce(lang.maximum, (each.key for each in some), best.get()))
        key, own = lang.Variable(self.worst.key), best.get()
        self._bisect(
            key,
            lang.Variable(lang.literal(NOWHERE, DType.I32)),
            lambda bar: self.ranker.team.combine(Op.ADD, (own >= bar).to(DType.I32)),
            room=(2 * self.count + self.slots) // 3,
        )
        return key.get()

    def _bisect(
        self,
        bar: lang.Variable,
        passed: lang.Variable,
        passing: Callable[[lang.Value], lang.Value],
        bits: int = 0,
        room: int = 0,
    ) -> None:
        """Raises a bar bit by bit, as far as enough pass it, until there is room for those."""
        dtype, room = bar.get().dtype, room or self.slots
        unsigned = DType.U64 if dtype is DType.I64 else DType.U32
        bit = lang.Variable(lang.literal(1 << (bits or dtype.bits) - 1, unsigned))
        with lang.repeat(going := lang.Variable(passed.get() > room)), self.emitter.scope():
            trial = (bar.get().view(unsigned) + bit.get()).view(dtype)
            count = passing(trial)
            is_enough = count >= self.count
            bar.set(lang.select(is_enough, trial, bar.get()))
            passed.set(lang.select(is_enough, count, passed.get()))
            bit.set(bit.get() >> 1)
            going.set((passed.get() > room) & (bit.get() > 0))

    def _put(self, slot: lang.Value, each: Candidate) -> None:
        self.keys.store(slot, each.key)
        self.positions.store(slot, each.position)

    def _take_all(self) -> lang.Value:
        with self._candidates() as some:
            for each in some:
                with lang.when(each.position < NOWHERE):
                    self._put(each.position, each)
        return self.emitter.index(Index.of(self.length)).to(DType.I32)

    def _take(self, bar: _Bar) -> lang.Value:
        taken = lang.shared("taken", DType.I32, 1)
        with lang.when(lang.thread().eq(0)):
            taken.store(0, 0)
        with self._candidates() as some:
            for each in some:
                with lang.when(bar(each)):
                    self._put(lang.atomic_add(taken, 0, 1), each)
        return taken.load(0)

    def _sort(self) -> None:
        pairs = self.slots // 2
        with lang.loop(0, self.slots.bit_length() - 1) as level, lang.loop(0, level + 1) as done:
            distance, due = lang.literal(1, DType.I32) << level - done, []
            for first in range(0, pairs, self.threads):
                pair = lang.thread() + first
                low = pair % pairs + (pair % pairs & -distance)
                # A level starts by mirroring, so that every run is sorted the same way.
                high = low ^ lang.select(done.eq(0), 2 * distance - 1, distance)
                a, b = (Candidate(self.keys.load(n), self.positions.load(n)) for n in (low, high))
                due.append(((pair < pairs) & b.beats(a), low, b, high, a))
            for swaps, low, better, high, worse in due:
                with lang.when(swaps):
                    self._put(low, better)
                    self._put(high, worse)
