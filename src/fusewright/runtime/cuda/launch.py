"""Kernels on the GPU, launched one by one or as a graph. All need the context."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter
from typing import Any

from fusewright.dtypes import Array
from fusewright.kernel import ir
from fusewright.runtime.cuda.driver import Gpu
from fusewright.runtime.cuda.tensor_map import TensorMap
from fusewright.runtime.overlap import awaits_producer
from fusewright.runtime.workspace import address_table

_ALL_OF_IT = 100  # percent of a multiprocessor's L1 that becomes shared memory


def uses_bulk_copies(kernels: Iterable[ir.Kernel]) -> bool:
    statements = (statement for kernel in kernels for statement in ir.walk(kernel.body))
    return any(isinstance(statement, ir.BulkCopy) for statement in statements)


class Function:
    """A kernel that the driver has loaded."""

    def __init__(
        self, gpu: Gpu, kernel: ir.Kernel, binary: bytes, *, prefer_shared: bool = False
    ) -> None:
        api, attributes = gpu.api, gpu.api.CUfunction_attribute
        module = gpu.call(api.cuModuleLoadData, binary)
        gpu.release_with(self, api.cuModuleUnload, module)
        self.kernel, self.overlaps = kernel, awaits_producer(kernel)
        self.handle = gpu.call(api.cuModuleGetFunction, module, kernel.name.encode())
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        gpu.call(api.cuFuncSetAttribute, self.handle, limit, kernel.shared_bytes)
        if prefer_shared:
            carve_out = attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            gpu.call(api.cuFuncSetAttribute, self.handle, carve_out, _ALL_OF_IT)


class Call:
    """A function with a table of addresses, which the driver reads each time that it is given."""

    def __init__(self, gpu: Gpu, function: Function, arguments: Array) -> None:
        self._gpu, self.function, self._arguments = gpu, function, arguments
        start = arguments.ctypes.data
        self._pointers = address_table(range(start, start + arguments.nbytes, arguments.itemsize))
        self._maps = {
            position: TensorMap(gpu, parameter)
            for position, parameter in enumerate(function.kernel.parameters)
            if isinstance(parameter, ir.TileSource)
        }
        for position, tensor_map in self._maps.items():
            self._pointers[position] = tensor_map.address

    @property
    def pointers(self) -> int:
        """The address of what the driver takes as a launch's parameters."""
        return int(self._pointers.ctypes.data)

    def refresh(self) -> None:
        """Brings the tensor maps up to date with the table."""
        for position, tensor_map in self._maps.items():
            tensor_map.describe(int(self._arguments[position]))

    def launch(self, stream: Any, *, early: bool = False) -> None:
        """An `early` launch may start before the one before it ends."""
        api = self._gpu.api
        self.refresh()
        config = self._with_geometry(api.CUlaunchConfig())
        config.hStream = stream
        if early:
            attribute, kinds = api.CUlaunchAttribute(), api.CUlaunchAttributeID
            attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        pointers = self._pointers.ctypes.data
        self._gpu.call(api.cuLaunchKernelEx, config, self.function.handle, pointers, 0)

    def node_parameters(self) -> Any:
        parameters = self._with_geometry(self._gpu.api.CUDA_KERNEL_NODE_PARAMS())
        parameters.func, parameters.kernelParams = self.function.handle, self._pointers.ctypes.data
        return parameters

    def _with_geometry(self, fields: Any) -> Any:
        kernel = self.function.kernel
        fields.gridDimX, fields.gridDimY, fields.gridDimZ = kernel.blocks, 1, 1
        fields.blockDimX, fields.blockDimY, fields.blockDimZ = kernel.threads, 1, 1
        fields.sharedMemBytes = kernel.shared_bytes
        return fields


class LaunchGraph:
    """One or more calls as a CUDA graph, with the arguments that they have now."""

    def __init__(self, gpu: Gpu, calls: Sequence[Call]) -> None:
        self._gpu, self._calls, api = gpu, calls, gpu.api
        self.graph = _capture(gpu, calls)
        gpu.release_with(self, api.cuGraphDestroy, self.graph)  # its nodes name what is patched
        self._executable = gpu.call(api.cuGraphInstantiate, self.graph, 0)
        gpu.release_with(self, api.cuGraphExecDestroy, self._executable)
        self._nodes = _nodes_in_order(gpu, self.graph, len(calls))
        self._parameters = [call.node_parameters() for call in calls]

    def patch(self, places: Iterable[int]) -> None:
        """Reads these calls' arguments again. Replays that are already queued keep the old."""
        patch = self._gpu.api.cuGraphExecKernelNodeSetParams
        for place in places:
            self._calls[place].refresh()
            self._gpu.call(patch, self._executable, self._nodes[place], self._parameters[place])

    def replay(self) -> None:
        self._gpu.call(self._gpu.api.cuGraphLaunch, self._executable, self._gpu.stream)


def _capture(gpu: Gpu, calls: Sequence[Call]) -> Any:
    api = gpu.api
    # The default stream cannot be captured. A relaxed capture restricts no other thread.
    stream = gpu.call(api.cuStreamCreate, int(api.CUstream_flags.CU_STREAM_NON_BLOCKING))
    relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    try:
        with gpu.capture_lock:
            gpu.call(api.cuStreamBeginCapture, stream, relaxed)
            try:
                for place, call in enumerate(calls):
                    call.launch(stream, early=place > 0 and call.function.overlaps)
            except BaseException:
                api.cuStreamEndCapture(stream)
                raise
            return gpu.call(api.cuStreamEndCapture, stream)
    finally:
        api.cuStreamDestroy(stream)


def _nodes_in_order(gpu: Gpu, graph: Any, count: int) -> list[Any]:
    """The driver lists nodes in no promised order, but the edges of one stream form a chain."""
    api = gpu.api
    nodes, _ = gpu.call(api.cuGraphGetNodes, graph, count)
    chain: TopologicalSorter[int] = TopologicalSorter({int(node): () for node in nodes})
    earlier, later, _, edges = gpu.call(api.cuGraphGetEdges, graph, 4 * count)  # room to spare
    for before, after in zip(earlier[:edges], later[:edges], strict=True):
        chain.add(int(after), int(before))
    return [api.CUgraphNode(node) for node in chain.static_order()]
