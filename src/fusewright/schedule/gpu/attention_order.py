"""The order of a persistent attention's work: of tiles among blocks, and of a block's warpgroups.

Block `b` has the turns `b`, `b + blocks` and so on. Tiles of unequal length are dealt to turns so
that all blocks end together, by a bijection for any count.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.attention_feeds import GROUP


def snaked(emitter: Emitter, turn: Index, count: int, blocks: int) -> Index:
    """For tiles that get shorter and shorter: every other round goes backwards, not the last."""
    number, end = (emitter.index(Index.of(each)).to(DType.I32) for each in (turn, count))
    rounds = number // blocks
    is_back = (((end - 1) // blocks - rounds) % 2).eq(1)
    own = lang.select(is_back, (2 * rounds + 1) * blocks - 1 - number, number)
    return emitter.bind("tile", own, count)


def paired(emitter: Emitter, turn: Index, count: int, blocks: int) -> Index:
    """For tiles that are long and short by turns: two rounds give each block two neighbours."""
    number, end = (emitter.index(Index.of(each)).to(DType.I32) for each in (turn, count))
    within = number % (2 * blocks)
    left = lang.minimum(end - (number - within), 2 * blocks)
    pairs = (left + 1) // 2
    # In the last two rounds, blocks with no pair take the short tiles that no second turn reaches.
    spare = within - pairs + lang.maximum(left - blocks, 0)
    second = lang.select(within < blocks, spare, within - blocks)
    own = number - within + lang.select(within < pairs, 2 * within, 2 * second + 1)
    return emitter.bind("tile", own, count)


class Rota:
    """So many warpgroups start their products in turn, each during the others' softmax."""

    def __init__(self, emitter: Emitter, groups: int) -> None:
        self._emitter, self._groups = emitter, groups
        self._group = emitter.thread // (GROUP * emitter.chip.lanes)
        self._barriers = lang.NamedBarriers(groups, warps=2 * GROUP) if groups else None

    @contextmanager
    def all(self) -> Iterator[None]:
        """The last group gives the first its first turn, and the first takes the one left over."""
        if self._barriers:
            with lang.when(self._emitter.index(self._group).eq(self._groups - 1)):
                self._barriers.arrive(0)
        yield
        if self._barriers:
            with lang.when(self._emitter.index(self._group).eq(0)):
                self._barriers.wait(0)

    @contextmanager
    def own(self) -> Iterator[None]:
        if self._barriers:
            self._barriers.wait(self._emitter.index(self._group))
        yield
        if self._barriers:
            self._barriers.arrive(self._emitter.index((self._group + 1) % self._groups))
