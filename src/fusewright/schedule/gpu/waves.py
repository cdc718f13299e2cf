"""What AMD's schedules share: the blocks that fit a CU, and clocks at published rates.

On RDNA, a CU here is a work-group processor.
"""

from __future__ import annotations

from collections.abc import Iterable

from fusewright import language as lang
from fusewright.kernel.atom import MmaAtom
from fusewright.target.chip import Chip

_MOST_RESIDENT = 4
_MOST_REGISTERS = 256  # unless a SIMD has more for each of two waves
_MATRIX_CLOCKS = 1024  # of an instruction, times the lanes of a wave
_ALONE = 1.3  # a SIMD with one wave has nothing to do while that waits


def fragment(atom: MmaAtom) -> int:
    """The bytes of an operand in one lane."""
    return atom.a.modes[1].size * atom.operand.bytes


def most_registers(chip: Chip) -> int:
    return max(_MOST_REGISTERS, chip.thread_registers // 2)


def resident_blocks(chip: Chip, threads: int, registers: int) -> int:
    """As far as registers and slots for waves allow. There are none if it would spill."""
    if registers > most_registers(chip):
        return 0
    by_slots = chip.resident_warps * chip.lanes // threads
    return min(chip.registers // (threads * registers), by_slots, _MOST_RESIDENT)


def blocks_in_lds(chip: Chip, size: int) -> int:
    return chip.pooled_shared_bytes // size if size <= chip.shared_bytes else 0


def matrix_clocks(chip: Chip, atom: MmaAtom, multiply_adds: int) -> float:
    instructions = multiply_adds / (atom.m * atom.n * atom.k)
    return instructions * _MATRIX_CLOCKS / chip.lanes / chip.execution_units


def lds_clocks(chip: Chip, read: float, stagings: Iterable[lang.Staging]) -> float:
    """Of so many bytes that are read, and of a step's tiles. Stores go at half the rate."""
    written = sum(
        each.stage_bytes + 2 * each.shape.bytes * (not each.is_direct) for each in stagings
    )
    return (read + written) / (4 * chip.banks * 64 / chip.lanes)


def slowed(chip: Chip, clocks: float, waves: int) -> float:
    """By having only so many waves on the CU."""
    on_a_simd = waves / chip.execution_units
    return clocks if on_a_simd >= 2 else clocks * _ALONE / min(on_a_simd, 1)
