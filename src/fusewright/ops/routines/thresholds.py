"""The logits that top-k and then top-p keep, as one block finds them.

Top-k is a radix select. A pass counts the logits in a range of keys into a histogram, and goes on
with the bin in which the count from the top reaches k. A group whose greatest logit is below the
range is not read, which for a small k is nearly every one.
"""

from __future__ import annotations

import math

from fusewright import language as lang
from fusewright.ops.routines.logit_rows import GROUP, Row, key_of, logit_of

_BINS = 1 << 12
_LEAST_FINITE = 1 << 23  # key: a mask may leave nearly all logits below it, and they need no count


def kth_key(row: Row, k: lang.Value) -> lang.Value:
    """It is 0 if all are kept, as they are by a k of 0."""
    bins, low = _Bins(row), lang.Variable(lang.literal(0, lang.uint32))
    with lang.when((k > 0) & (k < row.count * GROUP)):
        low.set(lang.literal(_LEAST_FINITE, lang.uint32))
        # So many groups' greatest are as many logits, which bounds the kth.
        with lang.when(k <= row.count):
            bottom = ~row.greatest(lambda _, x: (~key_of(x)).to(lang.uint64)).to(lang.uint32)
            histogram = _Histogram(bins, lang.maximum(bottom, low.get()), row.top)
            row.for_peaks(lambda _, x: histogram.add(x))
            low.set(histogram.narrow(k.view(lang.uint32))[0])
        high, left = lang.Variable(row.top), lang.Variable(k.view(lang.uint32))
        with lang.repeat(going := lang.Variable(low.get() < high.get())):
            histogram = _Histogram(bins, low.get(), high.get())
            row.for_logits(
                lambda _, peak: key_of(peak) >= histogram.low, lambda _, __, x: histogram.add(x)
            )
            found = histogram.narrow(left.get())
            for variable, value in zip((low, high, left), found, strict=True):
                variable.set(value)
            going.set(low.get() < high.get())
    return low.get()


def is_past_nucleus(
    row: Row, key: lang.Value, temperature: lang.Value, p: lang.Value, least: lang.Value
) -> lang.Value:
    """Whether the logits above a key hold a share p of the mass from the `least` key up."""
    peak, rate = logit_of(row.top), math.log2(math.e) / temperature
    above, total = row.sums(lambda x: lang.exp2((x - peak) * rate), [key + 1, least])
    return (above >= total * p.to(lang.float64)) & (above > 0) & (key < row.top)


def _up_to(value: lang.Value) -> lang.Value:
    """The sum over the lanes of a warp, up to and with this one."""
    for step in range((lang.chip().lanes - 1).bit_length()):
        value += lang.select(lang.lane() >= 1 << step, lang.shuffle_up(value, 1 << step), 0)
    return value


class _Bins:
    def __init__(self, row: Row) -> None:
        self.counts, self.found = (lang.shared_tensor(lang.uint32, n) for n in (_BINS, 2))
        self.warps = lang.shared_tensor(lang.uint32, row.warps.size)


class _Histogram:
    """The counts of the keys from `high` down to `low`. Bin 0 has the highest."""

    def __init__(self, bins: _Bins, low: lang.Value, high: lang.Value) -> None:
        self.bins, self.low, self.high = bins, low, high
        self.shift = lang.literal(0, lang.uint32)
        for bits in (16, 8, 4, 2, 1):  # the least shift that leaves each key a bin
            wider = self.shift + (bits - 1)
            self.shift = lang.select((high - low) >> wider >= _BINS, wider + 1, self.shift)
        with lang.loop(lang.thread(), _BINS, lang.threads_per_block()) as place:
            bins.counts[place] = 0
        lang.barrier()

    def add(self, x: lang.Value) -> None:
        key = key_of(x)
        with lang.when((key >= self.low) & (key <= self.high)):
            lang.atomic_add(self.bins.counts, ((self.high - key) >> self.shift).to(lang.int32), 1)

    def narrow(self, target: lang.Value) -> list[lang.Value]:
        """The bin that reaches a count, as its keys' ends and what is left of the count in it.

        If there are fewer keys than that, both ends are `low`.
        """
        lang.barrier()
        counts, warps, found = self.bins.counts, self.bins.warps, self.bins.found
        lanes, share = lang.chip().lanes, _BINS // lang.threads_per_block()
        first, own = lang.thread() * share, lang.Variable(lang.literal(0, lang.uint32))
        with lang.loop(first, first + share) as place:
            own.set(own.get() + counts[place])
        through = _up_to(own.get())
        with lang.when(lang.lane().eq(lanes - 1)):
            warps[lang.warp()] = through
        lang.barrier()
        count = warps.size
        sums = _up_to(lang.select(lang.lane() < count, warps[lang.lane() % count], 0))
        through += lang.lane_read(sums, lang.warp()) - warps[lang.warp()]
        total = lang.lane_read(sums, lanes - 1)
        above = lang.Variable(through - own.get())
        is_here = (above.get() < target) & (target <= through)
        with lang.when(is_here), lang.loop(first, first + share) as place:
            after = above.get() + counts[place]
            with lang.when((above.get() < target) & (target <= after)):
                found[0], found[1] = place.to(lang.uint32), target - above.get()
            above.set(after)
        with lang.when(lang.thread().eq(0) & (target > total)):
            found[0], found[1] = 0, 0
        lang.barrier()
        high = self.high - (found[0] << self.shift)
        width = (lang.literal(1, lang.uint32) << self.shift) - 1
        ends = high - lang.minimum(width, high - self.low), high
        return [*(lang.select(target > total, self.low, end) for end in ends), found[1]]
