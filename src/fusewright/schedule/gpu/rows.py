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
from fusewright.schedule.gpu.atoms import as_operand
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
    longest, half, _ = lang.Staging.ROWS
    takes_short = product.is_asynchronous and size <= 2
    if run == depth.size:  # zeros follow it anyway
        rows = (row for row in lang.Staging.ROWS[:0:-1] if takes_short and run * size <= row)
        yield from ((matmul, row) for row in rows)
    elif run * size % longest:
        if (wide := lang.cdiv(run * size, longest) * longest // size) <= _MOST_GROWTH * run:
            yield _widened(product, run, wide), longest
        # im2col takes as long over a row of any length as threads take to copy 64 bytes.
        if takes_short and run * size % half == 0:
            yield matmul, half


def _widened(product: Product, run: int, wide: int) -> Matmul:
    matmul, depth, (a, b) = product.matmul, product.matmul.depth, product.atom.warp.operands
    longer = Axis.of(depth.name, depth.size // run * wide)
    tap, channel = longer.index // wide, longer.index % wide

    def padded(value: e.Expr) -> e.Expr:
        wrapped = e.substitute(value, {depth: tap * run + channel % run})
        return e.apply(Op.SELECT, e.negative(channel - run), wrapped, e.const(0, value.dtype))

    pairs = ((as_operand(dot.left, a), as_operand(dot.right, b)) for dot in matmul.dots)
    dots = tuple(Dot(*map(padded, pair)) for pair in pairs)
    return replace(matmul, depth=longer, dots=dots)


def travels_by_tma(product: Product) -> bool:
    row = product.row_bytes // product.atom.warp.operand.bytes
    probe = MatmulTiling(Shape(row, row, (1, 1)), row, 0, 1, TileOrder(1), product)
    stagings = probe.stagings.values()
    if not all(each.is_direct and each.atom is lang.CopyAtom.TILE for each in stagings):
        return False
    # Short rows that overlap one another take im2col twice as long.
    steps = (x.box.strides[1] for each in stagings for x in each.leaves if x.box and x.box.windows)
    return product.row_bytes == lang.Staging.ROW_BYTES or all(step >= row for step in steps)
