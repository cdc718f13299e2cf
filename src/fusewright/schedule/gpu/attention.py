"""The attention schedule: its configs, and a kernel that takes queries past their keys."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, likely
from fusewright.core.index import Index, unflatten
from fusewright.core.scalar import Op
from fusewright.core.strides import is_below
from fusewright.errors import KernelError
from fusewright.fusion.attention import PV, Attention
from fusewright.fusion.band import Band
from fusewright.fusion.expr import index_value, lookups, tensors
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import WgmmaAtom, fma_atom
from fusewright.schedule.bands import visible_tiles
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.atoms import Atom, as_operand, choose_atom, transposes
from fusewright.schedule.gpu.epilogue import TileStore
from fusewright.schedule.gpu.estimates import AttentionEstimate
from fusewright.schedule.gpu.key_splits import WIDTH, Parts
from fusewright.schedule.gpu.operands import Operand
from fusewright.schedule.gpu.order import by_chiplet
from fusewright.schedule.gpu.softmax import RowState
from fusewright.target.chip import Chip

_RESERVED_BYTES = 1024
_LEAST_DEPTH = 16  # of a 16-bit matrix instruction
_SPLITS = (1, 4, 8, 16, 32)
_USUAL_KEYS = 1024  # where data says how many there are
_LATENCY = 1800  # clocks from asking for a tile to its arrival
_MEETING_STEPS = 3  # that take as long as the meeting of splits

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
    def is_decoding(self) -> bool:
        """Whether a few queries meet as many keys as data says, which is bound by waiting."""
        found = self.attention
        return found.band.follows_data and likely(found.row.size) <= self.atom.warp.m

    @property
    def usual_steps(self) -> int:
        most = -(-_USUAL_KEYS // self.keys) if self.attention.band.follows_data else self.steps()
        return min(self.steps(), most)

    @property
    def least_share(self) -> int:
        """The steps of a split, if the usual number of keys were to fill the chip once."""
        slots = self.chip.processors * self.resident_blocks * self.splits
        return -(-self.usual_steps * likely(self.blocks()) // slots)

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
        if configs := list(_configs(found, atom, chip, steps, staged or {})):
            # A step that is longer than a page would lose TMA.
            fewest = min(map(_without_tma, configs))
            return sorted((each for each in configs if _without_tma(each) == fewest), key=_clocks)
    raise KernelError(f"no tiles of this attention fit the shared memory of {chip.name}")


def _without_tma(config: TiledAttention) -> int:
    stagings = config.stagings if config.chip.bulk_copy else ()
    sources = (each.source for each in stagings if each.atom is not lang.CopyAtom.TILE)
    return sum(isinstance(each, Operand) and bool(lookups(each.value)) for each in sources)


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
            config = replace(
                config, resident_blocks=min(by_registers, by_memory, 3 + config.is_decoding)
            )
            most = min(chip.processors // likely(config.blocks()), config.steps())
            # One sequence of a batch may be far longer than the others.
            is_uneven = (
                config.steps() > 4 * config.usual_steps and likely(found.row.size) <= atom.warp.m
            )
            least = _SPLITS[is_uneven]
            yield from (
                replace(config, splits=n) for n in _SPLITS if least <= n <= max(most, least)
            )


def _clocks(config: TiledAttention) -> float:
    blocks, steps, chip = likely(config.blocks()), config.usual_steps, config.chip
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
    moved = sum(each.shape.bytes for each in config.stagings[len(found.dots) :]) / 32
    return AttentionEstimate(
        *(chip.processors, config.resident_blocks, config.stages, max(arithmetic, moved)),
        epilogue=8 * config.rows,
        meeting=2500 + 40 * config.splits if config.splits > 1 else 0,
        is_single=config.is_single,
    )


class AttentionKernel:
    def __init__(self, config: TiledAttention, emitter: Emitter) -> None:
        self.config, self.emitter, found = config, emitter, config.attention
        self.mma = lang.TiledMma(config.atom, (config.warps, 1))
        block = by_chiplet(emitter, config.blocks(), config.chiplets)
        batches, tiles = found.batch.size, -(-found.row.size // config.rows)
        # Splits that have no keys come last, and so hold up no other block.
        self.split, block = unflatten(block, (config.splits, batches * tiles))
        self.tile = block
        # Under a causal mask the last rows have the most to do, so they go first.
        if not found.band or config.chiplets > 1:
            batch, tile = block // tiles, tiles - 1 - block % tiles
        else:
            batch, tile = block % batches, tiles - 1 - block // batches
        self.results = TileStore(
            emitter, found, batch, (tile * config.rows, Index.of(0)), *[WIDTH] * (config.splits > 1)
        )
        self.first_row, self.point = tile * config.rows, self.results.point
        self.first = Index.of(0)  # tile of keys, which is known once the launch before has ended
        self.key_tiles = 1 if config.is_single else -(-found.key.size // config.keys)
        most = config.steps(greatest)
        shared = max(-(-most // config.splits), min(config.least_share + _MEETING_STEPS, most))
        self.most_steps = 1 if config.is_single else shared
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

    def _steps(self) -> tuple[Index, Index, lang.Value]:
        """This block's first tile of keys, how many it takes, and how many splits take any."""
        config, emitter, found = self.config, self.emitter, self.config.attention
        tiles, most, busy = self.key_tiles, self.most_steps, lang.literal(1, DType.I32)
        if not found.band and config.splits == 1:
            return Index.of(0), Index.of(tiles), busy
        first, last = self._tiles(found.band)
        if config.splits > 1:
            count, least = last - first + 1, config.least_share
            share = lang.maximum(lang.compute(Op.DIV, count - 1, config.splits) + 1, least)
            share = lang.select(count <= least + _MEETING_STEPS, count, share)
            busy = lang.compute(Op.DIV, count - 1, share) + 1
            first += share * emitter.index(self.split).to(DType.I32)
            last = lang.minimum(last, first + share - 1)
            first = lang.minimum(first, last)
        start = emitter.bind("first", first, tiles if found.band.firsts or config.splits > 1 else 1)
        return start, emitter.bind("more", last - first, most) + 1, busy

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
        mma, results, frame = self.mma, self.results, emitter.frame
        # The next launch's weights must not overtake a decoding step's keys.
        is_decoding = config.is_decoding
        edges = (index_value(each.base) for each in (*found.band.firsts, *found.band.lasts))
        if not (is_decoding and all(map(frame.may_read, tensors(*edges)))):
            frame.wait(release=not is_decoding)
        self.first, count, busy = self._steps()
        is_busy = config.splits == 1 or emitter.index(self.split) < busy
        if not frame.waited:
            self._prefetch(count)
        frame.wait(release=False)
        with emitter.when(is_busy):
            self.queries.start()
            self.pipeline.start(0, count)
        if is_decoding:
            lang.launch_dependents()
        parts = Parts(
            results,
            self.tile,
            config.blocks() // config.splits,
            config.splits,
            (config.rows, config.columns),
        )
        with emitter.when(is_busy):
            pv, state = self._attend(count)
            with emitter.when(config.splits == 1 or busy.eq(1)):
                results.store(mma, {PV: pv}, state.finish())
            if config.splits > 1:
                with emitter.when(busy > 1):
                    parts.store(mma, self.split, pv, state.finish())
        if config.splits > 1:
            with emitter.when(busy > 1):
                parts.merge(found.rate, busy)

    def _prefetch(self, count: Index) -> None:
        """The launch before may still write a cache, but L2 keeps up with that."""
        config, emitter = self.config, self.emitter
        step = emitter.axis("step", min(config.stages + 1, self.most_steps))
        with emitter.loop(step, emitter.least(count, step.size)):
            key = self._first_key(step.index)
            for staging in config.stagings[len(config.attention.dots) :]:
                assert isinstance(staging.source, Operand)
                staging.source.prefetch(self.point, config.attention.key, key, config.keys)

    def _attend(self, count: Index) -> tuple[lang.Tensor, RowState]:
        config, emitter, found = self.config, self.emitter, self.config.attention
        mma, pipeline = self.mma, self.pipeline
        state = RowState(found, self.results, mma, (config.rows, config.keys))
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
        return pv, state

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
        emitter, found = self.emitter, self.config.attention
        (_, last), (_, final) = self._tiles(found.band), self._tiles(found.band.certain)
        is_low = lang.fold(Op.OR, state.row_max.get() <= least_max).to(DType.I32)
        is_low = lang.block_reduce(Op.MAX, is_low).eq(1)
        is_needed = lang.all_of(is_low, emitter.below(self.split, 1))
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
