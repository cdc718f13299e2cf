"""The least logit that top-k and then top-p keep, by a radix select in one block.

A pass weighs the logits in a range of keys into a histogram, and goes on with the bin in which the
weight from the top reaches its target. Weights are integers, so the order of the additions changes
nothing. A group whose greatest logit is below the range is not read, which for a small k is nearly
every one.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from fusewright import language as lang
from fusewright.ops.routines.logit_rows import GROUP, Row, key_of, logit_of

_BINS = 1 << 12
_UNIT = 2.0**40  # the likeliest token's weight, which leaves room to add up 2^23 of them
_WEIGHTLESS = math.log(2 * _UNIT)  # so many temperatures below it

_Function = Callable[[lang.Value], lang.Value]


def least_key(row: Row, temperature: lang.Value, p: lang.Value, k: lang.Value) -> lang.Value:
    """It is 0 if all are kept, as they are by a p of 1 and a k of 0."""
    bins, low = _Bins(row), lang.Variable(lang.literal(0, lang.uint32))
    peak, rate, one = logit_of(row.top), 1 / temperature, lang.literal(1, lang.uint64)

    def mass(x: lang.Value) -> lang.Value:
        return (lang.exp((x - peak) * rate) * _UNIT).to(lang.uint64)

    def share_of(total: lang.Value) -> lang.Value:
        wanted = lang.ceil(total.to(lang.float64) * p.to(lang.float64)).to(lang.uint64)
        return lang.maximum(lang.minimum(wanted, total), one)

    with lang.when((k > 0) & (k < row.count * GROUP)):
        # So many groups' greatest are as many logits, which bounds the kth.
        with lang.when(k <= row.count):
            bottom = ~row.greatest(lambda _, x: (~key_of(x)).to(lang.uint64)).to(lang.uint32)
            histogram = _Histogram(bins, bottom, row.top)
            row.for_peaks(lambda _, x: histogram.add(x, lambda _: one))
            low.set(histogram.narrow(lambda _: k.to(lang.uint64))[0])
        _select(bins, low, lambda _: one, lambda _: k.to(lang.uint64))
    with lang.when(p < 1):
        low.set(lang.maximum(low.get(), key_of(peak - _WEIGHTLESS * temperature)))
        _select(bins, low, mass, share_of)
    return low.get()


def _select(bins: _Bins, low: lang.Variable, weigh: _Function, target_for: _Function) -> None:
    """Raises `low` to the greatest key that weighs the target together with all above it."""
    high, left = lang.Variable(bins.row.top), lang.Variable(lang.literal(0, lang.uint64))
    with lang.repeat(going := lang.Variable(low.get() < high.get())):
        histogram, rest = _Histogram(bins, low.get(), high.get()), left.get()
        bins.row.for_logits(
            lambda _, peak: key_of(peak) >= histogram.low,
            lambda _, __, x: histogram.add(x, weigh),
        )
        found = histogram.narrow(lambda total: lang.select(rest > 0, rest, target_for(total)))
        for variable, value in zip((low, high, left), found, strict=True):
            variable.set(value)
        going.set(low.get() < high.get())


def _up_to(value: lang.Value) -> lang.Value:
    """The sum over the lanes of a warp, up to and with this one."""
    for step in range((lang.chip().lanes - 1).bit_length()):
        value += lang.select(lang.lane() >= 1 << step, lang.shuffle_up(value, 1 << step), 0)
    return value


class _Bins:
    """A bin is two words, since not every GPU adds 64 bits to shared memory in one instruction."""

    def __init__(self, row: Row) -> None:
        self.lows, self.highs = (lang.shared_tensor(lang.uint32, _BINS) for _ in range(2))
        self.row, self.found = row, lang.shared_tensor(lang.uint64, 2)


class _Histogram:
    """The weights of the keys from `high` down to `low`. Bin 0 has the highest."""

    def __init__(self, bins: _Bins, low: lang.Value, high: lang.Value) -> None:
        self.bins, self.low, self.high = bins, low, high
        self.shift = lang.literal(0, lang.uint32)
        for bits in (16, 8, 4, 2, 1):  # the least shift that leaves each key a bin
            wider = self.shift + (bits - 1)
            self.shift = lang.select((high - low) >> wider >= _BINS, wider + 1, self.shift)
        with lang.loop(lang.thread(), _BINS, lang.threads_per_block()) as place:
            bins.lows[place], bins.highs[place] = 0, 0
        lang.barrier()

    def add(self, x: lang.Value, weigh: _Function) -> None:
        key = key_of(x)
        with lang.when((key >= self.low) & (key <= self.high)):
            place, weight = ((self.high - key) >> self.shift).to(lang.int32), weigh(x)
            low = weight.to(lang.uint32)
            carry = lang.atomic_add(self.bins.lows, place, low) + low < low
            high = (weight >> 32).to(lang.uint32) + carry.to(lang.uint32)
            with lang.when(high > 0):
                lang.atomic_add(self.bins.highs, place, high)

    def narrow(self, target_for: _Function) -> list[lang.Value]:
        """The bin that reaches a target, as its keys' ends and what is left of the target in it.

        The target is given the whole weight. If it is more than that, both ends are `low`.
        """
        lang.barrier()
        warps, found, lanes = self.bins.row.warps, self.bins.found, lang.chip().lanes
        first = lang.thread() * (share := _BINS // lang.threads_per_block())
        own = lang.Variable(lang.literal(0, lang.uint64))
        with lang.loop(first, first + share) as place:
            own.set(own.get() + self._weight(place))
        through = _up_to(own.get())
        with lang.when(lang.lane().eq(lanes - 1)):
            warps[lang.warp()] = through
        lang.barrier()
        count = warps.size
        sums = _up_to(lang.select(lang.lane() < count, warps[lang.lane() % count], 0))
        through += lang.lane_read(sums, lang.warp()) - warps[lang.warp()]
        total = lang.lane_read(sums, lanes - 1)
        target, above = target_for(total), lang.Variable(through - own.get())
        is_here = (above.get() < target) & (target <= through)
        with lang.when(is_here), lang.loop(first, first + share) as place:
            after = above.get() + self._weight(place)
            with lang.when((above.get() < target) & (target <= after)):
                found[0], found[1] = place.to(lang.uint64), target - above.get()
            above.set(after)
        with lang.when(lang.thread().eq(0) & (target > total)):
            found[0], found[1] = 0, 0
        lang.barrier()
        high = self.high - (found[0].to(lang.uint32) << self.shift)
        width = (lang.literal(1, lang.uint32) << self.shift) - 1
        ends = high - lang.minimum(width, high - self.low), high
        return [*(lang.select(target > total, self.low, end) for end in ends), found[1]]

    def _weight(self, place: lang.Value) -> lang.Value:
        high, low = (each[place].to(lang.uint64) for each in (self.bins.highs, self.bins.lows))
        weight: lang.Value = high << 32 | low
        return weight
