"""Orders in which persistent blocks take tiles of unequal length, so that they end together.

Block `b` has the turns `b`, `b + blocks` and so on. Each order is a bijection for any count.
"""

from __future__ import annotations

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.schedule.emitter import Emitter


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
