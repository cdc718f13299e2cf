"""The attention schedule: a block takes a tile of queries past the keys, with an online softmax.

The product with one tile's values runs while the softmax of the next tile's scores is worked out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fusewright import lang
from fusewright.dtypes import DType
from fusewright.fusion.attention import MIXED, PEAK, TOTAL, Attention, find_attention
from fusewright.fusion.nest import Nest
from fusewright.index import Index
from fusewright.kernel.atom import GroupAtom
from fusewright.kernel.ir import SWIZZLE_ROW
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.swizzle import SharedTiles, TileShape
from fusewright.schedule.tiled.atoms import as_operand, choose_atom
from fusewright.schedule.tiled.engines import (
    Atom,
    Left,
    Shape,
    feeds_itself,
    fma_atom,
    is_fma,
    transposes,
    warp_atom,
)
from fusewright.schedule.tiled.order import by_chiplet
from fusewright.schedule.tiled.results import Results, staging_bytes
from fusewright.schedule.tiled.rings import Corner, Ring, Tile, await_commits, commit
from fusewright.schedule.tiled.softmax import OnlineSoftmax
from fusewright.schedule.tiled.staging import Operand, Staging, stage
from fusewright.schedule.vectors import vector_index
from fusewright.target.chip import Chip

_RESERVED_BYTES = 1024


@dataclass(frozen=True)
class TiledAttention:
    warps: int  # each has one band of rows
    keys: int  # in a step
    stages: int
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
        return self.attention.batch.size * -(-self.attention.row.size // self.rows)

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
        _Kernel(self, emitter).emit()


def attention_configs(nest: Nest, chip: Chip) -> list[TiledAttention]:
    """The likeliest first."""
    found = find_attention(nest) if chip.lanes > 1 else None
    if found is None:
        return []
    operands = [found.dot.left, found.dot.right, found.values]
    atom = choose_atom(operands, operands, DType.F32, found.depth.size, chip)
    if warp_atom(atom).operand.bits != 16:
        atom = fma_atom(DType.F32, chip.lanes)
    return sorted(_configs(found, atom, chip), key=_clocks)


def _configs(found: Attention, atom: Atom, chip: Chip) -> Iterator[TiledAttention]:
    warps = (
        (atom.warps, 2 * atom.warps, 3 * atom.warps)
        if isinstance(atom, GroupAtom)
        else (1, 2, 4, 8)
    )
    for count in warps:
        for keys in (32,) if is_fma(atom) else (64, 128):
            for stages in (2, 3, 1):
                config = TiledAttention(count, keys, stages, chip.chiplets, found, atom, chip)
                registers = config.columns // 2 + keys * 3 // 4 + 48
                by_registers = chip.registers // (config.threads * registers)
                by_memory = (chip.shared_bytes + _RESERVED_BYTES) // (
                    config.shared_bytes + _RESERVED_BYTES
                )
                if min(by_registers, by_memory) and (registers < 256 or keys < 128):
                    yield replace(config, resident_blocks=min(by_registers, by_memory, 3))


def _clocks(config: TiledAttention) -> float:
    found, chip = config.attention, config.chip
    rounds = -(-config.blocks() // chip.processors)
    area, width = config.rows * config.keys, found.depth.size + config.columns
    arithmetic = area * width / (64 if is_fma(config.atom) else 2048) + area / 24
    arithmetic *= max(1, 128 / config.threads)
    moved = sum(each.shape.bytes for each in config.stagings[1:]) / 32
    stalls = (1000 if config.stages == 1 else 300) / min(rounds, config.resident_blocks)
    steps = -(-found.key.size // config.keys)
    return rounds * (steps * (max(arithmetic, moved) + stalls) + 8 * config.rows) + config.stages


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


class _Kernel:
    def __init__(self, config: TiledAttention, emitter: Emitter) -> None:
        self.config, self.emitter, found = config, emitter, config.attention
        thread = emitter.bind("thread", lang.thread(), config.threads)
        block = by_chiplet(emitter, config.blocks(), config.chiplets)
        tiles, batches = config.blocks() // found.batch.size, found.batch.size
        # Under a causal mask the last rows have the most to do, so they go first.
        if found.band[1] is None or config.chiplets > 1:
            batch, tile = block // tiles, tiles - 1 - block % tiles
        else:
            batch, tile = block % batches, tiles - 1 - block // batches
        self.first_row, self.point = tile * config.rows, {found.batch: batch}
        self.scores, self.mixes = (
            Shape(config.rows, columns, (config.warps, 1)).engine(emitter, config.atom, thread)
            for columns in (config.keys, config.columns)
        )
        self.first, self.count = self._steps()
        zero = Index.of(0)
        corners: Sequence[Corner] = (
            lambda step: (self.first_row, zero),
            lambda step: (self._first_key(step), zero),
            lambda step: (zero, self._first_key(step)),
        )
        self.rings = [
            Ring(
                emitter,
                name,
                staging,
                thread=thread,
                point=self.point,
                corner=corner,
                stages=stages,
                results=1,
            )
            for name, staging, corner, stages in zip(
                "qkv", config.stagings, corners, (1, config.stages, config.stages), strict=True
            )
        ]
        shape = config.weights_shape
        self.weights = SharedTiles.declare("weights", shape, 1) if shape else None

    def _steps(self) -> tuple[Index, Index]:
        """The first tile of keys that any of the block's rows can see, and how many there are."""
        config, emitter = self.config, self.emitter
        (lowest, highest), tiles = (
            config.attention.band,
            -(-config.attention.key.size // config.keys),
        )
        if lowest is None and highest is None:
            return Index.of(0), Index.of(tiles)

        def tile(key: Index, least: lang.Value | int) -> lang.Value:
            return lang.maximum(lang.minimum(emitter.index(key // config.keys), tiles - 1), least)

        first = tile(Index.of(0) if lowest is None else self.first_row + lowest, 0)
        edge = (
            Index.of(tiles * config.keys)
            if highest is None
            else self.first_row + config.rows - 1 + highest
        )
        more = emitter.bind("more", tile(edge, first) - first, tiles)
        return Index.of(0) if lowest is None else emitter.bind("first", first, tiles), more + 1

    def _first_key(self, step: Index) -> Index:
        tiles = -(-self.config.attention.key.size // self.config.keys)
        number = self.first + step
        if number.bounds[1] >= tiles:  # only by its bounds: no step past the last is taken
            number = self.emitter.bind("tile", self.emitter.index(number), tiles)
        return number * self.config.keys

    def _request(self, ring: Ring, step: Index) -> None:
        if (exists := self.emitter.below(step, self.count)) is not False:
            with self.emitter.when(exists):
                ring.request(step)

    def emit(self) -> None:
        config, emitter, found = self.config, self.emitter, self.config.attention
        queries, keys, values = self.rings
        stages, zero = config.stages, Index.of(0)
        emitter.frame.wait()
        queries.request(zero)
        # A batch of copies holds one step's keys and the values of the step before.
        for batch in range(stages):
            self._request(keys, Index.of(batch))
            if batch:
                self._request(values, Index.of(batch - 1))
            commit(self.rings)

        def refill(step: Index) -> None:
            self._request(keys, step + stages)
            self._request(values, step + stages - 1)
            commit(self.rings)

        softmax, mixed = (
            OnlineSoftmax(self.scores, found, self.point, self.first_row),
            self.mixes.zeros(),
        )
        await_commits(self.rings, stages - 1)
        left = queries.receive(zero)
        (dots,) = self.scores.product(left, keys.receive(zero), found.depth.size)
        self.scores.finish()
        refill(zero)
        weights = lang.Variable(self._narrow(softmax.weigh(dots.get(), self._first_key(zero))))

        step = emitter.axis("step", self.count.bounds[1] - 1)
        if step.size:
            with lang.loop(0, emitter.index(self.count - 1)) as counter, emitter.scope():
                emitter.known[step] = counter
                await_commits(self.rings, stages - 1)
                tiles = keys.receive(step.index + 1), values.receive(step.index)
                (dots,) = self.scores.product(left, tiles[0], found.depth.size)
                self.mixes.multiply(mixed, self._operand(weights.get()), tiles[1], config.keys)
                self.scores.finish(1)
                fresh = softmax.weigh(dots.get(), self._first_key(step.index + 1))
                self.mixes.finish()
                refill(step.index + 1)
                weights.set(self._narrow(fresh))
                mixed[0].set(mixed[0].get() * softmax.correction(self.mixes))

        axes, corner = (found.row, found.column), (self.first_row, zero)
        results = Results(self.mixes, found.value, found.place, axes, corner, self.point)
        await_commits(self.rings, 0)
        last = values.receive(self.count - 1)
        self.mixes.multiply(mixed, self._operand(weights.get()), last, config.keys)
        peaks, totals, poison = softmax.finish(self.mixes)
        self.mixes.finish()
        results.store({MIXED: [mixed[0].get() * poison]}, {PEAK: peaks, TOTAL: totals})

    def _narrow(self, weights: lang.Value) -> lang.Value:
        return weights.to(self.scores.atom.operand)

    def _operand(self, weights: lang.Value) -> Left:
        if self.weights is None:
            return weights
        engine, zero = self.scores, Index.of(0)
        for n in range(0, engine.width, 2):
            row, key = engine.place(vector_index(2) + n)
            at = self.weights.offset(zero, engine.first_row(0) + row, key)
            self.emitter.write(self.weights.array, at, weights[n : n + 2])
        return Tile(self.weights, zero)
