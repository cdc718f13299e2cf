"""`out = x @ w.T` with int8 activations, scaled by token, and int4 weights, scaled by group.

The weights stay packed in shared memory, and are unpacked in registers. They are the product's A,
since that is the operand which every chip takes from registers, so it is `out.T` that comes out.
"""

import numpy as np
from common import command_line, normal, report

from fusewright import lang as fl

THREADS, CHANNELS, TOKENS, GROUP = 256, 128, 64, 128


@fl.kernel
def w4a8_kernel(
    x: fl.Tensor, x_scales: fl.Tensor, packed: fl.Tensor, w_scales: fl.Tensor, out: fl.Tensor
):
    channels, tokens, steps = fl.block(0), fl.block(1), packed.shape[1] // GROUP
    shape = CHANNELS, TOKENS

    def tiles(step):
        return (
            fl.local_tile(packed, (CHANNELS, GROUP), (channels, step)),
            fl.local_tile(x, (TOKENS, 2 * GROUP), (tokens, step)),
        )

    def for_each_result(vector, stride):
        """This thread's elements of a vector that is repeated along the tile's other mode."""
        repeated = fl.composition(vector, fl.Layout(shape, stride))
        return mma.partition_C(repeated).load().to(fl.float32)

    mma = fl.TiledMma(fl.int8, warps=(THREADS // fl.chip().lanes, 1))
    pipeline = fl.Pipeline(tiles, steps, stages=2)
    weights, dots = mma.make_fragment_A((CHANNELS, GROUP)), mma.make_fragment_C(shape)
    total = fl.register_tensor(fl.float32, dots.shape)
    for step in range(steps):
        packed_tile, x_tile = pipeline.wait(step)
        words = mma.load_A(packed_tile).view(fl.uint32)
        for half in fl.unrolled(2):
            # A nibble at the top of its byte is 16 times the weight, with the right sign.
            weights.store(((words if half else words << 4) & 0xF0F0F0F0).view(fl.int8))
            group = fl.local_tile(x_tile, (TOKENS, GROUP), (0, half))
            mma.gemm(dots, weights, group, accumulate=False)
            scales = fl.local_tile(w_scales[:, 2 * step + half], (CHANNELS,), (channels,))
            factors = for_each_result(scales, (1, 0))
            mma.wait()
            total.store(fl.fma(dots.load().to(fl.float32), factors, total.load()))
    factors = for_each_result(fl.local_tile(x_scales, (TOKENS,), (tokens,)), (0, 1)) * (1 / 16)
    destination = fl.local_tile(out.T, shape, (channels, tokens))
    mma.store((total.load() * factors).to(out.dtype), destination)


def gemm_w4a8(x, x_scales, packed, w_scales, out, target="auto", simulate=False):
    grid = fl.cdiv(out.shape[1], CHANNELS), fl.cdiv(out.shape[0], TOKENS)
    w4a8_kernel.on(target, simulate=simulate)[grid, THREADS](x, x_scales, packed, w_scales, out)


def pack(w):
    """Each run of `GROUP` bytes has one group in its low nibbles, and the next in its high ones."""
    if w.shape[1] % (2 * GROUP):
        raise ValueError(f"a row's length must be a multiple of {2 * GROUP}, not {w.shape[1]}")
    pairs = w.astype(np.int8).reshape(len(w), -1, 2, GROUP)
    return (pairs[:, :, 0] & 15 | pairs[:, :, 1] << 4).reshape(len(w), -1)


def reference(x, x_scales, w, w_scales):
    weights = w * np.repeat(w_scales.astype(np.float64), GROUP, axis=1)
    return x * x_scales[:, None].astype(np.float64) @ weights.T


if __name__ == "__main__":
    dice = np.random.default_rng(0)
    x, w = dice.integers(-128, 128, (72, 768), np.int8), dice.integers(-8, 8, (160, 768))
    x_scales, w_scales = normal(72) / 128, normal(160, 6, dtype=np.float16)
    out = np.empty((72, 160), np.float16)
    gemm_w4a8(x, x_scales, pack(w), w_scales, out, **command_line(__doc__))
    report(out, reference(x, x_scales, w, w_scales))
