"""Transposes a matrix through shared memory, so that both the reads and the writes are vectors."""

import numpy as np
from common import command_line, normal, report

from fusewright import lang as fl

SIDE, THREADS = 32, 256


@fl.kernel
def transpose_kernel(x: fl.Tensor, out: fl.Tensor):
    source = fl.local_tile(x, (SIDE, SIDE), (fl.block(1), fl.block(0)))
    destination = fl.local_tile(out, (SIDE, SIDE), (fl.block(0), fl.block(1)))
    # Every four rows, the swizzle moves a column to other banks. It keeps runs of 4 together.
    layout = fl.composition(fl.Swizzle(3, 2, 5), fl.row_major(SIDE, SIDE))
    tile = fl.shared_tensor(x.dtype, layout)
    by_rows = fl.TiledCopy(threads=fl.row_major(32, 8), values=fl.row_major(1, 4))
    by_rows.copy(source, tile)
    by_rows.copy(tile.T, destination)


def transpose(x, out, target="auto", simulate=False):
    grid = fl.cdiv(x.shape[1], SIDE), fl.cdiv(x.shape[0], SIDE)
    transpose_kernel.on(target, simulate=simulate)[grid, THREADS](x, out)


if __name__ == "__main__":
    x, out = normal(100, 72), np.empty((72, 100), np.float32)
    transpose(x, out, **command_line(__doc__))
    report(out, x.T)
