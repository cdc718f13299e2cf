"""Draws a token from each row of logits, by the row's own options, with a block for each row.

Each logit gets an exponential clock, and with the clock's logarithm taken off, the greatest is
distributed as the softmax. A group's earliest clock is drawn first, and as such clocks have no
memory, the others are fresh ones added to it. That bounds the group's scores, so few are read.

Top-p needs no threshold. If the winner has too much mass above it, so has every lesser logit, and
the race is run again among the greater ones, with the same clocks. That takes 1 - log(p) races.
"""

from __future__ import annotations

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.ops.routines.launch import launch
from fusewright.ops.routines.logit_rows import (
    GROUP,
    Row,
    block_for_each_row,
    entry_of,
    grouped,
    key_of,
    logit_of,
    token_of,
)
from fusewright.ops.routines.thresholds import is_past_nucleus, kth_key

_BELOW_ONE = 1 - 2.0**-24
_SMALL = 2.0**-6  # three terms of the logarithm's series are enough below it


def draw(logits: b.Proxy, options: b.Proxy | None = None) -> b.Proxy:
    """The int32 [rows] tokens for float32 [rows, vocabulary] logits.

    A row of the int32 `options` has the bits of a temperature, of a p, and of how far below the
    greatest a logit may be; then a k, the two halves of a seed, and a counter. A temperature of 0,
    or no options, takes the first of the greatest logits.
    """
    rows, vocabulary = logits.shape
    arguments = [*grouped(logits), *([] if options is None else [options])]
    kernel = likeliest_tokens if options is None else draw_tokens
    (tokens,) = launch(kernel, block_for_each_row, arguments, [(DType.I32, (rows,))])
    # Logits that are not numbers may leave no winner, or one in the padding.
    return b.minimum(tokens.bitcast(DType.U32), vocabulary - 1).bitcast(DType.I32)


def _mix(x: lang.Value) -> lang.Value:
    """MurmurHash3's finaliser: a bijection in which each bit of `x` flips half of the result."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


class _Clocks:
    """They follow from the seed, the counter and the token alone."""

    def __init__(self, high: lang.Value, low: lang.Value, counter: lang.Value) -> None:
        self._outer = _mix(_mix(_mix(high) ^ low) + counter)
        self._inner = _mix(_mix(~self._outer) + high)

    def earliest(self, group: lang.Value) -> lang.Value:
        return self._exponential(-1 - 2 * group) * (1 / GROUP)

    def column_of_earliest(self, group: lang.Value) -> lang.Value:
        return (self._bits(-2 - 2 * group) % GROUP).to(lang.int32)

    def at(self, group: lang.Value, column: lang.Value) -> lang.Value:
        is_earliest = column.eq(self.column_of_earliest(group))
        later = lang.select(is_earliest, 0.0, self._exponential(group * GROUP + column))
        return self.earliest(group) + later

    def _bits(self, place: lang.Value) -> lang.Value:
        return _mix(_mix(place.view(lang.uint32) + self._outer) ^ self._inner)

    def _exponential(self, place: lang.Value) -> lang.Value:
        """Of mean 1, and finest near 0, where it decides a rare token's chance."""
        u = lang.minimum((self._bits(place).to(lang.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
        return lang.select(u < _SMALL, u * (1 + u * (0.5 + u * (1 / 3))), -lang.log(1 - u))


def _entry(score: lang.Value, group: lang.Value, column: lang.Value) -> lang.Value:
    return entry_of(score, group * GROUP + column)


def _likeliest(row: Row, best: lang.Variable) -> None:
    row.for_logits(
        lambda _, peak: key_of(peak) >= row.top,
        lambda group, column, x: best.set(lang.maximum(best.get(), _entry(x, group, column))),
    )


def _luckiest(
    row: Row, best: lang.Variable, clocks: _Clocks, temperature: lang.Value, least: lang.Value
) -> None:
    peak, rate = logit_of(row.top), 1 / temperature

    def entry(
        group: lang.Value, column: lang.Value, x: lang.Value, clock: lang.Value
    ) -> lang.Value:
        score = (x - peak) * rate - lang.log(clock)
        return lang.select(key_of(x) >= least, _entry(score, group, column), 0)

    def earliest(group: lang.Value, _: lang.Value) -> lang.Value:
        column = clocks.column_of_earliest(group)
        return entry(group, column, row.logit(group, column), clocks.earliest(group))

    def may_win(group: lang.Value, x: lang.Value) -> lang.Value:
        return entry(group, lang.literal(0, lang.int32), x, clocks.earliest(group)) > to_beat

    def enter(group: lang.Value, column: lang.Value, x: lang.Value) -> None:
        best.set(lang.maximum(best.get(), entry(group, column, x, clocks.at(group, column))))

    best.set(to_beat := row.greatest(earliest))
    row.for_logits(may_win, enter)


def _winner(row: Row, best: lang.Variable) -> lang.Value:
    return token_of(row.across_threads(best.get()))


def _store(row: Row, best: lang.Variable, tokens: lang.Tensor) -> None:
    winner = _winner(row, best)
    with lang.when(lang.thread().eq(0)):
        tokens[lang.block()] = winner.view(lang.int32)


def draw_tokens(
    groups: lang.Tensor, peaks: lang.Tensor, options: lang.Tensor, tokens: lang.Tensor
) -> None:
    lang.manual_barriers()
    block, best = lang.block(), lang.Variable(lang.literal(0, lang.uint64))
    temperature, p, gap = (options[block, n].view(lang.float32) for n in (0, 1, 2))
    row = Row(groups, peaks)
    if temperature > 0:
        clocks = _Clocks(*(options[block, n].view(lang.uint32) for n in (4, 5, 6)))
        kth = kth_key(row, options[block, 3])
        least = lang.Variable(lang.maximum(kth, key_of(logit_of(row.top) - gap)))
        with lang.repeat(going := lang.Variable(lang.literal(True, lang.bool_))):
            _luckiest(row, best, clocks, temperature, least.get())
            going.set(p < 1)
            with lang.when(p < 1):
                token = lang.minimum(_winner(row, best), row.count * GROUP - 1).view(lang.int32)
                key = key_of(row.logit(token // GROUP, token % GROUP))
                going.set(is_past_nucleus(row, key, temperature, p, kth))
                least.set(key + 1)
    else:
        _likeliest(row, best)
    _store(row, best, tokens)


def likeliest_tokens(groups: lang.Tensor, peaks: lang.Tensor, tokens: lang.Tensor) -> None:
    lang.manual_barriers()
    row, best = Row(groups, peaks), lang.Variable(lang.literal(0, lang.uint64))
    _likeliest(row, best)
    _store(row, best, tokens)
