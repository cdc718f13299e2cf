"""Lets the estimates of kernels overrule a rule of thumb that chose a kind of schedule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from fusewright.core.extents import likely
from fusewright.errors import KernelError
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.expr import Source
from fusewright.kernel.ir import Kernel
from fusewright.plan.estimate.model import estimate
from fusewright.plan.kernels import Piece, build
from fusewright.schedule.frame import Overlap
from fusewright.schedule.heuristics import Schedule
from fusewright.schedule.rivals import is_disputed, rivals
from fusewright.target.cards import card_of
from fusewright.target.chip import Chip

_LEAST_WORK = 1 << 16  # elements or iterations, below which every schedule is quick
_MARGIN, _LEAST_GAIN = 1.4, 2e-6  # a rival must win by more than the estimate's error


def reconsidered(
    algorithm: Algorithm,
    configs: Sequence[Schedule],
    chip: Chip,
    kept: frozenset[Source],
    trace: Callable[[Schedule], Kernel],
) -> Sequence[Schedule]:
    """These configs, or those of a kind that is clearly quicker. `trace` keeps what it makes.

    Rivals are traced only if the first config is well short of the memory's speed.
    """
    nest, first = algorithm.nest, configs[0]
    longest = max((likely(loop.axis.size) for loop in nest.loops), default=1)
    if not is_disputed(algorithm, first, chip) or likely(nest.size) * longest < _LEAST_WORK:
        return configs
    own = estimate(trace(first), chip, likely(first.blocks(nest)), nest.traffic)
    best, wanted = configs, (own.seconds - _LEAST_GAIN) / _MARGIN
    if own.depends_on_data or wanted < nest.traffic / card_of(chip).terabytes / 1e12 + _LEAST_GAIN:
        return configs
    for rival in rivals(algorithm, chip, kept):
        if (text := repr(rival[0])) == repr(first):
            continue
        with suppress(KernelError):  # it does not fit the chip
            kernel, _ = build([piece := Piece(nest, rival[0], text, Overlap())], chip)
            other = estimate(kernel, chip, likely(piece.blocks), nest.traffic)
            if other.seconds < wanted and not other.depends_on_data:
                best, wanted = rival, other.seconds
    return best
