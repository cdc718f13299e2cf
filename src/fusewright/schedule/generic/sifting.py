"""Finds a row's best values all at once, in a GPU's block.

Bisection finds a bar that enough of them pass, but no more than shared memory has slots for. Those
take slots in any order, and are then sorted into the one order that there is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, is_dynamic, likely
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.schedule.generic.ranking import NOWHERE, Candidate, Ranker
from fusewright.schedule.generic.slots import Slots, Store

HELD = 16  # keys that a thread keeps in registers
_FEW_KEYS = 4  # for each thread, which are as quick to count as their best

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
        self._slots = Slots(self.worst, slots)
        is_held = not is_dynamic(self.length) and self.length <= HELD * self.threads
        self._held = ranker.share() if is_held else None

    def run(self, store: Store) -> None:
        """Gives `store` each winner's place and position, in some thread."""
        taken = self._take_all() if greatest(self.length) <= self.slots else self._take(self._bar())
        self._slots.rank(taken, self.count, store)

    @contextmanager
    def _candidates(self) -> Iterator[Sequence[Candidate]]:
        """This thread's, all at once or in a loop. Some may be nowhere."""
        if self._held is not None:
            yield self._held
        else:
            with self.ranker.stream() as some:
                yield some

    def _own(self, test: Test) -> lang.Value:
        """How many of this thread's candidates pass."""
        total = lang.Variable(lang.literal(0, DType.I32))
        with self._candidates() as some:
            total.set(total.get() + _count(test(each) for each in some))
        return total.get()

    def _passing(self, test: Test) -> lang.Value:
        return self.ranker.team.combine(Op.ADD, self._own(test))

    def _bar(self) -> _Bar:
        lowest, last = self.worst.key, self.emitter.index(Index.of(self.length) - 1).to(DType.I32)
        key, position = lang.Variable(lowest), lang.Variable(last)
        passed = lang.Variable(last + 1)
        if 2 * self.count <= self.threads and likely(self.length) > _FEW_KEYS * self.threads:
            key.set(self._rough_bar())
            passed.set(self._passing(lambda x: x.key >= key.get()))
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
        dtype, lanes = self.worst.key.dtype, self.emitter.chip.lanes
        bests, found = lang.shared("bests", dtype, self.threads), lang.shared("bar", dtype, 1)
        bests.store(lang.thread(), best.get())
        with lang.when(lang.thread() < lanes):  # one warp, which then needs no barriers
            keys = [bests.load(lang.thread() + first) for first in range(0, self.threads, lanes)]
            key = lang.Variable(self.worst.key)
            self._bisect(
                key,
                lang.Variable(lang.literal(NOWHERE, DType.I32)),
                lambda bar: lang.lane_reduce(Op.ADD, _count(x >= bar for x in keys), lanes),
                room=(2 * self.count + self.slots) // 3,
            )
            with lang.when(lang.thread().eq(0)):
                found.store(0, key.get())
        return found.load(0)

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

    def _take_all(self) -> lang.Value:
        with self._candidates() as some:
            for each in some:
                with lang.when(each.position < NOWHERE):
                    self._slots.put(each.position, each)
        return self.emitter.index(Index.of(self.length)).to(DType.I32)

    def _take(self, bar: _Bar) -> lang.Value:
        taken = lang.shared("taken", DType.I32, 1)
        with lang.when(lang.thread().eq(0)):
            taken.store(0, 0)
        slot = lang.Variable(lang.literal(0, DType.I32))
        with lang.when((own := self._own(bar)) > 0):
            slot.set(lang.atomic_add(taken, 0, own))
        with self._candidates() as some:
            for each in some:
                with lang.when(passes := bar(each)):
                    self._slots.put(slot.get(), each)
                slot.set(slot.get() + passes.to(DType.I32))
        return taken.load(0)


def _count(tests: Iterable[lang.Value]) -> lang.Value:
    return lang.fold(Op.ADD, lang.join([each.to(DType.I32) for each in tests]))
