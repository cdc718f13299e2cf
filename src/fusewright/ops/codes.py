"""The coded types, which no chip computes in: int4, float4e2m1, float8e8m0 and their kin.

A tensor of one is only a label on *fields*: int8 or uint8 that hold an integer's value, or a
float's bits. Operators work on the fields, so a label is left only at a program's edge.
"""

from dataclasses import replace
from enum import Enum
from itertools import islice

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import Constant, Map, Node, Read, Reduce, is_dot, underlying
from fusewright.ops.quantized import CODES, dequantize, e2m1, from_steps, quantize, sign_extended

INTEGERS = (DType.I4, DType.U4, DType.I2, DType.U2)
_MANTISSA_BITS = {DType.F4E2M1: 1, DType.F6E2M3: 3, DType.F6E3M2: 2}
MX_BLOCK = 32  # elements that share a power of two
_E8M0_BIAS, _E8M0_NAN = 127, 255
DECODING = frozenset({Op.CAST, Op.BITCAST, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.AND, Op.OR})
_LONGEST_DECODING = 32  # nodes


class Rounding(Enum):
    """To a power of two: what is added to a float64's bits before its mantissa is dropped."""

    UP = 2**52 - 1
    NEAREST = 2**51
    DOWN = 0


def field_type(dtype: DType) -> DType:
    return DType.I8 if dtype in (DType.I4, DType.I2) else DType.U8


def integer_limits(dtype: DType) -> tuple[int, int]:
    least = -(1 << dtype.code_bits - 1) if field_type(dtype) is DType.I8 else 0
    return least, least + (1 << dtype.code_bits) - 1


def labelled(fields: Proxy, dtype: DType) -> Proxy:
    """The spare bits of each byte are cleared, as ml_dtypes keeps them."""
    return (fields & (1 << dtype.code_bits) - 1).bitcast(dtype)


def fields_of(x: Proxy) -> Proxy:
    """The inverse of `labelled`. A tensor of any other type is left as it is."""
    if not x.dtype.is_coded:
        return x
    reads, node = [], x.node
    while isinstance(node, Read):
        reads.append(node)
        node = node.source
    fields = _unlabelled(Proxy(node)).node
    for each in reversed(reads):
        fields = replace(each, dtype=fields.dtype, source=fields)
    return Proxy(fields)


def _unlabelled(x: Proxy) -> Proxy:
    match x.node:
        case Map(op=Op.BITCAST, arguments=(Map(op=Op.AND, arguments=(fields, _)),)):
            return Proxy(fields)
        case Constant(value=value) if x.dtype in INTEGERS:
            dtype = field_type(x.dtype)
            return Proxy(replace(x.node, dtype=dtype, value=value.astype(dtype.numpy)))
    return _low_bits(x.bitcast(DType.U8), x.dtype)


def _low_bits(integers: Proxy, dtype: DType) -> Proxy:
    """As the fields of `dtype`."""
    low = integers.cast(DType.U8) & (1 << dtype.code_bits) - 1
    return sign_extended(low, dtype.code_bits) if field_type(dtype) is DType.I8 else low


def relabelled(x: Proxy, dtype: DType) -> Proxy:
    """The same bits as another type that is as wide, where either may be coded."""
    bits = fields_of(x).bitcast(DType.U8)
    return labelled(_low_bits(bits, dtype), dtype) if dtype.is_coded else bits.bitcast(dtype)


def decoded(x: Proxy) -> Proxy:
    """The same numbers in a type that has arithmetic: int8, uint8 or float32 if `x` is coded."""
    fields = fields_of(x)
    if x.dtype is DType.F8E8M0:
        return b.where(fields.equals(_E8M0_NAN), float("nan"), power_of_two(fields))
    if x.dtype is DType.F4E2M1:
        return e2m1(fields & 15, DType.F32)  # whose range then shows
    if x.dtype not in _MANTISSA_BITS:
        return fields
    # As the sign and the lowest exponent bits of a float16, only the bias is wrong.
    wide, sign = fields.cast(DType.U16), 1 << x.dtype.code_bits - 1
    size = (wide & sign - 1) * (1 << 10 - _MANTISSA_BITS[x.dtype])
    tiny = (size | (wide & sign) * (0x8000 // sign)).bitcast(DType.F16)
    return tiny.widened() * 2.0 ** (15 - _bias(x.dtype))


def codes_under(node: Node) -> Node | None:
    """What a tensor is dequantised from, under any views, gathers and masks."""
    pending = [node]
    for part in islice(pending, _LONGEST_DECODING):
        if isinstance(part, Read):
            pending.append(part.source)
        elif part.dtype in CODES and not (isinstance(part, Map) and part.op is Op.AND):
            return part
        elif isinstance(part, Map) and part.op in DECODING:
            pending += (each for each in part.operands if not _is_spread(each))
    return None


def _is_spread(node: Node) -> bool:
    """As a scale is, which may be codes too."""
    while isinstance(node, Read) and (node.operands[1:] or not node.size > node.source.size):
        node = node.source
    return isinstance(node, Read)


def multiplied_codes(total: Node) -> list[Node]:
    """Those of both operands, if it is a sum of products of dequantised tensors."""
    if not (isinstance(total, Reduce) and is_dot(total)):
        return []
    found = [codes for each in underlying(total.source).operands if (codes := codes_under(each))]
    return found if len(found) == 2 else []


def power_of_two(biased: Proxy) -> Proxy:
    """`2 ** (biased - 127)` in float32, for uint8 up to 254. The least is subnormal."""
    return b.maximum(biased.cast(DType.U32) * (1 << 23), 1 << 22).bitcast(DType.F32)


def _bias(dtype: DType) -> int:
    return (1 << dtype.code_bits - _MANTISSA_BITS[dtype] - 2) - 1


def encoded(
    x: Proxy, dtype: DType, saturate: bool = True, rounding: Rounding = Rounding.UP
) -> Proxy:
    """A cast to a coded type. Integers round to even and wrap. The options are for float8e8m0."""
    if dtype in INTEGERS:
        whole = b.apply(Op.ROUND, x).cast(DType.I64) if x.dtype.is_float else x
        return labelled(_low_bits(whole, dtype), dtype)
    if dtype is DType.F8E8M0:
        return labelled(_exponents(x, saturate, rounding), dtype)
    return labelled(
        _small_floats(x.widened() if x.dtype.is_float else x.cast(DType.F32), dtype), dtype
    )


def coded_steps(steps: Proxy, zero_point: Proxy | None, dtype: DType) -> Proxy:
    """As `from_steps`, to a coded type, which always saturates. The zero point is decoded."""
    if dtype in INTEGERS:
        fields = from_steps(steps, zero_point, field_type(dtype))
        return labelled(b.clip(fields, *integer_limits(dtype)), dtype)
    steps = steps.widened()
    return encoded(steps if zero_point is None else steps + zero_point.cast(steps.dtype), dtype)


def rounded_to_mxfp8(x: Proxy) -> Proxy:
    """To E4M3, with the least power of two that holds each block along the last axis."""
    *rows, columns = x.shape
    blocks = b.reshape(x.widened(), (*rows, columns // MX_BLOCK, MX_BLOCK))
    peaks = b.reduce(Op.MAX, abs(blocks), -1) / DType.F8E4M3.largest_finite
    scales = b.repeat(decoded(encoded(peaks, DType.F8E8M0)), -1, MX_BLOCK, columns)
    return dequantize(quantize(x, scales, None, DType.F8E4M3), scales).cast(x.dtype)


def _exponents(x: Proxy, saturate: bool, rounding: Rounding) -> Proxy:
    size = abs(x.cast(DType.F64))  # in which every power that is in range is normal
    inside = b.clip(size, 2.0**-_E8M0_BIAS, 2.0**_E8M0_BIAS)
    exponents = ((inside.bitcast(DType.U64) + rounding.value) >> 52) - (1023 - _E8M0_BIAS)
    return b.where(size.equals(size if saturate else inside), exponents.cast(DType.U8), _E8M0_NAN)


def _small_floats(x: Proxy, dtype: DType) -> Proxy:
    """Rounds ties to even, and saturates. These types have no NaN, which becomes zero."""
    places, unsigned = x.dtype.mantissa_bits, DType(f"uint{x.dtype.bits}")
    own_bias = (1 << x.dtype.bits - places - 2) - 1
    mantissa, least = _MANTISSA_BITS[dtype], own_bias + 1 - _bias(dtype)
    size = b.where(x.equals(x), b.minimum(abs(x), dtype.largest_finite), 0)
    exponent = b.maximum(size.bitcast(unsigned) >> places, least)  # subnormals share the least
    per_step = ((2 * own_bias + mantissa - exponent) * (1 << places)).bitcast(x.dtype)
    steps = b.apply(Op.ROUND, size * per_step).cast(unsigned)
    sign = (x.bitcast(unsigned) >> x.dtype.bits - 1) * (1 << dtype.code_bits - 1)
    return (steps + (exponent - least) * (1 << mantissa) + sign).cast(DType.U8)
