"""Flash attention on `(batch, head, position, width)` tensors, causal or not, with grouped heads.

A block takes a tile of queries past the keys, with an online softmax. On Hopper the tensor cores
multiply one step's weights by its values while the threads work out the next step's weights.
"""

import math

import numpy as np
from common import command_line, normal, report

from fusewright import lang as fl

WARP_ROWS = 16


@fl.function
def mask(mma, scores, first_row, first_key, shape, length, is_causal):
    """Hides the keys that lie past the end, or after their query. Few tiles have any."""
    last_key = first_key + shape[1] - 1
    is_ragged = length % shape[1] != 0 and last_key >= length
    if is_ragged or (is_causal and last_key > first_row):
        rows, keys = mma.partition_C(fl.make_identity_tensor(shape)).coordinates()
        last_seen = fl.minimum(first_row + rows, length - 1) if is_causal else length - 1
        scores.store(-math.inf, where=first_key + keys > last_seen)


@fl.function
def online_softmax(mma, scores, row_max, row_sum, scale):
    """Turns scores into weights. Gives each row's new max and sum, and what shrinks the old."""
    new_max = fl.maximum(row_max, mma.reduce_rows(fl.Op.MAX, scores) * scale)
    scores.store(fl.exp2(fl.fma(scores.load(), scale, mma.broadcast_rows(-new_max, scores))))
    shrink = fl.exp2(row_max - new_max)
    return new_max, fl.fma(row_sum, shrink, mma.reduce_rows(fl.Op.ADD, scores)), shrink


@fl.kernel
def attention_kernel(
    q: fl.Tensor,
    k: fl.Tensor,
    v: fl.Tensor,
    out: fl.Tensor,
    ROWS: fl.Const[int],
    KEYS: fl.Const[int],
    CAUSAL: fl.Const[bool],
):
    mma = fl.TiledMma(q.dtype, warps=(ROWS // WARP_ROWS, 1))
    if mma.atom.warp.is_fma:  # with no matrix instruction, each lane holds whole rows of weights
        KEYS //= 2
    # Under a causal mask the last rows have the most to do, so they go first.
    tile, head, batch = fl.blocks(0) - 1 - fl.block(0), fl.block(1), fl.block(2)
    _, key_heads, length, width = k.shape
    key_head = head // (q.shape[1] // key_heads)
    scale = math.log2(math.e) / math.sqrt(width)
    steps = fl.cdiv(length, KEYS)
    if CAUSAL:
        steps = fl.minimum(fl.cdiv((tile + 1) * ROWS, KEYS), steps)

    def own_rows(tensor):
        return fl.local_tile(tensor[batch, head, :, :], (ROWS, width), (tile, 0))

    def tiles(step):
        """A step's keys come with the values of the step before."""
        return (
            fl.local_tile(k[batch, key_head, :, :], (KEYS, width), (step, 0)),
            fl.local_tile(v[batch, key_head, :, :], (KEYS, width), (step - 1, 0)),
        )

    scores, pv = mma.make_fragment_C((ROWS, KEYS)), mma.make_fragment_C((ROWS, width))
    weights = mma.make_fragment_A((ROWS, KEYS))
    once = fl.Pipeline(lambda _: [own_rows(q)], 1, stages=1)
    pipeline = fl.Pipeline(tiles, steps + 1, stages=2)

    (queries,), (keys, _) = once.wait(0), pipeline.wait(0)
    mma.gemm(scores, queries, keys, accumulate=False)
    mma.wait()
    mask(mma, scores, tile * ROWS, 0, (ROWS, KEYS), length, CAUSAL)
    row_max, row_sum, _ = online_softmax(mma, scores, -math.inf, 0.0, scale)
    mma.store(scores.load().to(q.dtype), weights)

    for step in range(1, steps):
        keys, values = pipeline.wait(step)
        mma.gemm(scores, queries, keys, accumulate=False)
        mma.gemm(pv, weights, values.T)
        mma.wait(1)
        mask(mma, scores, tile * ROWS, step * KEYS, (ROWS, KEYS), length, CAUSAL)
        row_max, row_sum, shrink = online_softmax(mma, scores, row_max, row_sum, scale)
        mma.wait()
        mma.store(scores.load().to(q.dtype), weights)
        pv.store(pv.load() * mma.broadcast_rows(shrink, pv))

    _, values = pipeline.wait(steps)
    mma.gemm(pv, weights, values.T)
    mma.wait()
    result = pv.load() * mma.broadcast_rows(1 / row_sum, pv)
    mma.store(result.to(out.dtype), own_rows(out))


def attention(q, k, v, out, causal=False, target="auto", simulate=False):
    kernel = attention_kernel.on(target, simulate=simulate)
    warps, keys = (8, 128) if kernel.chip.group_atoms else (4, 32)
    batch, heads, length, _ = q.shape
    rows = warps * WARP_ROWS
    launch = kernel[(fl.cdiv(length, rows), heads, batch), warps * kernel.chip.lanes]
    launch(q, k, v, out, ROWS=rows, KEYS=keys, CAUSAL=causal)


def reference(q, k, v, causal=False):
    k, v = (np.repeat(each.astype(np.float64), q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.astype(np.float64) @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


if __name__ == "__main__":
    q, k, v = normal(3, 1, 2, 300, 64, dtype=np.float16)
    out = np.empty_like(q)
    attention(q, k, v, out, causal=True, **command_line(__doc__))
    report(out, reference(q, k, v, causal=True))
