"""What a PyTorch device is to the runtime."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusewright.runtime.cpu.lent import LentCpuDevice
from fusewright.runtime.device import Device
from fusewright.runtime.gpu.lent import LentGpuDevice
from fusewright.runtime.gpus import find_gpu
from fusewright.runtime.libraries import torch_stream
from fusewright.runtime.targets import Target, find_target

GPU_ALIGNMENT = 16


@dataclass(frozen=True)
class TorchDevice:
    target: Target
    device: Device  # its plans are `LentPlan`s
    alignment: int  # in bytes, of what its kernels are given
    current_stream: Callable[[], int]


def place_of(device: torch.device) -> TorchDevice:
    if device.type == "cpu":
        return TorchDevice(find_target("cpu"), LentCpuDevice(), 1, lambda: 0)
    gpu = find_gpu("hip" if torch.version.hip else "cuda", device.index)
    gpu.check_shared()
    return TorchDevice(
        Target(gpu.chip), LentGpuDevice(gpu), GPU_ALIGNMENT, torch_stream(device.index)
    )
