"""Quantised tensors, and the operators that read them."""

from fusewright.dtypes import DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.call import MICROSOFT, Call, Packed, operator
from fusewright.frontend.folding import is_zero
from fusewright.graph import builder
from fusewright.graph.builder import Tensor, arrange, reshape, where
from fusewright.graph.builder.quantized import (
    FLOAT8,
    dequantize,
    dequantize_blocks,
    fields_per_byte,
    integer_dot,
    quantize,
    unpack,
)
from fusewright.graph.builder.reductions import matmul_factors
from fusewright.graph.builder.shapes import common_shape, resolve_axis
from fusewright.scalar import Op


def _spread(call: Call, values: Tensor, x: Tensor) -> Tensor:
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


def _spread_zero_point(call: Call, zero: Tensor | None, x: Tensor) -> Tensor | None:
    spread = None if zero is None else _spread(call, zero, x)
    return None if zero is None or is_zero(zero) else spread


@operator("DequantizeLinear", packed=Packed.READS)
@operator("DequantizeLinear", MICROSOFT, packed=Packed.READS)
def _dequantize_linear(call: Call) -> Tensor:
    codes, scale, zero = call.input(0), call.input(1), call.optional(2)
    if zero is not None and (zero.dtype, call.packed_bits(2)) != (codes.dtype, call.packed_bits(0)):
        raise ModelError("the zero point must have the type of the input")
    scale = _spread(call, scale.cast(call.dtype("output_dtype", scale.dtype)), codes)
    return dequantize(codes, scale, _spread_zero_point(call, zero, codes))


@operator("QuantizeLinear")
@operator("QuantizeLinear", MICROSOFT)
def _quantize_linear(call: Call) -> Tensor:
    x, scale, zero = call.input(0), call.input(1), call.optional(2)
    dtype = call.dtype("output_dtype", DType.U8 if zero is None else zero.dtype)
    if dtype not in FLOAT8 and (not dtype.is_integer or dtype.bits > 16):
        raise UnsupportedError(f"quantizing to {dtype} is not supported")
    if zero is not None and zero.dtype is not dtype:
        raise ModelError(f"the zero point is {zero.dtype}, but the output is {dtype}")
    scale = _spread(call, scale.cast(call.dtype("precision", scale.dtype)), x)
    return quantize(x, scale, _spread_zero_point(call, zero, x), dtype, call.flag("saturate", True))


def eight_bit_operand(call: Call, place: int) -> Tensor:
    x = call.input(place)
    if x.dtype not in (DType.I8, DType.U8):
        raise ModelError(f"input {place} must be int8 or uint8, not {x}")
    return x


def zero_point(call: Call, place: int, codes: Tensor) -> Tensor | None:
    """An optional zero point, unless it is known to be zero."""
    zero = call.optional(place)
    if zero is not None and zero.dtype is not codes.dtype:
        raise ModelError(f"the zero point {zero} must have the type of {codes}")
    return None if zero is None or is_zero(zero) else zero


def _beside_product(zero: Tensor | None, x: Tensor, other: Tensor, summed: int) -> Tensor | None:
    """Shapes one zero point for each row or column of `x` to broadcast against the product."""
    if zero is None:
        return None
    if zero.size == 1:
        return reshape(zero, ())
    if zero.rank == 1:
        zero = builder.unsqueeze(zero, summed)
    if x.rank < 2 or zero.shape[summed] != 1 or common_shape(zero.shape, x.shape) != x.shape:
        raise ModelError(f"the zero point {zero} does not fit {x}")
    return zero if other.rank > 1 else builder.squeeze(zero, summed)


@operator("MatMulInteger")
def _matmul_integer(call: Call) -> Tensor:
    a, b = eight_bit_operand(call, 0), eight_bit_operand(call, 1)
    a_zero = _beside_product(zero_point(call, 2, a), a, b, summed=-1)
    b_zero = _beside_product(zero_point(call, 3, b), b, a, summed=-2)
    return integer_dot(*matmul_factors(a, b), a_zero, b_zero)


@operator("DynamicQuantizeLinear")
def _dynamic_quantize_linear(call: Call) -> list[Tensor]:
    x = call.input(0)
    if x.dtype is not DType.F32:
        raise ModelError(f"the input must be float32, not {x.dtype}")
    low = builder.minimum(builder.reduce(Op.MIN, x, range(x.rank)), 0)
    high = builder.maximum(builder.reduce(Op.MAX, x, range(x.rank)), 0)
    scale = where(high.equals(low), 1, (high - low) / 255)
    zero = quantize(-low, scale, None, DType.U8)
    return [quantize(x, scale, zero, DType.U8), scale, zero]


def _as_rows(x: Tensor, name: str, rows: int, columns: int) -> Tensor:
    """Exporters write these either flat or with one row for each output."""
    if x.size != rows * columns or (x.rank > 1 and x.shape[0] != rows):
        raise ModelError(f"{name} must have {rows} rows of {columns}, and is {x}")
    return reshape(x, (rows, columns))


@operator("MatMulNBits", MICROSOFT)
def _matmul_n_bits(call: Call) -> Tensor:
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
    zero: Tensor | int = 2 ** (bits - 1)
    if (given := call.optional(3)) is not None:
        if given.dtype.is_float:
            zero = _as_rows(given, "zero_points", rows, blocks)
        else:
            zero = unpack(_as_rows(given, "zero_points", rows, -(-blocks // fields)), bits, blocks)
    weights = dequantize_blocks(codes, _as_rows(call.input(2), "scales", rows, blocks), zero, block)
    y, bias = builder.matmul(call.input(0), builder.transpose(weights, (1, 0))), call.optional(5)
    return y if bias is None else y + reshape(bias, (rows,))


@operator("GatherBlockQuantized", MICROSOFT, packed=Packed.READS)
def _gather_block_quantized(call: Call) -> Tensor:
    codes, chosen, scales = call.input(0), call.input(1), call.input(2)
    bits, zero_points = call.integer("bits", 4), call.optional(3)
    zero: Tensor | int | None = zero_points
    if call.packed_bits(0) is None:
        codes, zero = unpack(codes, bits), 2 ** (bits - 1)
        if zero_points is not None:
            zero = unpack(zero_points, bits, scales.shape[-1])
    elif call.packed_bits(0) != bits:
        raise ModelError(f"bits={bits}, but the data has {call.packed_bits(0)} bits")
    quantized = resolve_axis(call.integer("quantize_axis", 1), codes.rank)
    table = dequantize_blocks(codes, scales, zero, call.integer("block_size", 128), quantized)
    axis = resolve_axis(call.integer("gather_axis", 0), table.rank)
    # Unlike Gather, this operator gives zeros for an index out of range.
    valid = (chosen >= -table.shape[axis]) & (chosen < table.shape[axis])
    rows = builder.gather(table, where(valid, chosen, 0), axis)
    return where(arrange(valid, rows.shape, range(axis, axis + chosen.rank)), rows, 0)
