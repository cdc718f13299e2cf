"""Convolutions and pools."""

import math
from collections.abc import Sequence

from fusewright.core.extents import larger, smaller
from fusewright.core.index import flatten
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.frontend.onnx.operators.quantization import eight_bit_operand, zero_point
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.elementary import power
from fusewright.ops.norms import per_channel
from fusewright.ops.quantized import centred
from fusewright.ops.scatters import scatter_elements
from fusewright.ops.transposed import Spread, convolve_transposed, overlap_add
from fusewright.ops.windows import (
    Window,
    average_pool,
    convolve,
    lp_pool,
    max_pool,
    max_pool_with_places,
    sum_pool,
)

_PADDINGS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


def _sizes(call: Call, name: str, count: int, least: int) -> list[int]:
    """An attribute whose least value is also its default."""
    values = call.ints(name) if call.has(name) else [least] * count
    if len(values) != count or min(values) < least:
        raise ModelError(f"{name} must be {count} numbers of at least {least}, not {values}")
    return values


def _geometry(
    call: Call, x: Proxy, kernel: Sequence[int]
) -> tuple[list[int], list[int], list[int], str]:
    """Strides, dilations, pads and auto_pad."""
    rank = x.rank - 2
    if rank < 1 or len(kernel) != rank or min(kernel) < 1:
        raise ModelError(f"a kernel of {list(kernel)} does not fit {x}")
    strides, dilations = _sizes(call, "strides", rank, 1), _sizes(call, "dilations", rank, 1)
    pads, padding = _sizes(call, "pads", 2 * rank, 0), call.word("auto_pad", _PADDINGS, "NOTSET")
    if padding != "NOTSET" and any(pads):
        raise ModelError(f"pads cannot be used with auto_pad={padding!r}")
    return strides, dilations, pads, padding


def _windows(call: Call, x: Proxy, kernel: Sequence[int], ceil: bool = False) -> list[Window]:
    strides, dilations, pads, padding = _geometry(call, x, kernel)
    rank, windows = len(kernel), []
    for axis, (extent, taps) in enumerate(zip(x.shape[2:], kernel, strict=True)):
        stride, span = strides[axis], (taps - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[axis + rank]
        if padding.startswith("SAME"):
            total = larger(span - 1 - (extent - 1) % stride, 0)
            before = (total + (padding == "SAME_LOWER")) // 2
            after = total - before
        room = before + after - span
        count = (extent + room) // stride + 1
        if ceil:  # the last is dropped if it would start in the padding
            slack = larger(room - 1, smaller(room + stride - 1, before - 1))
            count = (extent + slack) // stride + 1
        if count < 1 <= extent:
            raise ModelError(f"a kernel of {list(kernel)} is larger than {x} with its padding")
        windows.append(Window(taps, stride, dilations[axis], before, after, max(count, 0)))
    return windows


def _kernel(call: Call, weights: Proxy) -> list[int]:
    kernel = list(weights.shape[2:])
    if call.has("kernel_shape") and call.ints("kernel_shape") != kernel:
        raise ModelError(f"kernel_shape is {call.ints('kernel_shape')}, but the weights {weights}")
    return kernel


def filter_windows(call: Call, x: Proxy, weights: Proxy) -> list[Window]:
    return _windows(call, x, _kernel(call, weights))


def with_bias(y: Proxy, bias: Proxy | None) -> Proxy:
    return y if bias is None else y + per_channel(bias, y.shape)


def convolution(call: Call, x: Proxy, weights: Proxy) -> Proxy:
    y = convolve(x, weights, filter_windows(call, x, weights), call.integer("group", 1))
    return with_bias(y, call.optional(2))


@operator("Conv")
def _conv(call: Call) -> Proxy:
    return convolution(call, call.input(0), call.input(1))


def _spreads(call: Call, x: Proxy, kernel: Sequence[int]) -> list[Spread]:
    strides, dilations, pads, padding = _geometry(call, x, kernel)
    rank = len(kernel)
    extras = _sizes(call, "output_padding", rank, 0)
    wanted = call.ints("output_shape") if call.has("output_shape") else []
    if len(wanted) not in (0, rank, x.rank):
        raise ModelError(f"output_shape must be {rank} numbers, not {wanted}")
    spreads = []
    for axis, (extent, taps) in enumerate(zip(x.shape[2:], kernel, strict=True)):
        whole = (extent - 1) * strides[axis] + (taps - 1) * dilations[axis] + 1 + extras[axis]
        before, size = pads[axis], whole - pads[axis] - pads[axis + rank]
        if wanted or padding.startswith("SAME"):
            size = wanted[axis - rank] if wanted else extent * strides[axis]
            total = larger(whole - size, 0) if wanted else whole - size
            before = (total + (padding != "SAME_UPPER")) // 2
        if size < 1:
            raise ModelError(f"the padding leaves nothing of axis {axis + 2} of the result")
        spreads.append(Spread(taps, strides[axis], dilations[axis], before, size))
    return spreads


@operator("ConvTranspose")
def _conv_transpose(call: Call) -> Proxy:
    x, weights = b.of_one_type(call.input(0), call.input(1))
    spreads = _spreads(call, x, _kernel(call, weights))
    y = convolve_transposed(x, weights, spreads, call.integer("group", 1))
    return with_bias(y, call.optional(2))


@operator("Col2Im")
def _col2im(call: Call) -> Proxy:
    columns, image, kernel = call.input(0), call.integers(1), call.integers(2)
    taps, rank = math.prod(kernel), len(image)
    if columns.rank != 3 or taps < 1 or columns.shape[1] % taps:
        raise ModelError(f"{columns} is not [batch, channels * {taps}, blocks]")
    outer = (columns.shape[0], columns.shape[1] // taps)
    windows = _windows(call, b.full((*outer, *image), 0, columns.dtype), kernel)
    counts = [window.count for window in windows]
    if math.prod(counts) != columns.shape[2]:
        raise ModelError(f"an image of {image} has {counts} blocks, which {columns} does not")
    y = b.reshape(columns, (*outer, *kernel, *counts)).widened()
    for window, extent in zip(windows, image, strict=True):
        spread = Spread(window.taps, window.stride, window.dilation, window.before, extent)
        y = overlap_add(y, 2, 2 + rank, spread)
    return y.cast(columns.dtype)


@operator("ConvInteger")
def _conv_integer(call: Call) -> Proxy:
    x, weights = eight_bit_operand(call, 0), eight_bit_operand(call, 1)
    x_zero, weight_zero = zero_point(call, 2, x), zero_point(call, 3, weights)
    x_zero = None if x_zero is None else b.reshape(x_zero, ())
    if weight_zero is not None and weight_zero.size != 1:
        weight_zero = b.arrange(b.reshape(weight_zero, [-1]), weights.shape, [0])
    elif weight_zero is not None:
        weight_zero = b.reshape(weight_zero, ())
    windows, groups = filter_windows(call, x, weights), call.integer("group", 1)
    return convolve(centred(x, x_zero), centred(weights, weight_zero), windows, groups)


def _pool_windows(call: Call) -> list[Window]:
    return _windows(call, call.input(0), call.ints("kernel_shape"), call.flag("ceil_mode"))


@operator("MaxPool")
def _max_pool(call: Call) -> list[Proxy]:
    x, windows = call.input(0), _pool_windows(call)
    backwards = call.choice("storage_order", {0: False, 1: True}, 0)
    if call.output_count < 2:
        return [max_pool(x, windows)]
    y, places = max_pool_with_places(x, windows)
    space, (image, channel, *_) = x.shape[2:], b.indices_of(y.shape)
    if backwards:
        numbering = b.iota(space, flatten(b.indices_of(space)[::-1], space[::-1]))
        places = b.gather(b.reshape(numbering, [-1]), places)
    return [y, places + b.iota(y.shape, (image * x.shape[1] + channel) * math.prod(space))]


@operator("MaxUnpool")
def _max_unpool(call: Call) -> Proxy:
    x, places, kernel = call.input(0), call.input(1), call.ints("kernel_shape")
    shape = [*x.shape[:2], *(spread.extent for spread in _spreads(call, x, kernel))]
    shape = call.integers(2) if call.has_input(2) else shape
    if places.shape != x.shape or len(shape) != x.rank:
        raise ModelError(f"the indices {places} and the output shape {shape} do not fit {x}")
    blank, row = b.reshape(b.full(shape, 0, x.dtype), [math.prod(shape)]), [x.size]
    return b.reshape(scatter_elements(blank, b.reshape(places, row), b.reshape(x, row), 0), shape)


@operator("AveragePool")
def _average_pool(call: Call) -> Proxy:
    return average_pool(call.floats(), _pool_windows(call), call.flag("count_include_pad"))


def norm_order(call: Call) -> int:
    p = call.integer("p", 2)
    if p < 1:
        raise ModelError(f"p must be positive, not {p}")
    return p


@operator("LpPool")
def _lp_pool(call: Call) -> Proxy:
    return lp_pool(call.floats(), _pool_windows(call), norm_order(call))


@operator("LRN")
def _local_response_norm(call: Call) -> Proxy:
    x, size = call.floats(), call.integer("size")
    if x.rank < 2 or size < 1:
        raise ModelError(f"it needs channels and a positive size, not {x} and {size}")
    wide = x.widened()
    across = Window(size, 1, 1, (size - 1) // 2, size // 2, x.shape[1])
    others = [Window(1, 1, 1, 0, 0, extent) for extent in x.shape[2:]]
    total = b.reshape(sum_pool(b.unsqueeze(wide * wide, 1), [across, *others]), x.shape)
    base = total * (call.real("alpha", 9.999999747378752e-05) / size) + call.real("bias", 1.0)
    return (wide / power(base, b.constant(call.real("beta", 0.75), base.dtype))).cast(x.dtype)
