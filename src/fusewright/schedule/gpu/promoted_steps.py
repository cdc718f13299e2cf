"""The steps of an fp8 matmul by wgmma, which keeps only about 14 bits of a sum.

So it makes short partial sums, and threads add those to the totals in float32. While one warpgroup
adds, another has the tensor cores.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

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


class PromotedSteps(PlainSteps):
    @classmethod
    def is_late(cls, config: MatmulTiling) -> bool:
        return False

    def add(self, totals: list[lang.Tensor], staged: Staged, step: Index) -> None:
        config, mma, atom = self.config, self.mma, self.config.product.atom.warp
        rows, columns = config.shape.warps[0] * atom.m, partial_columns(config.shape)
        depth = greatest(smaller(config.depth, config.product.matmul.depth.size))
        partial = mma.make_fragment_C((rows, columns))
        *_, last = pieces = [
            *itertools.product(
                range(len(totals)),
                range(0, config.shape.rows, rows),
                range(0, config.shape.columns, columns),
                range(0, depth, _PARTIAL_DEPTH),
            )
        ]
        for piece in pieces:
            dot, top, left, start = piece
            a, b = config.product.operands[dot]
            sides = _lines(staged[0, a], top, rows), _lines(staged[1, b], left, columns)
            end = min(start + _PARTIAL_DEPTH, depth)
            mma.gemm(partial, *sides, accumulate=False, start=start, depth=end)
            mma.wait()
            if piece == last and config.is_persistent:
                self.pipeline.release(step)
            own = totals[dot][:, top // rows, left // atom.n : (left + columns) // atom.n]
            own.store(own.load() + partial.load())


def _lines(tile: Any, first: int, count: int) -> Any:
    """Some of the rows of a tile that is in shared memory, or is computed as it is read."""
    extents = count, tile.extents[1]
    if isinstance(tile, lang.LazyTile):
        return replace(tile, extents=extents, read=lambda i, *rest: tile.read(first + i, *rest))
    return replace(tile, extents=extents, plain=lambda i, k: tile.plain(first + i, k))
