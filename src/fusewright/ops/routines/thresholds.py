"""The least logit that top-k and then top-p keep, by a radix select with a block for each row.

Logits are ranked by integer keys. A pass weighs those in a range of keys into a histogram, and
goes on with the bin in which the weight from the top reaches its target. Weights are integers, so
the order of the additions changes nothing. A group whose greatest logit is below the range is not
read, which for a small k is nearly every one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.nodes import Shape
from fusewright.ops.routines.launch import launch
from fusewright.target.chip import Chip

GROUP = 128  # logits

_DIGIT_BITS = 12
_BINS = 1 << _DIGIT_BITS
_SIGN = 1 << 31
_UNIT = 2.0**40  # the likeliest token's weight, which leaves room to add up 2^23 of them
_MOST_THREADS = 1024


def thresholds(groups: b.Proxy, options: b.Proxy) -> list[b.Proxy]:
    """Each row's greatest logit and its threshold, which is NaN if all are kept.

    `groups` is float32 [rows, groups, GROUP]. Each row of the int32 `options` starts with the bits
    of its temperature and of its p, and its k. A temperature or a k of 0 filters nothing.
    """
    arguments = [groups, b.reduce(Op.MAX, groups, -1), options]
    return launch(
        find_thresholds, _block_for_each_row, arguments, [(DType.F32, groups.shape[:1])] * 2
    )


def _block_for_each_row(chip: Chip, shape: Shape) -> tuple[int, int]:
    warps = 1 << (shape[1] - 1).bit_length()
    return shape[0], min(warps * chip.lanes, _MOST_THREADS) if chip.lanes > 1 else 1


def _key(x: lang.Value) -> lang.Value:
    """Unsigned integers that compare as the floats do."""
    bits = x.view(lang.uint32)
    return lang.select(x < 0, ~bits, bits | _SIGN)


def _logit(key: lang.Value) -> lang.Value:
    return lang.select(key < _SIGN, ~key, key ^ _SIGN).view(lang.float32)


def _up_to(value: lang.Value) -> lang.Value:
    """The sum over the lanes of a warp, up to and with this one."""
    for step in range((lang.chip().lanes - 1).bit_length()):
        value += lang.select(lang.lane() >= 1 << step, lang.shuffle_up(value, 1 << step), 0)
    return value


class _Memory:
    """A bin is two words, since not every GPU adds 64 bits to shared memory in one instruction."""

    def __init__(self) -> None:
        self.lows, self.highs = (lang.shared_tensor(lang.uint32, _BINS) for _ in range(2))
        self.warps = lang.shared_tensor(lang.uint64, lang.threads_per_block() // lang.chip().lanes)
        self.found = lang.shared_tensor(lang.uint64, 2)

    def greatest(self, key: lang.Value) -> lang.Value:
        """Over the block. `block_reduce` would count on derived barriers."""
        lanes, warps = lang.chip().lanes, self.warps
        key = lang.lane_reduce(Op.MAX, key, lanes)
        with lang.when(lang.lane().eq(0)):
            warps[lang.warp()] = key.to(lang.uint64)
        lang.barrier()
        key = lang.lane_reduce(Op.MAX, warps[lang.lane() % warps.size].to(lang.uint32), lanes)
        lang.barrier()
        return key


class _Histogram:
    """The weights of the keys from `high` down to `low`. Bin 0 has the highest."""

    def __init__(self, memory: _Memory, low: lang.Value, high: lang.Value) -> None:
        self.memory, self.low, self.high = memory, low, high
        self.shift = lang.literal(0, lang.uint32)
        for bits in (16, 8, 4, 2, 1):  # the least shift that leaves each key a bin
            wider = self.shift + (bits - 1)
            self.shift = lang.select((high - low) >> wider >= _BINS, wider + 1, self.shift)
        with lang.loop(lang.thread(), _BINS, lang.threads_per_block()) as place:
            memory.lows[place], memory.highs[place] = 0, 0
        lang.barrier()

    def add(self, key: lang.Value, weigh: Callable[[], lang.Value]) -> None:
        with lang.when((key >= self.low) & (key <= self.high)):
            place, weight = ((self.high - key) >> self.shift).to(lang.int32), weigh()
            low = weight.to(lang.uint32)
            carry = lang.atomic_add(self.memory.lows, place, low) + low < low
            high = (weight >> 32).to(lang.uint32) + carry.to(lang.uint32)
            with lang.when(high > 0):
                lang.atomic_add(self.memory.highs, place, high)

    def narrow(self, target_for: Callable[[lang.Value], lang.Value]) -> list[lang.Value]:
        """The bin that reaches a target, as its keys' ends and what is left of the target in it.

        The target is given the whole weight. If it is more than that, both ends are `low`.
        """
        lang.barrier()
        warps, found, lanes = self.memory.warps, self.memory.found, lang.chip().lanes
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
        with lang.when((above.get() < target) & (target <= through)):
            with lang.loop(first, first + share) as place:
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
        high, low = (each[place].to(lang.uint64) for each in (self.memory.highs, self.memory.lows))
        weight: lang.Value = high << 32 | low
        return weight


def find_thresholds(
    groups: lang.Tensor,
    peaks: lang.Tensor,
    options: lang.Tensor,
    greatest: lang.Tensor,
    least: lang.Tensor,
) -> None:
    lang.manual_barriers()
    row, count, threads = lang.block(), peaks.shape[1], lang.threads_per_block()
    lanes, memory = lang.chip().lanes, _Memory()
    width, array = min(GROUP // lanes, 4), groups.array
    assert isinstance(array, lang.Array)
    temperature, p = (options[row, n].view(lang.float32) for n in range(2))
    k, one = options[row, 2].to(lang.uint64), lang.literal(1, lang.uint64)

    ends = lang.literal([0, 0], lang.uint32)  # the greatest key, and the complement of the least
    for group in range(lang.thread(), count, threads):
        key = _key(peaks[row, group])
        ends = lang.maximum(ends, lang.join([key, ~key]))
    top, bottom = (memory.greatest(each) for each in ends)
    peak, rate = _logit(top), 1 / temperature

    def mass(x: lang.Value) -> lang.Value:
        return (lang.exp((x - peak) * rate) * _UNIT).to(lang.uint64)

    def share_of(total: lang.Value) -> lang.Value:
        wanted = lang.ceil(total.to(lang.float64) * p.to(lang.float64)).to(lang.uint64)
        return lang.maximum(lang.minimum(wanted, total), one)

    def select(low: lang.Value, weigh: Any, target_for: Any) -> lang.Value:
        """The greatest key from `low` on that weighs the target together with all above it."""
        high, left = top, lang.literal(0, lang.uint64)
        while low < high:
            low, high, left = histogram_of(low, high, weigh).narrow(
                lambda total, left=left: lang.select(left > 0, left, target_for(total))
            )
        return low

    def histogram_of(low: lang.Value, high: lang.Value, weigh: Any) -> _Histogram:
        histogram = _Histogram(memory, low, high)
        for group in range(lang.warp(), count, threads // lanes):
            if _key(peaks[row, group]) >= low:
                for at in range(lang.lane() * width, GROUP, lanes * width):
                    for x in array.load((row * count + group) * GROUP + at, width, alignment=width):
                        histogram.add(_key(x), lambda x=x: weigh(x))
        return histogram

    low = lang.literal(0, lang.uint32)
    if temperature > 0 and k > 0 and k < count * GROUP:
        if k <= count:  # so many groups' greatest are as many logits, which bounds the kth
            histogram = _Histogram(memory, ~bottom, top)
            for group in range(lang.thread(), count, threads):
                histogram.add(_key(peaks[row, group]), lambda: one)
            low, _, _ = histogram.narrow(lambda _: k)
        low = select(low, lambda _: one, lambda _: k)
    if temperature > 0 and p < 1:
        low = select(low, mass, share_of)
    if lang.thread() == 0:
        greatest[row], least[row] = peak, _logit(low)
