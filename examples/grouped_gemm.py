"""The GEMMs of a mixture of experts, in one launch.

Tokens are sorted by expert: rows `starts[e]:starts[e + 1]` of `x` are multiplied by `w[e].T`. Only
the device knows `starts`, so the grid is large enough for any, and spare blocks leave at once.
"""

import itertools

import numpy as np
from common import command_line, normal, report

from fusewright import lang as fl

THREADS, ROWS, COLUMNS, DEPTH = 256, 128, 128, 64


@fl.function
def find_rows(starts, tile):
    """The expert that has the nth tile of rows, the tile's first row, and the expert's end."""
    expert, first, end = 0, 0, 0
    for each in range(starts.shape[0] - 1):
        start, stop = starts[each], starts[each + 1]
        count = fl.cdiv(stop - start, ROWS)
        if 0 <= tile < count:
            expert, first, end = each, start + tile * ROWS, stop
        tile -= count
    return expert, first, end


@fl.kernel
def grouped_kernel(x: fl.Tensor, starts: fl.Tensor, w: fl.Tensor, out: fl.Tensor):
    expert, first, end = find_rows(starts, fl.block(1))
    if first == end:
        return
    column, steps = fl.block(0), fl.cdiv(x.shape[1], DEPTH)

    def tiles(step):
        # Reading the next expert's rows does no harm, and lets the tile be a plain box.
        return (
            fl.local_tile(x[first : first + ROWS, :], (ROWS, DEPTH), (0, step)),
            fl.local_tile(w[expert, :, :], (COLUMNS, DEPTH), (column, step)),
        )

    mma = fl.TiledMma(x.dtype)
    stages = 4 if mma.is_asynchronous else 2
    pipeline = fl.Pipeline(tiles, steps, stages=stages, keep=int(mma.is_asynchronous))
    total = mma.make_fragment_C((ROWS, COLUMNS))
    for step in range(steps):
        mma.gemm(total, *pipeline.wait(step))
        mma.wait(1)
    mma.wait()
    own_rows = out[first:end, :]
    mma.store(total.load().to(out.dtype), fl.local_tile(own_rows, (ROWS, COLUMNS), (0, column)))


def grouped_gemm(x, starts, w, out, target="auto", simulate=False):
    experts, columns, _ = w.shape
    grid = fl.cdiv(columns, COLUMNS), x.shape[0] // ROWS + experts
    grouped_kernel.on(target, simulate=simulate)[grid, THREADS](x, starts, w, out)


def reference(x, starts, w):
    groups = zip(itertools.pairwise(starts), w, strict=True)
    return np.concatenate([x[a:b].astype(np.float64) @ each.T for (a, b), each in groups])


if __name__ == "__main__":
    starts = np.array([0, 140, 140, 143, 200], np.int32)
    x, w = normal(200, 136, dtype=np.float16), normal(4, 96, 136, dtype=np.float16)
    out = np.empty((200, 96), np.float16)
    grouped_gemm(x, starts, w, out, **command_line(__doc__))
    report(out, reference(x, starts, w))
