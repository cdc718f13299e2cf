"""Reductions, softmax, global pools and top-k."""

from collections.abc import Callable, Sequence
from functools import partial

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.frontend.onnx.operators.convolutions import norm_order
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.norms import lp_norm

Reduction = Callable[[Proxy, Sequence[int], bool], Proxy]


def _in_wide_floats(reduction: Reduction) -> Reduction:
    def widened(x: Proxy, axes: Sequence[int], keep: bool) -> Proxy:
        wide = x.widened() if x.dtype.is_float else x.cast(DType.F64)
        return reduction(wide, axes, keep).cast(x.dtype)

    return widened


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": partial(b.reduce, Op.ADD),
    "ReduceProd": partial(b.reduce, Op.MUL),
    "ReduceMax": partial(b.reduce, Op.MAX),
    "ReduceMin": partial(b.reduce, Op.MIN),
    "ReduceMean": b.mean,
    "ReduceL1": lambda x, axes, keep: b.reduce(Op.ADD, abs(x), axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: b.reduce(Op.ADD, x * x, axes, keep),
    "ReduceL2": _in_wide_floats(lambda x, axes, keep: lp_norm(x, axes, 2, keep)),
    "ReduceLogSum": _in_wide_floats(lambda x, axes, keep: b.log(b.reduce(Op.ADD, x, axes, keep))),
    "ReduceLogSumExp": _in_wide_floats(b.log_sum_exp),
}


def _reduce(reduction: Reduction, axes_input_since: int, call: Call) -> Proxy:
    x, axes = call.input(0), call.listed("axes", 1, axes_input_since)
    default = () if call.flag("noop_with_empty_axes") else range(x.rank)
    return reduction(x, axes or default, call.flag("keepdims", True))


for _name, _reduction in _REDUCTIONS.items():
    operator(_name)(partial(_reduce, _reduction, 13 if _name == "ReduceSum" else 18))


def _global_pool(reduction: Reduction, call: Call) -> Proxy:
    x = call.input(0)
    if x.rank < 2:
        raise ModelError(f"the input must have batch and channel axes, and is {x}")
    return reduction(x, range(2, x.rank), True).cast(x.dtype)


operator("GlobalAveragePool")(partial(_global_pool, _REDUCTIONS["ReduceMean"]))
operator("GlobalMaxPool")(partial(_global_pool, _REDUCTIONS["ReduceMax"]))


@operator("GlobalLpPool")
def _global_lp_pool(call: Call) -> Proxy:
    return _global_pool(lambda x, axes, keep: lp_norm(x, axes, norm_order(call), keep), call)


def _softmax_axes(call: Call, rank: int) -> range:
    """Before opset 13, the axis and all those after it form one row."""
    axis = b.resolve_axis(call.integer("axis", -1 if call.opset >= 13 else 1), rank)
    return range(axis, axis + 1 if call.opset >= 13 else rank)


@operator("Softmax")
def _softmax(call: Call) -> Proxy:
    x = call.input(0)
    return b.softmax(x, _softmax_axes(call, x.rank))


@operator("LogSoftmax")
def _log_softmax(call: Call) -> Proxy:
    x = call.input(0)
    return b.log_softmax(x, _softmax_axes(call, x.rank))


@operator("Hardmax")
def _hardmax(call: Call) -> Proxy:
    x = call.input(0)
    axes = _softmax_axes(call, x.rank)
    if not x.size:
        return x
    rows = b.reshape(x, (*x.shape[: axes.start], -1, *x.shape[axes.stop :]))
    hot = b.top_k(rows, 1, axes.start)[1].equals(b.positions(rows.shape, axes.start))
    return b.reshape(hot.cast(x.dtype), x.shape)


def _position_of_best(largest: bool, call: Call) -> Proxy:
    x, axis = call.input(0), call.integer("axis", 0)
    if call.flag("select_last_index"):
        from_end = b.top_k(b.slice_axis(x, axis, step=-1), 1, axis, largest)[1]
        position = x.shape[axis] - 1 - from_end
    else:
        position = b.top_k(x, 1, axis, largest)[1]
    return position if call.flag("keepdims", True) else b.squeeze(position, axis)


operator("ArgMax")(partial(_position_of_best, True))
operator("ArgMin")(partial(_position_of_best, False))


@operator("TopK")
def _top_k(call: Call) -> tuple[Proxy, Proxy]:
    call.without_effect("sorted")  # sorted=0 allows any order
    count = call.number(1) if call.opset >= 10 else call.integer("k")
    count = count if is_dynamic(count) else int(count)
    return b.top_k(call.input(0), count, call.integer("axis", -1), call.flag("largest", True))
