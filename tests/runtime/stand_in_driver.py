"""A stand-in for cuda-bindings' driver module, with its real structures and enumerations.

Work is queued, and runs only when the host waits, so a missing wait gives a wrong answer.
Kernels run in the simulator, and every address must lie in a live allocation.
"""

import ctypes
import functools
import itertools
import re
import threading
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
from cuda.bindings import driver

from fusewright.kernel.ir import SWIZZLE_WIDTHS, TensorMapped
from fusewright.runtime import host
from fusewright.simulator import simulate
from tests.runtime.queued_device import QueuedDevice

OK = driver.CUresult.CUDA_SUCCESS
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 114,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 1024,
    "L2_CACHE_SIZE": 1024,
}
# The driver that has the form of a function which cuda-bindings 13 binds, where R535 has not.
SINCE = {"cuGraphGetEdges": 12030, "cuCtxRecordEvent": 12050, "cuEventElapsedTime": 12080}
_NEWEST_PTX = {12020: 8.2, 12040: 8.4, 12060: 8.5}
_ELAPSED_TIME = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p
)


@dataclass
class Node:
    function: int
    addresses: list[int]
    blocks: int = 0
    scalars: tuple = ()
    early: bool = False


@dataclass
class Function:
    kernel: object  # None for one that the test did not announce, which is not run
    attributes: dict = field(default_factory=dict)


def entry(method):
    """Counts the call, insists on a current context, and puts the status before the results."""

    @functools.wraps(method)
    def call(self, *arguments):
        assert self.depth > 0, f"{method.__name__} needs a context"
        assert self.version >= SINCE.get(method.__name__, 0), f"no {method.__name__} yet"
        self.calls[method.__name__] += 1
        results = method(self, *arguments)
        return (OK,) if results is None else (OK, *results)

    return call


class StandInDriver(QueuedDevice):
    def __init__(self, status=OK, capacity=1 << 30, version=13000, count=1, **attributes):
        super().__init__()
        self.version, self.count, self.retained = version, count, []
        self.status, self.capacity, self.attributes = status, capacity, ATTRIBUTES | attributes
        self.kernels, self.functions, self.graphs, self.events = {}, {}, {}, {}
        self.peak, self.captured = 0, None
        self.calls, self.stream_waits, self.depths = Counter(), [], Counter()
        self.tensor_maps = {}
        self.handles = itertools.count(100)

    def __getattr__(self, name):
        if name.startswith("cu") and not name.endswith("_t"):
            raise AttributeError(f"the stand-in has no {name}")
        return getattr(driver, name)

    @property
    def depth(self):
        """Each thread has its own stack of contexts."""
        return self.depths[threading.get_ident()]

    def _node(self, function, geometry, pointers):
        kernel = self.functions[int(function)].kernel
        if kernel is None:
            return Node(int(function), [])
        sizes = [getattr(geometry, f"{what}Dim{a}") for what in ("grid", "block") for a in "XYZ"]
        assert sizes[1:] == [1, 1, kernel.threads, 1, 1] and 0 < sizes[0] <= kernel.blocks
        assert geometry.sharedMemBytes == kernel.shared_bytes
        count = len(kernel.parameters)
        slots = (ctypes.c_void_p * (count + len(kernel.scalars))).from_address(pointers)
        scalars = tuple(
            np.frombuffer(ctypes.string_at(slot, each.dtype.bytes), each.dtype.numpy).item()
            for each, slot in zip(kernel.scalars, slots[count:], strict=True)
        )
        bound = zip(kernel.parameters, slots, strict=False)
        return Node(int(function), [self._address(*x, scalars) for x in bound], sizes[0], scalars)

    def _address(self, parameter, slot, scalars=None):
        word = ctypes.c_uint64.from_address(slot).value
        if not isinstance(parameter, TensorMapped):
            return word
        address, *shape = self.tensor_maps[word]
        strides = tuple(stride * parameter.dtype.bytes for stride in parameter.strides[1:])
        extents = shape[0] if scalars is None else parameter.extents_for(scalars)
        assert shape == [extents, strides, parameter.box] and min(extents) > 0
        return address

    def _execute(self, node):
        if kernel := self.functions[node.function].kernel:
            assert all(address % 16 == 0 for address in node.addresses)
            bound = zip(kernel.parameters, node.addresses, strict=True)
            arrays = [self.array_at(at, p) for p, at in bound]
            simulate(replace(kernel, blocks=node.blocks), arrays, scalars=node.scalars)

    def _copy(self, to, source, size, stream):
        assert int(stream) == 1
        self.queue.append(lambda: np.copyto(self.bytes_at(to, size), self.bytes_at(source, size)))

    def cuInit(self, flags):
        return (self.status,)

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuGetProcAddress(self, symbol, version, flags):
        assert (symbol, flags) == (b"cuEventElapsedTime", 0) and version <= self.version

        def first_form(milliseconds, start, stop):
            milliseconds[0] = self.events[stop] - self.events[start]
            return 0

        self.first_form = _ELAPSED_TIME(first_form)
        return OK, ctypes.cast(self.first_form, ctypes.c_void_p).value, 0

    def cuDeviceGetCount(self):
        return OK, self.count

    def cuDeviceGet(self, ordinal):
        return OK, driver.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return OK, b"Stand-in\0".ljust(length)

    def cuDeviceGetAttribute(self, which, device):
        return OK, self.attributes[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        self.retained.append(int(device))
        return OK, driver.CUcontext(7)

    def cuCtxPushCurrent(self, context):
        self.depths[threading.get_ident()] += 1
        return (OK,)

    def cuCtxPopCurrent(self):
        self.depths[threading.get_ident()] -= 1
        return OK, driver.CUcontext(7)

    def cuMemAlloc(self, size):
        assert self.depth > 0
        self.calls["cuMemAlloc"] += 1
        if self.allocated + size > self.capacity:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        block = host.allocate(size)
        block.array.fill(0xAB)
        self.memory[block.address] = block
        self.peak = max(self.peak, self.allocated)
        return OK, driver.CUdeviceptr(block.address)

    @entry
    def cuMemGetInfo(self):
        return self.capacity - self.allocated, self.capacity

    @entry
    def cuMemFree(self, address):
        del self.memory[address]

    @entry
    def cuMemHostAlloc(self, size, flags):
        block = host.allocate(size)
        block.array.fill(0xAB)
        self.pinned[block.address] = block
        return (block.address,)

    @entry
    def cuMemHostGetDevicePointer(self, address, flags):
        return (driver.CUdeviceptr(address),)

    @entry
    def cuMemFreeHost(self, address):
        del self.pinned[address]

    @entry
    def cuMemsetD8Async(self, address, byte, size, stream):
        self.queue.append(lambda: self.bytes_at(address, size).fill(byte))

    @entry
    def cuMemcpyHtoD(self, to, source, size):
        self.finish()
        ctypes.memmove(self.bytes_at(to, size).ctypes.data, source, size)

    @entry
    def cuMemcpyDtoH(self, to, source, size):
        self.finish()
        ctypes.memmove(to, self.bytes_at(source, size).ctypes.data, size)

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync = entry(_copy)

    @entry
    def cuLibraryLoadData(self, image, *options):
        assert image.endswith(b"\0")
        assert float(re.search(rb"\.version (.*)", image)[1]) <= _NEWEST_PTX.get(self.version, 9)
        self.functions[handle := next(self.handles)] = Function(self.kernels.get(image))
        return (driver.CUlibrary(handle),)

    @entry
    def cuLibraryGetModule(self, library):
        return (driver.CUmodule(int(library)),)

    @entry
    def cuModuleGetFunction(self, module, name):
        kernel = self.functions[int(module)].kernel
        assert kernel is None or name == kernel.name.encode()
        return (driver.CUfunction(int(module)),)

    @entry
    def cuLibraryUnload(self, library):
        assert isinstance(library, driver.CUlibrary)
        del self.functions[int(library)]

    @entry
    def cuFuncSetAttribute(self, function, which, value):
        name = which.name.removeprefix("CU_FUNC_ATTRIBUTE_")
        self.functions[int(function)].attributes[name] = value

    @entry
    def cuTensorMapEncodeTiled(self, element, rank, address, extents, strides, box, steps, *modes):
        """The map's first word names what it describes."""
        assert all(isinstance(each, driver.cuuint64_t) for each in (*extents, *strides))
        assert all(isinstance(each, driver.cuuint32_t) for each in (*box, *steps))
        assert [int(step) for step in steps] == [1] * rank
        width = int(element.name.replace("TFLOAT", "UINT").split("UINT")[1]) * int(box[0]) // 8
        fits = {f"{n}B": width == n for n in SWIZZLE_WIDTHS} | {"NONE": width % 16 == 0}
        assert fits[modes[1].name.removeprefix("CU_TENSOR_MAP_SWIZZLE_")]
        shape = (tuple(map(int, each)) for each in (extents, strides[: rank - 1], box))
        self.tensor_maps[handle := next(self.handles)] = (address, *shape)
        encoded = driver.CUtensorMap()
        ctypes.c_uint64.from_address(encoded.getPtr()).value = handle
        return (encoded,)

    @entry
    def cuLaunchKernelEx(self, config, function, pointers, extra):
        node = self._node(function, config, pointers)
        if config.numAttrs:
            (attribute,) = config.attrs
            assert attribute.id.name == "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"
            node.early = bool(attribute.value.programmaticStreamSerializationAllowed)
        if int(config.hStream) == 1:
            self.queue.append(lambda: self._execute(node))
        else:
            self.captured.append(node)

    @entry
    def cuLaunchKernel(self, function, *arguments):
        config = driver.CUlaunchConfig()
        names = [f"{what}Dim{axis}" for what in ("grid", "block") for axis in "XYZ"]
        for name, value in zip([*names, "sharedMemBytes", "hStream"], arguments, strict=False):
            setattr(config, name, value)
        self.cuLaunchKernelEx(config, function, *arguments[-2:])

    @entry
    def cuStreamIsCapturing(self, stream):
        return (self.captured is not None,)

    @entry
    def cuStreamCreate(self, flags):
        return (driver.CUstream(next(self.handles)),)

    @entry
    def cuStreamDestroy(self, stream):
        assert self.captured is None

    @entry
    def cuStreamSynchronize(self, stream):
        self.finish()

    @entry
    def cuCtxSynchronize(self):
        self.finish()

    @entry
    def cuStreamWaitEvent(self, stream, event, flags):
        assert self.events[int(event)] is not None
        self.stream_waits.append(int(stream))

    @entry
    def cuStreamBeginCapture(self, stream, mode):
        self.captured = []

    @entry
    def cuStreamEndCapture(self, stream):
        handle = next(self.handles)
        self.graphs[handle] = {next(self.handles): node for node in self.captured}
        self.captured = None
        return (driver.CUgraph(handle),)

    @entry
    def cuGraphCreate(self, flags):
        self.graphs[handle := next(self.handles)] = {}
        return (driver.CUgraph(handle),)

    @entry
    def cuGraphAddKernelNode(self, graph, dependencies, count, parameters):
        nodes = self.graphs[int(graph)]
        assert [int(each) for each in dependencies or ()][:count] == list(nodes)[-1:]
        node = self._node(parameters.func, parameters, int(parameters.kernelParams))
        nodes[handle := next(self.handles)] = node
        return (driver.CUgraphNode(handle),)

    @entry
    def cuGraphGetNodes(self, graph, count):
        nodes = [driver.CUgraphNode(node) for node in reversed(self.graphs[int(graph)])]
        return nodes[:count], len(nodes)

    @entry
    def cuGraphGetEdges(self, graph, count):
        nodes = [driver.CUgraphNode(node) for node in reversed(self.graphs[int(graph)])]
        return nodes[1:][:count], nodes[:-1][:count], [None] * count, len(nodes) - 1

    @entry
    def cuGraphInstantiate(self, graph, flags):
        self.graphs[handle := next(self.handles)] = dict(self.graphs[int(graph)])
        return (driver.CUgraphExec(handle),)

    @entry
    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        nodes = self.graphs[int(executable)]
        assert nodes[int(node)].function == int(parameters.func)
        nodes[int(node)] = self._node(parameters.func, parameters, int(parameters.kernelParams))

    @entry
    def cuGraphLaunch(self, executable, stream):
        nodes = self.graphs[int(executable)].values()
        self.queue.extend(functools.partial(self._execute, node) for node in nodes)

    @entry
    def cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]

    cuGraphExecDestroy = cuGraphDestroy

    @entry
    def cuEventCreate(self, flags):
        self.events[handle := next(self.handles)] = None
        return (driver.CUevent(handle),)

    @entry
    def cuEventDestroy(self, event):
        del self.events[int(event)]

    @entry
    def cuEventRecord(self, event, stream):
        self.events[int(event)] = len(self.queue)

    @entry
    def cuCtxRecordEvent(self, context, event):
        self.events[int(event)] = len(self.queue)

    @entry
    def cuEventSynchronize(self, event):
        self.finish(self.events[int(event)])

    @entry
    def cuEventElapsedTime(self, start, stop):
        """A millisecond for each piece of work between them."""
        return (float(self.events[int(stop)] - self.events[int(start)]),)

    def cuEventQuery(self, event):
        is_done = self.events[int(event)] <= self.done
        return (OK if is_done else driver.CUresult.CUDA_ERROR_NOT_READY,)
