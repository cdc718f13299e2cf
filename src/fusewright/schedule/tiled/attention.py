"""The attention schedule's configs, the likeliest first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fusewright.dtypes import DType
from fusewright.errors import KernelError
from fusewright.fusion.attention import Attention, find_attention
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import GroupAtom
from fusewright.kernel.ir import SWIZZLE_ROW
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.swizzle import TileShape
from fusewright.schedule.tiled.atoms import as_operand, choose_atom
from fusewright.schedule.tiled.attention_kernel import AttentionKernel
from fusewright.schedule.tiled.engines import (
    Atom,
    feeds_itself,
    fma_atom,
    is_fma,
    transposes,
    warp_atom,
)
from fusewright.schedule.tiled.results import staging_bytes
from fusewright.schedule.tiled.staging import Operand, Staging, stage
from fusewright.target.chip import Chip

_RESERVED_BYTES = 1024
_LEAST_DEPTH = 16  # of a 16-bit matrix instruction
_SPLITS = (1, 4, 8, 16, 32)


@dataclass(frozen=True)
class TiledAttention:
    warps: int  # each has one band of rows
    keys: int  # in a step
    stages: int
    splits: int  # blocks that share the keys of a tile of queries
    chiplets: int  # among which heads are shared out
    attention: Attention = field(repr=False)
    atom: Atom = field(repr=False)
    chip: Chip = field(repr=False)
    resident_blocks: int = 1

    @property
    def threads(self) -> int:
        return self.warps * self.chip.lanes

    @property
    def rows(self) -> int:
        return self.warps * warp_atom(self.atom).m

    @property
    def columns(self) -> int:
        return _rounded_up(self.attention.column.size, warp_atom(self.atom).n)

    def blocks(self, nest: Nest | None = None) -> int:
        return self.attention.batch.size * -(-self.attention.row.size // self.rows) * self.splits

    @property
    def steps(self) -> int:
        """At most how many tiles of keys a tile of queries sees."""
        found = self.attention
        most = found.band.most_keys(min(self.rows, found.row.size), found.key.size)
        return min(-(-(most - 1) // self.keys) + 1, -(-found.key.size // self.keys))

    @cached_property
    def stagings(self) -> tuple[Staging, ...]:
        """Of the queries, the keys and the values."""
        found, dtype = self.attention, warp_atom(self.atom).operand
        depth = _rounded_up(found.depth.size, SWIZZLE_ROW // dtype.bytes)
        operands = (
            (found.dot.left, found.row, found.depth, self.rows, depth),
            (found.dot.right, found.key, found.depth, self.keys, depth),
            (found.values, found.column, found.key, self.columns, self.keys),
        )
        return tuple(
            stage(
                Operand(as_operand(value, dtype), outer, along),
                TileShape(dtype, lines, length),
                self.chip,
                transposes=transposes(self.atom, self.chip),
            )
            for value, outer, along, lines, length in operands
        )

    @property
    def weights_shape(self) -> TileShape | None:
        """Where the result's layout is not the operand's, weights make a round trip."""
        dtype = warp_atom(self.atom).operand
        return None if feeds_itself(self.atom) else TileShape(dtype, self.rows, self.keys)

    @property
    def shared_bytes(self) -> int:
        total = self.weights_shape.bytes if self.weights_shape else 0
        for stages, each in zip((1, self.stages, self.stages), self.stagings, strict=True):
            total += stages * each.stage_bytes + 128 + (0 if each.is_direct else each.shape.bytes)
        return total + self.warps * (staging_bytes(warp_atom(self.atom).m, 4) + 256)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        AttentionKernel(self, emitter).emit()


def attention_configs(nest: Nest, chip: Chip) -> list[TiledAttention]:
    """The likeliest first."""
    found = find_attention(nest) if chip.lanes > 1 else None
    if found is None:
        return []
    operands = [found.dot.left, found.dot.right, found.values]
    atom = choose_atom(operands, operands, DType.F32, found.depth.size, chip)
    # A head that fills no instruction gains nothing from one, and would have its weights rounded.
    if warp_atom(atom).operand.bits != 16 or found.depth.size < _LEAST_DEPTH:
        atom = fma_atom(DType.F32, chip.lanes)
    # Wide heads fit into a small shared memory only with fewer keys in a step.
    for steps in ((32,), (16,), (8,)) if is_fma(atom) else ((64, 128), (32,), (16,)):
        if configs := sorted(_configs(found, atom, chip, steps), key=_clocks):
            return configs
    raise KernelError(f"no tiles of this attention fit the shared memory of {chip.name}")


def _configs(
    found: Attention, atom: Atom, chip: Chip, steps: Sequence[int]
) -> Iterator[TiledAttention]:
    warps = (
        (atom.warps, 2 * atom.warps, 3 * atom.warps)
        if isinstance(atom, GroupAtom)
        else (1, 2, 4, 8)
    )
    for count in warps:
        for keys in steps:
            for stages in (2, 3, 1):
                config = TiledAttention(count, keys, stages, 1, chip.chiplets, found, atom, chip)
                values = config.stagings[-1].shape
                if isinstance(atom, GroupAtom) and values.pitch != values.row:
                    continue  # a group's instruction reads whole swizzle rows
                registers = config.columns // 2 + keys * 3 // 4 + 48
                by_registers = chip.registers // (config.threads * registers)
                by_memory = (chip.shared_bytes + _RESERVED_BYTES) // (
                    config.shared_bytes + _RESERVED_BYTES
                )
                if min(by_registers, by_memory) and (registers < 256 or keys < 128):
                    config = replace(config, resident_blocks=min(by_registers, by_memory, 3))
                    most = min(chip.processors // config.blocks(), config.steps)
                    yield from (replace(config, splits=n) for n in _SPLITS if n <= max(most, 1))


def _clocks(config: TiledAttention) -> float:
    found, chip = config.attention, config.chip
    rounds = -(-config.blocks() // chip.processors)
    area, width = config.rows * config.keys, found.depth.size + config.columns
    arithmetic = area * width / (64 if is_fma(config.atom) else 2048) + area / 24
    arithmetic *= max(1, 128 / config.threads)
    moved = sum(each.shape.bytes for each in config.stagings[1:]) / 32
    stalls = (1000 if config.stages == 1 else 300) / min(rounds, config.resident_blocks)
    steps = -(-config.steps // config.splits)
    meeting = 2500 + 200 * config.splits if config.splits > 1 else 0
    return (
        rounds * (steps * (max(arithmetic, moved) + stalls) + 8 * config.rows)
        + meeting
        + config.stages
    )


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
