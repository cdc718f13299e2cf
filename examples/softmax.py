"""The softmax of each row. A block keeps its row in registers, so it reads it once."""

import math

import numpy as np
from common import command_line, normal, report

from fusewright import lang as fl

THREADS = 256


@fl.kernel
def softmax_kernel(x: fl.Tensor, out: fl.Tensor):
    row, result = x[fl.block(), :], out[fl.block(), :]
    share = fl.TiledCopy.along(row)
    values = share.partition(row).load(fill=-math.inf).to(fl.float32)
    weights = fl.exp(values - fl.block_reduce(fl.Op.MAX, values))
    scale = 1 / fl.block_reduce(fl.Op.ADD, weights)
    share.partition(result).store((weights * scale).to(out.dtype))


def softmax(x, out, target="auto", simulate=False):
    softmax_kernel.on(target, simulate=simulate)[x.shape[0], THREADS](x, out)


def reference(x):
    weights = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


if __name__ == "__main__":
    x = normal(6, 1500)
    out = np.empty_like(x)
    softmax(x, out, **command_line(__doc__))
    report(out, reference(x))
