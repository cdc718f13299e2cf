"""The matmul schedule: a pipelined loop over depth, for any atom and any kind of copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fusewright import language as lang
from fusewright.core.index import Index, unflatten
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import WgmmaAtom
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.engines import Atom, Engine, Shape, is_fma, transposes, warp_atom
from fusewright.schedule.gpu.order import TileOrder
from fusewright.schedule.gpu.results import TileStore, staging_bytes
from fusewright.schedule.gpu.rings import Corner, Ring, await_commits, await_slabs, commit
from fusewright.schedule.gpu.splits import gathered
from fusewright.schedule.gpu.staging import Copy, Operand, Staging, stage
from fusewright.schedule.gpu.swizzle import TileShape
from fusewright.schedule.liveness import leave_if_dead
from fusewright.target.chip import Chip

_EARLY_EPILOGUE = 64  # accumulators up to which the epilogue's loads start before the main loop


@dataclass(frozen=True)
class Product:
    """A matmul with its atom, and each dot's operands as that atom takes them."""

    matmul: Matmul
    atom: Atom
    operands: tuple[tuple[Operand, Operand], ...]
    chip: Chip


@dataclass(frozen=True)
class TiledMatmul:
    shape: Shape
    depth: int  # of a step
    stages: int
    splits: int  # blocks that share a tile's depth
    order: TileOrder
    product: Product = field(repr=False)
    copies: tuple[Copy | None, Copy | None] = (None, None)  # by default, the best that works
    resident_blocks: int = 1

    @property
    def threads(self) -> int:
        return math.prod(self.shape.warps) * self.product.chip.lanes

    @property
    def grid(self) -> tuple[int, int]:
        matmul, shape = self.product.matmul, self.shape
        return -(-matmul.row.size // shape.rows), -(-matmul.column.size // shape.columns)

    @property
    def steps(self) -> int:
        return -(-self.product.matmul.depth.size // (self.depth * self.splits))

    def blocks(self, nest: Nest | None = None) -> int:
        return self.product.matmul.batch.size * math.prod(self.grid) * self.splits

    @cached_property
    def stagings(self) -> dict[tuple[int, Operand], Staging]:
        """By side and operand; siblings may share one."""
        product, outers = self.product, (self.shape.rows, self.shape.columns)
        dtypes, flips = warp_atom(product.atom).operands, transposes(product.atom, product.chip)
        return {
            (side, operand): stage(
                operand,
                TileShape(dtypes[side], outers[side], self.depth),
                product.chip,
                self.copies[side],
                transposes=flips,
            )
            for pair in product.operands
            for side, operand in enumerate(pair)
        }

    def computed_tiles(self, side: int, staging: Staging) -> int:
        """An operand that is computed makes a round trip, unless one warp alone needs each part."""
        atom = self.product.atom
        alone = side == 0 and self.shape.warps[1] == 1 and staging.leaves and not is_fma(atom)
        return 0 if staging.is_direct or alone else 2 if isinstance(atom, WgmmaAtom) else 1

    @property
    def shared_bytes(self) -> int:
        atom = warp_atom(self.product.atom)
        rings = sum(
            self.stages * each.stage_bytes
            + self.computed_tiles(side, each) * each.shape.bytes
            + 128
            for (side, _), each in self.stagings.items()
        )
        boards = len(self.product.operands) * math.prod(self.shape.warps)
        return rings + boards * staging_bytes(atom.m, atom.accumulator.bytes)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        matmul, shape = self.product.matmul, self.shape
        thread = emitter.bind("thread", lang.thread(), self.threads)
        block = self.order.block(emitter, self.blocks())
        batch, tile, split = unflatten(
            block, (matmul.batch.size, math.prod(self.grid), self.splits)
        )
        row, column = self.order.locate(emitter, tile, *self.grid)
        firsts, point = (row * shape.rows, column * shape.columns), {matmul.batch: batch}
        box = {matmul.row: (firsts[0], shape.rows), matmul.column: (firsts[1], shape.columns)}
        leave_if_dead(emitter, matmul.place.substitute(point), box)
        engine = shape.engine(emitter, self.product.atom, thread)

        def corner(side: int) -> Corner:
            return lambda step: (firsts[side], (split * self.steps + step) * self.depth)

        rings = {
            (side, operand): Ring(
                emitter,
                f"{'ab'[side]}{number}_",
                staging,
                thread=thread,
                point=point,
                corner=corner(side),
                stages=self.stages,
                results=self.computed_tiles(side, staging),
            )
            for number, ((side, operand), staging) in enumerate(self.stagings.items())
        }
        results = TileStore(
            engine, matmul.value, matmul.place, (matmul.row, matmul.column), firsts, point
        )
        ahead = self.steps if self.steps <= self.stages else self.stages - 1
        _fill_pipeline(emitter, list(rings.values()), ahead)
        if engine.bands * engine.width * len(matmul.dots) <= _EARLY_EPILOGUE and self.splits == 1:
            results.prefetch()
        sums = self._main_loop(engine, rings, ahead)
        if self.splits == 1:
            results.store(dict(enumerate(sums)))
        else:
            self._join_splits(engine, results, sums, block)

    def _main_loop(
        self, engine: Engine, rings: dict[tuple[int, Operand], Ring], ahead: int
    ) -> list[list[lang.Value]]:
        emitter, every = engine.emitter, list(rings.values())
        totals = [engine.zeros() for _ in self.product.operands]
        step = emitter.axis("step", self.steps)
        # Fragments in registers must not change under a product that is still running.
        pending = (
            0 if any(not r.staging.is_direct and not r.results for r in every) else len(totals)
        )

        def refill() -> None:
            if ahead < self.steps:
                with emitter.when(emitter.below(step.index + ahead, self.steps)):
                    early = emitter.bind("early", emitter.index(step.index), self.steps - ahead)
                    for ring in every:
                        ring.request(early + ahead)
            commit(every)

        with emitter.loop(step):
            await_commits(every, ahead - 1)
            await_slabs(every, ahead - 1, emitter.below(step.index + ahead - 1, self.steps))
            if not engine.is_asynchronous:
                refill()
            tiles = {key: ring.receive(step.index) for key, ring in rings.items()}
            if self.steps > 1:
                with emitter.when(emitter.below(step.index + 1, self.steps)):
                    done = emitter.bind("done", emitter.index(step.index), self.steps - 1)
                    for ring in every:
                        ring.prefetch(done + 1)
            for total, (left, right) in zip(totals, self.product.operands, strict=True):
                depth = min(self.depth, self.product.matmul.depth.size)
                engine.multiply(total, tiles[0, left], tiles[1, right], depth)
            if engine.is_asynchronous:
                engine.finish(pending)
                refill()
        engine.finish()
        return [[band.get() for band in total] for total in totals]

    def _join_splits(
        self, engine: Engine, results: TileStore, sums: list[list[lang.Value]], block: Index
    ) -> None:
        whole = lang.join([band for total in sums for band in total])
        with gathered(engine, whole, block, self.splits) as each_part:
            results.prefetch()
            total = lang.Variable(lang.spread(0, whole.dtype, whole.width))
            each_part(lambda part: total.set(total.get() + part))
            joined, count = total.get(), engine.bands
            bands = [joined[n : n + engine.width] for n in range(0, whole.width, engine.width)]
            results.store({n: bands[n * count : (n + 1) * count] for n in range(len(sums))})


def _fill_pipeline(emitter: Emitter, rings: Sequence[Ring], ahead: int) -> None:
    """Constants and inputs start to travel before the previous launch ends."""
    frame = emitter.frame
    early = [
        ring
        for ring in rings
        if emitter.chip.dependent_launch
        and all(each.is_constant or each in frame.overlap.settled for each in ring.staging.sources)
    ]
    for step in range(ahead):
        for ring in early:
            ring.request(Index.of(step))
    frame.wait()
    for step in range(ahead):
        for ring in rings:
            if ring not in early:
                ring.request(Index.of(step))
        commit(rings)
    for ring in rings:
        ring.prefetch(Index.of(0))
