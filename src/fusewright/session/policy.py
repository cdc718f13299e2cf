"""How many plans a model gets as its sizes vary. Work is the product of an input's free sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusewright.fusion.cost import FEW_ROWS
from fusewright.target.chip import Chip, Family

LEAST_BOUND = 1 << 16  # a dimension with no range may grow to this,
HEADROOM = 64  # or to this many times its size
LIKELY_OPEN = 128  # of a dimension that has no range, in a plan that is made up front
LIKELY_CACHE = 1024  # what a decoder's KV cache is expected to grow by
SLIGHT_BYTES = 1 << 18  # a run that moves less is all overhead, whichever kernels it has
MOST_UP_FRONT = 64  # plans of one stage


@dataclass(frozen=True)
class Policy:
    # With ranges, there is a plan for each band of work, and its likely sizes are at the top.
    first_band: int
    band_ratio: int
    # Without, a plan serves all work within this factor of its likely work, either way.
    reach: int
    most_general: int  # of plans for more than FEW_ROWS, past which none is added for speed
    repeats_stages: bool  # whether a chain of stages is compiled again for speed

    def bands(self, most: float) -> list[float]:
        """The top of each, given the most work. A thin one at the end joins its neighbour."""
        tops, top = [], float(self.first_band)
        while top * (math.sqrt(self.band_ratio) if top > FEW_ROWS else 1) < most:
            tops.append(top)
            top *= self.band_ratio
        return [*tops, most]

    def is_near(self, work: float, likely: float) -> bool:
        return likely / self.reach <= work <= likely * self.reach and not work <= FEW_ROWS < likely

    def rank(self, work: float, likely: float) -> tuple[bool, bool, float]:
        """Of the plans that can run a call, the one for which this is least does."""
        return not self.is_near(work, likely), likely < work, abs(math.log(work / likely))

    def deserves_plan(self, work: float, likelies: list[float]) -> bool:
        """For a call that no plan is near, given the likely work of the general plans so far."""
        return work <= FEW_ROWS or sum(likely > FEW_ROWS for likely in likelies) < self.most_general


# A CPU's kernels block their loops at run time. A GPU's tiles and split-K are compiled in.
_CPU = Policy(first_band=FEW_ROWS, band_ratio=16, reach=16, most_general=2, repeats_stages=False)
_GPU = Policy(first_band=1, band_ratio=4, reach=4, most_general=6, repeats_stages=True)


def policy_for(chip: Chip) -> Policy:
    return _CPU if chip.family is Family.CPU else _GPU


def bound_for(size: int) -> int:
    """It costs no memory, and only bounds the width of integers."""
    return max(LEAST_BOUND, 1 << (HEADROOM * abs(size) - 1).bit_length())
