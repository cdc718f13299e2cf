"""Our link against lld's."""

import os
import shutil
import subprocess

import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import FusewrightError
from fusewright.target.amd import elf, linker
from fusewright.target.chips import named_chip
from fusewright.target.workers import POOL, Job
from tests.support.amd_code import metadata, resources
from tests.target.amd.amd_support import compiled, every_chip, traced
from tests.target.machines import sink, source


@pytest.fixture
def lld():
    found = shutil.which("ld.lld-22")
    if not found and os.environ.get("CI") != "true":
        pytest.skip("needs ld.lld-22, from Debian's lld-22")
    assert found, "CI must install lld-22"
    return found


def with_a_table():
    """The sine of a huge angle needs a table of constants, and so the code has relocations."""
    x = source(DType.F64).load(lang.thread())
    sink(DType.F64).store(lang.thread(), lang.compute(Op.SIN, x))


def relocatable(name, text):
    job = Job(text, named_chip(name).triple, name, "", (), wants_object=True)
    return POOL.run({job: "a test"})[job].object


def by_name(image):
    return {section.name: section for section in elf.read_sections(image)}


def exports(image):
    sections = elf.read_sections(image)
    symbols = elf.read_symbols(sections, elf.SectionKind.DYNAMIC_SYMBOLS)
    return {symbol._replace(section=sections[symbol.section].name) for symbol in symbols}


def segments(image):
    header = elf.read_header(image)
    table = image[header.segments_at :][: header.segment_count * elf.SEGMENT.size]
    return list(elf.SEGMENT.iter_unpack(table))


def as_loaded(image, section):
    """Its bytes and their permissions, found as a loader finds them."""
    for kind, permissions, offset, address, _, size, _, alignment in segments(image):
        if kind == 1 and address <= section.address < address + size:
            assert (offset - address) % alignment == 0
            return image[offset + section.address - address :][: len(section.data)], permissions
    raise AssertionError(f"no segment loads {section.name}")


@every_chip
def test_the_link_is_llds(name, lld, tmp_path):
    code = compiled(name, traced(name, with_a_table))
    unlinked, ours = relocatable(name, code.llvm_ir), by_name(code.binary)
    assert {".rela.text", ".rela.rodata"} <= by_name(unlinked).keys()
    (tmp_path / "in.o").write_bytes(unlinked)
    # With the same distance from code to constants, every relocated byte must agree.
    moved = 1 << 16
    places = [
        f"--section-start={each}={ours[each].address + moved:#x}" for each in (".rodata", ".text")
    ]
    subprocess.run([lld, "-shared", *places, "in.o", "-o", "out"], cwd=tmp_path, check=True)
    reference = (tmp_path / "out").read_bytes()
    theirs = by_name(reference)
    for each in (".text", ".note", ".rodata"):
        assert as_loaded(code.binary, ours[each]) == as_loaded(reference, theirs[each])
        assert ours[each].alignment == theirs[each].alignment
    shifted = {s._replace(value=s.value + moved) if s.name else s for s in exports(code.binary)}
    assert shifted == exports(reference)
    headers = [elf.read_header(image) for image in (code.binary, reference)]
    assert len({(h.identity, h.type, h.machine, h.flags) for h in headers}) == 1


def test_lld_resolves_symbols_against_our_code_object(lld, tmp_path):
    (tmp_path / "ours.so").write_bytes(compiled("gfx942", traced("gfx942", with_a_table)).binary)
    (tmp_path / "empty.o").write_bytes(relocatable("gfx942", ""))
    command = [lld, "-shared", "empty.o", "ours.so", "--trace-symbol=test.kd", "-o", "out"]
    report = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "ours.so: shared definition of test.kd" in report


@every_chip
def test_the_descriptor_leads_to_the_code_and_agrees_with_the_note(name):
    code = compiled(name, traced(name, with_a_table, waves=2))
    image, (kernel,) = code.binary, metadata(code.binary)["amdhsa.kernels"]
    symbols = {symbol.name: symbol.value for symbol in exports(image)}
    descriptor = image[symbols["test.kd"] :][:64]
    assert elf.read_header(image).type == elf.SHARED_OBJECT
    assert symbols["test.kd"] % 64 == symbols["test"] % 256 == 0
    assert symbols["test.kd"] + int.from_bytes(descriptor[16:24], "little") == symbols["test"]
    assert int.from_bytes(descriptor[8:12], "little") == kernel[".kernarg_segment_size"] == 16
    assert kernel[".reqd_workgroup_size"] == [2 * kernel[".wavefront_size"], 1, 1]
    assert kernel[".wavefront_size"] == named_chip(name).lanes
    assert resources(image) == resources(code.assembly)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("@count = protected addrspace(1) global i32 1", "a section .data"),
        (
            "@x = external addrspace(1) global i32\n"
            "define ptr addrspace(1) @f() { ret ptr addrspace(1) @x }",
            "the symbol x",
        ),
    ],
)
def test_what_needs_a_loaders_help_is_refused(text, message):
    with pytest.raises(FusewrightError, match=message):
        linker.link(relocatable("gfx942", text))
