"""Widens packed codes to 16-bit floats, two at a time, and mostly without conversions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.schedule.gpu.matvec.packing import field_order


def shortfall(bits: int, floats: DType | None, dtype: DType) -> int:
    """The factor by which widened codes are too small, and which their scale must make up."""
    return 4 if (bits, floats, dtype) == (4, None, DType.BF16) else 1


def widen(words: lang.Value, bits: int, offset: lang.Value, dtype: DType) -> lang.Value:
    """`code - offset` for each code in the uint32 words, exactly, but for its `shortfall`.

    `offset` is one integer-valued element of `dtype` for each code. A code is placed in the
    mantissa of the power of two at which it counts ones, and that power is subtracted again.
    """
    room = dtype.mantissa_bits
    if bits > room:
        return _bytes(words).to(DType.F32).to(dtype) - offset
    if shortfall(bits, None, dtype) > 1:
        return _quarters(words, offset)
    pairs, powers = [], []
    for number in range(words.width):
        shifted = 0
        for place in range(0, 16, bits):
            if place - shifted + bits > room:
                shifted = place
            word = words[number] >> shifted if shifted else words[number]
            power = 2.0 ** (room - (place - shifted))
            mask = (1 << bits) - 1 << place - shifted
            fill = int(np.array(power, dtype.numpy).view(np.uint16))
            pairs.append(lang.merge_bits(word, mask * 0x10001, fill * 0x10001))
            powers += [power, power]
    return lang.join(pairs).view(dtype) - (offset + lang.literal(powers, dtype))


def _quarters(words: lang.Value, offset: lang.Value) -> lang.Value:
    """A byte's upper code ends in bfloat16's lowest exponent bit. It still counts evenly there, as
    subnormal numbers do, so it needs no shift. But the greatest factor only makes quarters of it.
    """
    pairs = list[lang.Value]()
    for n, half in enumerate(each for word in words for each in (word, word >> 8)):
        lower = lang.merge_bits(half, 0x000F000F, 0x42004200).view(DType.BF16)  # 32 + code / 4
        upper = (half & 0x00F000F0).view(DType.BF16)
        first, second = offset[4 * n : 4 * n + 2], offset[4 * n + 2 : 4 * n + 4]
        pairs += lower + lang.fma(first, -0.25, -32), lang.fma(upper, 2.0**127, second * -0.25)
    return lang.join(pairs)


def widen_planes(
    word: lang.Value, high: lang.Value, place: int, bits: int, offset: lang.Value, dtype: DType
) -> lang.Value:
    """`widen` for a word of four bits of each code, whose others start at a `place` in `high`.

    They are first joined into bytes, which serves four codes at a time.
    """
    power = 2.0**dtype.mantissa_bits
    mask, fill = (1 << bits) - 1, int(np.array(power, dtype.numpy).view(np.uint16))
    joined = []
    for low, first in (word, place), (word >> 4, place + bits - 4):
        upper = high << 4 - first if first < 4 else high >> first - 4
        joined.append(upper ^ (upper ^ low) & 0x0F0F0F0F)
    halves = (*joined, *(each >> 8 for each in joined))
    pairs = [lang.merge_bits(each, mask * 0x10001, fill * 0x10001) for each in halves]
    return lang.join(pairs).view(dtype) - (offset + power)


def widen_floats(words: lang.Value, floats: DType, dtype: DType, is_packed: bool) -> lang.Value:
    """Each number in the uint32 words, in the order that `widen` gives.

    E2M1's bits become the sign, the lowest exponent bits and the highest mantissa bit of `dtype`,
    subnormals alike, which leaves only the exponent's bias to correct.
    """
    if floats is not DType.F4E2M1:
        return (
            _bytes(words).view(floats).to(DType.F16 if dtype is DType.F16 else DType.F32).to(dtype)
        )
    split = _split_spread if is_packed and dtype is DType.BF16 else _split_fields
    pairs = [pair for number in range(words.width) for pair in split(words[number], dtype)]
    bias = (1 << 14 - dtype.mantissa_bits) - 1
    return lang.join(pairs).view(dtype) * 2.0 ** (bias - 1)


def _split_fields(word: lang.Value, dtype: DType) -> Iterator[lang.Value]:
    low = dtype.mantissa_bits - 1
    sign, magnitude = 0x8000 * 0x10001, (7 << low) * 0x10001
    for half, place in itertools.product((word, word >> 8), (0, 4)):
        code = half & (15 << place) * 0x10001
        up, across = 1 << 12 - place, 1 << low - place
        if low + 4 <= 12:  # the two copies do not meet, so one product makes both
            yield code * (up + across) & (sign | magnitude)
        else:
            yield code * up & sign | code * across & magnitude


def _split_spread(word: lang.Value, dtype: DType) -> Iterator[lang.Value]:
    """From `SPREAD_BITS`. One product gathers the last pair from the bits that the others leave."""
    turned = word << 6 | word >> 26
    for each in (word, word << 3, turned, (turned & 0x001B001B) * (1 << 12 | 1 << 7 | 1 << 2)):
        yield each & 0x81C081C0


def _bytes(words: lang.Value) -> lang.Value:
    order = field_order(8)
    picks = [w * len(order) + order.index(n) for w in range(words.width) for n in range(len(order))]
    return words.view(DType.U8)[picks]
