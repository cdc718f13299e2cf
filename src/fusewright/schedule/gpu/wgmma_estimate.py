"""The time of a matmul by wgmma, in the clocks of one SM, as fitted to an H100."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple


class Fit(NamedTuple):
    tensor: float = 1  # clocks for each that the tensor cores take at their peak
    shared: float = 1.37  # the same, of wgmma's reads from shared memory
    cache: float = 66.6  # bytes in a clock from L2, for each SM when all are busy
    port: float = 90.3  # and for one alone
    copy: float = 0.193  # a thread's copy
    short_row: float = 2.2  # of either operand of a convolution, which TMA is slower at than L2
    promotion: float = 0.0419  # a partial sum's addition, which other warpgroups' products hide
    computed: float = 0.0357  # an operand's element that threads work out
    turn: float = 120  # a step's waits
    barrier: float = 54.4  # more, without producers
    alone: float = 0.208  # of a warpgroup's products, which nothing else in it overlaps
    latency: float = 1000  # from asking for a tile to its arrival
    element: float = 0.0636  # a result's way through shared memory
    operation: float = 0.00515  # one of the epilogue's, for a result
    stored: float = 0.0434  # a byte that the epilogue moves, when all SMs do
    patch: float = 180  # a warp's waits for each 32 columns
    residual: float = 100  # more, if it loads a tile
    neighbours: float = 0.154  # the share of an epilogue that another block's products hide
    overlapped: float = 0.4  # and that the block's own next tile does
    restart: float = 1300  # between blocks that are not persistent
    next_tile: float = 600
    memory: float = 13.2  # bytes in a clock, for each SM
    launch: float = 2300
    roles: float = 800
    meeting: float = 2400  # of split-K's blocks
    partial: float = 0.14  # a partial sum's trip through L2


FIT = Fit()
# For products of bytes whose results are stored from registers. Their tensors mostly stay in L2.
INTERLEAVED_FIT = Fit(
    tensor=1.05,
    shared=1.44,
    turn=150,
    barrier=187,
    alone=0.072,
    element=0.0162,
    operation=0.00232,
    stored=0.0618,
    patch=38.4,
    residual=289,
    restart=1120,
    next_tile=286,
    memory=24.2,
    launch=1490,
    roles=205,
    meeting=4480,
)
BYTE_FIT = INTERLEAVED_FIT._replace(element=FIT.element, patch=FIT.patch)  # and for the others


@dataclass(frozen=True)
class WgmmaEstimate:
    processors: int
    resident_blocks: int
    stages: int
    work: float  # of a step, when the SM has other blocks to turn to
    alone: float  # and when it has none
    moved: int  # bytes, in a step
    epilogue: float  # its instructions
    waits: float  # and what it takes one warp at the least
    stored: float  # its loads and stores, when all SMs make them
    between: float  # one tile and the next
    overlaps: bool
    traffic: float  # each block's share of the time of the chip's memory
    once: float

    def on(self, processors: int) -> WgmmaEstimate:
        """With only so many SMs, and their share of the memory's speed."""
        traffic = self.traffic * self.processors / processors
        return replace(self, processors=processors, traffic=traffic)

    def clocks(self, blocks: int, steps: int) -> float:
        rounds = max(-(-blocks // self.processors), 1)
        together, busy = min(rounds, self.resident_blocks), blocks / rounds / self.processors
        transfer = self.moved * _longest(1 / FIT.port, busy / FIT.cache)
        latency = FIT.latency / max(self.stages - 1, 1) if self.stages < steps else 0
        step = _longest(self.work, transfer, self.alone / together, latency / together)
        products = steps * step
        epilogue = _longest(self.epilogue + self.stored * busy, self.waits / together)
        share = FIT.overlapped if self.overlaps else FIT.neighbours * (together > 1)
        hidden = share * min(products, epilogue)
        total = rounds * (products + epilogue + self.between / together) - (rounds - 1) * hidden
        return _longest(total, blocks * self.traffic) + self.once


def _longest(*times: float) -> float:
    """Of those that overlap, which they do less well the closer they are."""
    return float(sum(each**4 for each in times) ** 0.25)
