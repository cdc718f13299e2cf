"""RMSNorm, then dynamic quantisation: each row becomes int8, with a float32 scale of its own."""

import numpy as np
from common import command_line, normal, report

from fusewright import lang as fl

THREADS = 256


@fl.kernel
def rmsnorm_kernel(
    x: fl.Tensor, gain: fl.Tensor, out: fl.Tensor, scales: fl.Tensor, epsilon: fl.Float32
):
    row = fl.block()
    share = fl.TiledCopy.along(gain)
    values = share.partition(x[row, :]).load().to(fl.float32)
    mean_square = fl.block_reduce(fl.Op.ADD, values * values) / x.shape[1]
    normed = values * fl.rsqrt(mean_square + epsilon) * share.partition(gain).load().to(fl.float32)
    peak = fl.block_reduce(fl.Op.MAX, abs(normed))
    inverse = 127 / peak if peak > 0 else 0.0
    share.partition(out[row, :]).store(fl.rint(normed * inverse).to(fl.int8))
    if fl.thread() == 0:
        scales[row] = peak / 127


def rmsnorm_int8(x, gain, out, scales, epsilon=1e-6, target="auto", simulate=False):
    launch = rmsnorm_kernel.on(target, simulate=simulate)[x.shape[0], THREADS]
    launch(x, gain, out, scales, epsilon)


def reference(x, gain, epsilon=1e-6):
    """Before quantisation."""
    x = x.astype(np.float64)
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon) * gain


if __name__ == "__main__":
    x, gain = normal(6, 2880, dtype=np.float16), normal(2880, dtype=np.float16)
    out, scales = np.empty(x.shape, np.int8), np.empty(6, np.float32)
    rmsnorm_int8(x, gain, out, scales, **command_line(__doc__))
    report(out * scales[:, None], reference(x, gain))
