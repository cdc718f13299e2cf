"""What each generation of NVIDIA GPU has."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.kernel import ir
from fusewright.kernel.roles import moves_registers
from fusewright.target.chip import Chip, Family
from fusewright.target.nvidia.atoms import (
    ADA_ATOMS,
    AMPERE_ATOMS,
    SCALED_ATOMS,
    TURING_ATOMS,
    WGMMA_ATOMS,
)

LANES = 32

_MIXED_PTX = 84  # brought `mma` of 8-bit floats, and `wgmma` of signed with unsigned bytes
_OLDEST_DRIVERS_PTX = 82


@dataclass(frozen=True)
class Generation:
    capability: int
    ptx: int  # the lowest version that has the chip and every instruction used on it
    processors: int  # SMs of a well-known card; the runtime knows the real number
    shared_kib: int  # the most that a block can have
    resident_threads: int  # on one SM
    resident_blocks: int

    @property
    def is_ampere_or_later(self) -> bool:
        """It has bf16, NaN-propagating max and min, redux and the m16n8k16 instructions."""
        return self.capability >= 80

    @property
    def is_ada_or_later(self) -> bool:
        """It converts and multiplies 8-bit floats."""
        return self.capability >= 89

    @property
    def is_hopper_or_later(self) -> bool:
        """It has TMA and programmatic dependent launch."""
        return self.capability >= 90

    @property
    def copy_space(self) -> str:
        """Of a bulk copy's destination. On sm_120, a copy to a cluster calls into the driver."""
        return "shared::cta" if self.capability >= 120 else "shared::cluster"

    @property
    def oldest_ptx(self) -> int:
        """The version that will do if it goes without `_MIXED_PTX`'s instructions."""
        return _OLDEST_DRIVERS_PTX if self.ptx == _MIXED_PTX else self.ptx

    @property
    def chip(self) -> Chip:
        atoms, group_atoms = ADA_ATOMS, WGMMA_ATOMS
        if self.ptx < _MIXED_PTX:
            atoms = AMPERE_ATOMS
            group_atoms = tuple(each for each in group_atoms if each.warp.operand.bits == 16)
        return Chip(
            name=f"sm_{self.capability}",
            family=Family.NVIDIA,
            lanes=LANES,
            max_threads=1024,
            processors=self.processors,
            vector_bytes=16,
            arithmetic_bytes=4,
            shared_bytes=self.shared_kib * 1024,
            registers=65536,
            thread_registers=255,
            resident_warps=self.resident_threads // LANES,
            streams_atomics=self.ptx >= 74,
            atoms=atoms if self.is_ampere_or_later else TURING_ATOMS,
            group_atoms=group_atoms if self.capability == 90 else (),
            scaled_atoms=SCALED_ATOMS if self.capability // 10 == 12 else (),
            matrix_loads=True,
            async_copy=self.is_ampere_or_later,
            bulk_copy=self.is_hopper_or_later,
            warp_roles=self.is_hopper_or_later,
            moves_registers=self.capability == 90,
            dependent_launch=self.is_hopper_or_later,
            features=f"+ptx{self.ptx}",
            triple="nvptx64-nvidia-cuda",
        )


def needs_own_chip(kernel: ir.Kernel) -> bool:
    """Whether it has wgmma, a scaled product or setmaxnreg, which no later chip runs."""
    products = ir.WgmmaBatch | ir.AwaitWgmma | ir.ScaledMma
    return any(isinstance(each, products) for each in ir.walk(kernel.body)) or moves_registers(
        kernel
    )


def ptx_of(chip: Chip) -> int:
    """The version that its code is written in."""
    return int(chip.features.removeprefix("+ptx"))


GENERATIONS = {
    "sm_75": Generation(75, 65, 40, 64, 1024, 16),  # T4
    "sm_80": Generation(80, 70, 108, 163, 2048, 32),  # A100
    "sm_86": Generation(86, 71, 82, 99, 1536, 16),  # RTX 3090
    "sm_87": Generation(87, 74, 16, 163, 1536, 16),  # AGX Orin
    "sm_89": Generation(89, 84, 128, 99, 1536, 24),  # RTX 4090
    "sm_90": Generation(90, 84, 132, 227, 2048, 32),  # H100
    "sm_100": Generation(100, 86, 148, 227, 2048, 32),  # B200
    "sm_120": Generation(120, 87, 170, 99, 1536, 24),  # RTX 5090
    "sm_121": Generation(121, 88, 48, 99, 1536, 24),  # DGX Spark
}
