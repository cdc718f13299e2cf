"""The matmul schedule: a pipelined loop over K, for any atom and any kind of copy."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, identical, likely, smaller
from fusewright.core.index import Axis, Index, unflatten
from fusewright.fusion import expr as e
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import WgmmaAtom
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.atoms import Atom, transposes
from fusewright.schedule.gpu.epilogue import EpilogueCost, TileStore
from fusewright.schedule.gpu.line_values import shared_parts
from fusewright.schedule.gpu.narrow import NarrowOperand
from fusewright.schedule.gpu.operands import Operand, copied_from
from fusewright.schedule.gpu.order import TileOrder, by_chiplet
from fusewright.schedule.gpu.splits import gathered
from fusewright.schedule.loops import evaluate
from fusewright.target.chip import Chip

_FEW_SUMS = 64  # of a thread, which leave registers for loads that start early
_MOST_HELD = 8  # vectors of the next tile in one thread's registers
_BATCH_FRAGMENTS = 4  # that are widened while the products of as many others run


@dataclass(frozen=True)
class Shape:
    """A block's tile of results, and the warps along each of its sides."""

    rows: int
    columns: int
    warps: tuple[int, int]


@dataclass(frozen=True)
class Product:
    """A matmul with its atom, and each dot's operands as that atom takes them."""

    matmul: Matmul
    atom: Atom
    operands: tuple[tuple[Operand | NarrowOperand, Operand], ...]
    chip: Chip
    is_streamed: bool = False  # its rows are weights that are narrow, or that few columns share
    # A config with no stages for each shape and depth, whose stagings are slow to work out.
    outlines: dict[tuple[Shape, int], TiledMatmul] = field(default_factory=dict, compare=False)

    @property
    def is_narrow(self) -> bool:
        return isinstance(self.operands[0][0], NarrowOperand)

    @property
    def deciders(self) -> list[e.Source]:
        """The tensors that say which tiles need no product."""
        return e.tensors(test) if (test := self.matmul.is_needed) else []

    @cached_property
    def line_values(self) -> int:
        """At most how many values the epilogue keeps for each row or column of a tile."""
        axes = self.matmul.row, self.matmul.column
        return max(len(shared_parts(self.matmul.value, axes, each)) for each in axes)

    @cached_property
    def epilogue_cost(self) -> EpilogueCost:
        return EpilogueCost.of(self.matmul)

    @property
    def traffic(self) -> int:
        """The bytes of its operands, and those that its epilogue moves."""
        matmul, sides = self.matmul, (x for dot in self.matmul.dots for x in (dot.left, dot.right))
        results = likely(matmul.batch.size * matmul.row.size * matmul.column.size)
        read = sum(likely(each.size) * each.dtype.bytes for each in e.tensors(*sides))
        return read + results * self.epilogue_cost.bytes

    @cached_property
    def epilogue_nodes(self) -> int:
        return len(list(e.walk(self.matmul.value)))


@dataclass(frozen=True)
class TiledMatmul:
    shape: Shape
    depth: int  # of a step
    stages: int
    splits: int  # of split-K: blocks that share a tile
    order: TileOrder
    product: Product = field(repr=False)
    copies: tuple[lang.CopyAtom | None, ...] = (None, None)  # by default, the best that works
    resident_blocks: int = 1
    is_persistent: bool = False  # the blocks that fit the chip at once take tiles in turn
    producers: int = 0  # warps that only copy, and that `threads` leaves out
    overlaps: bool = False  # a tile's epilogue runs between the next tile's steps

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

    @property
    def tiles(self) -> int:
        return self.product.matmul.batch.size * math.prod(self.grid) * self.splits

    def blocks(self, nest: Nest | None = None) -> int:
        at_once = self.product.chip.processors * self.resident_blocks
        return smaller(self.tiles, at_once) if self.is_persistent else self.tiles

    @cached_property
    def stagings(self) -> dict[tuple[int, Operand], lang.Staging]:
        """By side and operand; siblings may share one."""
        chip, outers = self.product.chip, (self.shape.rows, self.shape.columns)
        flips = transposes(self.product.atom, chip)
        return {
            (side, part): lang.Staging(
                part,
                part.scaled(outers[side], self.depth),
                chip,
                self.copies[side],
                transposes=flips and part.is_swizzled,
                swizzled=part.is_swizzled,
                im2col=not self.product.is_streamed,
            )
            for pair in self.product.operands
            for side, operand in enumerate(pair)
            for part in operand.parts
        }

    @property
    def prerequisites(self) -> list[e.Source]:
        """What must be complete before streamed weights travel: they, and all that chooses them."""
        rows = [each for (side, _), each in self.stagings.items() if side == 0]
        found = [*(t for each in rows for t in copied_from(each)), *self.product.deciders]
        return [each for each in found if self.product.is_streamed and not each.is_constant]

    def buffers(self, side: int, staging: lang.Staging) -> int:
        """A computed tile goes through shared memory, unless each part is for one warp alone."""
        atom = self.product.atom
        alone = side == 0 and self.shape.warps[1] == 1 and staging.leaves and not atom.warp.is_fma
        return 0 if staging.is_direct or alone else 2 if isinstance(atom, WgmmaAtom) else 1

    @property
    def shared_bytes(self) -> int:
        rings = sum(
            self.stages * each.stage_bytes + self.buffers(side, each) * each.shape.bytes + 128
            for (side, _), each in self.stagings.items()
        )
        scratches = len(self.product.operands) * math.prod(self.shape.warps)
        lines = (
            self.product.line_values * max(self.shape.rows, self.shape.columns) * DType.F32.bytes
        )
        return (
            rings
            + lines
            + scratches * lang.TiledMma.scratch_bytes(self.product.atom, self.shape.columns)
        )

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        MatmulKernel(self, emitter).emit()


class _Tile(NamedTuple):
    number: Index
    results: TileStore
    split: Index


class MatmulKernel:
    def __init__(self, config: TiledMatmul, emitter: Emitter) -> None:
        self.config, self.emitter, self.matmul = config, emitter, config.product.matmul
        self.mma = lang.TiledMma(config.product.atom, config.shape.warps)
        self._extents = config.shape.rows, config.shape.columns
        self.options = {key: self._options(*key) for key in config.stagings}
        # An asynchronous product still reads the last step's tiles while the next one starts.
        self.late = self.mma.is_asynchronous and config.stages > 1 and not config.product.is_narrow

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
            refills=False,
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
                    self._accumulate(totals, emitter.axis("step", stop - first), first)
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

    def _zeros(self) -> list[lang.Tensor]:
        return [self.mma.make_fragment_C(self._extents) for _ in self.matmul.dots]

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
            "held": 0 if operand.jumps(operand.depth) else _MOST_HELD,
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
        return _Tile(number, TileStore(self.emitter, self.matmul, batch, corner), split)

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
        lines = tile.results.keep_lines(self._extents)
        lines.load()
        if sum(each.size for each in totals) <= _FEW_SUMS and config.splits == 1:
            mma.prefetch(totals[0], tile.results.epilogue)
        self._accumulate(totals, self.emitter.axis("step", config.steps), count=count)
        mma.wait()
        for total in totals:
            mma.settle(total)
        lines.write()
        return totals

    def _accumulate(
        self,
        totals: list[lang.Tensor],
        steps: Axis,
        first: int = 0,
        count: lang.Value | None = None,
    ) -> None:
        config, step = self.config, steps.index + first
        with self.emitter.loop(steps, count):
            staged = dict(zip(config.stagings, self.pipeline.wait(step), strict=True))
            (self._add_widened if config.product.is_narrow else self._add)(totals, staged, step)

    def _add(self, totals: list[lang.Tensor], staged: Mapping[Any, Any], step: Index) -> None:
        config, depth = self.config, greatest(self.matmul.depth.size)
        is_few = sum(each.size for each in totals) <= _FEW_SUMS
        for total, (a, b) in zip(totals, config.product.operands, strict=True):
            self.mma.gemm(total, staged[0, a], staged[1, b], depth=depth, unrolled=is_few)
        # Fragments in registers must not change under a product that is still running.
        in_registers = any(
            not (each.is_direct or self.options[key]["buffers"])
            for key, each in config.stagings.items()
        )
        self.mma.wait(len(totals) if self.late and not in_registers else 0)
        if self.late or config.is_persistent:
            self.pipeline.release(step)

    def _add_widened(
        self, totals: list[lang.Tensor], staged: Mapping[Any, Any], step: Index
    ) -> None:
        """A batch of weights is widened while the batch before it is multiplied."""
        config, mma, atom = self.config, self.mma, self.config.product.atom.warp
        parts = {part: tile for (side, part), tile in staged.items() if side == 0}
        dots = [
            (total, a.tile(parts, config.shape.rows), staged[1, b])
            for total, (a, b) in zip(totals, config.product.operands, strict=True)
            if isinstance(a, NarrowOperand)
        ]
        bands = len(dots) * config.shape.rows // (config.shape.warps[0] * atom.m)
        # Producers that copy for themselves leave fewer registers beside a large tile's sums.
        copies = any(each.atom is lang.CopyAtom.ASYNC for each in config.stagings.values())
        is_tight = copies and sum(each.size for each in totals) > 2 * _FEW_SUMS
        fragments = _BATCH_FRAGMENTS // (2 if is_tight else 1)
        length = min(max(fragments // bands, 1) * atom.k, config.depth // 2)
        for start in range(0, config.depth, length):
            with mma.together():
                for dot in dots:
                    mma.gemm(*dot, start=start, depth=start + length)
            # ptxas serialises them all if the last runs on into the next step.
            mma.wait(int(start + length < config.depth))
        self.pipeline.release(step)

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
