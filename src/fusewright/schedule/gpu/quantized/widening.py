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
_SIGNS, _SIZES, _LOW = 0x80 * _ONES, 0x7F * _ONES, 0x0F * _ONES


@dataclass(frozen=True)
class ByteOperand(NarrowOperand):
    """`code - zero`, but for its `gain`. Its scales are left to partial sums."""

    @property
    def gain(self) -> float:
        """The factor by which its bytes are too small. Four bits count in subnormal steps."""
        if not self.dtype.is_float or self.bits == 8:
            return 1 / 16 if self._is_symmetric else 0.5 if self.floats is DType.F4E2M1 else 1
        per_step = 2.0 ** (10 if self.dtype.is_fnuz else 9)
        return per_step / 8 if self.floats else per_step

    @property
    def _is_symmetric(self) -> bool:
        return self.bits == 4 and self.zero == 8

    def tile(self, staged: Mapping[Operand, Any], extents: tuple[int, int]) -> lang.LazyTile:
        reads = {part: functools.cache(staged[part].read) for part in self.parts}

        def read(row: Index, column: Index, width: int) -> lang.Value:
            words = [self._word(reads, row, column + n) for n in range(0, width, 4)]
            return lang.join(words).view(self.dtype)

        return lang.LazyTile(self.dtype, extents, read)

    def _word(self, reads: Mapping[Operand, Read], row: Index, column: Index) -> lang.Value:
        """The layout keeps four neighbouring nibbles in every other field of a word."""
        read, zero = reads[self.codes], self.zero
        if self.bits == 8:
            places = (self.codes.word(read, row, column + n, 8) for n in range(4))
            found = [picked(word.view(DType.U8)[field_order(8)], at) for word, at in places]
            codes = lang.join(found).view(DType.U32)
        else:
            word, first = self.codes.word(read, row, column, 4)
            if self._is_symmetric:
                return _from_symmetric(word, 2 * first, self.dtype)
            codes = _shifted(word, 2 * first) & _LOW
        if self.floats is DType.F4E2M1:
            return _from_e2m1(codes, self.dtype)
        if isinstance(zero, Lines):
            return _centred(codes, zero.entry(reads[zero], row, column, DType.I32), self.dtype)
        return _centred(codes, lang.literal(zero, DType.I32), self.dtype) if zero else codes


def _shifted(word: lang.Value, down: Index) -> lang.Value:
    return word >> Emitter.current().index(down).to(DType.U32)


def _centred(codes: lang.Value, zero: lang.Value, dtype: DType) -> lang.Value:
    """A bias keeps a byte that falls below zero from borrowing."""
    bias = 0 if dtype is DType.U8 else 0x80
    biased = codes + (bias - zero).to(DType.U32) * _ONES
    if not dtype.is_float:
        return biased ^ bias * _ONES
    is_negative = (~biased & _SIGNS) >> 7
    return (biased ^ _SIGNS ^ is_negative * 0x7F) + is_negative


def _from_symmetric(word: lang.Value, place: Index, dtype: DType) -> lang.Value:
    """The nibbles at one place in their bytes, less 8. Both places share most of the work."""

    def upper(nibbles: lang.Value) -> lang.Value:
        return nibbles << Emitter.current().index(4 - place).to(DType.U32)

    if not dtype.is_float:
        return lang.merge_bits(upper(word), _LOW << 4, _SIGNS)
    signs = ~word & 0x88888888
    sizes = (word & 0x77777777 ^ signs - (signs >> 3)) + (signs >> 3)
    return upper(signs) ^ (upper(signs) ^ _shifted(sizes, place)) & _LOW


def _from_e2m1(codes: lang.Value, dtype: DType) -> lang.Value:
    sizes, signs = codes & 7 * _ONES, codes << 4 & _SIGNS
    if dtype.is_float:
        return sizes << 2 | (signs & sizes + _SIZES if dtype.is_fnuz else signs)  # -0 is its NaN
    # Twice the numbers are 0, 1, 2, 3, 4, 6, 8 and 12.
    more = sizes & (sizes >> 2 & _ONES) * 3
    sizes += more + (more & more << 1 & 2 * _ONES)
    is_negative = signs >> 7
    return ((sizes | _SIGNS) ^ is_negative * 0xFF) + is_negative ^ _SIGNS
