"""Candidates in a block's shared memory, and how they are put in order."""

from __future__ import annotations

from collections.abc import Callable

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.schedule.generic.ranking import Candidate

_MOST_COUNTED = 128  # slots, up to which counting rivals takes fewer instructions than a sort
_RIVALS = 4  # that a thread reads at once
_BITS = 3  # of a slot's number, whose stages of the sort a thread runs in its registers

Store = Callable[[lang.Value, lang.Value], None]


class Slots:
    def __init__(self, worst: Candidate, count: int) -> None:
        self.worst, self.count = worst, max(count, _RIVALS)
        self._is_sorted = count > _MOST_COUNTED
        size = self.count + (count >> _BITS if self._is_sorted else 0)
        self._keys = lang.shared("keys", worst.key.dtype, size, disjoint=True)
        self._positions = lang.shared("positions", DType.I32, size, disjoint=True)

    def _place(self, slot: lang.Value) -> lang.Value:
        """Padding spreads the lanes of any stage of the sort over the banks."""
        return slot + (slot >> _BITS) if self._is_sorted else slot

    def put(self, slot: lang.Value, each: Candidate) -> None:
        self._keys.store(place := self._place(slot), each.key)
        self._positions.store(place, each.position)

    def _get(self, slot: lang.Value, width: int = 1) -> Candidate:
        place, arrays = self._place(slot), (self._keys, self._positions)
        return Candidate(*(each.load(place, width, alignment=width) for each in arrays))

    def rank(self, taken: lang.Value, winners: int, store: Store) -> None:
        """Of the first `taken` slots, gives `store` each winner's place and position."""
        thread, threads = lang.thread(), lang.threads_per_block()
        with lang.loop(taken + thread, self.count, threads) as slot:
            self.put(slot, self.worst)
        if self._is_sorted:
            self._sort()
            with lang.loop(thread, winners, threads) as place:
                store(place, self._positions.load(self._place(place)))
            return
        with lang.loop(thread, taken, threads) as slot:
            own, beaten = self._get(slot), lang.Variable(lang.literal(0, DType.I32))
            with lang.loop(0, taken, _RIVALS, unroll=2) as first:
                losses = self._get(first, _RIVALS).beats(own).to(DType.I32)
                beaten.set(beaten.get() + lang.fold(Op.ADD, losses))
            with lang.when(beaten.get() < winners):
                store(beaten.get(), own.position)

    def _sort(self) -> None:
        """A bitonic sort. At each level, runs of twice the length come to rise and fall in turn."""
        self._exchange(lang.literal(0, DType.I32), [(n + 1, n) for n in range(_BITS)])
        levels = lang.loop(_BITS + 1, self.count.bit_length())
        with levels as level, lang.loop(0, level, _BITS) as done:
            # The last bits may overlap those before, whose stages then swap nothing.
            self._exchange(lang.maximum(level - done - _BITS, 0), [(level, _BITS - 1)])

    def _exchange(self, low: lang.Value, levels: list[tuple[lang.Value | int, int]]) -> None:
        """Each thread sorts slots that differ in the bits from `low` on.

        For each level, it runs the stages from one of those bits down.
        """
        groups, threads, due = self.count >> _BITS, lang.threads_per_block(), []
        for first in range(0, groups, threads):
            group = (lang.thread() + first) % groups
            base = (group >> low << low + _BITS) | (group & (lang.literal(1, DType.I32) << low) - 1)
            slots = [base + (lang.literal(n, DType.I32) << low) for n in range(1 << _BITS)]
            held = [self._get(slot) for slot in slots]
            for level, top in levels:
                for bit in (1 << n for n in range(top, -1, -1)):
                    for n in (n for n in range(len(held)) if not n & bit):
                        a, b = held[n], held[n + bit]
                        rises = ((slots[n] if isinstance(level, int) else base) >> level & 1).eq(1)
                        swaps = b.beats(a) ^ rises
                        held[n], held[n + bit] = b.if_else(swaps, a), a.if_else(swaps, b)
            due.append((lang.thread() + first < groups, slots, held))
        for exists, slots, held in due:
            with lang.when(exists):
                for slot, each in zip(slots, held, strict=True):
                    self.put(slot, each)
