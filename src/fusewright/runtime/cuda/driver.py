"""An NVIDIA GPU, through the CUDA driver."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from fusewright.errors import DeviceError
from fusewright.kernel import ir
from fusewright.runtime import dlpack
from fusewright.runtime.cuda import versions
from fusewright.runtime.cuda.tensor_map import TensorMap
from fusewright.runtime.gpu.calls import Calls
from fusewright.runtime.gpu.driver import (
    BoundFunction,
    Gpu,
    PlanCall,
    launch_in_turn,
    refuse_inherited,
    unusable,
)
from fusewright.target.chip import Chip
from fusewright.target.nvidia.chips import GENERATIONS, needs_own_chip, ptx_of

_ALL_OF_IT = 100  # percent of an SM's L1 that becomes shared memory
_DEVICE_FILE = Path("/dev/nvidiactl")


@functools.cache
def first_gpu() -> CudaGpu:
    """The first one that CUDA_VISIBLE_DEVICES leaves. Raises DeviceError if there is none."""
    return CudaGpu(bindings())


def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        cause, cure = "cuda-bindings is not installed", "pip install cuda-bindings"
        raise unusable("NVIDIA", cause, cure, is_there=_DEVICE_FILE.exists()) from None
    return driver


def _start(api: Any) -> int:
    """Gives the driver's version."""
    update = f"install NVIDIA's driver {versions.named(versions.OLDEST)} or later"
    try:
        (status,), (_, version) = api.cuInit(0), api.cuDriverGetVersion()
    except (RuntimeError, OSError):
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            cause = "the driver is not installed"
            raise unusable("NVIDIA", cause, update, is_there=_DEVICE_FILE.exists()) from None
        raise unusable("NVIDIA", "the driver is too old for cuda-bindings", update) from None
    if status:
        cause, cure = (
            f"the driver says {status.name}",
            "check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
        )
        is_absent = status.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")
        raise unusable("NVIDIA", cause, cure, is_there=not is_absent)
    if version < versions.OLDEST:
        raise unusable("NVIDIA", f"the driver is {versions.named(version)}", update)
    return int(version)


class CudaGpu(Gpu):
    """It works in the primary context, which other libraries share."""

    vendor, checks_context, captures = "NVIDIA", True, True
    kinds = dlpack.CUDA, dlpack.CUDA_MANAGED

    def __init__(self, api: Any, ordinal: int = 0) -> None:
        refuse_inherited(api)
        self.version = _start(api)
        if ordinal:
            self.check_ordinal(ordinal, self.call(api.cuDeviceGetCount), "CUDA_VISIBLE_DEVICES")
        self._device = self.call(api.cuDeviceGet, ordinal)
        name = self.call(api.cuDeviceGetName, 256, self._device).split(b"\0")[0].decode()
        calls = Calls(lambda cuda, _: getattr(api, cuda))
        calls.elapsed_time = versions.elapsed_time(api, self.version)
        calls.patch_node = api.cuGraphExecKernelNodeSetParams
        super().__init__(api, calls, dlpack.DeviceId(dlpack.CUDA, ordinal), name)
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        self._context = self.call(api.cuDevicePrimaryCtxRetain, self._device)
        self.pinned_flags = int(api.CU_MEMHOSTALLOC_DEVICEMAP)
        self.untimed_flags = int(api.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def __enter__(self) -> None:
        if self.is_inherited or self.api.cuCtxPushCurrent(self._context)[0]:
            self.call(self.api.cuCtxPushCurrent, self._context)  # which says what is wrong

    def __exit__(self, *_: object) -> None:
        self.api.cuCtxPopCurrent()

    def attribute(self, name: str) -> int:
        which = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call(self.api.cuDeviceGetAttribute, which, self._device))

    @functools.cached_property
    def chip(self) -> Chip:
        """The newest known chip whose code this GPU runs, with this GPU's own sizes."""
        known = [each for each in GENERATIONS.values() if each.capability <= self.capability]
        if not known:
            raise DeviceError(
                f"the {self.name} is sm_{self.capability}, and {next(iter(GENERATIONS))} "
                "is the oldest NVIDIA chip that is supported"
            )
        generation = max(known, key=lambda generation: generation.capability)
        self._check_reads(generation.oldest_ptx, f"the {self.name} needs", "")
        chip = replace(generation, ptx=min(generation.ptx, versions.ptx(self.version))).chip
        if generation.capability != self.capability:  # no later chip runs these
            chip = replace(chip, group_atoms=(), scaled_atoms=(), moves_registers=False)
        shared = min(chip.shared_bytes, self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        return replace(chip, processors=self.attribute("MULTIPROCESSOR_COUNT"), shared_bytes=shared)

    @property
    def cache_bytes(self) -> int:
        return self.attribute("L2_CACHE_SIZE")

    def check_runs(self, chip: Chip, kernels: Iterable[ir.Kernel], what: str) -> None:
        advice = f'but the {self.name} is sm_{self.capability}; compile it with target="cuda"'
        if chip.name not in GENERATIONS or GENERATIONS[chip.name].capability > self.capability:
            raise DeviceError(f"the {what} is compiled for {chip.name}, {advice}")
        cure = '; compile it with target="cuda"'
        self._check_reads(ptx_of(chip), f"the {what}, as compiled for {chip.name}, needs", cure)
        if chip.name != f"sm_{self.capability}" and any(map(needs_own_chip, kernels)):
            raise DeviceError(
                f"the {what} uses matrix instructions that only {chip.name} has, {advice}"
            )

    def _check_reads(self, ptx: int, who_needs: str, cure: str) -> None:
        if ptx > versions.ptx(self.version):
            raise DeviceError(
                f"{who_needs} NVIDIA's driver {versions.named(versions.first_with(ptx))} or later, "
                f"and this one is {versions.named(self.version)}{cure}"
            )

    def follow_all_streams(self, stream: int) -> None:
        if self.version < versions.CONTEXT_EVENTS:
            with self.capture_lock:
                self.call(self.api.cuCtxSynchronize)
            return
        event = self._event()
        with self.capture_lock:
            self.call(self.api.cuCtxRecordEvent, self._context, event)
        self.call(self.api.cuStreamWaitEvent, self.queue(stream), event, 0)
        self._spare_events.append(event)

    def load_module(self, binary: bytes) -> tuple[Any, Any]:
        """As a library, since cuModuleLoadData translates for only one thread at a time."""
        library = self.call(self.api.cuLibraryLoadData, binary, [], [], 0, [], [], 0)
        try:
            return self.call(self.api.cuLibraryGetModule, library), library
        except DeviceError:
            self.calls.unload(library)
            raise

    def prepare(self, function: Any, kernel: ir.Kernel, *, prefer_shared: bool) -> int:
        api, attributes = self.api, self.api.CUfunction_attribute
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call(api.cuFuncSetAttribute, function, limit, kernel.shared_bytes)
        if prefer_shared:
            carve_out = attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            self.call(api.cuFuncSetAttribute, function, carve_out, _ALL_OF_IT)
        return kernel.shared_bytes

    def launch_dependent(self, call: BoundFunction, queue: Any) -> None:
        if self.version < versions.EARLY_EDGES:
            call.launch(queue)
            return
        api, kinds = self.api, self.api.CUlaunchAttributeID
        config, attribute = _with_geometry(call, api.CUlaunchConfig()), api.CUlaunchAttribute()
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.hStream, config.attrs, config.numAttrs = queue, [attribute], 1
        call.refresh()
        self.call(api.cuLaunchKernelEx, config, call.function.handle, call.pointers, 0)

    def node_parameters(self, call: BoundFunction) -> Any:
        parameters = _with_geometry(call, self.api.CUDA_KERNEL_NODE_PARAMS())
        parameters.func, parameters.kernelParams = call.function.handle, call.pointers
        return parameters

    def add_node(self, graph: Any, after: Sequence[Any], parameters: Any) -> Any:
        add = self.api.cuGraphAddKernelNode
        return self.call(add, graph, after or None, len(after), parameters)

    def graph_of(self, calls: Sequence[BoundFunction]) -> tuple[Any, list[Any]]:
        if self.version < versions.EARLY_EDGES:
            return super().graph_of(calls)
        api, graph = self.api, self.capture(calls)
        # The driver lists nodes in no promised order, but the edges of one stream form a chain.
        nodes, _ = self.call(api.cuGraphGetNodes, graph, len(calls))
        chain: TopologicalSorter[int] = TopologicalSorter({int(node): () for node in nodes})
        earlier, later, _, edges = self.call(api.cuGraphGetEdges, graph, 4 * len(calls))  # or fewer
        for before, after in zip(earlier[:edges], later[:edges], strict=True):
            chain.add(int(after), int(before))
        return graph, [api.CUgraphNode(node) for node in chain.static_order()]

    def capture(self, calls: Sequence[PlanCall]) -> Any:
        api = self.api
        # The default stream cannot be captured. A relaxed capture restricts no other thread.
        stream = self.call(api.cuStreamCreate, int(api.CUstream_flags.CU_STREAM_NON_BLOCKING))
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        try:
            with self.capture_lock:
                self.call(api.cuStreamBeginCapture, stream, relaxed)
                try:
                    launch_in_turn(calls, stream)
                except BaseException:
                    api.cuStreamEndCapture(stream)
                    raise
                return self.call(api.cuStreamEndCapture, stream)
        finally:
            api.cuStreamDestroy(stream)

    def tensor_map(self, source: ir.TensorMapped) -> TensorMap:
        return TensorMap(self, source)


def _with_geometry(call: BoundFunction, fields: Any) -> Any:
    kernel = call.function.kernel
    fields.gridDimX, fields.gridDimY, fields.gridDimZ = call.blocks, 1, 1
    fields.blockDimX, fields.blockDimY, fields.blockDimZ = kernel.threads, 1, 1
    fields.sharedMemBytes = kernel.shared_bytes
    return fields
