"""The matmul schedule: a pipelined loop over K, for any atom and any kind of copy."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

from fusewright import language as lang
from fusewright.core.extents import greatest
from fusewright.core.index import Index, unflatten
from fusewright.fusion import expr as e
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import WgmmaAtom
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.atoms import Atom, transposes
from fusewright.schedule.gpu.epilogue import TileStore
from fusewright.schedule.gpu.operands import Operand, copied_from
from fusewright.schedule.gpu.order import TileOrder, by_chiplet
from fusewright.schedule.gpu.splits import gathered
from fusewright.target.chip import Chip

_EARLY_EPILOGUE = 64  # accumulators up to which the epilogue's loads start before the main loop
_MOST_HELD = 8  # vectors of the next tile in one thread's registers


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
    operands: tuple[tuple[Operand, Operand], ...]
    chip: Chip
    # A config with no stages for each shape and depth, whose stagings are slow to work out.
    outlines: dict[tuple[Shape, int], TiledMatmul] = field(default_factory=dict, compare=False)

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
    def stagings(self) -> dict[tuple[int, Operand], lang.Staging]:
        """By side and operand; siblings may share one."""
        chip, outers = self.product.chip, (self.shape.rows, self.shape.columns)
        flips = transposes(self.product.atom, chip)
        return {
            (side, operand): lang.Staging(
                operand, (outers[side], self.depth), chip, self.copies[side], transposes=flips
            )
            for pair in self.product.operands
            for side, operand in enumerate(pair)
        }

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
        return rings + scratches * lang.TiledMma.scratch_bytes(self.product.atom)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        matmul, shape, steps = self.product.matmul, self.shape, self.steps
        mma = lang.TiledMma(self.product.atom, shape.warps)
        block = by_chiplet(emitter, self.blocks(), self.order.chiplets)
        counts = matmul.batch.size, math.prod(self.grid), self.splits
        batch, tile, split = unflatten(block, counts)
        row, column = self.order.locate(emitter, tile, *self.grid)
        firsts = row * shape.rows, column * shape.columns
        results = TileStore(emitter, matmul, batch, firsts)
        options = {key: self._options(emitter, *key) for key in self.stagings}

        def tiles(step: lang.Value) -> list[lang.StagedTile]:
            k = (split * steps + emitter.index_of(step)) * self.depth
            point, stagings = results.point, self.stagings.items()
            return [each.at(point, firsts[key[0]], k, **options[key]) for key, each in stagings]

        # An asynchronous product still reads the last step's tiles while the next one starts.
        late = mma.is_asynchronous and self.stages > 1
        pipeline = lang.Pipeline(
            tiles,
            Index.of(steps),
            stages=self.stages,
            keep=int(late),
            starts=False,
            refills=not late,
        )
        pipeline.start(pause=emitter.frame.wait)
        totals = [mma.make_fragment_C((shape.rows, shape.columns)) for _ in matmul.dots]
        if sum(each.size for each in totals) <= _EARLY_EPILOGUE and self.splits == 1:
            mma.prefetch(totals[0], results.epilogue)
        # Fragments in registers must not change under a product that is still running.
        in_registers = any(
            not (each.is_direct or options[key]["buffers"]) for key, each in self.stagings.items()
        )
        with emitter.loop(step := emitter.axis("step", steps)):
            staged = dict(zip(self.stagings, pipeline.wait(step.index), strict=True))
            for total, (a, b) in zip(totals, self.product.operands, strict=True):
                mma.gemm(total, staged[0, a], staged[1, b], depth=greatest(matmul.depth.size))
            mma.wait(len(totals) if late and not in_registers else 0)
            if late:
                pipeline.release(step.index)
        mma.wait()
        if self.splits == 1:
            results.store(mma, dict(enumerate(totals)))
        else:
            self._join_splits(mma, totals, results, block)

    def _options(self, emitter: Emitter, side: int, operand: Operand) -> dict[str, int]:
        """Constants and inputs start to travel before the previous launch ends."""
        staging = self.stagings[side, operand]
        return {
            "buffers": self.buffers(side, staging),
            "held": 0 if operand.jumps(operand.depth) else _MOST_HELD,
            "early": emitter.chip.dependent_launch
            and not emitter.frame.waited
            and all(map(emitter.frame.may_read, copied_from(staging))),
        }

    def _join_splits(
        self, mma: lang.TiledMma, totals: list[lang.Tensor], results: TileStore, block: Index
    ) -> None:
        whole, size = lang.join([each.load() for each in totals]), totals[0].size
        with gathered(results.emitter, whole, block, self.blocks(), self.splits) as parts:
            mma.prefetch(totals[0], results.epilogue)
            joined = lang.Variable(lang.spread(0, whole.dtype, whole.width))
            for part in parts:
                joined.set(joined.get() + part)
            for number, total in enumerate(totals):
                total.store(joined.get()[number * size : (number + 1) * size])
            results.store(mma, dict(enumerate(totals)))
