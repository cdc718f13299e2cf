"""Operators that write elements by position, and running totals."""

from collections.abc import Callable
from functools import partial

from fusewright.core.dtypes import DType
from fusewright.core.extents import same
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.scans import cumulative, cumulative_log_sum_exp
from fusewright.ops.scatters import scatter_elements, scatter_mean, scatter_nd

_REDUCTIONS: dict[str, Op | None] = {
    "none": None,
    "add": Op.ADD,
    "mul": Op.MUL,
    "max": Op.MAX,
    "min": Op.MIN,
    "mean": Op.ADD,
}


def _scattered(
    call: Call,
    write: Callable[[Proxy, Proxy, Op | None], Proxy],
    fetch: Callable[[Proxy], Proxy],
) -> Proxy:
    x, values, op = call.input(0), call.input(2), call.choice("reduction", _REDUCTIONS, "none")
    if call.text("reduction", "none") == "mean" and values.size:
        return scatter_mean(lambda into, terms: write(into, terms, op), fetch, x, values)
    return write(x, values, op)


@operator("Scatter")
@operator("ScatterElements")
def _scatter_elements(call: Call) -> Proxy:
    chosen, axis = call.input(1), call.integer("axis", 0)
    return _scattered(
        call,
        lambda x, values, op: scatter_elements(x, chosen, values, axis, op),
        lambda x: b.gather_elements(x, chosen, axis),
    )


@operator("ScatterND")
def _scatter_nd(call: Call) -> Proxy:
    tuples = call.input(1)
    return _scattered(
        call,
        lambda x, values, op: scatter_nd(x, tuples, values, op),
        lambda x: b.gather_nd(x, tuples) if tuples.size else b.broadcast_to(x, call.input(2).shape),
    )


@operator("TensorScatter", coded=True)
def _tensor_scatter(call: Call) -> Proxy:
    past, values, starts = call.input(0), call.input(1), call.optional(2)
    axis = b.resolve_axis(call.integer("axis", -2), past.rank)
    wraps = call.choice("mode", {"linear": False, "circular": True}, "linear")
    outlines = (b.with_extent(each.shape, axis, 0) for each in (past, values))
    fits = values.rank == past.rank and b.same_shape(*outlines) and values.dtype is past.dtype
    if not (axis and fits and values.shape[axis] <= past.shape[axis]):
        raise ModelError(f"cannot write {values} into {past} along axis {axis}")
    starts = b.full(past.shape[:1], 0, DType.I64) if starts is None else starts
    if starts.dtype is not DType.I64 or starts.rank != 1 or not same(starts.size, past.shape[0]):
        raise ModelError(f"the write indices must be one int64 for each sample, not {starts}")
    if not values.size:
        return past
    room, count = past.shape[axis], values.shape[axis]
    starts = b.reshape(starts, (past.shape[0], *[1] * (past.rank - 1)))
    places = b.positions(b.with_extent(starts.shape, axis, room), axis)
    if wraps:
        length = b.full((), room, DType.I64)
        offsets = b.modulo(places - b.modulo(starts, length), length)
    else:  # a negative start would count from the end of the spare room, which means nothing
        offsets = places - b.position(b.where(starts < 0, room, starts), room - count + 1)
    is_new = (offsets >= 0) & (offsets < count)
    return b.where(is_new, b.take_along(values, b.where(is_new, offsets, 0), axis), past)


def _cumulative(op: Op, call: Call) -> Proxy:
    x, axis = call.input(0), int(call.number(1))
    return cumulative(op, x, axis, exclusive=call.flag("exclusive"), reverse=call.flag("reverse"))


operator("CumSum")(partial(_cumulative, Op.ADD))
operator("CumProd")(partial(_cumulative, Op.MUL))


@operator("LogCumSumExp")
def _log_cum_sum_exp(call: Call) -> Proxy:
    return cumulative_log_sum_exp(call.input(0), call.integer("axis", 0))
