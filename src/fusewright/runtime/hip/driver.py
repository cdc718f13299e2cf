"""An AMD GPU, through the HIP runtime. None of this has run on one."""

from __future__ import annotations

import ctypes
import functools
import operator
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusewright.errors import DeviceError
from fusewright.kernel import ir
from fusewright.runtime import dlpack
from fusewright.runtime.gpu.calls import Calls
from fusewright.runtime.gpu.driver import BoundFunction, Gpu, refuse_inherited, unusable
from fusewright.runtime.hip import library
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.chip import Chip

_DEVICE_FILE = Path("/dev/kfd")
# For each series, the listed chip that has the instructions and registers of the unlisted ones.
_KINDRED = {"gfx103": "10.3.0", "gfx110": "11.0.2", "gfx115": "11.5.0"}


@functools.cache
def first_gpu() -> HipGpu:
    """The first one that HIP_VISIBLE_DEVICES leaves. Raises DeviceError if there is none."""
    return HipGpu(bindings())


def bindings() -> Any:
    try:
        from rocm.bindings import hip
    except ImportError:
        cause = "rocm-bindings-hip, the `hip` extra, is missing"
        raise unusable("AMD", cause, "install it", is_there=_DEVICE_FILE.exists()) from None
    return hip


class _Previous(threading.local):
    """HIP keeps no stack of contexts, so this has the devices that a thread is to go back to."""

    def __init__(self) -> None:
        self.devices: list[int] = []


class HipGpu(Gpu):
    vendor, checks_context = "AMD", False
    kinds = (dlpack.ROCM,)

    def __init__(self, api: Any, ordinal: int = 0) -> None:
        refuse_inherited(api)
        try:
            with library.preferring_loaded():
                (status,) = api.hipInit(0)
        except (RuntimeError, OSError) as error:
            cause = f"ROCm's HIP library, which ROCM_PATH locates, does not load ({error})"
            raise unusable("AMD", cause, "install ROCm", is_there=_DEVICE_FILE.exists()) from None
        if status:
            cause = f"the HIP runtime says {status.name}"
            is_there = status.name != "hipErrorNoDevice" and _DEVICE_FILE.exists()
            raise unusable("AMD", cause, "check `rocminfo`", is_there=is_there)
        if ordinal:
            self.check_ordinal(ordinal, self.call(api.hipGetDeviceCount), "HIP_VISIBLE_DEVICES")
        self._libraries = library.loaded()
        self._properties = properties = self.call(api.hipGetDeviceProperties, ordinal)
        # Modes follow the name, as in "gfx942:sramecc+:xnack-". The code suits them all.
        self._architecture: str = properties.gcnArchName.partition(":")[0]
        name = properties.name or "AMD GPU"
        # No node is patched: each patch would take memory that is freed only with the graph.
        calls = Calls(lambda _, hip: operator.attrgetter(hip)(api))
        super().__init__(api, calls, dlpack.DeviceId(dlpack.ROCM, ordinal), name)
        self.pinned_flags = api.hipHostMallocMapped | api.hipHostMallocCoherent
        self.untimed_flags = api.hipEventDisableTiming
        self._previous = _Previous()

    def __enter__(self) -> None:
        current = self.call(self.api.hipGetDevice)
        if current != self.place.ordinal:
            self.call(self.api.hipSetDevice, self.place.ordinal)
        self._previous.devices.append(current)

    def __exit__(self, *_: object) -> None:
        if (previous := self._previous.devices.pop()) != self.place.ordinal:
            self.api.hipSetDevice(previous)

    @functools.cached_property
    def chip(self) -> Chip:
        """A partition of a card has its share of the chiplets."""
        self._check_supported()
        chip, count = ARCHITECTURES[self._architecture].chip, self._properties.multiProcessorCount
        chiplets = min(max(round(chip.chiplets * count / chip.processors), 1), chip.chiplets)
        return replace(chip, processors=count, chiplets=chiplets)

    def _check_supported(self) -> None:
        it_is = f"the {self.name} is {self._architecture}"
        if self._architecture not in ARCHITECTURES:
            names = ", ".join(name for name, each in ARCHITECTURES.items() if each.may_run)
            cure = ""
            if version := _KINDRED.get(self._architecture[:-1]):
                cure = f"; with HSA_OVERRIDE_GFX_VERSION={version}, ROCm presents it as one of them"
            raise DeviceError(f"{it_is}, and the AMD chips that are supported are {names}{cure}")
        if not ARCHITECTURES[self._architecture].may_run:
            raise DeviceError(
                f"{it_is}, whose code can be compiled but not run: LLVM 22 lacks workarounds for "
                'its hardware hazards, so results could be wrong; use the target "cpu"'
            )

    @property
    def cache_bytes(self) -> int:
        """HIP reports one chiplet's L2, and not the Infinity Cache behind it."""
        infinity_cache = ARCHITECTURES[self.chip.name].last_cache_mib << 20
        return max(int(self._properties.l2CacheSize), infinity_cache)

    def check_runs(self, chip: Chip, kernels: Iterable[ir.Kernel], what: str) -> None:
        self._check_supported()
        if chip.name != self._architecture:
            raise DeviceError(
                f"the {what} is compiled for {chip.name}, but the {self.name} is "
                f'{self._architecture}; compile it with target="hip"'
            )

    def check_shared(self) -> None:
        if later := [path for path in library.loaded() if path not in self._libraries]:
            raise DeviceError(
                f"a second HIP runtime, {later[0]}, was loaded after Fusewright opened the GPU, "
                "and the two cannot share streams; import PyTorch or CuPy before compiling"
            )

    def follow_all_streams(self, stream: int) -> None:
        """HIP has no event for a whole device, so the host waits."""
        self.call(self.api.hipDeviceSynchronize)

    def load_module(self, binary: bytes) -> tuple[Any, Any]:
        module = self.call(self.api.hipModuleLoadData, binary)
        return module, module

    def prepare(self, function: Any, kernel: ir.Kernel, *, prefer_shared: bool) -> int:
        return 0  # the code object itself says how much LDS it needs

    def node_parameters(self, call: BoundFunction) -> Any:
        parameters, kernel = self.api.hipKernelNodeParams(), call.function.kernel
        parameters.func, parameters.kernelParams = call.function.handle, call.pointers
        grid, block = parameters.gridDim, parameters.blockDim
        grid.x, grid.y, grid.z = call.blocks, 1, 1
        block.x, block.y, block.z = kernel.threads, 1, 1
        return parameters

    def add_node(self, graph: Any, after: Sequence[Any], parameters: Any) -> Any:
        before = (ctypes.c_void_p * 1)(*map(int, after))
        add = self.api.hipGraphAddKernelNode
        return self.call(add, graph, ctypes.addressof(before), len(after), parameters)
