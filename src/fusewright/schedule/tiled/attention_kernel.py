"""The attention kernel: a block takes a tile of queries past the keys, with an online softmax.

The product with one tile's values runs while the softmax of the next tile's scores is worked out.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fusewright import lang
from fusewright.dtypes import DType
from fusewright.fusion.attention import MIXED, PEAK, TOTAL
from fusewright.fusion.band import Band
from fusewright.index import Index
from fusewright.scalar import Op
from fusewright.schedule.bands import visible_tiles
from fusewright.schedule.emitter import Emitter, all_of, masked
from fusewright.schedule.liveness import Box, leave_if_dead
from fusewright.schedule.swizzle import SharedTiles
from fusewright.schedule.team import Team
from fusewright.schedule.tiled.engines import (
    Left,
    Shape,
)
from fusewright.schedule.tiled.order import by_chiplet
from fusewright.schedule.tiled.results import Results
from fusewright.schedule.tiled.rings import Corner, Elements, Ring, Tile, await_commits, commit
from fusewright.schedule.tiled.softmax import OnlineSoftmax
from fusewright.schedule.tiled.splits import gathered
from fusewright.schedule.vectors import vector_index

if TYPE_CHECKING:
    from fusewright.schedule.tiled.attention import TiledAttention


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
        self.first, self.count, is_own = self._steps()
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
        weights = lang.Variable(self._narrow(softmax.weigh(dots.get(), self._first_key(zero))))

        step = emitter.axis("step", self.count.bounds[1] - 1)
        if step.size:
            with lang.loop(0, emitter.index(self.count - 1)) as counter, emitter.scope():
                emitter.known[step] = counter
                # Were this branch last, LLVM would sink the softmax past it, and past the wait.
                refill(step.index)
                await_commits(self.rings, stages - 1)
                tiles = keys.receive(step.index + 1), values.receive(step.index)
                (dots,) = self.scores.product(left, tiles[0], found.depth.size)
                self.mixes.multiply(mixed, self._operand(weights.get()), tiles[1], config.keys)
                self.scores.finish(1)
                fresh = softmax.weigh(dots.get(), self._first_key(step.index + 1))
                self.mixes.finish()
                weights.set(self._narrow(fresh))
                mixed[0].set(mixed[0].get() * softmax.correction(self.mixes))

        axes, corner = (found.row, found.column), (self.first_row, zero)
        results = Results(self.mixes, found.value, found.place, axes, corner, self.point)
        if stages == 1:
            refill(self.count - 1)
        await_commits(self.rings, 0)
        last = values.receive(self.count - 1)
        self.mixes.multiply(mixed, self._operand(weights.get()), last, config.keys)
        self.mixes.finish()
        if found.band.least_peak is not None:
            self._go_past_band(found.band.least_peak, softmax, left, mixed)

        def store(sums: lang.Value) -> None:
            peaks, totals, poison = softmax.finish(self.mixes)
            results.store({MIXED: [sums * poison]}, {PEAK: peaks, TOTAL: totals})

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
        softmax: OnlineSoftmax,
        queries: Elements,
        mixed: list[lang.Variable],
    ) -> None:
        """Takes the keys behind a finite mask too, if a row has met none that outweighs them.

        That is rare, so these steps do not overlap. The first split takes them all.
        """
        config, emitter, found = self.config, self.emitter, self.config.attention
        (_, last), (_, final) = self._tiles(found.band), self._tiles(found.band.certain)
        is_low = lang.fold(Op.OR, softmax.peaks.get() <= least_peak).to(DType.I32)
        is_low = Team.of(self.thread, config.threads).combine(emitter, Op.MAX, is_low).eq(1)
        is_needed = all_of(is_low, emitter.below(self.block % config.splits, 1))
        more = masked(is_needed, final - last, lang.literal(0, DType.I32))
        tiles = -(-found.key.size // config.keys)
        with lang.loop(0, more) as counter, emitter.scope():
            step = emitter.bind("step", emitter.index(self.count) + counter, tiles)
            self.first = emitter.bind("tile", last + 1 + counter, tiles) - step
            for ring in self.rings[1:]:
                ring.request(step)
            commit(self.rings)
            await_commits(self.rings, 0)
            keys, values = (ring.receive(step) for ring in self.rings[1:])
            (dots,) = self.scores.product(queries, keys, found.depth.size)
            self.scores.finish()
            weights = self._narrow(softmax.weigh(dots.get(), self._first_key(step)))
            mixed[0].set(mixed[0].get() * softmax.correction(self.mixes))
            self.mixes.multiply(mixed, self._operand(weights), values, config.keys)
            self.mixes.finish()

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
