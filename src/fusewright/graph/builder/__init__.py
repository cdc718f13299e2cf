"""Builds graphs in the manner of NumPy: `softmax(matmul(x, w) + bias, -1)`.

The names here spell the primitives. `functions`, `norms`, `quantized` and `experts` hold the
composites that are built from them.
"""

from fusewright.graph.builder.gathers import gather, gather_elements, gather_nd
from fusewright.graph.builder.reductions import (
    einsum,
    log_softmax,
    matmul,
    mean,
    reduce,
    softmax,
    top_k,
)
from fusewright.graph.builder.tensor import (
    Proxy,
    apply,
    arrange,
    broadcast_to,
    constant,
    finish,
    full,
    iota,
    maximum,
    minimum,
    originating_in,
    placeholder,
    read,
    where,
)
from fusewright.graph.builder.updates import position, state, update
from fusewright.graph.builder.views import (
    concat,
    move_axis,
    pad,
    repeat,
    reshape,
    slice_axis,
    squeeze,
    tile,
    transpose,
    unsqueeze,
)

__all__ = [
    "Proxy",
    "apply",
    "arrange",
    "broadcast_to",
    "concat",
    "constant",
    "einsum",
    "finish",
    "full",
    "gather",
    "gather_elements",
    "gather_nd",
    "iota",
    "log_softmax",
    "matmul",
    "maximum",
    "mean",
    "minimum",
    "move_axis",
    "originating_in",
    "pad",
    "placeholder",
    "position",
    "read",
    "reduce",
    "repeat",
    "reshape",
    "slice_axis",
    "softmax",
    "squeeze",
    "state",
    "tile",
    "top_k",
    "transpose",
    "unsqueeze",
    "update",
    "where",
]  # fmt: skip
