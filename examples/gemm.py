"""A pipelined GEMM, `c = a @ b`, of any size, with either operand stored either way round.

On Hopper this is TMA and wgmma with one barrier a step. On Ampere it is cp.async, ldmatrix
and mma.sync, and on AMD's chips it is MFMA or WMMA.
"""

import numpy as np
from common import command_line, normal, report

from fusewright import lang as fl

THREADS, GROUP = 256, 8


@fl.function
def grouped_order(number, rows, columns):
    """The nth tile, `GROUP` rows at a time, so that blocks that run together share operands."""
    group, within = number // (GROUP * columns), number % (GROUP * columns)
    height = fl.minimum(rows - group * GROUP, GROUP) if rows % GROUP else GROUP
    return group * GROUP + within % height, within // height


@fl.kernel
def gemm_kernel(
    a: fl.Tensor, b: fl.Tensor, c: fl.Tensor, TILE: fl.Const[tuple], STAGES: fl.Const[int]
):
    m, n, k = TILE
    rows, columns = fl.cdiv(c.shape[0], m), fl.cdiv(c.shape[1], n)
    row, column = grouped_order(fl.block(), rows, columns)
    steps = fl.cdiv(a.shape[1], k)

    def tiles(step):
        return fl.local_tile(a, (m, k), (row, step)), fl.local_tile(b.T, (n, k), (column, step))

    mma = fl.TiledMma(a.dtype)
    # An asynchronous product still reads the last step's tiles while the next one starts.
    pipeline = fl.Pipeline(tiles, steps, stages=STAGES, keep=int(mma.is_asynchronous))
    total = mma.make_fragment_C((m, n))
    for step in range(steps):
        a_tile, b_tile = pipeline.wait(step)
        mma.gemm(total, a_tile, b_tile)
        mma.wait(1)
    mma.wait()
    mma.store(total.load().to(c.dtype), fl.local_tile(c, (m, n), (row, column)))


def gemm(a, b, c, target="auto", simulate=False):
    kernel = gemm_kernel.on(target, simulate=simulate)
    tile, stages = ((128, 256, 64), 4) if kernel.chip.group_atoms else ((128, 128, 32), 4)
    blocks = fl.cdiv(c.shape[0], tile[0]) * fl.cdiv(c.shape[1], tile[1])
    kernel[blocks, THREADS](a, b, c, TILE=tile, STAGES=stages)


if __name__ == "__main__":
    a, b = normal(200, 328, dtype=np.float16), normal(328, 264, dtype=np.float16)
    c = np.empty((200, 264), np.float16)
    gemm(a, b, c, **command_line(__doc__))
    report(c, a.astype(np.float64) @ b)
