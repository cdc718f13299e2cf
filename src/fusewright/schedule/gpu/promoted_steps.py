"""The steps of an fp8 matmul by wgmma, which keeps only about 14 bits of a sum.

So it makes short partial sums, and threads add those to the totals in float32. While one warpgroup
adds, another has the tensor cores.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

from fusewright import language as lang
from fusewright.core.extents import greatest, smaller
from fusewright.core.index import Index
from fusewright.schedule.gpu.steps import PlainSteps, Staged
from fusewright.schedule.gpu.tiling import MatmulTiling, Product, Shape

_PARTIAL_DEPTH = 128
_WIDEST_PARTIAL = 192  # columns, whose registers still fit beside the totals


def is_promoted(product: Product) -> bool:
    operand, depth = product.atom.warp.operand, greatest(product.matmul.depth.size)
    is_coarse = product.is_asynchronous and operand.is_float and operand.bits == 8
    return is_coarse and depth > _PARTIAL_DEPTH


def partial_columns(shape: Shape) -> int:
    """A partial sum has one band of rows, and so many of the tile's columns."""
    return shape.columns // lang.cdiv(shape.columns, _WIDEST_PARTIAL)


class PartialSum(NamedTuple):
    """Where a partial sum lies in a step."""

    start: int
    left: int
    top: int
    dot: int


class PromotedSteps(PlainSteps):
    @classmethod
    def is_late(cls, config: MatmulTiling) -> bool:
        return False

    @classmethod
    def partial_shape(cls, config: MatmulTiling) -> tuple[int, int, int]:
        """Its rows, its columns and its depth."""
        rows = config.shape.warps[0] * config.product.atom.warp.m
        return rows, partial_columns(config.shape), _PARTIAL_DEPTH

    @classmethod
    def in_flight(cls, config: MatmulTiling) -> int:
        """With two, each partial sum is added while the next is made."""
        return 1

    def add(self, totals: list[lang.Tensor], staged: Staged, step: Index) -> None:
        config, mma, atom = self.config, self.mma, self.config.product.atom.warp
        (rows, columns, length), shape = self.partial_shape(config), config.shape
        depth = greatest(smaller(config.depth, config.product.matmul.depth.size))
        bands = rows // (shape.warps[0] * atom.m)
        tiles = [config.tiles_of(staged, dot) for dot in range(len(totals))]
        corners = itertools.product(
            range(0, depth, length),
            range(0, shape.columns, columns),
            range(0, shape.rows, rows),
            range(len(totals)),
        )
        pieces = [*map(PartialSum._make, corners)]
        if mma.is_asynchronous:  # only A is in registers, and it leaves them soonest so
            pieces.sort(key=lambda each: (each.start, each.dot, each.top))
        waiting = list[tuple[PartialSum, lang.Tensor, int]]()

        def promote(piece: PartialSum, partial: lang.Tensor, width: int) -> None:
            factors = self.factors(staged, piece, partial)
            mma.wait(len(waiting))
            if piece == pieces[-1] and config.is_persistent and not config.refills_in_wait:
                self.pipeline.release(step)
            band, first = piece.top // rows * bands, piece.left // atom.n
            own = totals[piece.dot][:, band : band + bands, first : first + width // atom.n]
            part = math.prod(factors[1:], start=partial.load().to(own.dtype))
            own.store(lang.fma(part, factors[0], own.load()) if factors else own.load() + part)

        for piece in pieces:
            (start, left, top, dot), width = piece, min(columns, shape.columns - piece.left)
            partial = mma.make_fragment_C((rows, width))
            a, b = _lines(tiles[dot][0], top, rows), _lines(tiles[dot][1], left, width)
            self.multiply(partial, a, b, start, min(start + length, depth))
            waiting.append((piece, partial, width))
            if len(waiting) == self.in_flight(config):
                promote(*waiting.pop(0))
            if not mma.is_asynchronous:
                lang.scheduling_barrier()  # or all products come first, and their sums spill
        while waiting:
            promote(*waiting.pop(0))

    def multiply(self, partial: lang.Tensor, a: Any, b: Any, start: int, end: int) -> None:
        self.mma.gemm(partial, a, b, accumulate=False, start=start, depth=end)

    def factors(self, staged: Staged, piece: PartialSum, partial: lang.Tensor) -> list[lang.Value]:
        """What multiplies a partial sum. They are loaded while it is made."""
        return []


def _lines(tile: Any, first: int, count: int) -> Any:
    """Some of the rows of a tile that is in shared memory, or is computed as it is read."""
    extents = count, tile.extents[1]
    if isinstance(tile, lang.LazyTile):
        return replace(tile, extents=extents, read=lambda i, *rest: tile.read(first + i, *rest))
    return replace(tile, extents=extents, plain=lambda i, k: tile.plain(first + i, k))
