"""The attention schedule: a kernel that takes tiles of queries past their keys."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, likely, smaller
from fusewright.core.index import Index, unflatten
from fusewright.core.scalar import Op
from fusewright.core.strides import is_below
from fusewright.fusion.attention import PV, Attention
from fusewright.fusion.band import Band
from fusewright.fusion.expr import index_value, substitute, tensors
from fusewright.fusion.nest import Nest
from fusewright.schedule.bands import visible_tiles
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.atoms import Atom
from fusewright.schedule.gpu.attention_feeds import (
    GROUP,
    Feed,
    ProducerFeed,
    SelfFeed,
    Stagings,
    readers,
)
from fusewright.schedule.gpu.attention_order import Rota, paired, snaked
from fusewright.schedule.gpu.attention_results import store_results
from fusewright.schedule.gpu.epilogue import TileStore
from fusewright.schedule.gpu.key_splits import WIDTH, Parts
from fusewright.schedule.gpu.operands import Operand
from fusewright.schedule.gpu.order import by_chiplet
from fusewright.schedule.gpu.score_parts import ScoreParts
from fusewright.schedule.gpu.scores import Scores, line_bytes, spanned_rows
from fusewright.schedule.gpu.softmax import RowSums, Softmax
from fusewright.schedule.loops import hoist
from fusewright.target.chip import Chip, Family

_ZERO = Index.of(0)
_USUAL_KEYS = 1024  # where data says how many there are
_MEETING_STEPS = 3  # that take as long as the meeting of splits


@dataclass(frozen=True)
class Groundwork:
    """What is slow to find, so that the configs of one attention share it."""

    parts: ScoreParts
    stagings: dict[tuple[int, int, bool], Stagings] = field(default_factory=dict)


@dataclass(frozen=True)
class TiledAttention:
    warps: int
    keys: int  # in a step
    stages: int
    splits: int  # blocks that share the keys of a tile of queries
    chiplets: int  # among which heads are shared out
    attention: Attention = field(repr=False)
    atom: Atom = field(repr=False)
    chip: Chip = field(repr=False)
    staged: Groundwork = field(repr=False, compare=False)
    resident_blocks: int = 1
    is_single: bool = False  # only for runs with one tile of keys
    is_persistent: bool = False  # blocks take tiles in turn, and producer warps feed them
    stages_masks: bool = True  # unless they would not fit
    holds_queries: bool = False  # in registers
    takes_turns: bool = False  # its warpgroups, at starting their products
    is_paired: bool = False  # long tiles with short ones, a few heads at a time
    query_stages: int = 1
    bands: int = 1  # of rows, for each warp
    held: int = 0  # the most vectors of a tile that a thread loads a step ahead

    @property
    def threads(self) -> int:
        return self.warps * self.chip.lanes

    @property
    def rows(self) -> int:
        return self.warps * self.bands * self.atom.warp.m

    @property
    def columns(self) -> int:
        return lang.cdiv(self.attention.column.size, self.atom.warp.n) * self.atom.warp.n

    @property
    def tiles(self) -> int:
        return self.attention.batch.size * -(-self.attention.row.size // self.rows) * self.splits

    def blocks(self, nest: Nest | None = None) -> int:
        at_once = self.chip.processors * self.resident_blocks
        return smaller(self.tiles, at_once) if self.is_persistent else self.tiles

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
        return -(-self.usual_steps * likely(self.tiles) // slots)

    @property
    def is_on_matrix_cores(self) -> bool:
        """Of an AMD chip. Its epilogue then takes the memory of its steps."""
        return self.chip.family is Family.AMD and not self.atom.warp.is_fma

    @property
    def loads_queries(self) -> bool:
        """Straight into the registers that hold them."""
        return self.holds_queries and self.is_on_matrix_cores

    @property
    def stagings(self) -> Stagings:
        if (key := (self.rows, self.keys, self.loads_queries)) not in self.staged.stagings:
            shape = self.rows, self.keys, self.columns
            self.staged.stagings[key] = Stagings.of(
                self.staged.parts, self.atom, self.chip, shape, self.loads_queries
            )
        found = self.staged.stagings[key]
        return found if self.stages_masks else found._replace(masks=())

    @property
    def shared_bytes(self) -> int:
        # Where the result's layout is not the operand's, weights go through shared memory.
        atom, stagings = readers(self.atom, self.chip)[1].warp, self.stagings
        total = 0 if atom.feeds_itself else self.warps * atom.m * self.keys * atom.operand.bytes
        total += self.query_stages * sum(each.stage_bytes for each in stagings.queries)
        total += self.stages * sum(each.stage_bytes for each in stagings.of_a_step)
        staged = stagings.of_a_step if self.loads_queries else stagings.every
        total += sum(each.shape.bytes for each in staged if not each.is_direct)
        rows = spanned_rows(self.rows, self.warps, atom.m)
        total += self.warps * line_bytes(self.staged.parts, rows, self.keys, self.chip.lanes)
        ending = self.warps * (lang.TiledMma.scratch_bytes(atom) + 256 * self.bands)
        ending += 128 * (1 + self.is_persistent) * len(staged)
        return max(total, ending) if self.is_on_matrix_cores else total + ending

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        kernel = AttentionKernel(self, emitter)
        (kernel.take_tiles if self.is_persistent else kernel.take_own_tile)()


@dataclass
class _Tile:
    """Of queries. Its keys are known once the launch before has ended."""

    results: TileStore
    first: Index = _ZERO  # tile of keys
    count: Index = _ZERO  # of steps
    early: dict[Index, Index] = field(default_factory=dict)  # the first steps' first keys


class AttentionKernel:
    def __init__(self, config: TiledAttention, emitter: Emitter) -> None:
        self.config, self.emitter, found = config, emitter, config.attention
        atoms = readers(config.atom, config.chip)
        self._scorer, self.mma = (lang.TiledMma(each, (config.warps, 1)) for each in atoms)
        self.key_tiles = 1 if config.is_single else -(-found.key.size // config.keys)
        most = config.steps(greatest)
        shared = max(-(-most // config.splits), min(config.least_share + _MEETING_STEPS, most))
        self.most_steps = 1 if config.is_single else shared
        self.rota = Rota(emitter, config.warps // GROUP if config.takes_turns else 0)

    def take_tiles(self) -> None:
        config, emitter = self.config, self.emitter
        feed = ProducerFeed(
            config.stagings,
            lang.TileScheduler(Index.of(config.tiles), Index.of(config.blocks())),
            lambda turn: self._taken(turn).results,
            lambda turn, step: self._first_key(self._taken(turn), emitter.index_of(step)),
            lambda turn: self._taken(turn).count,
            (config.query_stages, config.stages),
        )
        emitter.frame.wait()
        feed.start()
        with self.rota.all(), feed.steps.each_tile() as (turn, _):
            tile = self._taken(turn)
            pv, state = self._attend(feed, tile)
            store_results(tile.results, self.mma, pv, state.finish(pv))

    def take_own_tile(self) -> None:
        config, emitter, found = self.config, self.emitter, self.config.attention
        # Splits that have no keys come last, and so hold up no other block.
        tiles, frame = config.tiles // config.splits, emitter.frame
        block = by_chiplet(emitter, config.tiles, config.chiplets)
        split, number = unflatten(block, (config.splits, tiles))
        tile = self._locate(number)
        feed = SelfFeed(
            config.stagings,
            tile.results,
            lambda step: self._first_key(tile, emitter.index_of(step)),
            self.most_steps if found.band.least_max is None else greatest(self.key_tiles),
            config.stages,
            held=config.held,
            loads_queries=config.loads_queries,
        )
        edges = (index_value(each.base) for each in (*found.band.firsts, *found.band.lasts))
        is_early = config.is_decoding and all(map(frame.may_read, tensors(*edges)))
        if not is_early:
            frame.wait(release=not config.is_decoding)
        busy = self._find_keys(tile, split)
        is_busy = config.splits == 1 or emitter.index(split) < busy
        if is_early:
            self._prefetch(tile)
            self._look_up_pages(tile)
            frame.wait()
        with emitter.when(is_busy):
            feed.start(tile.count)
        # The next launch's weights must not overtake a decoding step's keys.
        if config.is_decoding and not is_early:
            lang.launch_dependents()
        parts = Parts(tile.results, number, tiles, config.splits, (config.rows, config.columns))
        with emitter.when(is_busy):
            pv, state = self._attend(feed, tile, split)
            rows = state.finish(pv)
            if config.is_on_matrix_cores:
                lang.overlay_shared()
            if config.splits == 1:
                store_results(tile.results, self.mma, pv, rows)
                return
            with emitter.when(busy.eq(1)):
                tile.results.store(self.mma, {PV: pv}, rows)
            with emitter.when(busy > 1):
                parts.store(self.mma, split, pv, rows)
        with emitter.when(busy > 1):
            parts.merge(found.rate, busy)

    def _taken(self, turn: lang.Value) -> _Tile:
        config, emitter = self.config, self.emitter
        number, blocks = emitter.index_of(turn), config.chip.processors * config.resident_blocks
        if (key := (self, number)) not in emitter.known:
            if config.attention.band:
                order = paired if config.is_paired else snaked
                number = order(emitter, number, config.tiles, blocks)
            emitter.known[key] = self._locate(number)
            self._find_keys(emitter.known[key], _ZERO)
        tile: _Tile = emitter.known[key]
        return tile

    def _locate(self, number: Index) -> _Tile:
        config, emitter, found = self.config, self.emitter, self.config.attention
        batches, tiles = found.batch.size, -(-found.row.size // config.rows)
        # Under a causal mask the last rows have the most to do, so they go first.
        if found.band and config.chiplets == 1 and not config.is_paired:
            batch, tile = number % batches, tiles - 1 - number // batches
        else:
            batch, tile = number // tiles, tiles - 1 - number % tiles
        if config.is_paired:
            half = emitter.index(number % tiles // 2).to(DType.I32)
            last = emitter.index(Index.of(tiles - 1)).to(DType.I32)
            own = lang.select(emitter.index(number % tiles % 2).eq(0), last - half, half)
            tile = emitter.bind("tile", own, tiles)
        corner = tile * config.rows, _ZERO
        return _Tile(TileStore(emitter, found, batch, corner, *[WIDTH] * (config.splits > 1)))

    def _find_keys(self, tile: _Tile, split: Index) -> lang.Value:
        """Sets a split's first tile of keys and its steps, and gives how many splits take any."""
        config, emitter, found = self.config, self.emitter, self.config.attention
        tiles, most, busy = self.key_tiles, self.most_steps, lang.literal(1, DType.I32)
        if not found.band and config.splits == 1:
            tile.count = Index.of(tiles)
            return busy
        first, last = self._visible(tile, found.band)
        if config.splits > 1:
            count, least = last - first + 1, config.least_share
            share = lang.maximum(lang.compute(Op.DIV, count - 1, config.splits) + 1, least)
            share = lang.select(count <= least + _MEETING_STEPS, count, share)
            busy = lang.compute(Op.DIV, count - 1, share) + 1
            first += share * emitter.index(split).to(DType.I32)
            last = lang.minimum(last, first + share - 1)
            first = lang.minimum(first, last)
        moves = found.band.firsts or config.splits > 1
        tile.first = emitter.bind("first", first, tiles if moves else 1)
        tile.count = emitter.bind("more", last - first, most) + 1
        return busy

    def _visible(self, tile: _Tile, band: Band) -> tuple[lang.Value, lang.Value]:
        config, found, results = self.config, self.config.attention, tile.results
        rows = results.corner[0], results.corner[0] + min(config.rows, greatest(found.row.size)) - 1
        return visible_tiles(self.emitter, band, found.key.size, results.point, rows, config.keys)

    def _first_key(self, tile: _Tile, step: Index) -> Index:
        if step in tile.early:
            return tile.early[step]
        number, tiles = tile.first + step, self.key_tiles
        # Only its bounds can pass the end: no step past the last is taken.
        if not is_below(number, Index.of(tiles)):
            number = self.emitter.bind("tile", self.emitter.index(number), tiles)
        return number * self.config.keys

    def _prefetch(self, tile: _Tile) -> None:
        """The launch before may still write a cache, but L2 keeps up with that."""
        config, emitter = self.config, self.emitter
        step = emitter.axis("step", min(config.stages + 1, self.most_steps))
        with emitter.loop(step, emitter.least(tile.count, step.size)):
            key = self._first_key(tile, step.index)
            for staging in (*config.stagings.keys, config.stagings.values):
                assert isinstance(staging.source, Operand)
                staging.source.prefetch(tile.results.point, config.attention.key, key, config.keys)

    def _look_up_pages(self, tile: _Tile) -> None:
        """Those of the first steps, whose copies can then start as soon as the wait ends."""
        config, emitter, found = self.config, self.emitter, self.config.attention
        for step in range(min(config.stages, self.most_steps)):
            taken = lang.minimum(emitter.index(tile.count - 1), step)
            own = emitter.bind("step", taken, self.most_steps) if step else _ZERO
            key = tile.early[Index.of(step)] = self._first_key(tile, own)
            point = {**tile.results.point, found.key: key}
            sides = found.values, *(dot.right for _, dot in found.dots)
            hoist(emitter, [substitute(each, point) for each in sides])

    def _attend(self, feed: Feed, tile: _Tile, split: Index = _ZERO) -> tuple[lang.Tensor, RowSums]:
        """A step's softmax runs beside the product of the weights before and their values."""
        config, emitter, found, mma = self.config, self.emitter, self.config.attention, self.mma
        masks = [x.source.value for x in config.stagings.masks if isinstance(x.source, Operand)]
        scores = Scores(config.staged.parts, masks, tile.results, mma, (config.rows, config.keys))
        state = Softmax(mma, scores.tile, found.rate) if found.rate else RowSums(mma, scores.tile)
        pv = mma.make_fragment_C((config.rows, config.columns))

        def weigh(step: Index, dots: Sequence[lang.Tensor], pending: int) -> lang.Value:
            first_key = self._first_key(tile, step)
            scores.prepare(first_key, is_first=pending == 0)
            tiles = feed.masks(step)
            mma.wait(pending)
            feed.release("keys", step)
            own, gates = scores.of(dots, tiles, first_key), scores.gates(tiles, first_key)
            feed.release("masks", step)
            weights = state.weigh(*own, is_first=step is _ZERO)
            scores.pass_on(first_key)
            return weights if gates is None else weights * gates

        scores.load_lines(self._first_key(tile, _ZERO))
        queries = self._queries(feed)
        dots = self._dots(queries, feed.keys(_ZERO, is_first=True))
        weights = lang.Variable(self._narrow(weigh(_ZERO, dots, 0)))
        step = emitter.axis("step", tile.count.bounds[1] - 1)
        if step.size:
            with lang.loop(0, emitter.index(tile.count - 1)) as counter:
                emitter.known[step] = counter
                # Were these branches last, LLVM would sink the softmax past them, and the wait.
                state.correct(pv)
                keys = feed.keys(step.index + 1, is_first=False)
                with self.rota.own():
                    dots = self._dots(queries, keys)
                    values = feed.values(step.index, is_last=False)
                    if mma.is_asynchronous:
                        mma.gemm(pv, weights.get(), values)
                fresh = weigh(step.index + 1, dots, 1)
                if not mma.is_asynchronous:  # or it would sink here, away from its loads
                    mma.gemm(pv, weights.get(), values)
                mma.wait()
                feed.release("values", step.index)
                weights.set(self._narrow(fresh))
        if not config.holds_queries:
            feed.release("queries", _ZERO)

        def add_last(step: Index, weights: lang.Value) -> None:
            state.correct(pv)
            mma.gemm(pv, weights, feed.values(step, is_last=True))
            mma.wait()
            feed.release("values", step)

        add_last(tile.count - 1, weights.get())
        if found.band.least_max is not None:
            with self._past_band(tile, split, state.top.get() <= found.band.least_max) as further:
                feed.steps.start(further, further + 1)
                dots = self._dots(queries, feed.keys(further, is_first=True))
                add_last(further, self._narrow(weigh(further, dots, 0)))
        return pv, state

    @contextmanager
    def _past_band(self, tile: _Tile, split: Index, are_low: lang.Value) -> Iterator[Index]:
        """A loop over the steps behind a finite mask, if a row has met no key that outweighs them.

        That is rare, so these steps do not overlap. The first split takes them all.
        """
        emitter, band = self.emitter, self.config.attention.band
        (_, last), (_, final) = self._visible(tile, band), self._visible(tile, band.certain)
        is_low = lang.block_reduce(Op.MAX, lang.fold(Op.OR, are_low).to(DType.I32)).eq(1)
        more = lang.select(lang.all_of(is_low, emitter.below(split, 1)), final - last, 0)
        with lang.loop(0, more) as counter:
            step = emitter.bind(
                "step", emitter.index(tile.count) + counter, max(2, greatest(self.key_tiles))
            )
            tile.first = emitter.bind("tile", last + 1 + counter, self.key_tiles) - step
            yield step

    def _queries(self, feed: Feed) -> Sequence[Any]:
        tiles = feed.queries()
        if not self.config.holds_queries:
            return tiles
        fragments = [self._scorer.make_fragment_A(each.extents) for each in tiles]
        for fragment, each in zip(fragments, tiles, strict=True):
            fragment.store(self._scorer.load_A(each))
        feed.release("queries", _ZERO)
        return fragments

    def _dots(self, queries: Sequence[Any], keys: Sequence[Any]) -> list[lang.Tensor]:
        config, dots = self.config, []
        for left, right, (depth, _) in zip(queries, keys, config.attention.dots, strict=True):
            dots.append(self.mma.make_fragment_C((config.rows, config.keys)))
            self._scorer.gemm(dots[-1], left, right, accumulate=False, depth=depth.size)
        return dots

    def _narrow(self, weights: lang.Value) -> lang.Value:
        return weights.to(self.config.atom.warp.operand)
