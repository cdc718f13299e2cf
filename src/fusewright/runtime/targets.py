"""What a target's name means: the chip to compile for, and the device to run on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusewright.errors import DeviceError, InputError
from fusewright.runtime.cpu.device import CpuDevice
from fusewright.runtime.cuda.device import CudaDevice
from fusewright.runtime.cuda.driver import first_gpu
from fusewright.runtime.device import Device
from fusewright.runtime.simulator import SimulatorDevice
from fusewright.target.chip import Chip, Family
from fusewright.target.chips import host_cpu, named_chip

_SIMULATED_BY_DEFAULT = "sm_90"

_DEVICES: dict[Family, Callable[[], Device]] = {
    Family.CPU: CpuDevice,
    Family.NVIDIA: lambda: CudaDevice(first_gpu()),
}


@dataclass(frozen=True)
class Target:
    chip: Chip
    simulate: bool = False
    named: bool = False  # the chip was asked for by name, so it need not be present

    def open(self) -> Device:
        return SimulatorDevice() if self.simulate else _DEVICES[self.chip.family]()


def find_target(name: str, *, simulate: bool = False) -> Target:
    if name == "cpu":
        return Target(host_cpu(), simulate)
    if name not in ("auto", "cuda"):
        try:
            return Target(named_chip(str(name)), simulate, named=True)
        except InputError as error:
            raise InputError(f'{error}; the other targets are "auto", "cpu" and "cuda"') from None
    try:
        return Target(first_gpu().chip, simulate)
    except DeviceError:
        if simulate:
            return Target(named_chip(_SIMULATED_BY_DEFAULT), simulate)
        if name == "auto":
            return Target(host_cpu())
        raise
