"""Loads and stores, cut into the widest accesses that their alignment allows."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.dtypes import DType
from fusewright.kernel.ir import Cache, Type
from fusewright.target.llvm.builder import UNSIGNED, Builder, Operand, Raw, spell
from fusewright.target.llvm.lowering import INVARIANT
from fusewright.target.llvm.offsets import advance
from fusewright.target.llvm.vectors import join, permute
from fusewright.target.nvidia import ptx

_WIDEST = 16


def load(
    builder: Builder, address: Raw, type: Type, alignment: int, cache: Cache, *, is_movable: bool
) -> Operand:
    """Only a load of a constant may be movable: LLVM and ptxas then take it across any wait."""
    pieces = []
    for start, count in _pieces(type, alignment):
        pointer = advance(address, builder.int32(start), type.dtype.bytes)
        words = _words(type.dtype, count)
        if cache is Cache.DEFAULT or address.spelling == ptx.SHARED:
            suffix = f", align {count * type.dtype.bytes}{INVARIANT if is_movable else ''}"
            piece = builder.define(words, f"load {spell(words)}, {pointer.typed}{suffix}")
        else:
            piece = _load_with_policy(builder, pointer, words, cache, is_movable)
        pieces.append(piece.view(type.dtype))
    return join(pieces)


def store(address: Raw, value: Operand, alignment: int) -> None:
    builder, size = value.builder, value.dtype.bytes
    for start, count in _pieces(value.type, alignment):
        pointer = advance(address, builder.int32(start), size)
        piece = permute([value], range(start, start + count))
        words = piece.view(_words(value.dtype, count).dtype)
        builder.emit(f"store {words.typed}, {pointer.typed}, align {count * size}")


def _pieces(type: Type, alignment: int) -> Iterator[tuple[int, int]]:
    """The first element and the number of elements of each access."""
    start, count = 0, min(alignment, _WIDEST // type.dtype.bytes)
    while start < type.width:
        while start + count > type.width:
            count //= 2
        yield start, count
        start += count


def _words(dtype: DType, count: int) -> Type:
    """The registers that an access fills."""
    bits = count * dtype.bits
    word = max(dtype.bits, min(bits, 32))
    return Type(UNSIGNED[word], bits // word)


def _load_with_policy(
    builder: Builder, pointer: Raw, words: Type, cache: Cache, is_movable: bool
) -> Operand:
    count = words.width
    qualifiers = ptx.CACHE_OPERATORS[cache] + (".nc" if is_movable else "")
    shape, targets = (f".v{count}", ptx.registers(0, count)) if count > 1 else ("", "$0")
    text = f"ld.global{qualifiers}{shape}.u{words.dtype.bits} {targets}, [${count}];"
    register = UNSIGNED[max(words.dtype.bits, 16)]  # there are no registers of one byte
    return join(ptx.ordered(builder, text, Type(register, count), pointer)).convert(words.dtype)
