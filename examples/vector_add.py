"""Adds two vectors. Each thread takes 16 bytes, and views keep within the ends."""

import numpy as np
from common import command_line, normal, report

from fusewright import lang as fl

THREADS, BYTES = 256, 16


@fl.kernel
def add_kernel(x: fl.Tensor, y: fl.Tensor, out: fl.Tensor):
    width, mine = BYTES // x.dtype.bytes, fl.block() * THREADS + fl.thread()
    a, b, total = (fl.local_tile(each, (width,), (mine,)) for each in (x, y, out))
    total.store(a.load() + b.load())


def add(x, y, out, target="auto", simulate=False):
    blocks = fl.cdiv(x.nbytes, THREADS * BYTES)
    add_kernel.on(target, simulate=simulate)[blocks, THREADS](x, y, out)


if __name__ == "__main__":
    x, y = normal(2, 5000)
    out = np.empty_like(x)
    add(x, y, out, **command_line(__doc__))
    report(out, x + y)
