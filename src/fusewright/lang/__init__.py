"""The kernel language that schedules are written in. Internal: its names may still change.

with lang.tracing("double", chip, blocks=4, threads=128) as trace:
    x = lang.parameter("x", DType.F32, 512, lang.Access.WRITE)
    at = lang.block() * 128 + lang.thread()
    x.store(at, x.load(at) * 2)
trace.kernel
"""

from fusewright.kernel.ir import Access, Cache
from fusewright.kernel.layout import Layout
from fusewright.lang.control import Variable, loop, otherwise, when
from fusewright.lang.memory import Array, Signals, Transfer, parameter, shared
from fusewright.lang.threads import (
    await_producer,
    barrier,
    block,
    lane,
    lane_read,
    lane_reduce,
    mma,
    release_consumer,
    thread,
    warp,
)
from fusewright.lang.tracer import Trace, tracing
from fusewright.lang.values import (
    Value,
    compute,
    fma,
    fold,
    join,
    literal,
    maximum,
    merge_bits,
    minimum,
    permute,
    select,
    spread,
)

__all__ = [
    "Access",
    "Array",
    "Cache",
    "Layout",
    "Signals",
    "Trace",
    "Transfer",
    "Value",
    "Variable",
    "await_producer",
    "barrier",
    "block",
    "compute",
    "fma",
    "fold",
    "join",
    "lane",
    "lane_read",
    "lane_reduce",
    "literal",
    "loop",
    "maximum",
    "merge_bits",
    "minimum",
    "mma",
    "otherwise",
    "parameter",
    "permute",
    "release_consumer",
    "select",
    "shared",
    "spread",
    "thread",
    "tracing",
    "warp",
    "when",
]
