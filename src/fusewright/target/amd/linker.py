"""Links one relocatable object into a code object, which is a shared library that HIP can load.

A kernel calls nothing, and refers to its own constants only relative to the program counter. So
linking is laying out the sections, filling in those distances and listing the exported symbols.
Each section's address is its offset in the file.
"""

from __future__ import annotations

import struct

from fusewright.errors import FusewrightError
from fusewright.target.amd import elf
from fusewright.target.amd.elf import EXECUTABLE, LOADED, WRITABLE, Section, SectionKind, Symbol

_PAGE = 4096
# For each kind of relocation, the lowest bit of the distance that it takes, and how many bytes.
_DISTANCES = {4: (0, 4), 5: (0, 8), 10: (0, 4), 11: (32, 4)}  # REL32, REL64, REL32_LO, REL32_HI
_LOAD, _DYNAMIC, _NOTE, _HEADERS = 1, 2, 4, 6  # kinds of segment
_READ, _READ_EXECUTE, _READ_WRITE = 4, 5, 6
_SEGMENT_COUNT = 6
_FIRST_SECTION = elf.HEADER.size + _SEGMENT_COUNT * elf.SEGMENT.size
_ORDER = ["", ".note", ".dynsym", ".hash", ".dynstr", ".rodata", ".text", ".dynamic"]
_ORDER += [".symtab", ".strtab", ".shstrtab"]
_INDEX = {name: index for index, name in enumerate(_ORDER)}


def link(relocatable: bytes) -> bytes:
    inputs = elf.read_sections(relocatable)
    merged, homes = _merge(inputs)
    symbols = elf.read_symbols(inputs)
    # The tables' sizes do not depend on addresses, so a first layout finds the final ones.
    addresses = dict.fromkeys(_ORDER, 0)
    for _ in range(2):
        placed = [_placed(symbol, homes, addresses) for symbol in symbols]
        sections = _lay_out(merged | _tables(placed, addresses))
        addresses = {section.name: section.address for section in sections}
    image = _write(elf.read_header(relocatable), sections)
    for table in inputs:
        if table.kind == SectionKind.RELOCATIONS and table.info in homes:
            name, start = homes[table.info]
            _relocate(image, table, addresses[name] + start, placed)
    return bytes(image)


def _merge(inputs: list[Section]) -> tuple[dict[str, Section], dict[int, tuple[str, int]]]:
    """The loaded sections by name, and where in them each input section starts."""
    merged: dict[str, Section] = {}
    homes: dict[int, tuple[str, int]] = {}
    for index, section in enumerate(inputs):
        if not section.flags & LOADED:
            continue
        name = "." + section.name.split(".")[1]
        if name not in (".note", ".rodata", ".text"):
            raise FusewrightError(f"cannot link a code object that has a section {section.name}")
        flags = section.flags & (LOADED | EXECUTABLE)
        before = merged.get(name, Section(name, section.kind, b"", flags))
        start = _aligned(len(before.data), section.alignment)
        homes[index] = name, start
        merged[name] = before._replace(
            data=before.data.ljust(start, b"\0") + section.data,
            alignment=max(before.alignment, section.alignment),
        )
    return merged, homes


def _placed(symbol: Symbol, homes: dict[int, tuple[str, int]], addresses: dict[str, int]) -> Symbol:
    if symbol.section in homes:
        name, start = homes[symbol.section]
        return symbol._replace(section=_INDEX[name], value=addresses[name] + start + symbol.value)
    if symbol.name and not symbol.section:
        raise FusewrightError(f"cannot link a code object that needs the symbol {symbol.name}")
    return symbol


def _tables(symbols: list[Symbol], addresses: dict[str, int]) -> dict[str, Section]:
    exported = [symbols[0], *(symbol for symbol in symbols if symbol.is_global)]
    names, starts = elf.string_table([symbol.name for symbol in exported])
    table = b"".join(elf.SYMBOL.pack(starts[symbol.name], *symbol[1:]) for symbol in exported)
    # One bucket, whose chain runs from the last symbol down to the first.
    count = len(exported)
    hashes = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))
    entries = {  # DT_SYMTAB, DT_SYMENT, DT_STRTAB, DT_STRSZ, DT_HASH and DT_NULL
        6: addresses[".dynsym"],
        11: elf.SYMBOL.size,
        5: addresses[".dynstr"],
        10: len(names),
        4: addresses[".hash"],
        0: 0,
    }
    dynamic = b"".join(elf.DYNAMIC_ENTRY.pack(*entry) for entry in entries.items())

    def symbol_table(name: str, kind: SectionKind, flags: int, strings: str) -> Section:
        return Section(name, kind, table, flags, 8, 0, _INDEX[strings], 1, elf.SYMBOL.size)

    sections = [
        symbol_table(".dynsym", SectionKind.DYNAMIC_SYMBOLS, LOADED, ".dynstr"),
        Section(".hash", SectionKind.HASH, hashes, LOADED, 4, link=_INDEX[".dynsym"], entry_size=4),
        Section(".dynstr", SectionKind.STRINGS, names, LOADED),
        Section(".dynamic", SectionKind.DYNAMIC, dynamic, LOADED | WRITABLE, 8)._replace(
            link=_INDEX[".dynstr"], entry_size=elf.DYNAMIC_ENTRY.size
        ),
        symbol_table(".symtab", SectionKind.SYMBOLS, 0, ".strtab"),
        Section(".strtab", SectionKind.STRINGS, names),
        Section(".shstrtab", SectionKind.STRINGS, elf.string_table(_ORDER)[0]),
    ]
    return {section.name: section for section in sections}


def _lay_out(by_name: dict[str, Section]) -> list[Section]:
    """Code and the writable table each start a page, since their permissions differ."""
    sections, end = [Section("", SectionKind.NONE, b"", alignment=0)], _FIRST_SECTION
    for section in (by_name[name] for name in _ORDER[1:]):
        starts_page = section.flags & (EXECUTABLE | WRITABLE)
        address = _aligned(end, _PAGE if starts_page else section.alignment)
        sections.append(section._replace(address=address))
        end = address + len(section.data)
    return sections


def _write(header: elf.Header, sections: list[Section]) -> bytearray:
    def span(name: str) -> tuple[int, int]:
        section = sections[_INDEX[name]]
        return section.address, len(section.data)

    segments = [
        (_HEADERS, _READ, (elf.HEADER.size, _FIRST_SECTION - elf.HEADER.size), 8),
        (_LOAD, _READ, (0, sum(span(".rodata"))), _PAGE),
        (_LOAD, _READ_EXECUTE, span(".text"), _PAGE),
        (_LOAD, _READ_WRITE, span(".dynamic"), _PAGE),
        (_DYNAMIC, _READ_WRITE, span(".dynamic"), 8),
        (_NOTE, _READ, span(".note"), 4),
    ]
    header = header._replace(
        type=elf.SHARED_OBJECT,
        segments_at=elf.HEADER.size,
        segment_size=elf.SEGMENT.size,
        segment_count=len(segments),
        sections_at=_aligned(sum(span(_ORDER[-1])), 8),
        section_count=len(sections),
        names_section=_INDEX[".shstrtab"],
    )
    image = bytearray(elf.HEADER.pack(*header))
    for kind, permissions, (at, size), alignment in segments:
        image += elf.SEGMENT.pack(kind, permissions, at, at, at, size, size, alignment)
    for section in sections[1:]:
        image = image.ljust(section.address, b"\0") + section.data
    image, (_, starts) = image.ljust(header.sections_at, b"\0"), elf.string_table(_ORDER)
    for name, kind, data, flags, alignment, at, linked, info, entry_size in sections:
        place = at if flags & LOADED else 0, at, len(data)
        image += elf.SECTION.pack(
            starts[name], kind, flags, *place, linked, info, alignment, entry_size
        )
    return image


def _relocate(image: bytearray, table: Section, base: int, symbols: list[Symbol]) -> None:
    for offset, kind, symbol, addend in elf.RELOCATION.iter_unpack(table.data):
        if kind not in _DISTANCES:
            raise FusewrightError(f"cannot link a code object with a relocation of type {kind}")
        (shift, size), place = _DISTANCES[kind], base + offset
        distance = symbols[symbol].value + addend - place >> shift
        image[place : place + size] = (distance % 256**size).to_bytes(size, "little")


def _aligned(offset: int, alignment: int) -> int:
    return offset + -offset % max(alignment, 1)
