"""The parts of 64-bit little-endian ELF that a code object needs."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import NamedTuple

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT = struct.Struct("<IIQQQQQQ")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")  # place, kind, symbol, addend
DYNAMIC_ENTRY = struct.Struct("<QQ")

SHARED_OBJECT = 3
WRITABLE, LOADED, EXECUTABLE = 1, 2, 4  # of a section


class SectionKind(IntEnum):
    NONE = 0
    BITS = 1
    SYMBOLS = 2
    STRINGS = 3
    RELOCATIONS = 4
    HASH = 5
    DYNAMIC = 6
    NOTE = 7
    DYNAMIC_SYMBOLS = 11


class Header(NamedTuple):
    identity: bytes
    type: int
    machine: int
    version: int
    entry: int
    segments_at: int
    sections_at: int
    flags: int  # the chip, and its modes
    size: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    names_section: int


class Section(NamedTuple):
    name: str
    kind: int
    data: bytes
    flags: int = 0
    alignment: int = 1
    address: int = 0
    link: int = 0
    info: int = 0
    entry_size: int = 0


class Symbol(NamedTuple):
    name: str
    info: int
    visibility: int
    section: int
    value: int
    size: int

    @property
    def is_global(self) -> bool:
        return self.info >> 4 != 0


def read_header(image: bytes) -> Header:
    return Header(*HEADER.unpack_from(image))


def read_sections(image: bytes) -> list[Section]:
    header = read_header(image)
    table = image[header.sections_at :][: header.section_count * SECTION.size]
    rows = list(SECTION.iter_unpack(table))
    names = image[rows[header.names_section][4] :]
    sections = []
    for name, kind, flags, address, at, size, link, info, alignment, entry_size in rows:
        contents = _text(names, name), kind, image[at : at + size]
        sections.append(Section(*contents, flags, alignment, address, link, info, entry_size))
    return sections


def read_symbols(sections: list[Section], kind: SectionKind = SectionKind.SYMBOLS) -> list[Symbol]:
    table = next(section for section in sections if section.kind == kind)
    names = sections[table.link].data
    return [Symbol(_text(names, name), *rest) for name, *rest in SYMBOL.iter_unpack(table.data)]


def string_table(names: list[str]) -> tuple[bytes, dict[str, int]]:
    """Also gives where each name starts."""
    table, starts = b"", {}
    for name in dict.fromkeys(["", *names]):
        starts[name] = len(table)
        table += name.encode() + b"\0"
    return table, starts


def _text(table: bytes, start: int) -> str:
    return table[start : table.index(b"\0", start)].decode()
