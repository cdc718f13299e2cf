"""The sizes that a generator's plans are compiled for, and the rule for their defaults."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from fusewright.target.chip import Chip, Family

USUAL_TOKENS = 2048  # of a sequence, for the cache's default size
# In the place of a window, for layers that have one state for a sequence, and nothing for a token.
RECURRENT = 0
_STATES = 3  # for each usual sequence: its own, and snapshots of its prompt and of its reply


class Tuning(NamedTuple):
    page: int  # tokens
    sequences: int
    prompts: tuple[int, ...]  # the blocks that a prompt step may have
    overhead: int  # of a prompt step, in blocks that take as long as reading the weights does


_CPU, _GPU = Tuning(16, 16, (1, 4, 16), 2), Tuning(64, 64, (1, 4, 16, 32), 4)


def tuning_for(chip: Chip) -> Tuning:
    return _CPU if chip.family is Family.CPU else _GPU


class PoolSize(NamedTuple):
    """The pages of all layers that have one window.

    A page of the `RECURRENT` pool is a slot for one state, of `token_bytes`. A table names the slot
    in which each stretch of the text leaves the state, which is mostly the same as before.
    """

    window: int | None
    pages: int  # with the spare ones
    held: int  # the most that a sequence needs at once
    token_bytes: int


@dataclass(frozen=True)
class Sizes:
    page: int
    context: int  # the most tokens of one sequence
    sequences: int
    prompts: tuple[int, ...]
    overhead: int
    pools: tuple[PoolSize, ...] = ()  # a recurrent one comes last

    @property
    def table(self) -> int:
        """The entries in a sequence's page table."""
        return -(-self.context // self.page)

    @cached_property
    def batches(self) -> tuple[int, ...]:
        """The rows that a decode step may have."""
        powers = (1 << n for n in range((self.sequences - 1).bit_length()))
        return *powers, self.sequences

    @cached_property
    def cuts(self) -> list[tuple[int, ...]]:
        """For each number of blocks, the prompt steps that read them soonest."""
        cuts: list[tuple[int, ...]] = [()]
        for count in range(1, self.prompts[-1] + 1):
            ways = ((size, *cuts[max(count - size, 0)]) for size in reversed(self.prompts))
            cuts.append(min(ways, key=lambda way: sum(way) + self.overhead * len(way)))
        return cuts

    @cached_property
    def spare(self) -> int:
        """The first pages of each pool, where each row of padding has a slot to write to."""
        padding = max(sum(cut) - count for count, cut in enumerate(self.cuts))
        return max(padding, -(-self.sequences // self.page))

    def slots(self, pool: PoolSize) -> int:
        """For tokens, or for states. Padding writes no state, so their spare ones do not exist."""
        return pool.pages - self.spare if pool.window == RECURRENT else pool.pages * self.page

    @property
    def cache_bytes(self) -> int:
        return sum(self.slots(pool) * pool.token_bytes for pool in self.pools)

    def passed(self, position: int) -> list[int]:
        """For each pool, the pages that no token from this position on attends to."""
        # A state is read where the token before has left it.
        windows = (2 if pool.window == RECURRENT else pool.window for pool in self.pools)
        return [max(position - each + 1, 0) // self.page if each else 0 for each in windows]


def unpaged(tuning: Tuning, context: int, limit: int) -> Sizes:
    """For a cache of one piece and of at most `limit` rows, with no room for padding past it."""
    page = math.gcd(tuning.page, limit)
    return Sizes(page, context, 1, tuple(n for n in tuning.prompts if n * page < context + page), 0)


def holding(
    tuning: Tuning, token_bytes: Mapping[int | None, int], context: int, tokens: int
) -> Sizes:
    """A cache for so many tokens in all. `token_bytes` is for the layers of each window."""
    page, pages = tuning.page, -(-tokens // tuning.page)
    prompts = tuple(size for size in tuning.prompts if size <= pages)
    sizes = Sizes(page, min(context, pages * page), tuning.sequences, prompts, tuning.overhead)
    pools = []
    for window, size in token_bytes.items():
        if window == RECURRENT:
            continue
        held = min(-(-(window - 1) // page) + 1, sizes.table) if window else sizes.table
        # Twice what a full batch and a prompt step hold, so that as much again stays for reuse.
        count = min(pages, 2 * (held * sizes.sequences + prompts[-1])) if window else pages
        pools.append(PoolSize(window, sizes.spare + count, held, size))
    if RECURRENT in token_bytes:
        count = _STATES * min(-(-tokens // _usual(tuning, context)), sizes.sequences)
        pools.append(PoolSize(RECURRENT, sizes.spare + count, 1, token_bytes[RECURRENT]))
    return replace(sizes, pools=tuple(pools))


def _usual(tuning: Tuning, context: int) -> int:
    return -(-min(context, USUAL_TOKENS) // tuning.page) * tuning.page


def within(
    tuning: Tuning,
    token_bytes: Mapping[int | None, int],
    context: int,
    cache_bytes: int,
    least: int = 1,
) -> Sizes:
    """The largest cache of at most so many bytes, or else the smallest for `least` tokens."""

    def of(pages: int) -> Sizes:
        return holding(tuning, token_bytes, context, pages * tuning.page)

    counts = range(1, min(cache_bytes, (1 << 30) // tuning.page) + 1)  # a slot is an int32
    pages = bisect_right(counts, cache_bytes, key=lambda n: of(n).cache_bytes)
    return _with_fewer_states(of(max(pages, -(-least // tuning.page))), cache_bytes)


def by_default(
    tuning: Tuning, token_bytes: Mapping[int | None, int], context: int, least: int, room: int
) -> Sizes:
    """Halved until it fits, down to `least` tokens: plans are kept on disk for each size."""
    tokens = max(context, tuning.sequences * _usual(tuning, context))
    while (sizes := holding(tuning, token_bytes, context, tokens)).cache_bytes > room:
        if tokens <= least:
            return _with_fewer_states(sizes, room)
        tokens = max(1 << ((tokens - 1).bit_length() - 1), least)
    return sizes


def _with_fewer_states(sizes: Sizes, room: int) -> Sizes:
    """For a cache that must keep its pages. Fewer sequences can then run at once."""
    *others, last = sizes.pools
    while last.window == RECURRENT and sizes.cache_bytes > room and sizes.slots(last) > _STATES:
        last = last._replace(pages=sizes.spare + max(sizes.slots(last) // 2, _STATES))
        sizes = replace(sizes, pools=(*others, last))
    return sizes
