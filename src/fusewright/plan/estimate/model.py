"""Turns a census into a time.

A block alone takes its phases one after another, each as long as its busiest unit and its waits.
Blocks that share an SM hide each other's waits, until one of its units is always busy.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.kernel.ir import Kernel
from fusewright.plan.estimate.census import Census, census
from fusewright.plan.estimate.instructions import Tally
from fusewright.target.cards import card_of
from fusewright.target.chip import Chip

FITTED_TO = "H100 SXM"

_MOST_RESIDENT = 32
_RESERVED_SHARED = 1024  # bytes, for each block
_CACHED_BYTES = 32e6  # a launch that moves much less finds its operands in the second cache


class Limit(StrEnum):
    """What takes most of a kernel's time."""

    INSTRUCTIONS = "instructions"
    SPECIAL = "special functions"
    PRODUCTS = "matrix instructions"
    SHARED = "shared memory"
    SCATTERED = "L1 look-ups"
    CACHE = "L2 traffic"
    MEMORY = "memory"
    WAITS = "latency"
    IDLE = "too few blocks"
    BLOCKS = "starting many blocks"
    LAUNCH = "the launch"


class Estimate(NamedTuple):
    seconds: float
    limit: Limit
    depends_on_data: bool  # the trips of some loop were guessed


@dataclass(frozen=True)
class Calibration:
    """Fitted to an H100. Costs are in an SM's clocks, and shares are of the card's own figures."""

    floats: float = 1  # over the cost at the card's peak, as are the next two
    products: float = 1.6
    group_products: float = 0.96
    integer: float = 0.29
    offset: float = 0.093
    access: float = 0.43
    special: float = 4.1
    wavefront: float = 1.6
    line: float = 0.2
    turn: float = 0.71
    capacity: float = 4100  # the lines in use at which half of the hits are lost
    evicted: float = 3.6
    request: float = 1.5
    miss: float = 0.55
    stored: float = 1.5
    copied: float = 0.28  # for a sector
    row: float = 0.51
    crowding: float = 0.27  # the share of those six that stays when other SMs are idle
    memory: float = 1.1  # over the time at the card's peak
    cached: float = 0.54  # the share of that for a launch that the second cache holds
    own_issue: float = 1.4  # from one of a warp's instructions to its next
    load_wait: float = 480
    copy_wait: float = 480
    short_wait: float = 47
    block: float = 270  # to start and end
    dispatch: float = 1.6  # between two blocks' starts, anywhere on the chip
    launch: float = 1800
    overlap: float = 3.2  # the power of the norm by which units' times add up
    hiding: float = 1.5  # and that of waits with them


def estimate(kernel: Kernel, chip: Chip, blocks: int, traffic: int) -> Estimate:
    """Of a launch after another, which must move `traffic` bytes to and from memory."""
    counted, fit = census(kernel, chip, blocks), Calibration()
    total, parts = clocks(counted, kernel, chip, blocks, traffic, fit)
    limit = max(parts, key=lambda each: np.max(parts[each]))
    return Estimate(total.item() / card_of(chip).gigahertz / 1e9, limit, counted.depends_on_data)


def _norm(parts: Any, power: float) -> Any:
    return sum(each**power for each in parts) ** (1 / power)


def _resident(counted: Census, kernel: Kernel, chip: Chip) -> int:
    """How many blocks fit an SM."""
    registers = kernel.most_registers or counted.registers
    by_registers = max(chip.registers // (registers * kernel.threads), kernel.resident_blocks)
    by_shared = (chip.shared_bytes + _RESERVED_SHARED) // (kernel.shared_bytes + _RESERVED_SHARED)
    by_warps = chip.resident_warps // counted.phases[0].warps
    return max(min(by_registers, by_shared, by_warps, _MOST_RESIDENT), 1)


def _units(
    work: Array, lines: Array, chip: Chip, busy: float, fit: Calibration
) -> dict[Limit, Any]:
    """The clocks for which some work keeps each unit of an SM busy, if that share of SMs is."""
    card = card_of(chip)
    flop = chip.processors * card.gigahertz / 1e3  # the clocks of one, at 1 TFLOP/s
    plain = 2 * chip.lanes * flop / card.f32
    issued = work[Tally.FLOAT] * plain * fit.floats + work[Tally.INTEGER] * fit.integer
    issued = issued + work[Tally.OFFSET] * fit.offset + work[Tally.SPECIAL] * plain
    issued = issued + (work[Tally.ACCESS] + work[Tally.BRANCH]) * fit.access
    products = work[Tally.PRODUCT] * fit.products + work[Tally.GROUP_PRODUCT] * fit.group_products
    sectors = work[Tally.MISS] * fit.miss + work[Tally.STORED] * fit.stored
    sectors = sectors + work[Tally.COPIED] / 32 * fit.copied + work[Tally.ROW] * fit.row
    lost = work[Tally.HIT] * lines**2 / (lines**2 + fit.capacity**2)
    sectors = sectors + lost * fit.evicted + work[Tally.REQUEST] * fit.request
    return {
        Limit.INSTRUCTIONS: issued + work[Tally.DOUBLE] * 2 * chip.lanes * flop / card.f64,
        Limit.SPECIAL: work[Tally.SPECIAL] * fit.special,
        Limit.PRODUCTS: products * flop / card.matrix16,
        Limit.SHARED: work[Tally.WAVEFRONT] * fit.wavefront + work[Tally.OPERAND] / 128,
        Limit.SCATTERED: work[Tally.LINE] * fit.line + work[Tally.TURN] * fit.turn,
        Limit.CACHE: sectors * (fit.crowding + (1 - fit.crowding) * busy),
    }


def clocks(
    counted: Census, kernel: Kernel, chip: Chip, blocks: int, traffic: int, fit: Calibration
) -> tuple[Array, dict[Limit, Any]]:
    """The whole, and what each limit would take alone. Fitting gives arrays for `fit`'s numbers."""
    card, phases = card_of(chip), counted.phases
    work = np.stack([each.work for each in phases], 1)  # by kind, phase and sample
    rounds, busy = -(-blocks // chip.processors), min(blocks / chip.processors, 1)
    together = min(_resident(counted, kernel, chip), rounds)

    def typical(by_sample: Array) -> Any:
        """Of the slowest SM's blocks: the longest, and the mean for the others."""
        mean, most = by_sample.mean(-1, keepdims=True), by_sample.max(-1, keepdims=True)
        return mean + (most - mean) / (rounds * counted.tiles)

    units = _units(work, np.array([[each.lines * together] for each in phases]), chip, busy, fit)
    warps = np.array([[each.warps] for each in phases])
    issued = work[: Tally.PRODUCT].sum(0) / warps * fit.own_issue
    waits = work[Tally.LOAD_WAIT] * fit.load_wait + work[Tally.SHORT_WAIT] * fit.short_wait
    own = _norm([*units.values(), issued, work[Tally.COPY_WAIT] * fit.copy_wait], fit.overlap)
    roles = np.array([[each.role] for each in phases])
    first, *others = (
        ((own + waits) * (roles == role)).sum(-2, keepdims=True) for role in np.unique(roles)
    )
    alone = typical(first + (np.maximum.reduce(others) if others else 0)) + fit.block
    parts = {key: rounds * typical(each.sum(-2, keepdims=True)) for key, each in units.items()}
    cached = 1 - (1 - fit.cached) / (1 + (traffic / _CACHED_BYTES) ** 4)
    parts[Limit.MEMORY] = traffic * card.gigahertz / card.terabytes / 1e3 * fit.memory * cached
    parts[Limit.BLOCKS] = blocks * fit.dispatch
    working, serial = _norm(parts.values(), fit.overlap), alone * rounds / together
    # What a block alone spends on the units counts once.
    stalls = np.maximum(serial**fit.hiding - (working / together) ** fit.hiding, 0)
    total = (working**fit.hiding + stalls) ** (1 / fit.hiding) + fit.launch
    parts |= {Limit.WAITS: serial - working / together, Limit.LAUNCH: fit.launch}
    if 2 * busy <= 1:
        parts[Limit.IDLE] = total - fit.launch
    return np.asarray(total), parts
