"""Bit fields in bytes, and linear quantisation."""

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import ModelError, UnsupportedError
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy

FLOAT8 = (DType.F8E4M3, DType.F8E5M2, DType.F8E4M3FNUZ, DType.F8E5M2FNUZ)
BYTES = (DType.I8, DType.U8)
CODES = (*BYTES, *FLOAT8)


def fields_per_byte(bits: int) -> int:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"{bits}-bit weights are not supported, only 2, 4 and 8 bits")
    return 8 // bits


def unpack(packed: Proxy, bits: int, count: int | None = None, signed: bool = False) -> Proxy:
    """The first `count` fields along the last axis, lowest bits first, as uint8 or int8."""
    if packed.dtype is not DType.U8 or not packed.rank:
        raise ModelError(f"packed values must be rows of uint8, not {packed}")
    whole = packed.shape[-1] * fields_per_byte(bits)
    field = bit_fields(packed, bits, whole if count is None else count)
    if not signed:
        return field
    return field.bitcast(DType.I8) if bits == 8 else sign_extended(field, bits)


def bit_fields(packed: Proxy, bits: int, count: int) -> Proxy:
    words = b.repeat(packed, -1, fields := 8 // bits, count)
    if fields == 1:
        return words
    shifts = b.iota(words.shape, b.indices_of(words.shape)[-1] % fields * bits).cast(DType.U8)
    return (words >> shifts) & ((1 << bits) - 1)


def sign_extended(field: Proxy, bits: int) -> Proxy:
    half = 1 << (bits - 1)
    return (field ^ half).cast(DType.I8) - half


def unpack_stream(stream: Proxy, bits: int, count: int) -> Proxy:
    """Fields that follow one another through a list of bytes, and may lie across two."""
    at, padded = b.indices_of([count])[0] * bits, b.pad(stream, 0, 0, 1)
    low, high = (b.read(padded, [count], [at // 8 + step]).cast(DType.U16) for step in (0, 1))
    words = (low | high * 256) >> b.iota([count], at % 8).cast(DType.U16)
    return words.cast(DType.U8) & (1 << bits) - 1


def e2m1(codes: Proxy, dtype: DType) -> Proxy:
    """MXFP4's four-bit floats, given as uint8: 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negatives."""
    # As a float16's sign, lowest exponent bits and first mantissa bit, only the bias is wrong.
    wide = codes.cast(DType.U16)
    tiny = ((wide * (1 << 9) | wide * (1 << 12)) & 0x8E00).bitcast(DType.F16)
    return (tiny.cast(dtype.wide) * 2.0**14).cast(dtype)


def dequantize(codes: Proxy, scale: Proxy, zero_point: Proxy | int | None = None) -> Proxy:
    """`(codes - zero_point) * scale` in the scale's type, with an exact difference."""
    if not (codes.dtype.is_integer or codes.dtype.is_float) or not scale.dtype.is_float:
        raise ModelError(f"cannot dequantize {codes.dtype} with a scale of {scale.dtype}")
    if codes.dtype.is_integer and codes.dtype.bits > 16 and isinstance(zero_point, Proxy):
        return dequantize(codes.cast(DType.I64) - zero_point.cast(DType.I64), scale)
    dtype = scale.dtype if codes.dtype.bits == 8 else scale.dtype.wide
    centred = codes.cast(dtype)
    if zero_point is not None:
        centred -= zero_point.cast(dtype) if isinstance(zero_point, Proxy) else zero_point
    return (centred * scale.cast(dtype)).cast(scale.dtype)


def dequantize_blocks(
    codes: Proxy, scales: Proxy, zero_points: Proxy | int | None, block: int, axis: int = -1
) -> Proxy:
    """With a scale, and perhaps a zero point, for each `block` elements along an axis."""

    def spread(per_block: Proxy) -> Proxy:
        if per_block.rank == codes.rank:
            per_element = b.repeat(per_block, axis, block, codes.shape[axis])
            if per_element.shape == codes.shape:
                return per_element
        raise ModelError(f"{per_block} does not have one value for each block of {codes}")

    zero = spread(zero_points) if isinstance(zero_points, Proxy) else zero_points
    return dequantize(codes, spread(scales), zero)


def saturating_cast(x: Proxy, dtype: DType) -> Proxy:
    """To a float type, with its largest finite value in place of any that is larger."""
    largest = dtype.largest_finite
    return b.clip(x.widened() if x.dtype.is_float else x.cast(DType.F32), -largest, largest).cast(
        dtype
    )


def quantize(
    x: Proxy, scale: Proxy, zero_point: Proxy | None, dtype: DType, saturate: bool = True
) -> Proxy:
    """Divides in the scale's type, and rounds ties to even. Integers always saturate."""
    return from_steps(x.cast(scale.dtype) / scale, zero_point, dtype, saturate)


def unclipped_codes(steps: Proxy, zero_point: Proxy | None, dtype: DType) -> Proxy:
    """As wide floats. Only those of an integer type are rounded."""
    steps = (steps if dtype.is_float else b.apply(Op.ROUND, steps)).widened()
    return steps if zero_point is None else steps + zero_point.cast(steps.dtype)


def from_steps(
    steps: Proxy, zero_point: Proxy | None, dtype: DType, saturate: bool = True
) -> Proxy:
    """The codes of values that are divided by their scale already."""
    steps = unclipped_codes(steps, zero_point, dtype)
    if dtype.is_float:
        return saturating_cast(steps, dtype) if saturate else steps.cast(dtype)
    return b.clip(steps, *dtype.limits).cast(dtype)


def quantize_dynamically(x: Proxy) -> tuple[Proxy, Proxy, Proxy]:
    """Uint8 codes that span the tensor's range and zero, with their scale and zero point."""
    if x.dtype is not DType.F32:
        raise ModelError(f"the input must be float32, not {x.dtype}")
    low = b.minimum(b.reduce(Op.MIN, x, range(x.rank)), 0)
    high = b.maximum(b.reduce(Op.MAX, x, range(x.rank)), 0)
    scale = b.where(high.equals(low), 1, (high - low) / 255)
    zero = quantize(-low, scale, None, DType.U8)
    return quantize(x, scale, zero, DType.U8), scale, zero


def centred(codes: Proxy, zero_point: Proxy | None) -> Proxy:
    return (
        codes.cast(DType.I32)
        if zero_point is None
        else codes.cast(DType.I32) - zero_point.cast(DType.I32)
    )


def integer_dot(x: Proxy, y: Proxy, x_zero: Proxy | None, y_zero: Proxy | None) -> Proxy:
    """The int32 sum of `(x - x_zero) * (y - y_zero)` along the last axis.

    The zero points broadcast against the result.
    """
    x_zero, y_zero = (None if each is None else b.unsqueeze(each, -1) for each in (x_zero, y_zero))
    return b.reduce(Op.ADD, centred(x, x_zero) * centred(y, y_zero), -1)
