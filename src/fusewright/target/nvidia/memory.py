"""Loads and stores, cut into the widest accesses that their alignment allows."""

from __future__ import annotations

from fusewright.kernel.ir import Cache, Type
from fusewright.target.llvm.builder import UNSIGNED, Builder, LlvmValue, Raw, spell
from fusewright.target.llvm.lowering import INVARIANT
from fusewright.target.llvm.offsets import advance
from fusewright.target.llvm.pieces import accesses, words_of
from fusewright.target.llvm.vectors import join, permute
from fusewright.target.nvidia import ptx


def load(
    builder: Builder, address: Raw, type: Type, alignment: int, cache: Cache, *, is_movable: bool
) -> LlvmValue:
    """Only a load of a constant may be movable: LLVM and ptxas then take it across any wait."""
    pieces = []
    for start, count in accesses(type, alignment):
        pointer = advance(address, builder.int32(start), type.dtype.bytes)
        words = words_of(type.dtype, count)
        if cache is Cache.DEFAULT or address.spelling == ptx.SHARED:
            suffix = f", align {count * type.dtype.bytes}{INVARIANT if is_movable else ''}"
            piece = builder.define(words, f"load {spell(words)}, {pointer.typed}{suffix}")
        else:
            piece = _load_with_policy(builder, pointer, words, cache, is_movable)
        pieces.append(piece.view(type.dtype))
    return join(pieces)


def store(address: Raw, value: LlvmValue, alignment: int, cache: Cache) -> None:
    builder, size = value.builder, value.dtype.bytes
    for start, count in accesses(value.type, alignment):
        pointer = advance(address, builder.int32(start), size)
        piece = permute([value], range(start, start + count))
        words = piece.view(words_of(value.dtype, count).dtype)
        if cache is Cache.DEFAULT or address.spelling == ptx.SHARED:
            builder.emit(f"store {words.typed}, {pointer.typed}, align {count * size}")
        else:
            _store_with_policy(pointer, words, cache)


def _load_with_policy(
    builder: Builder, pointer: Raw, words: Type, cache: Cache, is_movable: bool
) -> LlvmValue:
    count = words.width
    qualifiers = ptx.CACHE_OPERATORS[cache] + (".nc" if is_movable else "")
    shape, targets = (f".v{count}", ptx.registers(0, count)) if count > 1 else ("", "$0")
    text = f"ld.global{qualifiers}{shape}.u{words.dtype.bits} {targets}, [${count}];"
    register = UNSIGNED[max(words.dtype.bits, 16)]  # there are no registers of one byte
    return join(ptx.ordered(builder, text, Type(register, count), pointer)).convert(words.dtype)


def _store_with_policy(pointer: Raw, words: LlvmValue, cache: Cache) -> None:
    count, bits = words.width, words.dtype.bits
    shape, sources = (f".v{count}", ptx.registers(1, count)) if count > 1 else ("", "$1")
    text = f"st.global{ptx.CACHE_OPERATORS[cache]}{shape}.u{bits} [$0], {sources};"
    ptx.effect(words.builder, text, pointer, *words.convert(UNSIGNED[max(bits, 16)]).elements())
