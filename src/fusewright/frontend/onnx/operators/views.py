"""Operators that only move elements, to places that are known at import."""

import math

from fusewright.core.dtypes import DType
from fusewright.core.extents import same
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy


def _required(values: list[int] | None, name: str) -> list[int]:
    if values is None:
        raise ModelError(f"{name!r} is missing")
    return values


@operator("Identity", coded=True)
def _identity(call: Call) -> Proxy:
    return call.input(0)


@operator("Dropout")
def _dropout(call: Call) -> list[Proxy]:
    x = call.input(0)
    call.without_effect("ratio", "seed")
    ratio = call.optional(1)
    if call.has_input(2) and call.number(2) and (ratio is None or call.number(1)):
        raise UnsupportedError("training mode is not supported")
    return [x, b.full(x.shape, 1, DType.BOOL if call.opset >= 10 else x.dtype)]


@operator("Reshape", coded=True)
def _reshape(call: Call) -> Proxy:
    x, shape = call.input(0), call.integers(1)
    if not call.flag("allowzero"):
        if 0 in shape[x.rank :]:
            raise ModelError(f"the shape {shape} copies an extent that {list(x.shape)} lacks")
        shape = [extent or x.shape[axis] for axis, extent in enumerate(shape)]
    return b.reshape(x, shape)


@operator("Flatten", coded=True)
def _flatten(call: Call) -> Proxy:
    x, axis = call.input(0), call.integer("axis", 1)
    cut = axis if axis == x.rank else b.resolve_axis(axis, x.rank)
    return b.reshape(x, (math.prod(x.shape[:cut]), math.prod(x.shape[cut:])))


@operator("Squeeze", coded=True)
def _squeeze(call: Call) -> Proxy:
    x, axes = call.input(0), call.listed("axes", 1, since=13)
    units = (axis for axis, extent in enumerate(x.shape) if extent == 1)
    return b.squeeze(x, *(axes or units))


@operator("Unsqueeze", coded=True)
def _unsqueeze(call: Call) -> Proxy:
    return b.unsqueeze(call.input(0), *_required(call.listed("axes", 1, since=13), "axes"))


@operator("Transpose", coded=True)
def _transpose(call: Call) -> Proxy:
    x = call.input(0)
    return b.transpose(x, call.ints("perm") if call.has("perm") else range(x.rank)[::-1])


@operator("Expand", coded=True)
def _expand(call: Call) -> Proxy:
    x = call.input(0)
    return b.broadcast_to(x, b.common_shape(x.shape, tuple(call.integers(1))))


@operator("Tile", coded=True)
def _tile(call: Call) -> Proxy:
    return b.tile(call.input(0), call.integers(1))


@operator("Concat", coded=True)
def _concat(call: Call) -> Proxy:
    return b.concat(call.inputs(), call.integer("axis"))


@operator("Slice", coded=True)
def _slice(call: Call) -> Proxy:
    x = call.input(0)
    starts = _required(call.listed("starts", 1, since=10), "starts")
    ends = _required(call.listed("ends", 2, since=10), "ends")
    axes = b.resolve_axes(call.listed("axes", 3, since=10) or range(len(starts)), x.rank)
    steps = call.integers(4) if call.has_input(4) else [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ModelError("starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Unlike Python, a backward slice that starts before the front takes the first element.
        x = b.slice_axis(x, axis, max(start, -x.shape[axis]), end, step)
    return x


@operator("Split", coded=True)
def _split(call: Call) -> list[Proxy]:
    x, count = call.input(0), call.output_count
    axis = b.resolve_axis(call.integer("axis", 0), x.rank)
    extent, sizes = x.shape[axis], call.listed("split", 1, since=13)
    if not sizes:
        parts = call.integer("num_outputs", count)
        if parts != count or (call.opset < 18 and extent % count):
            raise ModelError(f"cannot split {extent} evenly in {parts}, for {count} outputs")
        share = (extent + count - 1) // count
        whole = [share] * (count - 1)
        if (last := extent - sum(whole)) >= 0:
            sizes = [*whole, last]
        else:
            sizes = [max(min(share, extent - share * part), 0) for part in range(count)]
    if len(sizes) != count or not same(sum(sizes), extent) or any(size < 0 for size in sizes):
        raise ModelError(f"cannot split {extent} into {sizes}, for {count} outputs")
    return b.split(x, axis, sizes)


@operator("Pad", coded=True)
def _pad(call: Call) -> Proxy:
    x, mode = call.input(0), call.text("mode", "constant")
    pads = _required(call.listed("pads", 1, since=11), "pads")
    fill: b.Operand = call.real("value", 0.0) if call.opset < 11 else 0
    if call.has_input(2):
        fill = b.reshape(call.input(2), ())
    axes = b.resolve_axes(call.integers(3) if call.has_input(3) else range(x.rank), x.rank)
    if len(pads) != 2 * len(axes):
        raise ModelError(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    for place, axis in enumerate(axes):
        x = b.pad(x, axis, pads[place], pads[place + len(axes)], mode, fill)
    return x


def _image_and_block(call: Call) -> tuple[Proxy, int, bool]:
    """The input, the block's side, and whether channels are the outer part of the depth."""
    x, side = call.input(0), call.integer("blocksize")
    if x.rank != 4 or side < 1:
        raise ModelError(f"it needs rank 4 and a positive block size, not {x} and {side}")
    return x, side, call.choice("mode", {"DCR": False, "CRD": True}, "DCR")


@operator("DepthToSpace")
def _depth_to_space(call: Call) -> Proxy:
    x, side, channels_first = _image_and_block(call)
    batch, depth, height, width = x.shape
    channels = depth // side**2
    if channels_first:
        digits, order = (channels, side, side), (0, 1, 4, 2, 5, 3)
    else:
        digits, order = (side, side, channels), (0, 3, 4, 1, 5, 2)
    blocks = b.transpose(b.reshape(x, (batch, *digits, height, width)), order)
    return b.reshape(blocks, (batch, channels, height * side, width * side))


@operator("SpaceToDepth")
def _space_to_depth(call: Call) -> Proxy:
    x, side, channels_first = _image_and_block(call)
    batch, channels, height, width = x.shape
    blocks = b.reshape(x, (batch, channels, height // side, side, width // side, side))
    moved = b.transpose(blocks, (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4))
    return b.reshape(moved, (batch, channels * side**2, height // side, width // side))
