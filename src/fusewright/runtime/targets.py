"""What a target's name means: the chip to compile for, and the device to run on."""

from __future__ import annotations

import functools
import warnings
from dataclasses import dataclass, replace
from typing import Any

from fusewright.core.system import host_memory
from fusewright.errors import DeviceError, InputError
from fusewright.runtime.cpu.device import CpuDevice
from fusewright.runtime.cuda import driver as cuda
from fusewright.runtime.device import Device
from fusewright.runtime.gpu.device import GpuDevice
from fusewright.runtime.gpu.driver import INHERITED, Gpu, NoDeviceError
from fusewright.runtime.hip import driver as hip
from fusewright.runtime.simulator import SimulatorDevice
from fusewright.target.chip import Chip, Family
from fusewright.target.chips import host_cpu, named_chip

GPU_TARGETS = ("auto", "cuda", "hip")
TARGETS_BY_FAMILY = {Family.NVIDIA: "cuda", Family.AMD: "hip"}
_SIMULATED_BY_DEFAULT = {"auto": "sm_90", "cuda": "sm_90", "hip": "gfx942"}


@dataclass(frozen=True)
class Target:
    chip: Chip
    simulate: bool = False
    named: bool = False  # the chip was asked for by name, so it need not be present

    @property
    def gpu(self) -> Gpu:
        return find_gpu(TARGETS_BY_FAMILY[self.chip.family])

    @property
    def is_present(self) -> bool:
        """Whether this very chip is here, and not just one that could run its code."""
        if self.simulate or self.chip.family is Family.CPU:
            return not self.simulate
        try:
            return self.gpu.chip.name == self.chip.name
        except DeviceError:
            return False

    def open(self, *, is_lent: bool = False) -> Device:
        if self.simulate:
            return SimulatorDevice()
        if self.chip.family is Family.CPU:
            return CpuDevice(is_lent=is_lent)
        return GpuDevice(self.gpu, is_lent=is_lent)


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


def find_gpu(target: str, ordinal: int = 0) -> Gpu:
    """Raises DeviceError if none can be used. "auto" takes NVIDIA's before AMD's."""
    if target == "auto":
        return _any_gpu(ordinal)
    gpu = cuda.first_gpu() if target == "cuda" else hip.first_gpu()
    if gpu.is_inherited:
        raise DeviceError(INHERITED)
    return _other_gpu(target, gpu.api, ordinal) if ordinal else gpu


def _any_gpu(ordinal: int) -> Gpu:
    absent, unusable = list[str](), list[str]()
    for target in TARGETS_BY_FAMILY.values():
        try:
            gpu = find_gpu(target, ordinal)
            _ = gpu.chip
        except DeviceError as error:
            (absent if isinstance(error, NoDeviceError) else unusable).append(str(error))
        else:
            return gpu
    raise DeviceError("; ".join(unusable)) if unusable else NoDeviceError("; ".join(absent))


@functools.cache
def _other_gpu(target: str, api: Any, ordinal: int) -> Gpu:
    return cuda.CudaGpu(api, ordinal) if target == "cuda" else hip.HipGpu(api, ordinal)
