"""Packed codes as the bytes of an 8-bit instruction, four at a time."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.matvec.packing import field_order
from fusewright.schedule.gpu.narrow import Lines, NarrowOperand, Read, picked
from fusewright.schedule.gpu.operands import Operand

_ONES = 0x01010101
_SIGNS, _SIZES = 0x80 * _ONES, 0x7F * _ONES


@dataclass(frozen=True)
class ByteOperand(NarrowOperand):
    """`code - zero`, but for its `gain`. Its scales are left to partial sums."""

    @property
    def gain(self) -> float:
        """The factor by which its bytes are too small. Four bits count in subnormal steps."""
        if not self.dtype.is_float or self.bits == 8:
            return 0.5 if self.floats is DType.F4E2M1 else 1
        per_step = 2.0 ** (10 if self.dtype.is_fnuz else 9)
        return per_step / 8 if self.floats else per_step

    def tile(self, staged: Mapping[Operand, Any], rows: int) -> lang.LazyTile:
        reads = {part: functools.cache(staged[part].read) for part in self.parts}

        def read(row: Index, column: Index, width: int) -> lang.Value:
            words = [self._word(reads, row, column + n) for n in range(0, width, 4)]
            return lang.join(words).view(self.dtype)

        return lang.LazyTile(self.dtype, (rows, self.depth), read)

    def _word(self, reads: Mapping[Operand, Read], row: Index, column: Index) -> lang.Value:
        codes = self._codes(reads[self.codes], row, column)
        if self.floats is DType.F4E2M1:
            return _from_e2m1(codes, self.dtype)
        if self.floats or self.zero == 0:
            return codes
        zero = self.zero
        if isinstance(zero, Lines):
            entry = zero.entry(reads[zero], row, column, DType.I32)
            biased = codes + (0x80 - entry).to(DType.U32) * _ONES
        else:
            biased = codes + (0x80 - zero) * _ONES % 2**32
        if not self.dtype.is_float:
            return biased ^ _SIGNS
        is_negative = (~biased & _SIGNS) >> 7
        return (biased ^ _SIGNS ^ is_negative * 0x7F) + is_negative

    def _codes(self, read: Read, row: Index, column: Index) -> lang.Value:
        """One in each byte. The layout keeps four neighbours in every other field of a word."""
        if self.bits == 4:
            word, first = self.codes.word(read, row, column, 4)
            return word >> Emitter.current().index(2 * first).to(DType.U32) & 0x0F * _ONES
        places = (self.codes.word(read, row, column + n, 8) for n in range(4))
        found = [picked(word.view(DType.U8)[field_order(8)], at) for word, at in places]
        return lang.join(found).view(DType.U32)


def _from_e2m1(codes: lang.Value, dtype: DType) -> lang.Value:
    sizes, signs = codes & 7 * _ONES, codes << 4 & _SIGNS
    if dtype.is_float:
        return sizes << 2 | (signs & sizes + _SIZES if dtype.is_fnuz else signs)  # -0 is its NaN
    # Twice the numbers are 0, 1, 2, 3, 4, 6, 8 and 12.
    more = sizes & (sizes >> 2 & _ONES) * 3
    sizes += more + (more & more << 1 & 2 * _ONES)
    is_negative = signs >> 7
    return ((sizes | _SIGNS) ^ is_negative * 0xFF) + is_negative ^ _SIGNS
