"""Attention on AMD's matrix cores: what a wave holds, how many blocks share a CU, and the clocks.

Like a matmul's, its estimate counts clocks at published rates, and is fitted to no timing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from fusewright import language as lang
from fusewright.core.extents import likely
from fusewright.schedule.gpu import waves
from fusewright.schedule.gpu.attention import TiledAttention

_MOST_HELD = 4  # vectors of a tile, in one thread
_ADDRESSES, _PASSING = 40, 4  # registers, and the atoms whose operands and sums are on their way
_USUAL_WIDTH = 256  # of a key and a value; wider ones take more addresses
_SPILL = 64  # clocks in a step, for each register of a wave
_SOFTMAX = 6  # instructions for each score
_LATENCY = 250  # clocks for each vector that a thread loads only when it is needed


def variants(base: TiledAttention) -> Iterator[TiledAttention]:
    """Two bands of rows halve a wave's reads of keys and values, if it has the registers.

    `base` keeps the least in them, and is all that is left for the widest heads, even if it spills.
    """
    chip, is_tall = base.chip, likely(base.attention.row.size) > base.rows
    if base.stages != 2 and not any(each.leaves for each in base.stagings.of_a_step):
        return  # registers are their second stage
    ways = itertools.product((2, 1) if is_tall else (1,), (True, False))
    ample = (replace(base, bands=n, holds_queries=holds, held=_MOST_HELD) for n, holds in ways)
    for config in [each for each in ample if not _excess(each)] or [base]:
        registers = _registers(config) - _excess(config)
        most = waves.resident_blocks(chip, config.threads, registers)
        if resident := min(most, waves.blocks_in_lds(chip, config.shared_bytes)):
            yield replace(config, resident_blocks=resident)


def _excess(config: TiledAttention) -> int:
    """The registers that would spill."""
    return max(_registers(config) - waves.most_registers(config.chip), 0)


def _registers(config: TiledAttention) -> int:
    """For PV, the dots and their masks, the last step's weights, the queries and the next tiles."""
    atom, parts = config.atom.warp, config.staged.parts
    loads = len(parts.dense) + len(parts.gathers) - len(config.stagings.masks)
    sums = config.columns + config.keys * (len(config.attention.dots) + loads + 1 / 2)
    queries = config.holds_queries * config.bands * _depth(config) / atom.k * waves.fragment(atom)
    held = sum(size for size in _through_registers(config) if size <= config.held)
    passing = _PASSING * (atom.c.modes[1].size + waves.fragment(atom) // 4)
    if atom.a.modes[1].size * config.chip.lanes > atom.m * atom.k:  # RDNA 3 holds weights twice
        passing += config.bands * waves.fragment(atom) // 4
    addresses = _ADDRESSES + max(_depth(config) + config.columns - _USUAL_WIDTH, 0) // 12
    return int(config.rows * sums / config.threads + queries / 4) + 4 * held + passing + addresses


def _depth(config: TiledAttention) -> int:
    k = config.atom.warp.k
    return sum(lang.cdiv(depth.size, k) * k for depth, _ in config.attention.dots)


def _through_registers(config: TiledAttention) -> list[int]:
    """A thread's vectors of each such tile of a step."""
    tiles = (each.shape.bytes for each in config.stagings.of_a_step if not each.leaves)
    return [lang.cdiv(each, config.threads * config.chip.vector_bytes) for each in tiles]


def work(config: TiledAttention) -> float:
    """The clocks of a step, when the CU has other blocks to turn to."""
    chip, atom, depth = config.chip, config.atom.warp, _depth(config)
    scores, width = config.rows * config.keys, depth + config.columns
    lines = config.keys * width + (not config.holds_queries) * config.bands * atom.m * depth
    read = config.threads * lines / (atom.n * atom.k) * waves.fragment(atom)
    lds = waves.lds_clocks(chip, read, config.stagings.of_a_step)
    softmax = scores * _SOFTMAX / (2 * 64 if chip.lanes < 64 else 64)
    busy = math.hypot(waves.matrix_clocks(chip, atom, scores * width), lds, softmax)
    busy += _SPILL * _excess(config) * config.warps
    return waves.slowed(chip, busy, config.warps * config.resident_blocks)


def stalls(config: TiledAttention) -> float:
    return 300 + _LATENCY * sum(size for size in _through_registers(config) if size > config.held)
