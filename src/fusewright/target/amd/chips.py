"""What each AMD GPU has."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

from fusewright.core.dtypes import DType
from fusewright.kernel.atom import MmaAtom, ScaledAtom
from fusewright.target.amd import atoms
from fusewright.target.chip import Chip, Family

SIMDS = 4  # in a CU on CDNA, and in a work-group processor (WGP) on the others

_READ_TOGETHER = {32: (1, 2, 20), 64: (1, 2, 12, 20)}  # by CDNA's `ds_read_b128`, for its banks


class Isa(Enum):
    """The generation of the encoding, which decides counters, barriers and cache bits."""

    GFX90A = 8  # which has no cache bits for scopes, as later CDNA chips do
    GFX9 = 9
    GFX10 = 10
    GFX11 = 11
    GFX12 = 12


@dataclass(frozen=True)
class Architecture:
    name: str
    isa: Isa
    lanes: int
    processors: int  # CUs or WGPs of a well-known card; the runtime knows the real number
    chiplets: int
    lds_kib: int  # the most that a block can have
    processor_lds_kib: int
    banks: int
    last_cache_mib: int  # the Infinity Cache, which timing has to empty
    simd_registers: int  # for each lane of a SIMD, which its resident waves share
    register_granule: int  # a wave's registers are allocated this many at a time
    thread_registers: int  # accumulation registers included
    resident_waves: int  # on one SIMD
    atoms: tuple[MmaAtom, ...]
    scaled_atoms: tuple[ScaledAtom, ...] = ()
    converts_bf16: bool = False  # from f32, in one instruction
    float8: tuple[DType, ...] = ()  # the flavour that it converts and multiplies
    packed_dots: tuple[DType, ...] = ()
    copy_bytes: tuple[int, ...] = ()  # the sizes of a lane's copy from global memory to LDS
    transposing_loads: bool = False  # of 64 bits, from LDS

    @property
    def is_cdna(self) -> bool:
        return self.isa in (Isa.GFX90A, Isa.GFX9)

    @property
    def adds_floats(self) -> bool:
        """Atomically, in global memory, by one instruction."""
        return self.isa is not Isa.GFX10

    @property
    def is_gfx1250(self) -> bool:
        """It has a TDM, and its own buffer descriptors and matrix operands."""
        return self.name == "gfx1250"

    @property
    def may_run(self) -> bool:
        """LLVM 22 misses hazards of gfx1250 after a WMMA, and at a kernel's start."""
        return not self.is_gfx1250

    @property
    def chip(self) -> Chip:
        return Chip(
            name=self.name,
            family=Family.AMD,
            lanes=self.lanes,
            max_threads=1024,
            processors=self.processors,
            chiplets=self.chiplets,
            vector_bytes=16,
            arithmetic_bytes=4,
            shared_bytes=self.lds_kib * 1024,
            pooled_shared_bytes=self.processor_lds_kib * 1024,
            banks=self.banks,
            read_together=_READ_TOGETHER[self.banks] if self.is_cdna else (),
            registers=SIMDS * self.simd_registers * self.lanes,
            thread_registers=self.thread_registers,
            resident_warps=SIMDS * self.resident_waves,
            streams_atomics=True,
            atoms=self.atoms,
            scaled_atoms=self.scaled_atoms,
            packed_dots=self.packed_dots,
            buffer_accesses=True,
            transposing_loads=self.transposing_loads,
            async_copy=bool(self.copy_bytes),
            async_copy_bytes=self.copy_bytes,
            async_copy_in_order=self.is_cdna,
            tensor_copy=self.is_gfx1250,
            triple="amdgcn-amd-amdhsa",
        )


_MI300X = Architecture(
    "gfx942",
    Isa.GFX9,
    lanes=64,
    processors=304,
    chiplets=8,
    lds_kib=64,
    processor_lds_kib=64,
    banks=32,
    last_cache_mib=256,
    simd_registers=512,
    register_granule=8,
    thread_registers=512,
    resident_waves=8,
    atoms=atoms.CDNA3_ATOMS,
    float8=atoms.FNUZ,
    packed_dots=(DType.F16,),
    copy_bytes=(4,),
)
_MI250X = replace(  # one of its two dies, each of which is a device
    _MI300X,
    name="gfx90a",
    isa=Isa.GFX90A,
    processors=110,
    chiplets=1,
    last_cache_mib=0,
    atoms=atoms.CDNA2_ATOMS,
    float8=(),
)
_MI355X = replace(
    _MI300X,
    name="gfx950",
    processors=256,
    lds_kib=160,
    processor_lds_kib=160,
    banks=64,
    atoms=atoms.CDNA4_ATOMS,
    scaled_atoms=atoms.CDNA4_SCALED_ATOMS,
    converts_bf16=True,
    float8=atoms.OCP,
    packed_dots=(DType.F16, DType.BF16),
    copy_bytes=(4, 16),
    transposing_loads=True,
)
_RX_7900_XTX = Architecture(
    "gfx1100",
    Isa.GFX11,
    lanes=32,
    processors=48,  # 96 compute units, in pairs
    chiplets=1,
    lds_kib=64,
    processor_lds_kib=128,
    banks=32,
    last_cache_mib=96,
    simd_registers=1536,
    register_granule=24,
    thread_registers=256,
    resident_waves=16,
    atoms=atoms.RDNA3_ATOMS,
    packed_dots=(DType.F16, DType.BF16),
)
_RX_7800_XT = replace(_RX_7900_XTX, name="gfx1101", processors=30, last_cache_mib=64)
_RADEON_8060S = replace(_RX_7900_XTX, name="gfx1151", processors=20, last_cache_mib=32)
_RX_7600 = replace(  # the smaller chips have two thirds of the registers
    _RX_7900_XTX,
    name="gfx1102",
    processors=16,
    last_cache_mib=32,
    simd_registers=1024,
    register_granule=16,
)
_RADEON_890M = replace(_RX_7600, name="gfx1150", processors=8, last_cache_mib=0)
_RX_6900_XT = replace(
    _RX_7600,
    name="gfx1030",
    isa=Isa.GFX10,
    processors=40,
    last_cache_mib=128,
    atoms=atoms.RDNA2_ATOMS,
    packed_dots=(DType.F16,),
)
_RX_9070_XT = replace(
    _RX_7900_XTX,
    name="gfx1201",
    isa=Isa.GFX12,
    processors=32,  # 64 compute units, in pairs
    last_cache_mib=64,
    atoms=atoms.RDNA4_ATOMS,
    float8=atoms.OCP,
)
_RX_9060_XT = replace(_RX_9070_XT, name="gfx1200", processors=16, last_cache_mib=32)
_MI455X = Architecture(  # its CUs, chiplets, banks and cache are provisional
    "gfx1250",
    Isa.GFX12,
    lanes=32,
    processors=256,
    chiplets=8,
    lds_kib=320,
    processor_lds_kib=320,
    banks=64,
    last_cache_mib=256,
    simd_registers=1024,
    register_granule=16,
    thread_registers=1024,
    resident_waves=16,
    atoms=atoms.GFX1250_ATOMS,
    scaled_atoms=atoms.GFX1250_SCALED_ATOMS,
    converts_bf16=True,
    float8=atoms.OCP,
    copy_bytes=(4, 8, 16),
)

ARCHITECTURES = {
    each.name: each
    for each in (
        *(_MI250X, _MI300X, _MI355X),
        *(_RX_6900_XT, _RX_7900_XTX, _RX_7800_XT, _RX_7600, _RADEON_890M, _RADEON_8060S),
        *(_RX_9060_XT, _RX_9070_XT, _MI455X),
    )
}
