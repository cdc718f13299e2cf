"""Quantised tensors, and the operators that read them."""

import math

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import MICROSOFT, Call, operator
from fusewright.frontend.onnx.folding import is_zero
from fusewright.graph import builder
from fusewright.graph.builder import (
    Proxy,
    arrange,
    common_shape,
    matmul_factors,
    reshape,
    resolve_axis,
    where,
)
from fusewright.ops import gguf
from fusewright.ops.codes import INTEGERS, coded_steps, decoded
from fusewright.ops.quantized import (
    dequantize,
    dequantize_blocks,
    fields_per_byte,
    from_steps,
    integer_dot,
    quantize_dynamically,
    unpack,
)


def _spread(call: Call, values: Proxy, x: Proxy) -> Proxy:
    """Lays scales or zero points over `x`: per tensor, per slice along an axis, or per block."""
    axis, block = call.integer("axis", 1), call.integer("block_size", 0)
    if values.size == 1 and (values.rank <= 1 or not block):
        return reshape(values, ())
    axis = resolve_axis(axis, x.rank)
    if block and values.rank == x.rank:
        spread = builder.repeat(values, axis, block, x.shape[axis])
        if spread.shape == x.shape:
            return spread
    elif not block and values.shape == (x.shape[axis],):
        return arrange(values, x.shape, [axis])
    raise ModelError(f"{values} does not fit {x} with axis={axis} and block_size={block}")


def _spread_zero_point(call: Call, zero: Proxy | None, x: Proxy) -> Proxy | None:
    if zero is None:
        return None
    spread = _spread(call, zero := decoded(zero), x)
    return None if is_zero(zero) else spread


def _scale_as(call: Call, attribute: str) -> Proxy:
    """In the type that the attribute names, or its own. A power of two is taken as float32."""
    scale = decoded(call.input(1))
    return scale.cast(call.dtype(attribute, scale.dtype))


def _check_codes(dtype: DType, zero: Proxy | None, most_bits: int) -> None:
    if dtype in (DType.BOOL, DType.F8E8M0) or dtype.bits > (8 if dtype.is_float else most_bits):
        raise ModelError(f"{dtype} is not a type of quantized values")
    if zero is not None and zero.dtype is not dtype:
        raise ModelError(f"the zero point is {zero.dtype}, but the quantized values are {dtype}")


@operator("DequantizeLinear", coded=True)
@operator("DequantizeLinear", MICROSOFT, coded=True)
def _dequantize_linear(call: Call) -> Proxy:
    codes, zero = call.input(0), call.optional(2)
    _check_codes(codes.dtype, zero, most_bits=64)
    scale = _spread(call, _scale_as(call, "output_dtype"), codes)
    return dequantize(decoded(codes), scale, _spread_zero_point(call, zero, codes))


@operator("QuantizeLinear", coded=True)
@operator("QuantizeLinear", MICROSOFT, coded=True)
def _quantize_linear(call: Call) -> Proxy:
    x, zero, saturate = call.input(0), call.optional(2), call.flag("saturate", True)
    dtype = call.dtype("output_dtype", DType.U8 if zero is None else zero.dtype)
    _check_codes(dtype, zero, most_bits=16)
    scale = _scale_as(call, "precision")
    scale = _spread(call, scale if scale.dtype.is_float else scale.cast(DType.F64), x)
    steps, zero = x.cast(scale.dtype) / scale, _spread_zero_point(call, zero, x)
    if dtype.is_coded:
        return coded_steps(steps, zero, dtype)
    return from_steps(steps, zero, dtype, saturate)


@operator("DequantizePacked")
def _dequantize_packed(call: Call) -> Proxy:
    x, shape = call.input(0), call.ints("shape")
    form = call.choice("format", {f"gguf:{name}": each for name, each in gguf.FORMATS.items()})
    dtype = call.dtype("output_dtype", DType.F32)
    if not shape or min(shape) < 0 or shape[-1] % form.elements:
        raise ModelError(f"the shape {shape} does not have rows of blocks of {form.elements}")
    blocks = math.prod(shape) // form.elements
    if (x.dtype, x.shape) != (DType.U8, (blocks * form.bytes,)):
        raise ModelError(f"the input must be a list of {blocks * form.bytes} bytes, not {x}")
    if not dtype.is_float:
        raise ModelError(f"the result must be a float, not {dtype}")
    return reshape(form.decode(reshape(x, (blocks, form.bytes))), shape).cast(dtype)


def eight_bit_operand(call: Call, place: int) -> Proxy:
    x = call.input(place)
    if x.dtype not in (DType.I8, DType.U8):
        raise ModelError(f"input {place} must be int8 or uint8, not {x}")
    return x


def zero_point(call: Call, place: int, codes: Proxy | DType) -> Proxy | None:
    """An optional zero point, unless it is known to be zero."""
    zero, dtype = call.optional(place), codes if isinstance(codes, DType) else codes.dtype
    if zero is not None and zero.dtype is not dtype:
        raise ModelError(f"the zero point {zero} must have the type of {codes}")
    return None if zero is None or is_zero(zero) else zero


def beside_product(values: Proxy, x: Proxy, other: Proxy, summed: int) -> Proxy:
    """Shapes one value for each row or column of `x` to broadcast against the product."""
    if values.size == 1:
        return reshape(values, ())
    if values.rank == 1:
        values = builder.unsqueeze(values, summed)
    if x.rank < 2 or values.shape[summed] != 1 or common_shape(values.shape, x.shape) != x.shape:
        raise ModelError(f"the scale or zero point {values} does not fit {x}")
    return values if other.rank > 1 else builder.squeeze(values, summed)


def integer_matmul(a: Proxy, b: Proxy, a_zero: Proxy | None, b_zero: Proxy | None) -> Proxy:
    a_zero = None if a_zero is None else beside_product(a_zero, a, b, summed=-1)
    b_zero = None if b_zero is None else beside_product(b_zero, b, a, summed=-2)
    return integer_dot(*matmul_factors(a, b), a_zero, b_zero)


@operator("MatMulInteger")
def _matmul_integer(call: Call) -> Proxy:
    a, b = eight_bit_operand(call, 0), eight_bit_operand(call, 1)
    return integer_matmul(a, b, zero_point(call, 2, a), zero_point(call, 3, b))


@operator("DynamicQuantizeLinear")
def _dynamic_quantize_linear(call: Call) -> tuple[Proxy, ...]:
    return quantize_dynamically(call.input(0))


def _as_rows(x: Proxy, name: str, rows: int, columns: int) -> Proxy:
    """Exporters write these either flat or with one row for each output."""
    if x.size != rows * columns or (x.rank > 1 and x.shape[0] != rows):
        raise ModelError(f"{name} must have {rows} rows of {columns}, and is {x}")
    return reshape(x, (rows, columns))


@operator("MatMulNBits", MICROSOFT)
def _matmul_n_bits(call: Call) -> Proxy:
    call.without_effect("accuracy_level")  # a permission to be less exact
    call.require("weight_prepacked", 0)
    rows, columns = call.integer("N"), call.integer("K")
    bits, block = call.integer("bits", 4), call.integer("block_size")
    fields = fields_per_byte(bits)
    if block < 1 or block % fields:
        raise ModelError(f"a block of {block} {bits}-bit weights is not a whole number of bytes")
    blocks = -(-columns // block)
    packed = _as_rows(call.input(1), "B", rows, blocks * block // fields)
    codes = builder.slice_axis(unpack(packed, bits), 1, 0, columns)
    zero: Proxy | int = 2 ** (bits - 1)
    if (given := call.optional(3)) is not None:
        if given.dtype.is_float:
            zero = _as_rows(given, "zero_points", rows, blocks)
        else:
            zero = unpack(_as_rows(given, "zero_points", rows, -(-blocks // fields)), bits, blocks)
    weights = dequantize_blocks(codes, _as_rows(call.input(2), "scales", rows, blocks), zero, block)
    y, bias = builder.matmul(call.input(0), builder.transpose(weights, (1, 0))), call.optional(5)
    return y if bias is None else y + reshape(bias, (rows,))


@operator("GatherBlockQuantized", MICROSOFT, coded=True)
def _gather_block_quantized(call: Call) -> Proxy:
    codes, chosen, scales = call.input(0), call.input(1), call.input(2)
    bits, zero_points = call.integer("bits", 4), call.optional(3)
    zero: Proxy | int | None = None if zero_points is None else decoded(zero_points)
    if codes.dtype not in INTEGERS:
        codes, zero = unpack(codes, bits), 2 ** (bits - 1)
        if zero_points is not None:
            zero = unpack(zero_points, bits, scales.shape[-1])
    elif codes.dtype.code_bits != bits:
        raise ModelError(f"bits={bits}, but the data has {codes.dtype.code_bits} bits")
    codes = decoded(codes)
    quantized = resolve_axis(call.integer("quantize_axis", 1), codes.rank)
    table = dequantize_blocks(codes, scales, zero, call.integer("block_size", 128), quantized)
    axis = resolve_axis(call.integer("gather_axis", 0), table.rank)
    # Unlike Gather, this operator gives zeros for an index out of range.
    valid = (chosen >= -table.shape[axis]) & (chosen < table.shape[axis])
    rows = builder.gather(table, where(valid, chosen, 0), axis)
    return where(arrange(valid, rows.shape, range(axis, axis + chosen.rank)), rows, 0)
