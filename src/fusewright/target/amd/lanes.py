"""Moves and combines values between the lanes of a wave. A row is 16 lanes."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.target.amd import gcn
from fusewright.target.amd.chips import Architecture
from fusewright.target.llvm.arithmetic import Arithmetic
from fusewright.target.llvm.builder import LlvmValue
from fusewright.target.llvm.pieces import move_words

_ROW = 16


def uniform(value: LlvmValue) -> LlvmValue:
    """The first active lane's value, which LLVM then keeps in scalar registers."""
    builder = value.builder
    return move_words(value, lambda word: builder.call(word.type, gcn.READ_FIRST_LANE, word))


def read_fixed(value: LlvmValue, lane: int) -> LlvmValue:
    builder = value.builder
    number = builder.int32(lane)
    return move_words(value, lambda word: builder.call(word.type, gcn.READ_LANE, word, number))


def read(value: LlvmValue, lane: LlvmValue) -> LlvmValue:
    builder, address = value.builder, lane.convert(DType.I32) << 2
    return move_words(value, lambda word: builder.call(word.type, gcn.GATHER_LANES, address, word))


def reduce(
    architecture: Architecture, arithmetic: Arithmetic, op: Op, value: LlvmValue, lanes: int
) -> LlvmValue:
    def with_(other: LlvmValue) -> LlvmValue:
        return arithmetic.compute(op, [value, other], value.dtype)

    for control in gcn.DPP_PARTNERS[: lanes.bit_length() - 1]:
        value = with_(_dpp(value, control))
    if lanes == 4 * _ROW:
        for control in gcn.DPP_BROADCASTS:
            value = with_(_dpp(value, control))
    elif lanes == 2 * _ROW:
        value = with_(_other_row(architecture, value))
    if lanes == architecture.lanes:
        return read_fixed(value, lanes - 1)
    if not value.dtype.is_float:
        return value
    # Arithmetic passes on the bits of its first NaN, and partners have the operands swapped.
    return arithmetic.compute(Op.NE, [value, value], DType.BOOL).select(float("nan"), value)


def _dpp(value: LlvmValue, control: int) -> LlvmValue:
    """LLVM folds this move into the instruction that uses it."""
    builder = value.builder
    every_row = every_bank = builder.int32(0b1111)
    operands = builder.int32(control), every_row, every_bank, builder.flag(True)
    return move_words(
        value, lambda word: builder.call(word.type, gcn.DPP, word.like(0), word, *operands)
    )


def _other_row(architecture: Architecture, value: LlvmValue) -> LlvmValue:
    builder = value.builder

    def move(word: LlvmValue) -> LlvmValue:
        if architecture.is_cdna:
            return builder.call(word.type, gcn.SWIZZLE, word, builder.int32(gcn.SWIZZLE_OTHER_ROW))
        places, off = map(builder.int32, gcn.SAME_PLACES), builder.flag(False)
        return builder.call(word.type, gcn.OTHER_ROW, word, word, *places, off, off)

    return move_words(value, move)
