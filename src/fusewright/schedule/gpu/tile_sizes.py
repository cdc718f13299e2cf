"""The tiles that matrix instructions of any kind may have."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from fusewright.schedule.gpu.tiling import Product, Shape

MOST_STAGES, OTHER_REGISTERS = 12, 56
RESERVED_BYTES = 1024  # of shared memory, for each resident block
SMALL_TILE = 128 * 64
_MOST_SUM_REGISTERS = 128
_WIDTHS = (32, 48, 64, 96, 128, 160, 192, 256)


def shapes(product: Product, layouts: Iterable[tuple[int, int, int]]) -> Iterator[Shape]:
    """A layout is the warps down and across, and each one's bands of rows."""
    warp, matmul = product.atom.warp, product.matmul
    for down, across, bands in layouts:
        for columns in _WIDTHS:
            shape = Shape(down * bands * warp.m, columns, (down, across))
            fits = sum_registers(product, shape) <= _MOST_SUM_REGISTERS
            small = shape.rows <= 64 or shape.rows < 2 * matmul.row.size
            narrow = columns == _WIDTHS[0] or columns < 2 * matmul.column.size
            if fits and small and narrow and columns % (across * warp.n) == 0:
                yield shape


def sum_registers(product: Product, shape: Shape) -> int:
    """Of each thread."""
    threads = math.prod(shape.warps) * product.chip.lanes
    sums = shape.rows * shape.columns * len(product.operands) // threads
    return sums * product.atom.warp.accumulator.bytes // 4
