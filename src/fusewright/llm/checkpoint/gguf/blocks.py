"""Rearranges GGUF's blocks into the one packed layout. No weight changes its value."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.ops.gguf import NONLINEAR
from fusewright.ops.packed import MXFP4, Encoding, Table

_BLOCK, _SUPER_BLOCK = Table(DType.F16, 32), Table(DType.F16, 256)
_NONLINEAR = (np.array(NONLINEAR) + 128).astype(np.uint8)


def _planes(blocks: Array, start: int, count: int, bits: int) -> Iterator[Array]:
    held = _bytes(blocks, start, count * bits // 8)
    return (held >> at & (1 << bits) - 1 for at in range(0, 8, bits))


def _fields(blocks: Array, start: int, count: int, bits: int, run: int) -> Array:
    """Each `run` bytes hold `run` fields in their lowest bits, then the next `run` above those."""
    return _in_turns(_planes(blocks, start, count, bits), run)


def _in_order(blocks: Array, start: int, count: int, bits: int, run: int) -> Array:
    """The same fields, packed with neighbours in one byte."""
    planes = _planes(blocks, start, count, bits)
    return _in_turns((_packed(plane, bits) for plane in planes), run * bits // 8)


def _packed(codes: Array, bits: int) -> Array:
    """One product brings all the fields of a word into its top byte."""
    count = 8 // bits
    top = 8 * (count - 1)
    gathering = sum(1 << top - place * (8 - bits) for place in range(count))
    words: Array = codes.view(f"<u{count}") * gathering
    return (words >> top).astype(np.uint8)


def _in_turns(planes: Iterator[Array], run: int) -> Array:
    """NumPy is slow over short rows, so each run of bytes is moved as one item."""
    runs = np.stack([plane.view(f"V{run}") for plane in planes], -1)
    return runs.view(np.uint8).reshape(len(runs), -1)


def _bytes(blocks: Array, start: int, count: int) -> Array:
    return blocks[:, start : start + count].view(f"V{count}").copy().view(np.uint8)


def _half(blocks: Array, start: int) -> Array:
    return blocks[:, start : start + 2].view(np.float16)


def _simple(bits: int, has_offset: bool, b: Array) -> list[Array]:
    start = 4 if has_offset else 2
    high = [_bytes(b, start, 4)] if bits == 5 else []
    offsets = [-_half(b, 2)] if has_offset else []
    return [_in_order(b, start + 4 * (bits - 4), 32, 4, 16), *high, _half(b, 0), *offsets]


def _q2_k(b: Array) -> list[Array]:
    pairs = _bytes(b, 0, 16)
    return [_in_order(b, 16, 256, 2, 32), pairs & 15, _half(b, 80), pairs >> 4, _half(b, 82)]


def _q3_k(b: Array) -> list[Array]:
    scales = _fields(b, 96, 16, 4, 8) | _fields(b, 104, 16, 2, 4) * 16
    codes = _fields(b, 32, 256, 2, 32) | _fields(b, 0, 256, 1, 32) * 4
    return [_packed(codes + 4, 4), scales.view(np.int8) - 32, _half(b, 108)]


def _q4_k(bits: int, b: Array) -> list[Array]:
    def six_bits(start: int, low: Array) -> Array:
        first = _bytes(b, start, 4)
        return np.hstack([first & 63, low | (first >> 6) * 16])

    shared = _bytes(b, 12, 4)
    high = [_in_order(b, 16, 256, 1, 32)] if bits == 5 else []
    scales, offsets = six_bits(4, shared & 15), six_bits(8, shared >> 4)
    low = _in_order(b, 16 + 32 * (bits - 4), 256, 4, 32)
    return [low, *high, scales, _half(b, 0), offsets, _half(b, 2)]


def _q6_k(b: Array) -> list[Array]:
    codes = _in_order(b, 0, 256, 4, 64), _in_order(b, 128, 256, 2, 32)
    return [*codes, _bytes(b, 192, 16).view(np.int8), _half(b, 208)]


def _iq4_xs(b: Array) -> list[Array]:
    scales = _fields(b, 4, 8, 4, 1) | _fields(b, 2, 8, 2, 1) * 16
    return [_NONLINEAR[_fields(b, 8, 256, 4, 16)], scales.view(np.int8) - 32, _half(b, 0)]


class Rearrangement(NamedTuple):
    encoding: Encoding
    apply: Callable[[Array], list[Array]]  # from [blocks, bytes] to [blocks, entries] of each table


def _with_offsets(bits: int, group: int) -> Encoding:
    tables = Table(DType.U8, group), _SUPER_BLOCK
    return Encoding(bits, 0, tables, tables)


def _centred(bits: int, group: int) -> Encoding:
    return Encoding(bits, 1 << bits - 1, (Table(DType.I8, group), _SUPER_BLOCK))


# The layout has neither three bits nor a table of values, so Q3_K takes four bits and IQ4 eight.
REARRANGEMENTS = {
    "Q4_0": Rearrangement(Encoding(4, 8, (_BLOCK,)), partial(_simple, 4, False)),
    "Q4_1": Rearrangement(Encoding(4, 0, (_BLOCK,), (_BLOCK,)), partial(_simple, 4, True)),
    "Q5_0": Rearrangement(Encoding(5, 16, (_BLOCK,)), partial(_simple, 5, False)),
    "Q5_1": Rearrangement(Encoding(5, 0, (_BLOCK,), (_BLOCK,)), partial(_simple, 5, True)),
    "Q8_0": Rearrangement(
        Encoding(8, 128, (_BLOCK,)), lambda b: [_bytes(b, 2, 32) ^ 128, _half(b, 0)]
    ),
    "Q2_K": Rearrangement(_with_offsets(2, 16), _q2_k),
    "Q3_K": Rearrangement(_centred(4, 16), _q3_k),
    "Q4_K": Rearrangement(_with_offsets(4, 32), partial(_q4_k, 4)),
    "Q5_K": Rearrangement(_with_offsets(5, 32), partial(_q4_k, 5)),
    "Q6_K": Rearrangement(_centred(6, 16), _q6_k),
    "IQ4_NL": Rearrangement(
        Encoding(8, 128, (_BLOCK,)), lambda b: [_NONLINEAR[_fields(b, 2, 32, 4, 16)], _half(b, 0)]
    ),
    "IQ4_XS": Rearrangement(_centred(8, 32), _iq4_xs),
    "MXFP4": Rearrangement(MXFP4, lambda b: [_in_order(b, 1, 32, 4, 16), b[:, :1]]),
}
