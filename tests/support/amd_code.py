"""Reads what an AMD kernel needs from its code object or its assembly, with no AMD tools."""

import re
import struct
from dataclasses import dataclass

import msgpack

from fusewright.target.amd import elf
from fusewright.target.amd.chips import ARCHITECTURES, SIMDS

_COUNTS = (
    ".vgpr_count",
    ".agpr_count",
    ".sgpr_count",
    ".vgpr_spill_count",
    ".private_segment_fixed_size",
    ".group_segment_fixed_size",
    ".max_flat_workgroup_size",
)


@dataclass(frozen=True)
class Resources:
    vgprs: int  # for each thread, without the accumulation registers but with the gap before them
    agprs: int
    sgprs: int
    spills: int  # vector registers that did not fit
    scratch: int  # bytes of private memory for each thread
    lds: int  # bytes for each block
    occupancy: int  # waves on a SIMD, as far as vector registers and LDS allow


def metadata(binary: bytes) -> dict:
    """The code object's note, as the HIP runtime reads it."""
    note = next(
        each.data for each in elf.read_sections(binary) if each.kind == elf.SectionKind.NOTE
    )
    name_size, size, _ = struct.unpack_from("<III", note)
    return msgpack.unpackb(note[12 + name_size + -name_size % 4 :][:size])


def resources(code: bytes | str) -> Resources:
    if isinstance(code, bytes):
        note = metadata(code)
        target, (kernel,) = note["amdhsa.target"], note["amdhsa.kernels"]
    else:
        target = re.search(r"amdhsa\.target:.*", code)[0]
        kernel = {key: int(count) for key, count in re.findall(r"(\.\w+): +(\d+)$", code, re.M)}
    chip = ARCHITECTURES[re.search(r"gfx\w+", target)[0]]
    registers, agprs, sgprs, spills, scratch, lds, threads = (kernel.get(k, 0) for k in _COUNTS)
    allocated = max(1, -(-registers // chip.register_granule)) * chip.register_granule
    waves_by_lds = chip.processor_lds_kib * 1024 // max(lds, 1) * -(-threads // chip.lanes)
    occupancy = min(
        chip.resident_waves, chip.simd_registers // allocated, -(-waves_by_lds // SIMDS)
    )
    return Resources(registers - agprs, agprs, sgprs, spills, scratch, lds, occupancy)


def instructions(assembly: str) -> list[str]:
    """Each with its operands, and without comments."""
    return re.findall(r"^\t([a-z]\w*(?: [^;\n]*?)?)\s*(?:;.*)?$", assembly, re.M)
