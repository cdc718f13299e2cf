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
from fusewright.lang.copies import (
    Signals,
    TileTransfer,
    Transfer,
    await_copies,
    commit_copies,
    copy_async,
    tile_source,
)
from fusewright.lang.matrices import (
    GroupProduct,
    SharedOperand,
    await_mma,
    group_mma,
    load_matrices,
    mma,
)
from fusewright.lang.memory import Array, parameter, shared
from fusewright.lang.threads import (
    await_producer,
    barrier,
    block,
    lane,
    lane_read,
    lane_reduce,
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
    "GroupProduct",
    "Layout",
    "SharedOperand",
    "Signals",
    "TileTransfer",
    "Trace",
    "Transfer",
    "Value",
    "Variable",
    "await_copies",
    "await_mma",
    "await_producer",
    "barrier",
    "block",
    "commit_copies",
    "compute",
    "copy_async",
    "fma",
    "fold",
    "group_mma",
    "join",
    "lane",
    "lane_read",
    "lane_reduce",
    "literal",
    "load_matrices",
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
    "tile_source",
    "tracing",
    "warp",
    "when",
]
