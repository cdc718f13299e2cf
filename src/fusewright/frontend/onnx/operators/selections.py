"""Operators whose results have a size that depends on data."""

import math

from fusewright.core.dtypes import DType
from fusewright.core.extents import bound
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, Counted, operator
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.known import known_value
from fusewright.ops.routines.suppression import suppress
from fusewright.ops.selections import distinct_rows, true_positions


def _coordinates(flat: Proxy, shape: tuple[int, ...]) -> list[Proxy]:
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return [b.apply(Op.REM, flat / step, n) for step, n in zip(strides, shape, strict=True)]


@operator("NonZero")
def _non_zero(call: Call) -> Counted:
    x = call.input(0)
    found, count = true_positions(b.reshape(x.cast(DType.BOOL), (x.size,)))
    rows = _coordinates(b.unsqueeze(found, 0), x.shape)
    return Counted(b.concat(rows, 0) if rows else b.empty((0, 1), DType.I64), count, 1)


def _with_axis(call: Call) -> tuple[Proxy, int]:
    """Without an axis, the input is flattened."""
    x = call.input(0)
    if call.has("axis"):
        return x, b.resolve_axis(call.integer("axis"), x.rank)
    return b.reshape(x, (x.size,)), 0


@operator("Compress")
def _compress(call: Call) -> Counted:
    (x, axis), flags = _with_axis(call), call.input(1)
    if flags.dtype is not DType.BOOL or flags.rank != 1:
        raise ModelError(f"the condition must be a vector of bool, not {flags}")
    found, count = true_positions(b.slice_axis(flags, 0, 0, x.shape[axis]))
    return Counted(b.gather(x, found, axis), count, axis)


@operator("Unique")
def _unique(call: Call) -> list[Counted | Proxy]:
    x, axis = _with_axis(call)
    rows = b.move_axis(x, axis, 0)
    rows = b.reshape(rows, (rows.shape[0], math.prod(rows.shape[1:])))
    found = distinct_rows(rows, in_order=call.flag("sorted", True))
    return [
        Counted(b.gather(x, found.firsts, axis), found.count, axis),
        Counted(found.firsts, found.count),
        found.groups,
        Counted(found.sizes, found.count),
    ]


def _setting(call: Call, place: int, dtype: DType) -> Proxy | None:
    given = call.optional(place)
    if given is None or not given.size:
        return None
    if given.size > 1 or given.dtype is not dtype:
        raise ModelError(f"input {place} must be one {dtype.value}, not {given}")
    return b.reshape(given, ())


def _corners(boxes: Proxy, is_centred: bool) -> Proxy:
    first, second = b.slice_axis(boxes, 2, 0, 2), b.slice_axis(boxes, 2, 2)
    if is_centred:
        return b.concat([first - second / 2, first + second / 2], 2)
    return b.concat([b.minimum(first, second), b.maximum(first, second)], 2)


def _filled(x: Proxy) -> Proxy:
    for axis, extent in enumerate(x.shape):
        x = b.pad(x, axis, 0, bound(extent) - extent)
    return x


@operator("NonMaxSuppression")
def _non_max_suppression(call: Call) -> Counted:
    boxes, scores = call.input(0), call.input(1)
    is_centred = call.choice("center_point_box", {0: False, 1: True}, 0)
    limit, overlap = _setting(call, 2, DType.I64), _setting(call, 3, DType.F32)
    least = _setting(call, 4, DType.F32)
    are_floats = boxes.dtype is scores.dtype is DType.F32
    if not are_floats or scores.rank != 3 or boxes.shape != (*scores.shape[::2], 4):
        raise ModelError(f"the boxes {boxes} do not fit the scores {scores}")
    total = scores.shape[2]
    limit = b.constant(0, DType.I64) if limit is None else b.maximum(limit, 0)
    known = known_value(limit)
    if known == 0 or not scores.size:
        return Counted(b.empty((0, 3), DType.I64), b.constant(0, DType.I64))

    competes = b.full(scores.shape, True, DType.BOOL) if least is None else scores > least
    order = b.top_k(b.where(competes, scores, -math.inf), total)[1].cast(DType.I32)
    ends = b.reduce(Op.ADD, competes.cast(DType.I32), 2, keep=True)
    limit = b.minimum(limit, total).cast(DType.I32)
    candidates = b.concat([ends, b.broadcast_to(limit, ends.shape)], 2)
    overlap = b.constant(0, DType.F32) if overlap is None else overlap
    # This routine has one shape, so a run-time extent is filled up with what does not compete.
    order, candidates, corners = map(_filled, (order, candidates, _corners(boxes, is_centred)))
    most = order.shape[2] if known is None else min(order.shape[2], int(known))
    kept, counts = suppress(order, candidates, corners, overlap, most)

    is_used = b.positions(kept.shape, 2) < b.unsqueeze(counts, 2).cast(DType.I64)
    slots, count = true_positions(b.reshape(is_used, (kept.size,)))
    slots = b.unsqueeze(slots, 1)
    box = b.gather(b.reshape(kept, (kept.size,)), slots).cast(DType.I64)
    return Counted(b.concat([*_coordinates(slots, kept.shape)[:2], box], 1), count)
