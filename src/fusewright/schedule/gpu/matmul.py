"""The matmul schedule: a pipelined loop over K, for any atom and any kind of copy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, identical
from fusewright.core.index import Index, unflatten
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import ScaledAtom
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.deferred_steps import DeferredSteps
from fusewright.schedule.gpu.epilogue import TileStore
from fusewright.schedule.gpu.operands import Operand, copied_from
from fusewright.schedule.gpu.order import by_chiplet
from fusewright.schedule.gpu.promoted_steps import PromotedSteps, is_promoted
from fusewright.schedule.gpu.quantized.steps import BlockScaledSteps, GroupScaledSteps
from fusewright.schedule.gpu.splits import gathered
from fusewright.schedule.gpu.steps import FEW_SUMS, PlainSteps
from fusewright.schedule.gpu.tiling import MatmulTiling
from fusewright.schedule.gpu.widened_steps import WidenedSteps
from fusewright.schedule.loops import evaluate

_MOST_HELD = 8  # vectors of the next tile in one thread's registers


@dataclass(frozen=True)
class TiledMatmul(MatmulTiling):
    @property
    def kind(self) -> type[PlainSteps]:
        """How a step's tiles are multiplied into the totals."""
        product = self.product
        if product.scaling:
            return BlockScaledSteps if isinstance(product.atom, ScaledAtom) else GroupScaledSteps
        if is_promoted(product):
            return GroupScaledSteps if product.is_narrow else PromotedSteps
        if product.is_deferred:
            return DeferredSteps
        return WidenedSteps if product.is_narrow else PlainSteps

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        MatmulKernel(self, emitter).emit()


class _Tile(NamedTuple):
    number: Index
    results: TileStore
    split: Index


class MatmulKernel:
    def __init__(self, config: TiledMatmul, emitter: Emitter) -> None:
        self.config, self.emitter, self.matmul = config, emitter, config.product.matmul
        self.mma = lang.TiledMma(config.product.reader, config.shape.warps)
        self._extents = config.shape.rows, config.shape.columns
        self.options = {key: self._options(*key) for key in config.stagings}
        self.late = config.kind.is_late(config)

    def emit(self) -> None:
        config, emitter = self.config, self.emitter
        how: dict[str, Any] = {"stages": config.stages, "keep": int(self.late), "starts": False}
        if not config.is_persistent:
            tile = self._locate(by_chiplet(emitter, config.tiles, config.order.chiplets))
            steps = Index.of(config.steps)
            self.pipeline = lang.Pipeline(
                lambda step: self._staged(tile, step), steps, refills=not self.late, **how
            )
            self.pipeline.start(pause=emitter.frame.wait)
            self._finish(tile, self._multiply(tile, None))
            return
        self.pipeline = lang.Pipeline(
            lambda turn, step: self._staged(self._taken(turn), step),
            lambda turn: self._steps(self._taken(turn)),
            scheduler=lang.TileScheduler(Index.of(config.tiles), Index.of(config.blocks())),
            producers=config.producers,
            refills=config.refills_in_wait,
            **how,
        )
        self.pipeline.start(pause=self._pause)
        if config.overlaps:
            self._overlap()
            return
        with self.pipeline.each_tile() as (turn, count):
            totals = self._multiply(tile := self._taken(turn), count)
            self.pipeline.finish()
            self._finish(tile, totals)

    def _overlap(self) -> None:
        """A second set of registers keeps a tile's sums while wgmma makes the next one's."""
        config, emitter, mma = self.config, self.emitter, self.mma
        held, last = self._zeros(), lang.Variable(lang.literal(-1, DType.I32))

        def earlier() -> TileStore:
            number = emitter.bind("tile", lang.maximum(last.get(), 0), config.tiles)
            results = self._locate(number).results
            results.keep_lines(self._extents)
            return results

        lines = self._locate(Index.of(0)).results.keep_lines(self._extents)
        lines.load()
        lines.write()  # for the first tile, which follows none
        with self.pipeline.each_tile() as (turn, _):
            totals, lines = self._zeros(), self._taken(turn).results.keep_lines(self._extents)

            def multiply(part: int, parts: int) -> None:
                first, stop = (-(-config.steps * n // parts) for n in (part, part + 1))
                if first < stop:
                    self._multiplier().accumulate(totals, emitter.axis("step", stop - first), first)
                if part == parts - 1:
                    lines.load()

            earlier().store_meanwhile(mma, held, last.get() >= 0, multiply)
            mma.wait()
            self.pipeline.finish()
            lines.write()
            for kept, total in zip(held, totals, strict=True):
                kept.store(total.load() + 0)  # ptxas would rename a plain copy, and run out
            last.set(emitter.index(emitter.index_of(turn)).to(DType.I32))
        with emitter.when(last.get() >= 0):
            earlier().store(mma, dict(enumerate(held)))

    def _multiplier(self) -> PlainSteps:
        return self.config.kind(self.config, self.emitter, self.mma, self.pipeline)

    def _zeros(self) -> list[lang.Tensor]:
        dtype = DType.F32 if self.config.product.scaling else None
        return [self.mma.make_fragment_C(self._extents, dtype) for _ in self.matmul.dots]

    def _pause(self) -> None:
        self.emitter.frame.waited = False  # each role waits for itself
        self.emitter.frame.wait()

    def _options(self, side: int, operand: Operand) -> dict[str, int]:
        """Constants and inputs start to travel before the previous launch ends."""
        config, frame = self.config, self.emitter.frame
        staging, product = config.stagings[side, operand], config.product
        needed = *copied_from(staging), *product.deciders
        return {
            "buffers": config.buffers(side, staging),
            "held": 0 if operand.jumps(operand.depth) and staging.across == 1 else _MOST_HELD,
            "early": frame.chip.dependent_launch and all(map(frame.may_read, needed)),
            "streams": product.is_streamed and side == 0 and identical(config.grid[1], 1),
        }

    def _taken(self, turn: lang.Value) -> _Tile:
        """Tiles that need no product are the last. Each block takes those second, while its ring
        fills, so it goes on from the end."""
        config, emitter = self.config, self.emitter
        number = emitter.index_of(turn)
        if (key := (self, number)) not in emitter.known:
            if self.matmul.is_needed:
                back = emitter.index(config.tiles + config.blocks() - 1 - number)
                is_first = emitter.below(number, config.blocks())
                own = lang.select(is_first, emitter.index(number), back)
                number = emitter.bind("tile", own, config.tiles)
            emitter.known[key] = self._locate(number)
        tile: _Tile = emitter.known[key]
        return tile

    def _locate(self, number: Index) -> _Tile:
        config, shape = self.config, self.config.shape
        counts = self.matmul.batch.size, math.prod(config.grid), config.splits
        batch, tile, split = unflatten(number, counts)
        row, column = config.order.locate(self.emitter, tile, *config.grid)
        corner = row * shape.rows, column * shape.columns
        width = config.product.lane_width
        results = TileStore(self.emitter, self.matmul, batch, corner, lane_width=width)
        return _Tile(number, results, split)

    def _steps(self, tile: _Tile) -> Index:
        emitter, steps = self.emitter, Index.of(self.config.steps)
        if not (test := self.matmul.is_needed) or identical(self.config.steps, 1):
            return steps
        is_needed = evaluate(emitter, e.substitute(test, tile.results.point))
        count = lang.select(is_needed, emitter.index(steps).to(DType.I32), 0)
        return emitter.bind("steps", count, greatest(self.config.steps) + 1)

    def _staged(self, tile: _Tile, step: lang.Value) -> list[lang.StagedTile]:
        config, results = self.config, tile.results
        k = (tile.split * config.steps + self.emitter.index_of(step)) * config.depth
        return [
            each.at(
                results.point, *part.scaled(results.corner[side], k), **self.options[side, part]
            )
            for (side, part), each in config.stagings.items()
        ]

    def _multiply(self, tile: _Tile, count: lang.Value | None) -> list[lang.Tensor]:
        config, mma, totals = self.config, self.mma, self._zeros()
        if config.product.is_deferred:
            lang.overlay_shared()
        lines = tile.results.keep_lines(self._extents)
        lines.load()
        if sum(each.size for each in totals) <= FEW_SUMS and config.splits == 1:
            mma.prefetch(totals[0], tile.results.epilogue)
        self._multiplier().accumulate(totals, self.emitter.axis("step", config.steps), count=count)
        mma.wait()
        for total in totals:
            mma.settle(total)
        lines.write()
        return totals

    def _finish(self, tile: _Tile, totals: list[lang.Tensor]) -> None:
        config, mma, results = self.config, self.mma, tile.results
        if config.splits == 1:
            results.store(mma, dict(enumerate(totals)))
            return
        whole, size = lang.join([each.load() for each in totals]), totals[0].size
        with gathered(self.emitter, whole, tile.number, config.tiles, config.splits) as parts:
            mma.prefetch(totals[0], results.epilogue)
            joined = lang.Variable(lang.spread(0, whole.dtype, whole.width))
            for part in parts:
                joined.set(joined.get() + part)
            for number, total in enumerate(totals):
                total.store(joined.get()[number * size : (number + 1) * size])
            results.store(mma, dict(enumerate(totals)))
