"""GGUF's block formats. Each function decodes rows of bytes, one block each, to float32."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.graph.builder import (
    Proxy,
    concat,
    constant,
    gather,
    indices_of,
    iota,
    read,
    repeat,
    where,
)
from fusewright.ops.codes import power_of_two
from fusewright.ops.quantized import e2m1

NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _fields(blocks: Proxy, start: int, count: int, bits: int = 8, run: int = 1) -> Proxy:
    """Each `run` bytes hold `run` fields in their lowest bits, then the next `run` above those."""
    shape, planes = (blocks.shape[0], count), 8 // bits
    block, at = indices_of(shape)
    holders = read(blocks, shape, [block, start + at // (run * planes) * run + at % run])
    if bits == 8:
        return holders
    return (holders >> iota(shape, at // run % planes * bits).cast(DType.U8)) & (1 << bits) - 1


def _number(blocks: Proxy, start: int, dtype: DType = DType.F16) -> Proxy:
    unsigned = DType(f"uint{dtype.bits}")
    word = _fields(blocks, start, 1).cast(unsigned)
    for at in range(1, dtype.bytes):
        word |= _fields(blocks, start + at, 1).cast(unsigned) * (1 << 8 * at)
    return word.bitcast(dtype).widened()


def _real(codes: Proxy, zero: int = 0) -> Proxy:
    return codes.cast(DType.F32) - zero if zero else codes.cast(DType.F32)


def _signed(blocks: Proxy, start: int, count: int) -> Proxy:
    return _real(_fields(blocks, start, count).bitcast(DType.I8))


def _scaled(scales: Proxy, values: Proxy, offsets: Proxy | None = None) -> Proxy:
    """Each scale, and each offset that is taken away, serves an equal run of the values."""
    count = values.shape[1]
    product = repeat(scales, 1, count // scales.shape[1], count) * values
    if offsets is None:
        return product
    return product - repeat(offsets, 1, count // offsets.shape[1], count)


def _nonlinear(codes: Proxy) -> Proxy:
    return gather(constant(NONLINEAR, DType.F32), codes.cast(DType.I32))


def _simple(bits: int, has_offset: bool, b: Proxy) -> Proxy:
    start = 4 if has_offset else 2
    codes = _fields(b, start + 4 * (bits - 4), 32, 4, 16)
    if bits == 5:
        codes |= _fields(b, start, 32, 1) * 16
    if has_offset:
        return _number(b, 0) * _real(codes) + _number(b, 2)
    return _number(b, 0) * _real(codes, 1 << bits - 1)


def _q2_k(b: Proxy) -> Proxy:
    pairs, values = _fields(b, 0, 16), _real(_fields(b, 16, 256, 2, 32))
    return _scaled(_number(b, 80) * _real(pairs & 15), values, _number(b, 82) * _real(pairs >> 4))


def _q3_k(b: Proxy) -> Proxy:
    scales = _fields(b, 96, 16, 4, 8) | _fields(b, 104, 16, 2, 4) * 16
    codes = _fields(b, 32, 256, 2, 32) | _fields(b, 0, 256, 1, 32) * 4
    return _scaled(_number(b, 108) * _real(scales, 32), _real(codes, 4))


def _q4_k(bits: int, b: Proxy) -> Proxy:
    def six_bits(start: int, low: Proxy) -> Proxy:
        """Four lie whole, and lend their bytes' top bits to the other four."""
        first = _fields(b, start, 4)
        return _real(concat([first & 63, low | (first >> 6) * 16], 1))

    shared = _fields(b, 12, 4)
    codes = _fields(b, 16 + 32 * (bits - 4), 256, 4, 32)
    if bits == 5:
        codes |= _fields(b, 16, 256, 1, 32) * 16
    scales, offsets = six_bits(4, shared & 15), six_bits(8, shared >> 4)
    return _scaled(_number(b, 0) * scales, _real(codes), _number(b, 2) * offsets)


def _q6_k(b: Proxy) -> Proxy:
    codes = _fields(b, 0, 256, 4, 64) | _fields(b, 128, 256, 2, 32) * 16
    return _scaled(_number(b, 208) * _signed(b, 192, 16), _real(codes, 32))


def _iq4_xs(b: Proxy) -> Proxy:
    scales = _fields(b, 4, 8, 4) | _fields(b, 2, 8, 2) * 16
    return _scaled(_number(b, 0) * _real(scales, 32), _nonlinear(_fields(b, 8, 256, 4, 16)))


def _tq1_0(b: Proxy) -> Proxy:
    """A byte is a fraction of 256 in base 3, whose digits are the codes."""

    def digits(start: int, run: int, count: int) -> Proxy:
        holders = _fields(b, start, run)
        shifted = concat([holders * 3**place for place in range(count)], 1)
        return (shifted.cast(DType.U16) * 3) >> 8

    codes = concat([digits(0, 32, 5), digits(32, 16, 5), digits(48, 4, 4)], 1)
    return _number(b, 52) * _real(codes, 1)


def _mxfp4(b: Proxy) -> Proxy:
    # Unlike float8e8m0, the greatest exponent is a number here, so it is applied in two steps.
    exponent, values = _fields(b, 0, 1), e2m1(_fields(b, 1, 32, 4, 16), DType.F32)
    is_top = exponent.equals(255)
    return power_of_two(where(is_top, 254, exponent)) * where(is_top, values * 2, values)


def _nvfp4(b: Proxy) -> Proxy:
    codes = _fields(b, 0, 4)
    size = codes & 127
    # Unlike float8e4m3fn, these have no sign and no NaN.
    special = where(codes.equals(255), 480, constant(0, DType.F32))
    scales = where(size.equals(127), special, size.bitcast(DType.F8E4M3).widened())
    return _scaled(scales, e2m1(_fields(b, 4, 64, 4, 8), DType.F32))


class BlockFormat(NamedTuple):
    elements: int  # in a block
    bytes: int
    decode: Callable[[Proxy], Proxy]


FORMATS = {
    "q1_0": BlockFormat(128, 18, lambda b: _number(b, 0) * _real(_fields(b, 2, 128, 1) * 2, 1)),
    "q2_0": BlockFormat(64, 18, lambda b: _number(b, 0) * _real(_fields(b, 2, 64, 2), 1)),
    "q4_0": BlockFormat(32, 18, partial(_simple, 4, False)),
    "q4_1": BlockFormat(32, 20, partial(_simple, 4, True)),
    "q5_0": BlockFormat(32, 22, partial(_simple, 5, False)),
    "q5_1": BlockFormat(32, 24, partial(_simple, 5, True)),
    "q8_0": BlockFormat(32, 34, lambda b: _number(b, 0) * _signed(b, 2, 32)),
    "q8_1": BlockFormat(32, 36, lambda b: _number(b, 0) * _signed(b, 4, 32)),
    "q2_k": BlockFormat(256, 84, _q2_k),
    "q3_k": BlockFormat(256, 110, _q3_k),
    "q4_k": BlockFormat(256, 144, partial(_q4_k, 4)),
    "q5_k": BlockFormat(256, 176, partial(_q4_k, 5)),
    "q6_k": BlockFormat(256, 210, _q6_k),
    "q8_k": BlockFormat(256, 292, lambda b: _number(b, 0, DType.F32) * _signed(b, 4, 256)),
    "iq4_nl": BlockFormat(32, 18, lambda b: _number(b, 0) * _nonlinear(_fields(b, 2, 32, 4, 16))),
    "iq4_xs": BlockFormat(256, 136, _iq4_xs),
    "tq1_0": BlockFormat(256, 54, _tq1_0),
    "tq2_0": BlockFormat(256, 66, lambda b: _number(b, 64) * _real(_fields(b, 0, 256, 2, 32), 1)),
    "mxfp4": BlockFormat(32, 17, _mxfp4),
    "nvfp4": BlockFormat(64, 36, _nvfp4),
}
