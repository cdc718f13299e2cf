"""Finds a GPU of either vendor."""

from __future__ import annotations

import functools
from typing import Any

from fusewright.errors import DeviceError
from fusewright.runtime import dlpack
from fusewright.runtime.cuda import driver as cuda
from fusewright.runtime.gpu.driver import Gpu
from fusewright.runtime.hip import driver as hip
from fusewright.target.chip import Family

GPU_TARGETS = ("auto", "cuda", "hip")
TARGETS_BY_FAMILY = {Family.NVIDIA: "cuda", Family.AMD: "hip"}
TARGETS_BY_PLACE = {dlpack.CUDA: "cuda", dlpack.ROCM: "hip"}
DEFAULT_STREAMS = {dlpack.CUDA: cuda.DEFAULT_STREAM, dlpack.ROCM: hip.DEFAULT_STREAM}


def find_gpu(target: str, ordinal: int = 0) -> Gpu:
    """Raises DeviceError if there is none. "auto" takes NVIDIA's before AMD's."""
    if target == "auto":
        try:
            return find_gpu("cuda", ordinal)
        except DeviceError as first:
            try:
                return find_gpu("hip", ordinal)
            except DeviceError as second:
                raise DeviceError(f"{first}; {second}") from None
    gpu = cuda.first_gpu() if target == "cuda" else hip.first_gpu()
    return _other_gpu(target, gpu.api, ordinal) if ordinal else gpu


@functools.cache
def _other_gpu(target: str, api: Any, ordinal: int) -> Gpu:
    return cuda.CudaGpu(api, ordinal) if target == "cuda" else hip.HipGpu(api, ordinal)
