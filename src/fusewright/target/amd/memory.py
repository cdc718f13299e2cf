"""Loads and stores through pointers, cut into the widest accesses that their alignment allows."""

from __future__ import annotations

from fusewright.kernel.ir import Cache, Type
from fusewright.target.amd import gcn
from fusewright.target.llvm.builder import UNSIGNED, Builder, LlvmValue, Raw, spell
from fusewright.target.llvm.offsets import advance
from fusewright.target.llvm.pieces import WIDEST_BYTES, accesses, words_of
from fusewright.target.llvm.vectors import join, permute

_WIDEST_COHERENT = 8  # LLVM sets the scope's cache bits only on an atomic access


def load(
    builder: Builder, address: Raw, type: Type, alignment: int, cache: Cache, notes: str = ""
) -> LlvmValue:
    """`notes` are metadata for each instruction."""
    parts, size = [], type.dtype.bytes
    for start, count in accesses(type, alignment, _widest(cache)):
        pointer, words = advance(address, builder.int32(start), size), _words(type, count, cache)
        text = _access("load", f"{spell(words)}, {pointer.typed}", count * size, cache)
        parts.append(builder.define(words, text + notes).view(type.dtype))
    return join(parts)


def store(address: Raw, value: LlvmValue, alignment: int, cache: Cache, notes: str = "") -> None:
    builder, size = value.builder, value.dtype.bytes
    for start, count in accesses(value.type, alignment, _widest(cache)):
        pointer = advance(address, builder.int32(start), size)
        part = permute([value], range(start, start + count))
        words = part.view(_words(value.type, count, cache).dtype)
        builder.emit(
            _access("store", f"{words.typed}, {pointer.typed}", count * size, cache) + notes
        )


def _widest(cache: Cache) -> int:
    return _WIDEST_COHERENT if cache is Cache.COHERENT else WIDEST_BYTES


def _words(type: Type, count: int, cache: Cache) -> Type:
    if cache is Cache.COHERENT:
        return Type(UNSIGNED[count * type.dtype.bits])
    return words_of(type.dtype, count)


def _access(verb: str, operands: str, size: int, cache: Cache) -> str:
    if cache is Cache.COHERENT:
        return f"{verb} atomic {operands} {gcn.DEVICE} monotonic, align {size}"
    return f"{verb} {operands}, align {size}{gcn.NON_TEMPORAL if cache is Cache.STREAM else ''}"
