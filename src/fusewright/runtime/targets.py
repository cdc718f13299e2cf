"""What a target's name means: the chip to compile for, and the device to run on."""

from __future__ import annotations

import functools
import re
import warnings
from dataclasses import dataclass, replace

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
from fusewright.target.cpu.chips import shortfall

GPU_TARGETS = ("auto", "cuda", "hip")
TARGETS_BY_FAMILY = {Family.NVIDIA: "cuda", Family.AMD: "hip"}
_SIMULATED_BY_DEFAULT = {"auto": "sm_90", "cuda": "sm_90", "hip": "gfx942"}


@dataclass(frozen=True)
class Target:
    chip: Chip
    simulate: bool = False
    named: bool = False  # the chip was asked for by name, so it need not be present
    ordinal: int | None = None  # of the GPU, if one was asked for by its number

    @property
    def gpu(self) -> Gpu:
        return find_gpu(TARGETS_BY_FAMILY[self.chip.family], self.ordinal or 0)

    @property
    def is_present(self) -> bool:
        """Whether this very chip is here, and not just a GPU that could run its code."""
        if self.simulate:
            return False
        if self.chip.family is Family.CPU:
            return not shortfall(host_cpu(), self.chip)
        try:
            return self.gpu.chip.name == self.chip.name
        except DeviceError:
            return False

    def open(self, *, is_lent: bool = False) -> Device:
        if self.simulate:
            return SimulatorDevice()
        if self.chip.family is not Family.CPU:
            return GpuDevice(self.gpu, is_lent=is_lent)
        if self.named and (cause := shortfall(host_cpu(), self.chip)):
            raise DeviceError(
                f'the code is compiled for {cause}; to run here, compile it with target="cpu"'
            )
        return CpuDevice((host_cpu() if self.named else self.chip).processors, is_lent=is_lent)


def find_target(name: str, *, simulate: bool = False) -> Target:
    if name == "cpu":
        return Target(_this_cpu(), simulate)
    name, ordinal = _numbered(str(name))
    if name not in GPU_TARGETS:
        try:
            return Target(named_chip(name), simulate, named=True)
        except InputError as error:
            others = 'the other targets are "auto", "cpu", "cuda", "hip", "cuda:N" and "hip:N"'
            raise InputError(f"{error}; {others}") from None
    try:
        return Target(find_gpu(name, ordinal or 0).chip, simulate, ordinal=ordinal)
    except DeviceError as error:
        if simulate:
            return Target(named_chip(_SIMULATED_BY_DEFAULT[name]), simulate)
        if name == "auto":
            if not isinstance(error, NoDeviceError):
                warnings.warn(f"the CPU is used in place of this GPU: {error}", stacklevel=3)
            return Target(_this_cpu())
        raise


def _numbered(name: str) -> tuple[str, int | None]:
    kind, colon, number = name.partition(":")
    if not colon or kind not in TARGETS_BY_FAMILY.values():
        return name, None
    if not re.fullmatch(r"[0-9]{1,9}", number):
        raise InputError(f'the target {name!r} must end in a GPU\'s number, as "{kind}:0" does')
    return kind, int(number)


def _this_cpu() -> Chip:
    return replace(host_cpu(), memory_bytes=host_memory.total_bytes())


def find_gpu(target: str, ordinal: int = 0) -> Gpu:
    """Raises DeviceError if none can be used. "auto" takes NVIDIA's before AMD's."""
    if target == "auto":
        return _any_gpu(ordinal)
    first = cuda.first_gpu if target == "cuda" else hip.first_gpu
    gpu = _other_gpu(target, ordinal) if ordinal else first()
    if gpu.is_inherited:
        raise DeviceError(INHERITED)
    return gpu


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
def _other_gpu(target: str, ordinal: int) -> Gpu:
    """The first is left alone: a context there takes memory, and another process may own it."""
    if target == "cuda":
        return cuda.CudaGpu(cuda.bindings(), ordinal)
    return hip.HipGpu(hip.bindings(), ordinal)
