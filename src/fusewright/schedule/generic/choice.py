"""Chooses a config for a nest that no schedule of its own takes."""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.core.extents import choosing, likely
from fusewright.core.index import Axis
from fusewright.fusion.cost import FEW_ROWS, operations
from fusewright.fusion.expr import Loop, indices
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import periods, size_of
from fusewright.fusion.sums import SHORT_LOOP
from fusewright.schedule.generic.pointwise import Pointwise
from fusewright.schedule.generic.reduction import Reduction, longest_loops, rereads
from fusewright.schedule.generic.transpose import TiledTranspose
from fusewright.schedule.vectors import contiguous_bytes, floor_power_of_two, vector_width
from fusewright.target.chip import Chip

_GPU_THREADS = 256
_LEAST_TEAM = 4  # whose vectors are two sectors of memory
_RESIDENT_THREADS = 1024  # for each processor, enough to hide memory latency
_SPLIT_WORK = 1 << 14  # iterations that pay for a block's trip through global memory


@choosing()
def generic(nest: Nest, chip: Chip) -> Pointwise | Reduction | TiledTranspose:
    """A config that suits any nest, since it needs little or no shared memory."""
    if not nest.loops:
        return TiledTranspose.choose(nest, chip) or Pointwise.choose(nest, chip)
    main = max(nest.loops, key=lambda loop: (loop.axis.size, len(loop.free)))
    rows, columns = size_of(nest.rows), size_of(nest.columns)
    if main.axis.size <= SHORT_LOOP and columns <= SHORT_LOOP:
        return Pointwise.choose(nest, chip)
    ends_in_rows = bool(nest.rows) and nest.rows[-1] is nest.axes[-1]
    is_wide = chip.lanes > 1 and columns > 2 * main.axis.size  # so the stores decide
    if not (ends_in_rows and (is_wide or _lies_across(main, nest.rows[-1]))):
        return along(nest, main, chip)
    enough = chip.processors * (_RESIDENT_THREADS if chip.lanes > 1 else 64)
    if columns == 1 and (rows >= enough or (chip.lanes == 1 and main.axis.size < _SPLIT_WORK)):
        return Pointwise.choose(nest, chip)
    return across(nest, main, chip)


def _lies_across(loop: Loop, row: Axis) -> bool:
    """Whether more of a loop's data is contiguous from row to row than from step to step."""

    def jumps(axis: Axis) -> int:
        steps = contiguous_bytes(loop.body, axis)
        return sum(size_of(load.free) for load, step in steps.items() if step is None)

    return jumps(row) < jumps(loop.axis)


def along(nest: Nest, main: Loop, chip: Chip) -> Reduction:
    """Vectors lie along the main loop."""
    rows, columns, length = map(likely, (size_of(nest.rows), size_of(nest.columns), main.axis.size))
    width = vector_width(main.body, main.axis, chip)
    if columns > length:
        width = vector_width(nest.value, nest.columns[-1], chip)
    vectors = -(-max(length, columns) // width)
    last = nest.rows[-1].extent.alignment if nest.rows else 1
    is_open = bool(nest.rows and nest.rows[-1].extent.terms)
    siblings = sum(loop.axis.size == main.axis.size for loop in nest.loops)
    # Neighbouring rows share the operand that does not vary between them.
    shares = not nest.columns and operations(main.body) > 2 and main.axis.size > SHORT_LOOP
    registers = math.gcd(last, floor_power_of_two(4 // siblings)) if shares else 1
    if chip.lanes == 1:
        if registers == 1 and vectors >= 8 and width * 4 == chip.arithmetic_bytes:
            width *= 4  # several registers at a time, so that long chains overlap
        work = registers * max(length, columns)
        most = min(max(FEW_ROWS, _SPLIT_WORK // work), rows // registers // (4 * chip.processors))
        fits = (n for n in range(1, most + 1) if is_open or last // registers % n == 0)
        repeats = max(fits, default=1)
        return _shared_out(nest, main, chip, Reduction(1, 1, width, registers, repeats=repeats))
    wanted = chip.processors * _RESIDENT_THREADS
    if rows * chip.lanes < wanted * registers:
        registers = 1
    team = floor_power_of_two(2 * vectors - 1)
    keeps = columns > 1 or any(rereads(loop) for loop in nest.loops)
    # A thread takes up to four vectors, which stay in registers, or more if it keeps nothing.
    while team > chip.lanes and rows * team > wanted and (not keeps or vectors <= 2 * team):
        team //= 2
    # So does one with a short row, or what it does once for each row would set the pace.
    is_misaligned = _is_misaligned(main, width)
    least = _LEAST_TEAM * (4 if is_misaligned else 1)
    while team > least and rows * team > 2 * wanted * registers and vectors <= 2 * team:
        team //= 2
    team = min(team, chip.max_threads if keeps else _GPU_THREADS)
    teams = min(_GPU_THREADS // team, floor_power_of_two(rows // registers // chip.processors))
    teams = max(teams, chip.lanes // team, 1)
    config = Reduction(team, teams, width, registers, striped=is_misaligned and team >= 8)
    return _shared_out(nest, main, chip, config)


def _is_misaligned(loop: Loop, width: int) -> bool:
    """Whether a vector of each dense load would take more than two instructions."""
    dense = [x for x, step in contiguous_bytes(loop.body, loop.axis).items() if step]
    if not dense or periods(loop.axis, indices(loop)):
        return False
    largest = max(dense, key=lambda load: likely(load.tensor.size))
    start = largest.offset.substitute({loop.axis: 0})
    return 2 * math.gcd(start.alignment, width) < width


def across(nest: Nest, main: Loop, chip: Chip) -> Reduction:
    """Vectors lie across neighbouring rows."""
    rows, last = likely(size_of(nest.rows)), nest.rows[-1]
    registers = vector_width(main.body, last, chip)
    if not (chip.lanes == 1 and last.extent.terms):
        registers *= 4 if chip.lanes == 1 and not nest.columns else 1  # whole lines of the cache
        registers = math.gcd(last.extent.alignment, registers)
    if chip.lanes == 1:
        return _shared_out(nest, main, chip, Reduction(1, 1, 1, registers, interleaved=True))
    # Teams side by side read a whole line of the cache, as far as the rows go.
    useful = floor_power_of_two(2 * rows // registers - 1)
    beside = min(
        useful, max(8, min(chip.lanes, 8 * vector_width(main.body, last, chip) // registers))
    )
    length = max(main.axis.size, size_of(nest.columns))
    team = min(_GPU_THREADS // beside, floor_power_of_two(length // 2))
    teams = min(_GPU_THREADS // team, useful)
    teams = max(teams, chip.lanes // team)
    return _shared_out(nest, main, chip, Reduction(team, teams, 1, registers, interleaved=True))


def _shared_out(nest: Nest, main: Loop, chip: Chip, config: Reduction) -> Reduction:
    """Spreads few long rows over more blocks."""
    spare = chip.processors * (4 if chip.lanes > 1 else 2) // likely(config.blocks(nest))
    columns, length = likely(size_of(nest.columns)), likely(main.axis.size)
    if nest.columns:
        share = max(4 * length, 4 * config.team * config.width, 1024)
        if config.interleaved and chip.lanes > 1:  # each column is a line for many teams
            share = max(length, 2 * config.team)
        return replace(config, column_blocks=max(1, min(spare, columns // share)))
    if config.repeats > 1 or not longest_loops([nest.value]):
        return config
    work = length * config.teams * config.registers
    splits = min(spare, work // _SPLIT_WORK, length // (4 * config.team * config.width))
    whole_warps = config.interleaved or config.team >= chip.lanes
    splits = max(splits, 1) if chip.lanes > 1 else floor_power_of_two(splits)
    return replace(config, splits=splits) if whole_warps else config
