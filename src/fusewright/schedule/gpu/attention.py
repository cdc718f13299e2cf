"""The attention schedule: its configs, and a kernel that takes queries past their keys."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, likely
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.core.strides import is_below
from fusewright.errors import KernelError
from fusewright.fusion.attention import PV, Attention
from fusewright.fusion.band import Band
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import WgmmaAtom, fma_atom
from fusewright.schedule.bands import visible_tiles
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.atoms import Atom, as_operand, choose_atom, transposes
from fusewright.schedule.gpu.epilogue import TileStore
from fusewright.schedule.gpu.estimates import AttentionEstimate
from fusewright.schedule.gpu.operands import Operand
from fusewright.schedule.gpu.order import by_chiplet
from fusewright.schedule.gpu.softmax import RowState
from fusewright.schedule.gpu.splits import gathered
from fusewright.target.chip import Chip

_RESERVED_BYTES = 1024
_LEAST_DEPTH = 16  # of a 16-bit matrix instruction
_SPLITS = (1, 4, 8, 16, 32)

# By rows and keys. They are slow to find, so the configs of one attention share them.
_Staged = dict[tuple[int, int], tuple[lang.Staging, ...]]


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
    is_single: bool = False  # only for runs with one tile of keys
    staged: _Staged = field(default_factory=dict, repr=False, compare=False)

    @property
    def threads(self) -> int:
        return self.warps * self.chip.lanes

    @property
    def rows(self) -> int:
        return self.warps * self.atom.warp.m

    @property
    def columns(self) -> int:
        return lang.cdiv(self.attention.column.size, self.atom.warp.n) * self.atom.warp.n

    def blocks(self, nest: Nest | None = None) -> int:
        return self.attention.batch.size * -(-self.attention.row.size // self.rows) * self.splits

    def steps(self, size: Callable[[int], int] = likely) -> int:
        """At most how many tiles of keys a tile of queries sees, by some measure of extents."""
        found, keys = self.attention, size(self.attention.key.size)
        most = found.band.most_keys(min(self.rows, size(found.row.size)), keys)
        return min(-(-(most - 1) // self.keys) + 1, -(-keys // self.keys))

    @property
    def stagings(self) -> tuple[lang.Staging, ...]:
        """Of each dot's queries, each dot's keys, and the values."""
        if (tile := (self.rows, self.keys)) not in self.staged:
            self.staged[tile] = self._stagings()
        return self.staged[tile]

    def _stagings(self) -> tuple[lang.Staging, ...]:
        found, dtype = self.attention, self.atom.warp.operand
        row, flips = lang.Staging.ROW_BYTES // dtype.bytes, transposes(self.atom, self.chip)
        dots = [(k, lang.cdiv(k.size, row) * row, dot) for k, dot in found.dots]
        operands = (
            *((dot.left, found.row, k, self.rows, length) for k, length, dot in dots),
            *((dot.right, found.key, k, self.keys, length) for k, length, dot in dots),
            (found.values, found.column, found.key, self.columns, self.keys),
        )
        return tuple(
            lang.Staging(
                Operand(as_operand(value, dtype), outer, along),
                (lines, length),
                self.chip,
                transposes=flips,
            )
            for value, outer, along, lines, length in operands
        )

    @property
    def shared_bytes(self) -> int:
        # Where the result's layout is not the operand's, weights go through shared memory.
        atom, dots = self.atom.warp, len(self.attention.dots)
        total = 0 if atom.feeds_itself else self.rows * self.keys * atom.operand.bytes
        for number, each in enumerate(self.stagings):
            total += (1 if number < dots else self.stages) * each.stage_bytes + 128
            total += 0 if each.is_direct else each.shape.bytes
        return total + self.warps * (lang.TiledMma.scratch_bytes(atom) + 256)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        AttentionKernel(self, emitter).emit()


def attention_configs(
    found: Attention, chip: Chip, staged: _Staged | None = None
) -> list[TiledAttention]:
    """The likeliest first."""
    atom = choose_atom(found.operands, found.operands, DType.F32, found.depth, chip)
    # A head that fills no instruction gains nothing from one, and would have its weights rounded.
    if atom.warp.operand.bits != 16 or found.depth < _LEAST_DEPTH:
        atom = fma_atom(DType.F32, chip.lanes)
    # Wide heads fit into a small shared memory only with fewer keys in a step.
    for steps in ((32,), (16,), (8,)) if atom.warp.is_fma else ((64, 128), (32,), (16,)):
        if configs := sorted(_configs(found, atom, chip, steps, staged or {}), key=_clocks):
            return configs
    raise KernelError(f"no tiles of this attention fit the shared memory of {chip.name}")


def _configs(
    found: Attention, atom: Atom, chip: Chip, steps: Sequence[int], staged: _Staged
) -> Iterator[TiledAttention]:
    warps = [n * atom.warps for n in (1, 2, 3)] if isinstance(atom, WgmmaAtom) else [1, 2, 4, 8]
    for count, keys, stages in itertools.product(warps, steps, (2, 3, 1)):
        config = TiledAttention(
            count, keys, stages, 1, chip.chiplets, found, atom, chip, staged=staged
        )
        if isinstance(atom, WgmmaAtom) and not config.stagings[-1].shape.has_whole_rows:
            continue  # wgmma reads whole swizzle rows
        registers = config.columns // 2 + keys * (2 * len(found.dots) + 1) // 4 + 48
        by_registers = chip.registers // (config.threads * registers)
        by_memory = (chip.shared_bytes + _RESERVED_BYTES) // (config.shared_bytes + _RESERVED_BYTES)
        if min(by_registers, by_memory) and (registers < 256 or keys < 128):
            config = replace(config, resident_blocks=min(by_registers, by_memory, 3))
            most = min(chip.processors // likely(config.blocks()), config.steps())
            yield from (replace(config, splits=n) for n in _SPLITS if n <= max(most, 1))


def _clocks(config: TiledAttention) -> float:
    return estimate(config).clocks(likely(config.blocks()), -(-config.steps() // config.splits))


def estimate(config: TiledAttention) -> AttentionEstimate:
    found, chip = config.attention, config.chip
    area, width = config.rows * config.keys, found.depth + config.columns
    arithmetic = area * width / (64 if config.atom.warp.is_fma else 2048) + area / 24
    arithmetic *= max(1, 128 / config.threads)
    moved = sum(each.shape.bytes for each in config.stagings[len(found.dots) :]) / 32
    return AttentionEstimate(
        *(chip.processors, config.resident_blocks, config.stages, max(arithmetic, moved)),
        epilogue=8 * config.rows,
        meeting=2500 + 200 * config.splits if config.splits > 1 else 0,
        is_single=config.is_single,
    )


class AttentionKernel:
    def __init__(self, config: TiledAttention, emitter: Emitter) -> None:
        self.config, self.emitter, found = config, emitter, config.attention
        self.mma = lang.TiledMma(config.atom, (config.warps, 1))
        block = by_chiplet(emitter, config.blocks(), config.chiplets)
        self.block, batches = block, found.batch.size
        tiles, block = -(-found.row.size // config.rows), block // config.splits
        # Under a causal mask the last rows have the most to do, so they go first.
        if not found.band or config.chiplets > 1:
            batch, tile = block // tiles, tiles - 1 - block % tiles
        else:
            batch, tile = block % batches, tiles - 1 - block // batches
        self.results = TileStore(emitter, found, batch, (tile * config.rows, Index.of(0)))
        self.first_row, self.point = tile * config.rows, self.results.point
        self.first = Index.of(0)  # tile of keys, which is known once the launch before has ended
        self.key_tiles = 1 if config.is_single else -(-found.key.size // config.keys)
        self.most_steps = 1 if config.is_single else -(-config.steps(greatest) // config.splits)
        dots = len(found.dots)
        queries, (*keys, values) = config.stagings[:dots], config.stagings[dots:]

        def tiles_of(step: lang.Value) -> list[lang.StagedTile]:
            """A step's keys come with the values of the step before."""
            key = self._first_key(emitter.index_of(step))
            return [
                *(each.at(self.point, key, 0) for each in keys),
                values.at(self.point, 0, key, lag=1),
            ]

        self.queries = lang.Pipeline(
            lambda _: [each.at(self.point, self.first_row, 0) for each in queries],
            1,
            stages=1,
            starts=False,
        )
        steps = self.most_steps if found.band.least_max is None else greatest(self.key_tiles)
        self.pipeline = lang.Pipeline(
            tiles_of, steps, stages=config.stages, starts=False, refills=False
        )

    def _steps(self) -> tuple[Index, Index, lang.Value | bool]:
        """This block's first tile of keys, how many it takes, and whether they are its own.

        A split that is left with none repeats a tile, and its weights count for nothing.
        """
        config, emitter, found = self.config, self.emitter, self.config.attention
        tiles, most = self.key_tiles, self.most_steps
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
        rows = self.first_row, self.first_row + min(config.rows, greatest(found.row.size)) - 1
        return visible_tiles(self.emitter, band, found.key.size, self.point, rows, config.keys)

    def _first_key(self, step: Index) -> Index:
        number, tiles = self.first + step, self.key_tiles
        # Only its bounds can pass the end: no step past the last is taken.
        if not is_below(number, Index.of(tiles)):
            number = self.emitter.bind("tile", self.emitter.index(number), tiles)
        return number * self.config.keys

    def emit(self) -> None:
        config, emitter, found = self.config, self.emitter, self.config.attention
        mma, pipeline, results = self.mma, self.pipeline, self.results
        emitter.frame.wait()
        self.queries.start()
        self.first, count, is_own = self._steps()
        pipeline.start(0, count)
        state = RowState(found, results, mma, (config.rows, config.keys))
        pv = mma.make_fragment_C((config.rows, config.columns))

        queries, (*keys, _) = self.queries.wait(0), pipeline.wait(0)
        dots = self._dots(queries, keys)
        mma.wait()
        weights = lang.Variable(self._narrow(state.weigh(dots, self._first_key(Index.of(0)))))

        step = emitter.axis("step", count.bounds[1] - 1)
        if step.size:
            with lang.loop(0, emitter.index(count - 1)) as counter:
                emitter.known[step] = counter
                # Were this branch last, LLVM would sink the softmax past it, and past the wait.
                pipeline.release(step.index)
                *keys, values = pipeline.wait(step.index + 1)
                dots = self._dots(queries, keys)
                mma.gemm(pv, weights.get(), values)
                mma.wait(1)
                fresh = state.weigh(dots, self._first_key(step.index + 1))
                mma.wait()
                weights.set(self._narrow(fresh))
                state.correct(pv)

        pipeline.release(count - 1)
        mma.gemm(pv, weights.get(), pipeline.wait(count)[-1])
        mma.wait()
        if found.band.least_max is not None:
            self._go_past_band(found.band.least_max, count, state, queries, pv)

        if config.splits == 1:
            results.store(mma, {PV: pv}, state.finish())
            return
        warps_row = self.first_row + emitter.thread // config.chip.lanes * config.atom.warp.m
        with (
            emitter.when(emitter.below(warps_row, found.row.size)),
            gathered(
                emitter, state.part(pv, is_own), self.block, config.blocks(), config.splits
            ) as parts,
        ):
            state.merge(pv, parts)
            results.store(mma, {PV: pv}, state.finish())

    def _go_past_band(
        self,
        least_max: float,
        count: Index,
        state: RowState,
        queries: Sequence[Any],
        pv: lang.Tensor,
    ) -> None:
        """Takes the keys behind a finite mask too, if a row has met none that outweighs them.

        That is rare, so these steps do not overlap. The first split takes them all.
        """
        config, emitter, found = self.config, self.emitter, self.config.attention
        (_, last), (_, final) = self._tiles(found.band), self._tiles(found.band.certain)
        is_low = lang.fold(Op.OR, state.row_max.get() <= least_max).to(DType.I32)
        is_low = lang.block_reduce(Op.MAX, is_low).eq(1)
        is_needed = lang.all_of(is_low, emitter.below(self.block % config.splits, 1))
        more = lang.select(is_needed, final - last, 0)
        with lang.loop(0, more) as counter:
            step = emitter.bind("step", emitter.index(count) + counter, self.key_tiles)
            self.first = emitter.bind("tile", last + 1 + counter, self.key_tiles) - step
            self.pipeline.start(step, step + 1)
            dots = self._dots(queries, self.pipeline.wait(step)[:-1])
            self.mma.wait()
            weights = self._narrow(state.weigh(dots, self._first_key(step)))
            state.correct(pv)
            self.pipeline.release(step)
            self.mma.gemm(pv, weights, self.pipeline.wait(step + 1)[-1])
            self.mma.wait()

    def _dots(self, queries: Sequence[Any], keys: Sequence[Any]) -> list[lang.Tensor]:
        config, dots = self.config, []
        for left, right, (depth, _) in zip(queries, keys, config.attention.dots, strict=True):
            dots.append(self.mma.make_fragment_C((config.rows, config.keys)))
            self.mma.gemm(dots[-1], left, right, accumulate=False, depth=depth.size)
        return dots

    def _narrow(self, weights: lang.Value) -> lang.Value:
        return weights.to(self.config.atom.warp.operand)
