"""Cuts values into what a GPU moves at once: aligned accesses, and registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fusewright.core.dtypes import DType
from fusewright.kernel.ir import Type
from fusewright.target.llvm import conversions
from fusewright.target.llvm.builder import UNSIGNED, LlvmValue
from fusewright.target.llvm.vectors import join

WIDEST_BYTES = 16


def accesses(type: Type, alignment: int, widest: int = WIDEST_BYTES) -> Iterator[tuple[int, int]]:
    """The first element and the number of elements of each access."""
    start, count = 0, min(alignment, widest // type.dtype.bytes)
    while start < type.width:
        while start + count > type.width:
            count //= 2
        yield start, count
        start += count


def words_of(dtype: DType, count: int) -> Type:
    """The registers that an access fills."""
    bits = count * dtype.bits
    word = max(dtype.bits, min(bits, 32))
    return Type(UNSIGNED[word], bits // word)


def move_words(value: LlvmValue, move: Callable[[LlvmValue], LlvmValue]) -> LlvmValue:
    """Sends a scalar of any type through an instruction that takes and gives a uint32."""
    bits = value.dtype.bits
    words = conversions.to_stored(value).bits().convert(UNSIGNED[max(bits, 32)]).view(DType.U32)
    moved = join([move(word) for word in words.elements()])
    whole = moved.view(UNSIGNED[max(bits, 32)]).convert(UNSIGNED[bits])
    return conversions.from_stored(whole, value.dtype)


def each_element(intrinsic: str, *operands: LlvmValue) -> LlvmValue:
    """Applies an intrinsic that takes only scalars, all of its result's type."""
    builder, result = operands[0].builder, Type(operands[0].dtype)
    columns = zip(*(operand.elements() for operand in operands), strict=True)
    return join([builder.call(result, intrinsic, *column) for column in columns])
