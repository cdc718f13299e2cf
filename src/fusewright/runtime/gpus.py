"""Finds a GPU of either vendor."""

from __future__ import annotations

import functools
from typing import Any

from fusewright.errors import DeviceError
from fusewright.runtime import dlpack
from fusewright.runtime.cuda import driver as cuda
from fusewright.runtime.gpu.driver import INHERITED, Gpu, NoDeviceError
from fusewright.runtime.hip import driver as hip
from fusewright.target.chip import Family

GPU_TARGETS = ("auto", "cuda", "hip")
TARGETS_BY_FAMILY = {Family.NVIDIA: "cuda", Family.AMD: "hip"}
TARGETS_BY_PLACE = {dlpack.CUDA: "cuda", dlpack.ROCM: "hip"}
DEFAULT_STREAMS = {dlpack.CUDA: cuda.DEFAULT_STREAM, dlpack.ROCM: hip.DEFAULT_STREAM}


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
