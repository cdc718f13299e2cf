"""What CUDA does in its own way to launch kernels and build graphs. All need the context."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

from fusewright.runtime.gpu.driver import BoundFunction, Gpu

_ALL_OF_IT = 100  # percent of a multiprocessor's L1 that becomes shared memory


def reserve_shared(gpu: Gpu, function: Any, size: int, *, prefer_shared: bool) -> None:
    api, attributes = gpu.api, gpu.api.CUfunction_attribute
    limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    gpu.call(api.cuFuncSetAttribute, function, limit, size)
    if prefer_shared:
        carve_out = attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        gpu.call(api.cuFuncSetAttribute, function, carve_out, _ALL_OF_IT)


def start(gpu: Gpu, call: BoundFunction, stream: Any, *, early: bool) -> None:
    api = gpu.api
    config = _with_geometry(call, api.CUlaunchConfig())
    config.hStream = stream
    if early:
        attribute, kinds = api.CUlaunchAttribute(), api.CUlaunchAttributeID
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    gpu.call(api.cuLaunchKernelEx, config, call.function.handle, call.pointers, 0)


def node_parameters(gpu: Gpu, call: BoundFunction) -> Any:
    parameters = _with_geometry(call, gpu.api.CUDA_KERNEL_NODE_PARAMS())
    parameters.func, parameters.kernelParams = call.function.handle, call.pointers
    return parameters


def _with_geometry(call: BoundFunction, fields: Any) -> Any:
    kernel = call.function.kernel
    fields.gridDimX, fields.gridDimY, fields.gridDimZ = kernel.blocks, 1, 1
    fields.blockDimX, fields.blockDimY, fields.blockDimZ = kernel.threads, 1, 1
    fields.sharedMemBytes = kernel.shared_bytes
    return fields


def chain(gpu: Gpu, calls: Sequence[BoundFunction]) -> tuple[Any, list[Any]]:
    """A graph in which no launch starts early, and its nodes."""
    graph, nodes = gpu.call(gpu.api.cuGraphCreate, 0), list[Any]()
    try:
        for call in calls:
            call.refresh()
            after, parameters = nodes[-1:], node_parameters(gpu, call)
            add = gpu.api.cuGraphAddKernelNode
            nodes.append(gpu.call(add, graph, after or None, len(after), parameters))
    except BaseException:
        gpu.calls.destroy_graph(graph)
        raise
    return graph, nodes


def capture(gpu: Gpu, calls: Sequence[BoundFunction]) -> Any:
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


def nodes_in_order(gpu: Gpu, graph: Any, count: int) -> list[Any]:
    """The driver lists nodes in no promised order, but the edges of one stream form a chain."""
    api = gpu.api
    nodes, _ = gpu.call(api.cuGraphGetNodes, graph, count)
    chain: TopologicalSorter[int] = TopologicalSorter({int(node): () for node in nodes})
    earlier, later, _, edges = gpu.call(api.cuGraphGetEdges, graph, 4 * count)  # room to spare
    for before, after in zip(earlier[:edges], later[:edges], strict=True):
        chain.add(int(after), int(before))
    return [api.CUgraphNode(node) for node in chain.static_order()]
