"""Split-K's reduction: blocks that share a tile of results meet in global memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.fusion.buffer import Role
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.frame import Own

_WIDTH, _MOST_IN_FLIGHT = 4, 160  # values


@contextmanager
def gathered(
    emitter: Emitter, part: lang.Value, block: Index, blocks: int, splits: int
) -> Iterator[Iterator[lang.Value]]:
    """Each warp stores its part, and the last of a tile's to do so runs the `with` block.

    That gets a run-time loop over every split's part, always in the same order.
    """
    lanes = emitter.chip.lanes
    warp, lane = emitter.thread // lanes, emitter.thread % lanes
    warps = lang.threads_per_block() // lanes
    tiles, count = blocks // splits, -(-part.width // _WIDTH) * _WIDTH
    size = tiles * splits * warps * lanes * count
    partials = emitter.frame.array(Own(Role.TEMPORARY, "partials", part.dtype, size))
    counters = emitter.frame.array(Own(Role.COUNTER, "arrived", DType.U32, tiles * warps))
    mine = block // splits * warps + warp

    def starts(split: Index) -> dict[int, Index]:
        first = (mine * splits + split) * lanes * count + lane * _WIDTH
        return {n: first + n * lanes for n in range(0, count, _WIDTH)}

    def parts() -> Iterator[lang.Value]:
        split = emitter.axis("split", splits)
        load = partial(emitter.load, partials, cache=lang.Cache.COHERENT)
        with emitter.loop(split, unroll=max(1, min(splits, _MOST_IN_FLIGHT // count))):
            pieces = starts(split.index).items()
            yield lang.join([load(start, min(_WIDTH, part.width - n)) for n, start in pieces])

    for n, start in starts(block % splits).items():
        partials.store(emitter.index(start), part[n : n + _WIDTH], alignment=_WIDTH)
    lang.barrier(warp_only=True)
    is_last = lang.Variable(lang.literal(0, DType.I32))
    with emitter.when(emitter.below(lane, 1)):
        is_last.set(counters.arrive(emitter.index(mine), splits).to(DType.I32))
    lang.barrier(warp_only=True)
    with emitter.when(lang.lane_read(is_last.get(), 0).eq(1)):
        yield parts()
