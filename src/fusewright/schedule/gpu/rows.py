"""The rows in which TMA brings a product's tiles: whole runs of its depth, such as channels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusewright import language as lang
from fusewright.core.extents import is_dynamic
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.matmul import Dot, Matmul
from fusewright.fusion.splitting import periods
from fusewright.schedule.gpu.order import TileOrder
from fusewright.schedule.gpu.tiling import MatmulTiling, Product, Shape

_MOST_GROWTH = 1.5  # of a sum, to which zeros are added for TMA's sake


def run_of(matmul: Matmul) -> int:
    """How many terms lie together before a factor jumps, as to a window's next tap."""
    sides = [side for dot in matmul.dots for side in (dot.left, dot.right)]
    return min(periods(matmul.depth, e.indices(*sides)), default=matmul.depth.size)


def in_whole_rows(product: Product) -> Iterator[tuple[Matmul, int]]:
    """Ways to cut it into rows of so many bytes, the longest first. Zeros may follow each run."""
    matmul, depth, size = product.matmul, product.matmul.depth, product.atom.warp.operand.bytes
    run = run_of(matmul)
    if not product.chip.bulk_copy or is_dynamic(run, depth.size):
        return
    longest, *shorter = lang.Staging.ROWS
    shorter = shorter if product.is_asynchronous and size <= 2 else []
    if run == depth.size:  # zeros follow it anyway
        yield from ((matmul, row) for row in reversed(shorter) if run * size <= row)
    elif run * size % longest:
        for row in longest, *shorter:
            if (wide := lang.cdiv(run * size, row) * row // size) <= _MOST_GROWTH * run:
                yield (matmul if wide == run else _widened(matmul, run, wide)), row


def _widened(matmul: Matmul, run: int, wide: int) -> Matmul:
    depth = matmul.depth
    longer = Axis.of(depth.name, depth.size // run * wide)
    tap, channel = longer.index // wide, longer.index % wide

    def padded(value: e.Expr) -> e.Expr:
        wrapped = e.substitute(value, {depth: tap * run + channel % run})
        return e.apply(Op.SELECT, e.negative(channel - run), wrapped, e.const(0, value.dtype))

    dots = tuple(Dot(padded(dot.left), padded(dot.right)) for dot in matmul.dots)
    return replace(matmul, depth=longer, dots=dots)


def travels_by_tma(product: Product) -> bool:
    row = product.row_bytes // product.atom.warp.operand.bytes
    probe = MatmulTiling(Shape(row, row, (1, 1)), row, 0, 1, TileOrder(1), product)
    return all(x.is_direct and x.atom is lang.CopyAtom.TILE for x in probe.stagings.values())
