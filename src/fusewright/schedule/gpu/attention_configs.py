"""Attention's configs, and the model that ranks them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, is_dynamic, likely
from fusewright.errors import KernelError
from fusewright.fusion.attention import Attention
from fusewright.fusion.expr import lookups, tensors
from fusewright.kernel.atom import WgmmaAtom
from fusewright.schedule.gpu import attention_waves
from fusewright.schedule.gpu.atoms import choose_atom, float32_atom
from fusewright.schedule.gpu.attention import Groundwork, TiledAttention
from fusewright.schedule.gpu.attention_feeds import GROUP
from fusewright.schedule.gpu.estimates import AttentionEstimate
from fusewright.schedule.gpu.operands import Operand
from fusewright.schedule.gpu.score_parts import ScoreParts
from fusewright.target.chip import Chip

_RESERVED_BYTES = 1024
_LEAST_DEPTH = 16  # of a 16-bit matrix instruction
_SPLITS = (1, 4, 8, 16, 32)
_CREWS = (2, 1), (3, 1), (4, 1), (1, 1), (1, 2), (1, 3)  # warpgroups, and resident blocks
_PRODUCER_REGISTERS, _MOST_REGISTERS = 32, 248
_RESERVED_REGISTERS = 32  # for the row state and addresses
_FEW_KEYS = 1024
_CACHED_BYTES = 36 << 20  # of an H100's L2
_MEMORY_BYTES = 10.5  # in a clock, for each SM
_LATENCY = 1800  # clocks from asking for a tile to its arrival


def attention_configs(
    found: Attention, chip: Chip, staged: Groundwork | None = None
) -> list[TiledAttention]:
    """The likeliest first."""
    atom = choose_atom(found.operands, found.operands, DType.F32, found.depth, chip)
    # A head that fills no instruction gains nothing from one, and would have its weights rounded.
    if atom.warp.operand.bits != 16 or found.depth < _LEAST_DEPTH:
        atom = float32_atom(found.depth, chip)
    staged = staged or Groundwork(ScoreParts(found))
    plain = TiledAttention(1, 1, 1, 1, chip.chiplets, found, atom, chip, staged)
    # Wide heads fit into a small shared memory only with fewer keys in a step.
    lengths = [[32], [16], [8]] if atom.warp.is_fma else [[64, 128], [32], [16]]
    lengths = [[64, 32, 16]] if plain.is_on_matrix_cores else lengths
    for steps, stages_masks in itertools.product(lengths, (True, False)):
        if configs := list(_configs(replace(plain, stages_masks=stages_masks), steps)):
            configs += _persistent(plain)
            # A step that is longer than a page would lose TMA.
            fewest = min(map(_without_tma, configs))
            return sorted((each for each in configs if _without_tma(each) == fewest), key=_clocks)
    raise KernelError(f"no tiles of this attention fit the shared memory of {chip.name}")


def _without_tma(config: TiledAttention) -> int:
    stagings = config.stagings.every if config.chip.bulk_copy else ()
    sources = (each.source for each in stagings if each.atom is not lang.CopyAtom.TILE)
    return sum(isinstance(each, Operand) and bool(lookups(each.value)) for each in sources)


def _configs(plain: TiledAttention, steps: Sequence[int]) -> Iterator[TiledAttention]:
    found, atom, chip = plain.attention, plain.atom, plain.chip
    warps = [n * atom.warps for n in (1, 2, 3)] if isinstance(atom, WgmmaAtom) else [1, 2, 4, 8]
    whole = [each for each in steps if each >= atom.warp.k]  # as PV's instruction takes its keys
    for count, keys, stages in itertools.product(warps, whole, (2, 3, 1)):
        base = replace(plain, warps=count, keys=keys, stages=stages)
        for config in (attention_waves.variants if base.is_on_matrix_cores else _resident)(base):
            most = min(chip.processors // likely(config.tiles), config.steps())
            # One sequence of a batch may be far longer than the others.
            is_uneven = (
                config.steps() > 4 * config.usual_steps and likely(found.row.size) <= atom.warp.m
            )
            least = _SPLITS[is_uneven]
            yield from (
                replace(config, splits=n) for n in _SPLITS if least <= n <= max(most, least)
            )


def _resident(config: TiledAttention) -> Iterator[TiledAttention]:
    """With as many blocks as share an SM, if one fits."""
    atom, chip = config.atom, config.chip
    if isinstance(atom, WgmmaAtom) and not config.stagings.values.shape.has_whole_rows:
        return  # wgmma reads whole swizzle rows
    registers = _registers(config) + 48
    by_registers = chip.registers // (config.threads * registers)
    by_memory = (chip.shared_bytes + _RESERVED_BYTES) // (config.shared_bytes + _RESERVED_BYTES)
    # Decoding has few warps to copy a step, which then have no registers to spare.
    is_tight = registers >= 256 or (config.is_decoding and not atom.warp.feeds_itself)
    if min(by_registers, by_memory) and (not is_tight or config.keys < 128):
        yield replace(config, resident_blocks=min(by_registers, by_memory, 3 + config.is_decoding))


def _persistent(plain: TiledAttention) -> Iterator[TiledAttention]:
    """For wgmma on tiles that TMA brings, if their steps can be told in advance."""
    found, chip = plain.attention, plain.chip
    has_rows = likely(found.row.size) > plain.atom.warp.m and found.band.least_max is None
    if not (isinstance(plain.atom, WgmmaAtom) and chip.moves_registers and has_rows):
        return
    for (groups, resident), keys in itertools.product(_CREWS, _step_lengths(found)):
        config = replace(plain, warps=groups * GROUP, keys=keys, resident_blocks=resident)
        # Two groups with narrow heads leave the tensor cores idle anyway, and would only wait.
        takes_turns = groups > (1 if config.columns > 64 else 2)
        config = replace(config, is_persistent=True, takes_turns=takes_turns)
        stagings = config.stagings
        if any(each.atom is not lang.CopyAtom.TILE for each in stagings.every):
            continue
        at_entry = chip.registers // (resident * GROUP * chip.lanes * (groups + 1)) // 8 * 8
        most = min(
            (at_entry * (groups + 1) - _PRODUCER_REGISTERS) // groups // 8 * 8, _MOST_REGISTERS
        )
        spare = most - _registers(config) - _RESERVED_REGISTERS
        # ptxas wants each product to fit the registers that a thread starts with.
        if spare < 0 or max(keys, config.columns) // 2 + _RESERVED_REGISTERS > at_entry:
            continue
        held = sum(lang.cdiv(depth.size, 16) * 4 for depth, _ in found.dots)
        config = replace(config, holds_queries=held <= spare)
        room = (chip.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES
        rings = itertools.product((4, 3, 2), (1,) if config.holds_queries else (2, 1))
        options = (replace(config, stages=n, query_stages=queries) for n, queries in rings)
        for best in itertools.islice((each for each in options if each.shared_bytes <= room), 1):
            yield from [replace(best, is_paired=True)] * bool(_missed(best))
            yield best


def _step_lengths(found: Attention) -> list[int]:
    """A few keys also get steps that waste little past the last."""
    keys, lengths = found.key.size, [128, 64]
    if not is_dynamic(keys) and not found.band and keys <= _FEW_KEYS:
        lengths += (lang.cdiv(keys, 16 * lang.cdiv(keys, most)) * 16 for most in (256, 128, 80))
    return list(dict.fromkeys(lengths))


def _registers(config: TiledAttention) -> int:
    """For PV, the dots, the weights of the step before, and masks that are not staged."""
    found, has_loop = config.attention, config.steps(greatest) > 1 or not config.is_persistent
    own = len(found.dots) + _direct_loads(config)
    return config.columns // 2 + config.keys * (2 * own + has_loop) // 4


def _direct_loads(config: TiledAttention) -> int:
    """From global memory, for each score."""
    parts = config.staged.parts
    return len(parts.dense) + len(parts.gathers) - len(config.stagings.masks)


def _missed(config: TiledAttention) -> float:
    """The share of a step's bytes that come from memory, if all heads go on side by side."""
    found = config.attention
    if not found.band or config.is_paired:
        return 0
    seen = likely(found.batch.size) * config.usual_steps * config.keys * config.columns
    sides = (found.values, *(dot.right for _, dot in found.dots))
    sizes = [(min(likely(x.size), seen), x.dtype.bytes) for x in tensors(*sides)]
    if sum(size * width for size, width in sizes) <= _CACHED_BYTES:
        return 0
    # Blocks that run at once share what they read of one head.
    heads = likely(found.batch.size) * max(sizes)[0] / seen
    return min(heads / config.chip.processors, 1)


def _clocks(config: TiledAttention) -> float:
    blocks, steps, chip = likely(config.tiles), config.usual_steps, config.chip
    rough = estimate(config)
    if not (config.is_decoding and chip.bulk_copy):
        return rough.clocks(blocks, -(-steps // config.splits))
    busy = min(config.splits, -(-steps // config.least_share))
    waves = -(-blocks // config.splits * busy // (chip.processors * config.resident_blocks))
    together = -(-blocks // config.splits * busy // (chip.processors * waves))
    step = max(rough.work * together, _LATENCY / config.stages)
    return waves * (2 * _LATENCY + -(-steps // busy) * step) + rough.meeting


def estimate(config: TiledAttention) -> AttentionEstimate:
    found, chip = config.attention, config.chip
    area, width = config.rows * config.keys, found.depth + config.columns
    arithmetic = area * width / (64 if config.atom.warp.is_fma else 2048) + area / 24
    arithmetic *= max(1, 128 / config.threads)
    step_bytes = sum(each.shape.bytes for each in config.stagings.of_a_step)
    moved = step_bytes / 32
    rough = AttentionEstimate(
        *(chip.processors, config.resident_blocks, config.stages, max(arithmetic, moved)),
        epilogue=8 * config.rows,
        meeting=2500 + 40 * config.splits if config.splits > 1 else 0,
        is_single=config.is_single,
    )
    if config.is_on_matrix_cores:
        work = max(attention_waves.work(config), moved)
        return replace(
            rough, work=work, stalls=attention_waves.stalls(config), taper=_taper(config)
        )
    if not isinstance(config.atom, WgmmaAtom) or likely(found.row.size) <= config.atom.warp.m:
        return rough
    # Fitted to an H100. A warpgroup's softmax overlaps the products of the others.
    groups, parts = config.warps // GROUP, config.staged.parts
    depth = sum(lang.cdiv(k.size, 16) * 16 for k, _ in found.dots)
    products = 1.08 * config.keys * (depth + lang.cdiv(config.columns, 64) * 64) / 32
    # Queries in shared memory take much of its bandwidth, unless a step has many keys.
    products += 0 if config.holds_queries else 0.3 * depth * (128 / config.keys) ** 2
    staged, lines = len(config.stagings.masks), len(parts.lines.keys() - parts.usual.keys())
    softmax = 40 + config.keys * (5.4 + 2.5 * (lines + staged) + 10 * _direct_loads(config))
    work = max(groups * (products**4 + softmax**4) ** 0.25, moved)
    together = min(config.resident_blocks, lang.cdiv(likely(config.tiles), chip.processors))
    ends = (1700 if config.is_persistent else 3000) / max(together, 1)
    return replace(
        rough,
        work=work,
        stalls=softmax / max(groups, 1.7) + (0 if config.is_persistent else 0.13 * work),
        epilogue=(115 + 2 * config.columns) * groups + ends,
        taper=_taper(config),
        round_to=2 * config.resident_blocks if config.is_paired else 1,
        fetched=_missed(config) * step_bytes / _MEMORY_BYTES,
    )


def _taper(config: TiledAttention) -> float:
    """Under a causal mask, the tiles of earlier rows take fewer steps."""
    band, steps = config.attention.band, config.usual_steps
    if band.firsts or band.follows_data or not any(edge.slope for edge in band.lasts):
        return 1
    spread = (likely(config.attention.row.size) - config.rows) / config.keys
    return 1 - min(max(spread, 0), steps - 1) / 2 / steps
