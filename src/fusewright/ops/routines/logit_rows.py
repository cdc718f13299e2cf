"""One block's view of a row of logits, which come in groups that each have their greatest beside.

Logits are ranked by integer keys. Kernels that use this have manual barriers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from fusewright import language as lang
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.nodes import Shape
from fusewright.target.chip import Chip

GROUP = 128  # logits

_SIGN = 1 << 31
_MOST_THREADS = 1024
_WIDTH, _LOADS = 4, 4  # logits in a load, and loads that a thread has on their way


def grouped(logits: b.Proxy) -> tuple[b.Proxy, b.Proxy]:
    """The groups of float32 [rows, vocabulary] logits, and their peaks."""
    rows, vocabulary = logits.shape
    padded = b.pad(logits, 1, 0, -vocabulary % GROUP, fill=float("-inf"))
    groups = b.reshape(padded, (rows, -1, GROUP))
    return groups, b.reduce(Op.MAX, groups, -1)


def block_for_each_row(chip: Chip, shape: Shape) -> tuple[int, int]:
    warps = 1 << (shape[1] - 1).bit_length()
    return shape[0], min(warps * chip.lanes, _MOST_THREADS) if chip.lanes > 1 else 1


def key_of(x: lang.Value) -> lang.Value:
    """Unsigned integers that compare as the floats do."""
    bits = x.view(lang.uint32)
    return lang.select(x < 0, ~bits, bits | _SIGN)


def logit_of(key: lang.Value) -> lang.Value:
    return lang.select(key < _SIGN, ~key, key ^ _SIGN).view(lang.float32)


def entry_of(score: lang.Value, token: lang.Value) -> lang.Value:
    """The greatest of these has the greatest score, and then the first token."""
    place = (~token.view(lang.uint32)).to(lang.uint64)
    entry: lang.Value = key_of(score).to(lang.uint64) << 32 | place
    return entry


def token_of(entry: lang.Value) -> lang.Value:
    return ~entry.to(lang.uint32)


class Row:
    """`groups` is float32 [rows, count, GROUP], and `peaks` has the greatest of each."""

    def __init__(self, groups: lang.Tensor, peaks: lang.Tensor) -> None:
        self._groups, self._peaks, self.count = groups, peaks, peaks.shape[1]
        self.warps = lang.shared_tensor(lang.uint64, lang.threads_per_block() // lang.chip().lanes)
        self.top = self.greatest(lambda _, peak: key_of(peak).to(lang.uint64)).to(lang.uint32)

    def logit(self, group: lang.Value, column: lang.Value | int) -> lang.Value:
        found: lang.Value = self._groups[lang.block(), group, column]
        return found

    def for_peaks(self, visit: Callable[[lang.Value, lang.Value], object]) -> None:
        """One thread gets each group's number and its greatest logit."""
        with lang.loop(lang.thread(), self.count, lang.threads_per_block()) as group:
            visit(group, self._peaks[lang.block(), group])

    def for_logits(
        self,
        is_wanted: Callable[[lang.Value, lang.Value], lang.Value],
        visit: Callable[[lang.Value, lang.Value, lang.Value], object],
    ) -> None:
        """`visit` gets the group, the column and the logit, in the groups that are wanted.

        Each lane asks about one group, and its warp then reads those that it must.
        """
        lanes, warps, array = lang.chip().lanes, self.warps.size, self._groups.array
        assert isinstance(array, lang.Array)
        width, row = min(GROUP // lanes, 4), lang.block()
        with lang.loop(lang.warp(), self.count, lanes * warps) as first:
            own, pending = first + lang.lane() * warps, lang.Variable(self._none())
            with lang.when(own < self.count):
                pending.set(lang.select(is_wanted(own, self._peaks[row, own]), own, self._none()))
            chosen = lang.Variable(lang.lane_reduce(Op.MIN, pending.get(), lanes))
            with lang.repeat(going := lang.Variable(chosen.get() < self.count)):
                group = chosen.get()
                with lang.loop(lang.lane() * width, GROUP, lanes * width) as at:
                    place = (row * self.count + group) * GROUP + at
                    for n, x in enumerate(array.load(place, width, alignment=width)):
                        visit(group, at + n, x)
                pending.set(lang.select(own > group, pending.get(), self._none()))
                chosen.set(lang.lane_reduce(Op.MIN, pending.get(), lanes))
                going.set(chosen.get() < self.count)

    def greatest(self, of: Callable[[lang.Value, lang.Value], lang.Value]) -> lang.Value:
        """Of a uint64 that is made from each group's number and its greatest logit."""
        most = lang.Variable(lang.literal(0, lang.uint64))
        self.for_peaks(lambda group, peak: most.set(lang.maximum(most.get(), of(group, peak))))
        return self.across_threads(most.get())

    def sums(
        self, of: Callable[[lang.Value], lang.Value], keys: Sequence[lang.Value]
    ) -> list[lang.Value]:
        """For each key, in float64, the sum of a function of the logits from that key up."""
        array, threads, row = self._groups.array, lang.threads_per_block(), lang.block()
        assert isinstance(array, lang.Array)
        size, least = self.count * GROUP, functools.reduce(lang.minimum, keys)
        totals = [lang.Variable(lang.literal(0, lang.float64)) for _ in keys]
        with lang.loop(lang.thread() * _WIDTH, size, threads * _WIDTH * _LOADS) as first:
            places = [first + n * threads * _WIDTH for n in range(_LOADS)]
            starts = [lang.minimum(at, size - _WIDTH) for at in places]
            peaks = lang.join([self._peaks[row, at // GROUP] for at in starts])
            with lang.when(lang.fold(Op.MAX, key_of(peaks)) >= least):
                loaded = [array.load(row * size + at, _WIDTH, alignment=_WIDTH) for at in starts]
                pairs = zip(places, loaded, strict=True)
                logits = lang.join([lang.select(at < size, x, -math.inf) for at, x in pairs])
                terms, own = of(logits), key_of(logits)
                for total, key in zip(totals, keys, strict=True):
                    part = lang.fold(Op.ADD, lang.select(own >= key, terms, 0.0))
                    total.set(total.get() + part.to(lang.float64))
        return [self.across_threads(total.get(), Op.ADD) for total in totals]

    def across_threads(self, own: lang.Value, op: Op = Op.MAX) -> lang.Value:
        """Of 64-bit values, where 0 is neutral. `block_reduce` would count on derived barriers."""
        lanes, warps = lang.chip().lanes, self.warps
        own = lang.lane_reduce(op, own, lanes)
        with lang.when(lang.lane().eq(0)):
            warps[lang.warp()] = own.view(lang.uint64)
        lang.barrier()
        part = lang.select(lang.lane() < warps.size, warps[lang.lane() % warps.size], 0)
        whole = lang.lane_reduce(op, part.view(own.dtype), lanes)
        lang.barrier()
        return whole

    def _none(self) -> lang.Value:
        return lang.literal(self.count, lang.int32)
