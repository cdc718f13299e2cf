"""Convolutions and pools."""

from collections.abc import Sequence

from fusewright.errors import ModelError
from fusewright.frontend.call import Call, operator
from fusewright.frontend.operators.quantization import eight_bit_operand, zero_point
from fusewright.graph.builder import Tensor, arrange, reshape
from fusewright.graph.builder.quantized import integer_dot
from fusewright.graph.builder.windows import (
    Window,
    average_pool,
    convolution_factors,
    convolve,
    max_pool,
)

_PADDINGS = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


def _sizes(call: Call, name: str, count: int, least: int) -> list[int]:
    """An attribute whose least value is also its default."""
    values = call.ints(name) if call.has(name) else [least] * count
    if len(values) != count or min(values) < least:
        raise ModelError(f"{name} must be {count} numbers of at least {least}, not {values}")
    return values


def _windows(call: Call, x: Tensor, kernel: Sequence[int], ceil: bool = False) -> list[Window]:
    rank = x.rank - 2
    if rank < 1 or len(kernel) != rank or min(kernel) < 1:
        raise ModelError(f"a kernel of {list(kernel)} does not fit {x}")
    strides, dilations = _sizes(call, "strides", rank, 1), _sizes(call, "dilations", rank, 1)
    pads, padding = _sizes(call, "pads", 2 * rank, 0), call.choice("auto_pad", _PADDINGS, "NOTSET")
    if padding != "NOTSET" and any(pads):
        raise ModelError(f"pads cannot be used with auto_pad={padding!r}")
    windows = []
    for axis, (extent, taps) in enumerate(zip(x.shape[2:], kernel, strict=True)):
        stride, span = strides[axis], (taps - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[axis + rank]
        if padding.startswith("SAME"):
            total = max((extent - 1) // stride * stride + span - extent, 0)
            before = (total + (padding == "SAME_LOWER")) // 2
            after = total - before
        room = before + extent + after - span
        count = (room + (stride - 1 if ceil else 0)) // stride + 1
        if ceil and (count - 1) * stride >= before + extent:
            count -= 1  # it would start in the padding
        if count < 1 <= extent:
            raise ModelError(f"a kernel of {list(kernel)} is larger than {x} with its padding")
        windows.append(Window(taps, stride, dilations[axis], before, after, max(count, 0)))
    return windows


def _filter_windows(call: Call, x: Tensor, weights: Tensor) -> list[Window]:
    kernel = list(weights.shape[2:])
    if call.has("kernel_shape") and call.ints("kernel_shape") != kernel:
        raise ModelError(f"kernel_shape is {call.ints('kernel_shape')}, but the weights {weights}")
    return _windows(call, x, kernel)


def _per_filter(values: Tensor, shape: Sequence[int]) -> Tensor:
    if values.shape != (shape[1],):
        raise ModelError(f"{values} does not have one value for each of {shape[1]} filters")
    return arrange(values, shape, [1])


@operator("Conv")
def _conv(call: Call) -> Tensor:
    x, weights, bias = call.input(0), call.input(1), call.optional(2)
    y = convolve(x, weights, _filter_windows(call, x, weights), call.integer("group", 1))
    return y if bias is None else y + _per_filter(bias, y.shape)


@operator("ConvInteger")
def _conv_integer(call: Call) -> Tensor:
    x, weights = eight_bit_operand(call, 0), eight_bit_operand(call, 1)
    x_zero, weight_zero = zero_point(call, 2, x), zero_point(call, 3, weights)
    x_zero = None if x_zero is None else reshape(x_zero, ())
    windows, groups = _filter_windows(call, x, weights), call.integer("group", 1)
    factors = convolution_factors(x, weights, windows, groups, 0 if x_zero is None else x_zero)
    if weight_zero is not None and weight_zero.size != 1:
        weight_zero = _per_filter(weight_zero, factors[0].shape[:-1])
    elif weight_zero is not None:
        weight_zero = reshape(weight_zero, ())
    return integer_dot(*factors, x_zero, weight_zero)


def _pool_windows(call: Call) -> list[Window]:
    return _windows(call, call.input(0), call.ints("kernel_shape"), call.flag("ceil_mode"))


@operator("MaxPool")
def _max_pool(call: Call) -> Tensor:
    call.without_effect("storage_order")  # it is for the Indices output, which is refused
    return max_pool(call.input(0), _pool_windows(call))


@operator("AveragePool")
def _average_pool(call: Call) -> Tensor:
    x = call.input(0)
    if not x.dtype.is_float:
        raise ModelError(f"the input must be a float, not {x.dtype}")
    return average_pool(x, _pool_windows(call), call.flag("count_include_pad"))
