"""The logarithms of a chosen token's probability and of the greatest, with a block for each row.

The k greatest logits lie in the k groups with the greatest peaks, so only those groups are read.
"""

from __future__ import annotations

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.ops.routines.launch import launch
from fusewright.ops.routines.logit_rows import (
    GROUP,
    Row,
    block_for_each_row,
    entry_of,
    grouped,
    logit_of,
    token_of,
)

MOST_LOGPROBS = 20
LEAST_LOGPROB = -9999.0  # as in OpenAI's protocol, since JSON has no infinity

_LEAST_FLOAT = -3.4e38


def logprobs(logits: b.Proxy, options: b.Proxy) -> b.Proxy:
    """Of float32 [rows, vocabulary] logits. A row of the int32 `options` has a token and a count.

    Gives int32 [rows, 1 + MOST_LOGPROBS, 2]. So many of a row's pairs are a token and its logprob's
    bits: the given token's, and then the likeliest in order. The rest are zeros.
    """
    groups, peaks = grouped(logits)
    shifted = groups - b.unsqueeze(b.maximum(peaks, _LEAST_FLOAT), -1)
    arguments = [groups, peaks, b.reduce(Op.ADD, b.exp(shifted), -1), options]
    result = DType.I32, (logits.shape[0], 1 + MOST_LOGPROBS, 2)
    return launch(top_logprobs, block_for_each_row, arguments, [result])[0]


def _below(entry: lang.Value, last: lang.Value) -> lang.Value:
    return lang.select(entry < last, entry, 0)


def _log_total(row: Row, masses: lang.Tensor) -> lang.Value:
    """Of the powers of the logits less the greatest."""
    top, total = logit_of(row.top), lang.Variable(lang.literal(0, lang.float64))

    def add(group: lang.Value, peak: lang.Value) -> None:
        mass = masses[lang.block(), group] * lang.exp(peak - top)
        total.set(total.get() + mass.to(lang.float64))

    row.for_peaks(add)
    return lang.log(row.across_threads(total.get(), Op.ADD).to(lang.float32))


def _likeliest_groups(row: Row, count: lang.Value) -> lang.Tensor:
    chosen = lang.shared_tensor(lang.int32, MOST_LOGPROBS)
    last = lang.Variable(~lang.literal(0, lang.uint64))
    with lang.loop(0, count) as n:
        last.set(row.greatest(lambda group, peak: _below(entry_of(peak, group), last.get())))
        with lang.when(lang.thread().eq(0)):
            chosen[n] = token_of(last.get()).view(lang.int32)
    lang.barrier()
    return chosen


def top_logprobs(
    groups: lang.Tensor,
    peaks: lang.Tensor,
    masses: lang.Tensor,
    options: lang.Tensor,
    out: lang.Tensor,
) -> None:
    lang.manual_barriers()
    block, thread, threads = lang.block(), lang.thread(), lang.threads_per_block()
    given, count, row = options[block, 0], options[block, 1], Row(groups, peaks)
    total = _log_total(row, masses)

    def report(place: lang.Value | int, token: lang.Value, logit: lang.Value) -> None:
        logprob = logit - logit_of(row.top) - total
        if thread == 0:
            out[block, place, 0] = token
            finite = lang.select(logprob > LEAST_LOGPROB, logprob, LEAST_LOGPROB)
            out[block, place, 1] = finite.view(lang.int32)

    for place in range(count + thread, 1 + MOST_LOGPROBS, threads):
        out[block, place, 0], out[block, place, 1] = 0, 0
    if count > 0:
        report(0, given, row.logit(given // GROUP, given % GROUP))
    wanted = lang.minimum(count - 1, row.count)
    chosen, entries = _likeliest_groups(row, wanted), MOST_LOGPROBS * GROUP
    candidates = lang.shared_tensor(lang.uint64, entries)  # each thread reads only its own
    for at in range(thread, wanted * GROUP, threads):
        group, column = chosen[at // GROUP], at % GROUP
        candidates[at] = entry_of(row.logit(group, column), group * GROUP + column)
    last = ~lang.literal(0, lang.uint64)
    for place in range(1, count):
        best = lang.literal(0, lang.uint64)
        for at in range(thread, wanted * GROUP, threads):
            best = lang.maximum(best, _below(candidates[at], last))
        last = row.across_threads(best)
        report(place, token_of(last).view(lang.int32), logit_of((last >> 32).to(lang.uint32)))
