"""Finds a chip: the CPU that this runs on, or a chip by name."""

from __future__ import annotations

import functools
from dataclasses import replace

import llvmlite.binding as llvm

from fusewright.errors import InputError
from fusewright.target.amd.atoms import TF32_ATOMS
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.chip import Chip, Family
from fusewright.target.cpu.chips import CPUS, cpu_chip, usable_cores
from fusewright.target.nvidia.atoms import TF32_ATOM, TF32_WGMMA_ATOM
from fusewright.target.nvidia.chips import GENERATIONS


@functools.cache
def host_cpu() -> Chip:
    features = llvm.get_host_cpu_features().flatten()
    return cpu_chip(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, usable_cores())


def named_chip(name: str) -> Chip:
    """One such as "sm_90", "gfx942" or "x86-64-v3", which need not be present."""
    if name in GENERATIONS:
        return GENERATIONS[name].chip
    if name in ARCHITECTURES:
        return ARCHITECTURES[name].chip
    if name in CPUS:
        return CPUS[name]
    known = ", ".join([*GENERATIONS, *ARCHITECTURES, *CPUS])
    raise InputError(f"there is no chip named {name!r}; the known chips are {known}")


def with_tf32(chip: Chip) -> Chip:
    """The chip with its TF32 instructions, if it has any. Its table leaves them out."""
    if chip.family is Family.NVIDIA and GENERATIONS[chip.name].is_ampere_or_later:
        groups = chip.group_atoms and (*chip.group_atoms, TF32_WGMMA_ATOM)
        return replace(chip, atoms=(*chip.atoms, TF32_ATOM), group_atoms=groups)
    return replace(chip, atoms=(*chip.atoms, *TF32_ATOMS.get(chip.name, ())))
