"""A GEMM whose blocks stay on their SMs and take tile after tile, fed by producer warps.

On Hopper a third warpgroup asks TMA for tiles, and gives most of its registers to the two that
multiply. It fetches the next tile's operands while they store the last. Older chips and AMD's run
the same source, and there the warps that multiply make the copies too.
"""

import numpy as np
from common import command_line, normal, report
from gemm import grouped_order

from fusewright import lang as fl

THREADS, PRODUCERS = 256, 4


@fl.kernel
def persistent_kernel(
    a: fl.Tensor, b: fl.Tensor, c: fl.Tensor, TILE: fl.Const[tuple], STAGES: fl.Const[int]
):
    m, n, k = TILE
    rows, columns = fl.cdiv(c.shape[0], m), fl.cdiv(c.shape[1], n)

    def tiles(tile, step):
        row, column = grouped_order(tile, rows, columns)
        return fl.local_tile(a, (m, k), (row, step)), fl.local_tile(b.T, (n, k), (column, step))

    mma = fl.TiledMma(a.dtype)
    pipeline = fl.Pipeline(
        tiles,
        fl.cdiv(a.shape[1], k),
        stages=STAGES,
        keep=int(mma.is_asynchronous),
        scheduler=fl.TileScheduler(rows * columns),
        producers=PRODUCERS,
        refills=False,
    )
    for tile, steps in pipeline.each_tile():
        total = mma.make_fragment_C((m, n))
        for step in range(steps):
            mma.gemm(total, *pipeline.wait(step))
            mma.wait(1)
            pipeline.release(step)
        mma.wait()
        pipeline.finish()
        place = grouped_order(tile, rows, columns)
        mma.store(total.load().to(c.dtype), fl.local_tile(c, (m, n), place))


def persistent_gemm(a, b, c, target="auto", simulate=False, blocks=None):
    kernel = persistent_kernel.on(target, simulate=simulate)
    tile, stages = ((128, 256, 64), 4) if kernel.chip.group_atoms else ((128, 128, 32), 3)
    tiles = fl.cdiv(c.shape[0], tile[0]) * fl.cdiv(c.shape[1], tile[1])
    blocks = blocks or min(tiles, kernel.chip.processors)
    kernel[blocks, THREADS](a, b, c, TILE=tile, STAGES=stages)


if __name__ == "__main__":
    a, b = normal(200, 328, dtype=np.float16), normal(328, 264, dtype=np.float16)
    c = np.empty((200, 264), np.float16)
    persistent_gemm(a, b, c, blocks=3, **command_line(__doc__))
    report(c, a.astype(np.float64) @ b)
