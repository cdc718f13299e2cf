"""The attention schedule's configs, the likeliest first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.fusion.attention import PV, Attention
from fusewright.fusion.band import Band
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import WgmmaAtom
from fusewright.kernel.ir import SWIZZLE_ROW
from fusewright.schedule.bands import visible_tiles
from fusewright.schedule.emitter import Emitter, all_of, masked
from fusewright.schedule.generic.team import Team
from fusewright.schedule.gpu.atoms import as_operand, choose_atom
from fusewright.schedule.gpu.engines import (
    Atom,
    Left,
    Shape,
    feeds_itself,
    fma_atom,
    is_fma,
    transposes,
    warp_atom,
)
from fusewright.schedule.gpu.order import by_chiplet
from fusewright.schedule.gpu.results import TileStore, staging_bytes
from fusewright.schedule.gpu.rings import Corner, Elements, Ring, Tile, await_commits, commit
from fusewright.schedule.gpu.softmax import RowState
from fusewright.schedule.gpu.splits import gathered
from fusewright.schedule.gpu.staging import Operand, Staging, stage
from fusewright.schedule.gpu.swizzle import SharedTiles, TileShape
from fusewright.schedule.liveness import Box, leave_if_dead
from fusewright.schedule.vectors import vector_index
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
        """Of each dot's queries, each dot's keys, and the values."""
        found, dtype = self.attention, warp_atom(self.atom).operand
        dots = [(k, _rounded_up(k.size, SWIZZLE_ROW // dtype.bytes), dot) for k, dot in found.dots]
        operands = (
            *((dot.left, found.row, k, self.rows, length) for k, length, dot in dots),
            *((dot.right, found.key, k, self.keys, length) for k, length, dot in dots),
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
    def ring_stages(self) -> list[int]:
        dots = len(self.attention.dots)
        return [1] * dots + [self.stages] * (dots + 1)

    @property
    def weights_shape(self) -> TileShape | None:
        """Where the result's layout is not the operand's, weights make a round trip."""
        dtype = warp_atom(self.atom).operand
        return None if feeds_itself(self.atom) else TileShape(dtype, self.rows, self.keys)

    @property
    def shared_bytes(self) -> int:
        total = self.weights_shape.bytes if self.weights_shape else 0
        for stages, each in zip(self.ring_stages, self.stagings, strict=True):
            total += stages * each.stage_bytes + 128 + (0 if each.is_direct else each.shape.bytes)
        return total + self.warps * (staging_bytes(warp_atom(self.atom).m, 4) + 256)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        AttentionKernel(self, emitter).emit()


def attention_configs(found: Attention, chip: Chip) -> list[TiledAttention]:
    """The likeliest first."""
    atom = choose_atom(found.operands, found.operands, DType.F32, found.depth, chip)
    # A head that fills no instruction gains nothing from one, and would have its weights rounded.
    if warp_atom(atom).operand.bits != 16 or found.depth < _LEAST_DEPTH:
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
        if isinstance(atom, WgmmaAtom)
        else (1, 2, 4, 8)
    )
    for count in warps:
        for keys in steps:
            for stages in (2, 3, 1):
                config = TiledAttention(count, keys, stages, 1, chip.chiplets, found, atom, chip)
                values = config.stagings[-1].shape
                if isinstance(atom, WgmmaAtom) and values.pitch != values.row:
                    continue  # a group's instruction reads whole swizzle rows
                registers = config.columns // 2 + keys * (2 * len(found.dots) + 1) // 4 + 48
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
    area, width = config.rows * config.keys, found.depth + config.columns
    arithmetic = area * width / (64 if is_fma(config.atom) else 2048) + area / 24
    arithmetic *= max(1, 128 / config.threads)
    moved = sum(each.shape.bytes for each in config.stagings[len(found.dots) :]) / 32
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


class AttentionKernel:
    def __init__(self, config: TiledAttention, emitter: Emitter) -> None:
        self.config, self.emitter, found = config, emitter, config.attention
        thread = self.thread = emitter.bind("thread", lang.thread(), config.threads)
        block = by_chiplet(emitter, config.blocks(), config.chiplets)
        self.block, batches = block, found.batch.size
        tiles, block = config.blocks() // config.splits // batches, block // config.splits
        # Under a causal mask the last rows have the most to do, so they go first.
        if not found.band or config.chiplets > 1:
            batch, tile = block // tiles, tiles - 1 - block % tiles
        else:
            batch, tile = block % batches, tiles - 1 - block // batches
        self.first_row, self.point = tile * config.rows, {found.batch: batch}
        box: Box = {found.row: (self.first_row, config.rows), found.column: (0, found.column.size)}
        leave_if_dead(emitter, found.place.substitute(self.point), box)
        self.scores, self.mixes = (
            Shape(config.rows, columns, (config.warps, 1)).engine(emitter, config.atom, thread)
            for columns in (config.keys, config.columns)
        )
        zero = Index.of(0)
        corners: Sequence[Corner] = (
            *[lambda step: (self.first_row, zero)] * len(found.dots),
            *[lambda step: (self._first_key(step), zero)] * len(found.dots),
            lambda step: (zero, self._first_key(step)),
        )
        names = [*(f"{side}{n or ''}" for side in "qk" for n in range(len(found.dots))), "v"]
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
                names, config.stagings, corners, config.ring_stages, strict=True
            )
        ]
        shape = config.weights_shape
        self.weights = SharedTiles.declare("weights", shape, 1) if shape else None

    def _steps(self) -> tuple[Index, Index, lang.Value | bool]:
        """This block's first tile of keys, how many it takes, and whether they are its own.

        A split that is left with none repeats a tile, and its weights count for nothing.
        """
        config, emitter, found = self.config, self.emitter, self.config.attention
        tiles, most = -(-found.key.size // config.keys), -(-config.steps // config.splits)
        if not found.band and config.splits == 1:
            return Index.of(0), Index.of(tiles), True
        first, last = self._tiles(found.band)
        is_own: lang.Value | bool = True
        if config.splits > 1:
            share = lang.compute(Op.DIV, last - first, config.splits) + 1
            first += share * emitter.index(self.block % config.splits)
            is_own, last = first <= last, lang.minimum(last, first + share - 1)
            first = lang.minimum(first, last)
        start = emitter.bind("first", first, tiles if found.band.firsts or config.splits > 1 else 1)
        return start, emitter.bind("more", last - first, most) + 1, is_own

    def _tiles(self, band: Band) -> tuple[lang.Value, lang.Value]:
        config, found = self.config, self.config.attention
        rows = self.first_row, self.first_row + min(config.rows, found.row.size) - 1
        return visible_tiles(self.emitter, band, found.key.size, self.point, rows, config.keys)

    def _first_key(self, step: Index) -> Index:
        tiles = -(-self.config.attention.key.size // self.config.keys)
        number = self.first + step
        if number.bounds[1] >= tiles:  # only by its bounds: no step past the last is taken
            number = self.emitter.bind("tile", self.emitter.index(number), tiles)
        return number * self.config.keys

    def _request(self, rings: Sequence[Ring], step: Index) -> None:
        if (exists := self.emitter.below(step, self.count)) is not False:
            with self.emitter.when(exists):
                for ring in rings:
                    ring.request(step)

    def emit(self) -> None:
        config, emitter, found = self.config, self.emitter, self.config.attention
        queries, (*keys, values) = self.rings[: len(found.dots)], self.rings[len(found.dots) :]
        stages, zero = config.stages, Index.of(0)
        emitter.frame.wait()
        for ring in queries:
            ring.request(zero)
        self.first, self.count, is_own = self._steps()
        # A batch of copies holds one step's keys and the values of the step before.
        for batch in range(stages):
            self._request(keys, Index.of(batch))
            if batch:
                self._request([values], Index.of(batch - 1))
            commit(self.rings)

        def refill(step: Index) -> None:
            self._request(keys, step + stages)
            self._request([values], step + stages - 1)
            commit(self.rings)

        softmax, mixed = (
            RowState(self.scores, found, self.point, self.first_row),
            self.mixes.zeros(),
        )
        await_commits(self.rings, stages - 1)
        left = [ring.receive(zero) for ring in queries]
        dots = self._dots(left, [ring.receive(zero) for ring in keys])
        self.scores.finish()
        weights = lang.Variable(
            self._narrow(softmax.weigh([each.get() for each in dots], self._first_key(zero)))
        )

        step = emitter.axis("step", self.count.bounds[1] - 1)
        if step.size:
            with lang.loop(0, emitter.index(self.count - 1)) as counter, emitter.scope():
                emitter.known[step] = counter
                # Were this branch last, LLVM would sink the softmax past it, and past the wait.
                refill(step.index)
                await_commits(self.rings, stages - 1)
                tiles = [ring.receive(step.index + 1) for ring in keys]
                tile = values.receive(step.index)
                dots = self._dots(left, tiles)
                self.mixes.multiply(mixed, self._operand(weights.get()), tile, config.keys)
                self.scores.finish(1)
                fresh = softmax.weigh(
                    [each.get() for each in dots], self._first_key(step.index + 1)
                )
                self.mixes.finish()
                weights.set(self._narrow(fresh))
                mixed[0].set(mixed[0].get() * softmax.correction(self.mixes))

        axes, corner = (found.row, found.column), (self.first_row, zero)
        results = TileStore(self.mixes, found.value, found.place, axes, corner, self.point)
        if stages == 1:
            refill(self.count - 1)
        await_commits(self.rings, 0)
        last = values.receive(self.count - 1)
        self.mixes.multiply(mixed, self._operand(weights.get()), last, config.keys)
        self.mixes.finish()
        if found.band.least_peak is not None:
            self._go_past_band(found.band.least_peak, softmax, left, mixed)

        def store(sums: lang.Value) -> None:
            results.store({PV: [sums]}, softmax.finish())

        if config.splits == 1:
            store(mixed[0].get())
            return
        with (
            emitter.when(emitter.below(self.first_row + self.mixes.first_row(0), found.row.size)),
            gathered(
                self.mixes, softmax.part(mixed[0].get(), is_own), self.block, config.splits
            ) as each_part,
        ):
            store(softmax.merged(self.mixes, each_part))

    def _go_past_band(
        self,
        least_peak: float,
        softmax: RowState,
        queries: Sequence[Elements],
        mixed: list[lang.Variable],
    ) -> None:
        """Takes the keys behind a finite mask too, if a row has met none that outweighs them.

        That is rare, so these steps do not overlap. The first split takes them all.
        """
        config, emitter, found = self.config, self.emitter, self.config.attention
        (_, last), (_, final) = self._tiles(found.band), self._tiles(found.band.certain)
        is_low = lang.fold(Op.OR, softmax.row_max.get() <= least_peak).to(DType.I32)
        is_low = Team.of(self.thread, config.threads).combine(Op.MAX, is_low).eq(1)
        is_needed = all_of(is_low, emitter.below(self.block % config.splits, 1))
        more = masked(is_needed, final - last, lang.literal(0, DType.I32))
        tiles = -(-found.key.size // config.keys)
        with lang.loop(0, more) as counter, emitter.scope():
            step = emitter.bind("step", emitter.index(self.count) + counter, tiles)
            self.first = emitter.bind("tile", last + 1 + counter, tiles) - step
            for ring in self.rings[len(queries) :]:
                ring.request(step)
            commit(self.rings)
            await_commits(self.rings, 0)
            *keys, values = (ring.receive(step) for ring in self.rings[len(queries) :])
            dots = self._dots(queries, keys)
            self.scores.finish()
            weights = self._narrow(
                softmax.weigh([each.get() for each in dots], self._first_key(step))
            )
            mixed[0].set(mixed[0].get() * softmax.correction(self.mixes))
            self.mixes.multiply(mixed, self._operand(weights), values, config.keys)
            self.mixes.finish()

    def _dots(self, queries: Sequence[Elements], keys: Sequence[Elements]) -> list[lang.Variable]:
        each = zip(queries, keys, self.config.attention.dots, strict=True)
        return [self.scores.product(left, right, depth.size)[0] for left, right, (depth, _) in each]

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
