"""A matmul as its atom takes it, and its division into tiles, steps and stages."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import likely, smaller
from fusewright.fusion import expr as e
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import MmaAtom, ScaledAtom, WgmmaAtom
from fusewright.schedule.gpu.atoms import Atom, transposes
from fusewright.schedule.gpu.epilogue import EpilogueCost
from fusewright.schedule.gpu.line_values import shared_parts
from fusewright.schedule.gpu.narrow import NarrowOperand
from fusewright.schedule.gpu.operands import Operand, copied_from
from fusewright.schedule.gpu.order import TileOrder
from fusewright.schedule.gpu.quantized.scales import Scaling
from fusewright.target.chip import Chip, Family

_ALIGNMENT = 1024  # of a swizzled array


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
    atom: Atom | ScaledAtom
    operands: tuple[tuple[Operand | NarrowOperand, Operand], ...]
    chip: Chip
    is_streamed: bool = False  # its rows are weights that are narrow, or that few columns share
    row_bytes: int = lang.Staging.ROW_BYTES  # of its tiles in shared memory
    lane_width: int = 0  # if its columns are interleaved, the neighbours that a lane has sums for
    scaling: Scaling | None = None  # of codes, if that varies along the sum
    # A config with no stages for each shape and depth, whose stagings are slow to work out.
    outlines: dict[tuple[Shape, int], Any] = field(default_factory=dict, compare=False)

    @property
    def is_narrow(self) -> bool:
        return isinstance(self.operands[0][0], NarrowOperand)

    @property
    def is_asynchronous(self) -> bool:
        return isinstance(self.atom, WgmmaAtom)

    def parts(self) -> Iterator[tuple[int, Operand]]:
        """What is staged, each with its side."""
        for pair in self.operands:
            yield from ((side, part) for side, each in enumerate(pair) for part in each.parts)
        for tables in self.scaling.tables if self.scaling else ():
            yield from ((side, part) for side, each in enumerate(tables) for part in each)

    @property
    def is_deferred(self) -> bool:
        """Whether its steps are `DeferredSteps`, and its epilogue takes its stages' memory."""
        is_plain = not (self.atom.warp.is_fma or self.is_narrow or self.scaling)
        return self.chip.family is Family.AMD and is_plain

    @property
    def reader(self) -> Atom | ScaledAtom:
        """The atom as it takes its operands from tiles."""
        is_free = self.chip.family is Family.AMD and not self.scaling
        return (
            lang.in_vectors(self.atom) if is_free and isinstance(self.atom, MmaAtom) else self.atom
        )

    @property
    def deciders(self) -> list[e.Source]:
        """The tensors that say which tiles need no product."""
        return e.tensors(test) if (test := self.matmul.is_needed) else []

    @cached_property
    def line_values(self) -> int:
        """At most how many values the epilogue keeps for each row or column of a tile."""
        axes = self.matmul.row, self.matmul.column
        return max(
            len(shared_parts(self.matmul.value, axes, each, self.lane_width > 0)) for each in axes
        )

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
class MatmulTiling:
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
                row_bytes=self.product.row_bytes,
                reader=self.product.reader.warp,
            )
            for side, part in self.product.parts()
        }

    def tiles_of(self, staged: Mapping[Any, Any], dot: int) -> tuple[Any, Any]:
        """A dot's operands in a step, from what is staged by side and part."""
        a, b = self.product.operands[dot]
        if isinstance(a, NarrowOperand):
            parts = {each: staged[0, each] for each in a.parts}
            return a.tile(parts, (self.shape.rows, self.depth)), staged[1, b]
        return staged[0, a], staged[1, b]

    @property
    def refills_in_wait(self) -> bool:
        """Then no branch follows a step's products, past which LLVM would sink their sums."""
        is_scaled = bool(self.product.scaling) and not self.producers
        return self.product.is_deferred or is_scaled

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
        product, stagings = self.product, self.stagings.items()
        sizes = [self.stages * leaf.shape.bytes for _, each in stagings for leaf in each.leaves]
        sizes += (self.buffers(side, each) * each.shape.bytes for (side, _), each in stagings)
        turned = 0 if product.lane_width else len(product.operands) * math.prod(self.shape.warps)
        lines = product.line_values * max(self.shape.rows, self.shape.columns) * DType.F32.bytes
        scratch = lang.TiledMma.scratch_bytes(product.atom, self.shape.columns)
        ending = lines + turned * scratch + 128 * len(stagings)
        if product.is_deferred:
            return max(sum(lang.cdiv(each, _ALIGNMENT) * _ALIGNMENT for each in sizes), ending)
        return sum(sizes) + ending
