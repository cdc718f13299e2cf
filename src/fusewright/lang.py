"""The kernel language, which users and the compiler's own schedules both write in.

from fusewright import lang as fl

@fl.kernel
def add(x: fl.Tensor, y: fl.Tensor, out: fl.Tensor, n: fl.Int32):
    i = fl.block() * fl.threads_per_block() + fl.thread()
    if i < n:
        out[i] = x[i] + y[i]

add[blocks, threads](x, y, out, n)
"""

from fusewright.language import *  # noqa: F403
from fusewright.session.kernels.custom_operators import onnx_operator as onnx_operator
from fusewright.session.kernels.decorators import autotune as autotune
from fusewright.session.kernels.decorators import kernel as kernel

globals()["__all__"] = sorted(name for name in dir() if not name.startswith("_"))
