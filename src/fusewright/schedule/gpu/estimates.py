"""Rough models of the time that a config takes, in the clocks of one SM.

They are plain numbers, so that a saved plan can still ask which of its kernels suits a run.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from fusewright.core.index import Atom, Axis, Index
from fusewright.schedule.gpu.wgmma_estimate import WgmmaEstimate


@dataclass(frozen=True)
class MatmulEstimate:
    processors: int
    resident_blocks: int
    stages: int
    threads: int
    arithmetic: float  # of a step
    moved: int  # bytes, in a step
    bandwidth: int  # of the cache, for each SM when all are busy
    epilogue: float
    meeting: float  # of split-K's blocks
    has_whole_waves: bool  # the last takes as long as the others, however few blocks it has

    def clocks(self, blocks: int, steps: int) -> float:
        # Blocks that could share an SM will, even while others are idle.
        together, arithmetic = min(blocks, self.resident_blocks), self.arithmetic
        busy, rounds = min(blocks, self.processors), max(-(-blocks // self.processors), together)
        rounds += -rounds % together if self.has_whole_waves else 0
        latency = 1000 / max(self.stages - 1, 1) / together if self.stages < steps else 0
        transfer = self.moved / min(64, self.bandwidth * self.processors / busy)
        step = max(arithmetic, transfer, latency, (240 + arithmetic / 2) / together) + 40 / together
        epilogue = self.epilogue * math.sqrt(max(1, 256 / self.threads / together)) + self.meeting
        return rounds * (steps * step + (1500 + epilogue) / math.sqrt(together))


@dataclass(frozen=True)
class StreamedEstimate:
    """Of a matmul whose weights come from memory while its SMs multiply earlier ones."""

    processors: int
    resident_blocks: int
    work: float  # of a step, when the SM has other tiles to turn to
    alone: float  # and when it has none
    fetched: float  # a step's share of the time of the whole chip's memory
    early: float  # steps of a block that arrive before the launch before has ended
    used: float  # the share of tiles that need their product
    epilogue: float
    meeting: float  # of split-K's blocks

    def on(self, processors: int) -> "StreamedEstimate":
        """With only so many SMs, and their share of the memory's speed."""
        fetched = self.fetched * self.processors / processors
        return replace(self, processors=processors, fetched=fetched)

    def clocks(self, blocks: int, steps: int) -> float:
        """Data says how many of a grouped product's tiles are used, so it takes a mean."""
        slots, ends = self.processors * self.resident_blocks, self.epilogue + self.meeting

        def wave(tiles: float, early: float = 0) -> float:
            step = _overlapped(math.ceil(tiles / self.processors) * self.work, self.alone)
            memory = tiles * (steps - min(early, 0.8 * steps)) * self.fetched
            return _overlapped(steps * step + ends, memory) if tiles else 0

        def waves(tiles: float) -> float:
            whole, rest = divmod(tiles - (first := min(tiles, slots)), slots)
            return wave(first, self.early) + whole * wave(slots) + wave(rest)

        shares = [min(self.used * n / 20, 1) for n in range(18, 23)] if self.used < 1 else [1]
        mean = sum(waves(blocks * share) for share in shares) / len(shares)
        # The ring hides the work behind the memory, but for the last tile's tail.
        return mean + ends / 4 + steps * self.alone / 16


def _overlapped(a: float, b: float) -> float:
    return math.sqrt(math.hypot(a * a, b * b))


@dataclass(frozen=True)
class AttentionEstimate:
    processors: int
    resident_blocks: int
    stages: int
    work: float  # of a step
    epilogue: float
    meeting: float  # of the blocks that share keys
    is_single: bool  # it has no loop, and so only one step
    stalls: float = 300  # in a step, which other blocks fill
    taper: float = 1  # a tile's mean steps, as a share of the longest's
    round_to: int = 1  # tiles that a block takes together
    fetched: float = 0  # a step's least time, where its keys miss the cache

    def clocks(self, blocks: int, steps: int) -> float:
        if self.is_single and steps > 1:
            return math.inf
        rounds: float = -(-blocks // self.processors)
        stalls = (self.stalls + 700 * (self.stages == 1)) / min(rounds, self.resident_blocks)
        whole = rounds
        if self.taper < 1:  # short tiles fill the gaps that long ones leave
            rounds = min(rounds, blocks / self.processors + 0.5)
            if self.round_to > 1:
                rounds = -(-blocks // (self.processors * self.round_to)) * self.round_to
            whole = max(1, rounds * self.taper)
        total = whole * steps * max(self.work + stalls, self.fetched) + rounds * self.epilogue
        total += self.meeting + self.stages
        return total * _WITHOUT_LOOP if self.is_single else total


_WITHOUT_LOOP = 0.8

Estimate = MatmulEstimate | WgmmaEstimate | StreamedEstimate | AttentionEstimate


@dataclass(frozen=True, eq=False)
class Cheapest(Atom):
    """The place of the least estimate. `extents` are the blocks and the steps of each in turn."""

    estimates: tuple[Estimate, ...]
    extents: tuple[Index, ...]

    @property
    def parts(self) -> tuple[Index, ...]:
        return self.extents

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, len(self.estimates) - 1

    @property
    def free(self) -> frozenset[Axis]:
        return frozenset()

    def applied(self, *parts: Any) -> Any:
        clocks = [each.clocks(*parts[2 * n : 2 * n + 2]) for n, each in enumerate(self.estimates)]
        return clocks.index(min(clocks))

    def __str__(self) -> str:
        return "variant"
