"""Rearranges bit fields, a slab at a time and without taking their words apart."""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import Array

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word in which each of its rows is
_LINES = 64  # that are worked on at once, and so stay in the cache


def unpacked(words: Array, bits: int) -> Array:
    """The fields along the last axis, as uint8."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    fields = [octets >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*words.shape[:-1], -1)


def transposed(words: Array) -> Array:
    result = np.empty(words.shape[::-1], words.dtype)
    for start in range(0, len(words), _LINES):
        result[:, start : start + _LINES] = words[start : start + _LINES].T
    return result


def reordered(words: Array, bits: int, order: Array) -> Array:
    """Unsigned [columns / fields, rows], whose words' fields are columns, with those in `order`."""
    fields, result = 8 * words.itemsize // bits, np.zeros_like(words)
    for start in range(0, len(words), _LINES):
        columns = order[start * fields : (start + _LINES) * fields]
        for field in range(fields):
            word, place = np.divmod(columns[field::fields], fields)
            codes = words[word] >> (place * bits).astype(words.dtype)[:, None] & (1 << bits) - 1
            result[start : start + len(codes)] |= codes << field * bits
    return result


def from_awq(words: Array) -> Array:
    """Takes uint32 [columns, rows / 8] to [rows, columns / 8], by transposing squares of fields."""
    result = np.empty((words.shape[1], 8, len(words) // 8), np.uint32)
    for start in range(0, len(words), 8 * _LINES):
        slab = words[start : start + 8 * _LINES].reshape(-1, 8, words.shape[1])
        lines = [slab[:, n].copy() for n in range(8)]
        for distance, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
            for n in (n for n in range(8) if not n & distance):
                swapped = (lines[n] >> 4 * distance ^ lines[n + distance]) & mask
                lines[n] ^= swapped << 4 * distance
                lines[n + distance] ^= swapped
        for row, field in enumerate(AWQ_ORDER):
            result[:, row, start // 8 : start // 8 + _LINES] = lines[field].T
    return result.reshape(-1, len(words) // 8)
