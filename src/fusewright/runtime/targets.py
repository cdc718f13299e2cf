"""What a target's name means: the chip to compile for, and the device to run on."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

from fusewright.core.system import host_memory
from fusewright.errors import DeviceError, InputError
from fusewright.runtime.cpu.device import CpuDevice
from fusewright.runtime.device import Device
from fusewright.runtime.gpu.device import GpuDevice
from fusewright.runtime.gpu.driver import NoDeviceError
from fusewright.runtime.gpus import GPU_TARGETS, TARGETS_BY_FAMILY, find_gpu
from fusewright.runtime.simulator import SimulatorDevice
from fusewright.target.chip import Chip, Family
from fusewright.target.chips import host_cpu, named_chip

_SIMULATED_BY_DEFAULT = {"auto": "sm_90", "cuda": "sm_90", "hip": "gfx942"}


@dataclass(frozen=True)
class Target:
    chip: Chip
    simulate: bool = False
    named: bool = False  # the chip was asked for by name, so it need not be present

    def open(self) -> Device:
        if self.simulate:
            return SimulatorDevice()
        if self.chip.family is Family.CPU:
            return CpuDevice()
        return GpuDevice(find_gpu(TARGETS_BY_FAMILY[self.chip.family]))


def find_target(name: str, *, simulate: bool = False) -> Target:
    if name == "cpu":
        return Target(_this_cpu(), simulate)
    if name not in GPU_TARGETS:
        try:
            return Target(named_chip(str(name)), simulate, named=True)
        except InputError as error:
            others = 'the other targets are "auto", "cpu", "cuda" and "hip"'
            raise InputError(f"{error}; {others}") from None
    try:
        return Target(find_gpu(name).chip, simulate)
    except DeviceError as error:
        if simulate:
            return Target(named_chip(_SIMULATED_BY_DEFAULT[name]), simulate)
        if name == "auto":
            if not isinstance(error, NoDeviceError):
                warnings.warn(f"the CPU is used in place of this GPU: {error}", stacklevel=3)
            return Target(_this_cpu())
        raise


def _this_cpu() -> Chip:
    return replace(host_cpu(), memory_bytes=host_memory.total_bytes())
