"""A stand-in for libamdhip64.so, which the real Python bindings load and call.

The library only forwards each call to `StandInHip`. Like the HIP runtime, that knows a kernel's
arguments from its code object's metadata alone. Work runs in the simulator when the host waits.
"""

import ctypes
import inspect
import itertools
import struct
import subprocess
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from fusewright.runtime import host
from fusewright.simulator import simulate
from fusewright.target.amd import elf
from tests.runtime.queued_device import QueuedDevice
from tests.support.amd_code import metadata

OUT_OF_MEMORY, NO_DEVICE, NO_BINARY_FOR_GPU, NOT_READY, UNKNOWN = 2, 100, 209, 600, 999
_MOST_ARGUMENTS = 11
HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
# blockDim, extra, func, gridDim, kernelParams and sharedMemBytes
_NODE = struct.Struct("3IQQ3IQI")
# Where hipDeviceProp_t has them.
_NAME, _PROCESSORS, _L2_BYTES, _ARCHITECTURE = 0, 388, 616, 1160


def build(compiler, path):
    """Until it has a handler, the library finds no device."""
    words = [f"a{n}" for n in range(_MOST_ARGUMENTS)]
    parameters = ", ".join(f"long {word}" for word in words)
    functions = [
        f"int {name}({parameters}) {{ long all[] = {{{', '.join(words)}}};"
        f' return handler ? handler("{name}", all) : {NO_DEVICE}; }}'
        for name in dir(StandInHip)
        if name.startswith("hip")
    ]
    source = "\n".join(["int (*handler)(const char *, long *);", *functions])
    # Bindings that have looked for the library before ask for it again by its bare name.
    command = [compiler, "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


def _give(where, value, kind=ctypes.c_uint64):
    kind.from_address(where).value = value


def _low(*words):
    """The upper half of a 32-bit argument's register is undefined."""
    return [word % 2**32 for word in words]


class StandInHip(QueuedDevice):
    def __init__(self, architecture="gfx942:sramecc+:xnack-", processors=304, capacity=1 << 30):
        super().__init__()
        self.architecture, self.processors, self.capacity = architecture, processors, capacity
        self.modules, self.kernels, self.graphs, self.events = {}, {}, {}, {}
        self.calls, self.failures, self.handles = Counter(), [], itertools.count(4096)
        self.device, self.launches, self.stream_waits = 0, [], []

    def handle(self, name, words):
        """An exception cannot cross C, so it is kept for the test to raise."""
        method = getattr(self, name.decode())
        self.calls[name.decode()] += 1
        try:
            return method(*words[: len(inspect.signature(method).parameters)]) or 0
        except Exception as failure:
            self.failures.append(failure)
            return UNKNOWN

    def _new(self, where, table, value):
        table[handle := next(self.handles)] = value
        _give(where, handle)

    def _allocate(self, table, where, size):
        block = host.allocate(size)
        block.array.fill(0xAB)
        table[block.address] = block
        _give(where, block.address)

    def _launch(self, function, grid, block, dynamic_lds, pointers):
        """Reads the arguments now, and gives the work."""
        note, kernel = self.modules[function], self.kernels[function]
        assert list(block) == note[".reqd_workgroup_size"] and list(grid[1:]) == [1, 1]
        assert (dynamic_lds, note[".private_segment_fixed_size"]) == (0, 0)
        assert note[".group_segment_fixed_size"] <= kernel.shared_bytes
        wanted = [("global_buffer", 8)] * len(kernel.parameters)
        wanted += [("by_value", scalar.dtype.bytes) for scalar in kernel.scalars]
        formals = note.get(".args", [])
        assert [(each[".value_kind"], each[".size"]) for each in formals] == wanted
        arguments = bytearray(note[".kernarg_segment_size"])
        sources = (ctypes.c_void_p * len(formals)).from_address(pointers)
        for formal, source in zip(formals, sources, strict=True):
            at, size = formal[".offset"], formal[".size"]
            assert at % size == 0 and at + size <= len(arguments)
            arguments[at : at + size] = ctypes.string_at(source, size)
        types = [np.uint64] * len(kernel.parameters) + [s.dtype.numpy for s in kernel.scalars]
        values = [
            np.frombuffer(arguments, dtype, 1, formal[".offset"]).item()
            for formal, dtype in zip(formals, types, strict=True)
        ]
        return partial(self._execute, replace(kernel, blocks=grid[0]), values)

    def _execute(self, kernel, values):
        if kernel.name != "flush_cache":  # it reads gigabytes, and changes nothing
            arrays = [
                self.array_at(address, p)
                for p, address in zip(kernel.parameters, values, strict=False)
            ]
            simulate(kernel, arrays, scalars=values[len(arrays) :])

    def _node(self, parameters):
        fields = _NODE.unpack(ctypes.string_at(parameters, _NODE.size))
        assert not fields[3]
        return self._launch(fields[4], fields[5:8], fields[:3], fields[9], fields[8])

    def _queue_copy(self, to, source, size, stream):
        assert stream == 0
        self.queue.append(lambda: np.copyto(self.bytes_at(to, size), self.bytes_at(source, size)))

    hipMemcpyHtoDAsync = hipMemcpyDtoHAsync = hipMemcpyDtoDAsync = _queue_copy

    def hipRuntimeGetVersion(self, where):
        _give(where, 70253211, ctypes.c_int)

    def hipInit(self, flags):
        assert _low(flags) == [0]

    def hipGetDeviceCount(self, where):
        _give(where, 2, ctypes.c_int)

    def hipGetDevice(self, where):
        _give(where, self.device, ctypes.c_int)

    def hipSetDevice(self, device):
        (self.device,) = _low(device)

    def hipGetDevicePropertiesR0600(self, where, device):
        for offset, text in ((_NAME, "Stand-in"), (_ARCHITECTURE, self.architecture)):
            ctypes.memmove(where + offset, text.encode() + b"\0", len(text) + 1)
        _give(where + _PROCESSORS, self.processors, ctypes.c_int)
        _give(where + _L2_BYTES, 1 << 20, ctypes.c_int)

    def hipMalloc(self, where, size):
        if self.allocated + size > self.capacity:
            return OUT_OF_MEMORY
        return self._allocate(self.memory, where, size)

    def hipMemGetInfo(self, free, total):
        _give(free, self.capacity - self.allocated, ctypes.c_size_t)
        _give(total, self.capacity, ctypes.c_size_t)

    def hipFree(self, address):
        del self.memory[address]

    def hipHostMalloc(self, where, size, flags):
        assert _low(flags) == [0x40000002]  # coherent and mapped
        self._allocate(self.pinned, where, size)

    def hipHostGetDevicePointer(self, where, address, flags):
        assert address in self.pinned
        _give(where, address)

    def hipHostFree(self, address):
        del self.pinned[address]

    def hipMemsetD8Async(self, address, byte, size, stream):
        self.queue.append(lambda: self.bytes_at(address, size).fill(byte % 256))

    def hipMemcpyHtoD(self, to, source, size):
        self.finish()
        ctypes.memmove(self.bytes_at(to, size).ctypes.data, source, size)

    def hipMemcpyDtoH(self, to, source, size):
        self.finish()
        ctypes.memmove(to, self.bytes_at(source, size).ctypes.data, size)

    def hipModuleLoadData(self, where, image):
        header = elf.read_header(ctypes.string_at(image, elf.HEADER.size))
        size = header.sections_at + header.section_count * header.section_size
        binary = ctypes.string_at(image, size)
        (kernel,), target = (metadata(binary)[f"amdhsa.{key}"] for key in ("kernels", "target"))
        if header.type != elf.SHARED_OBJECT or not target.endswith(self.architecture.split(":")[0]):
            return NO_BINARY_FOR_GPU
        exported = elf.read_symbols(elf.read_sections(binary), elf.SectionKind.DYNAMIC_SYMBOLS)
        assert kernel[".symbol"] in [symbol.name for symbol in exported]
        return self._new(where, self.modules, kernel)

    def hipModuleGetFunction(self, where, module, name):
        assert ctypes.string_at(name).decode() == self.modules[module][".name"]
        _give(where, module)

    def hipModuleUnload(self, module):
        del self.modules[module]

    def hipModuleLaunchKernel(self, function, gx, gy, gz, bx, by, bz, lds, stream, pointers, extra):
        assert not extra
        self.launches.append((self.device, stream))
        grid, block = _low(gx, gy, gz), _low(bx, by, bz)
        self.queue.append(self._launch(function, grid, block, *_low(lds), pointers))

    def hipGraphCreate(self, where, flags):
        self._new(where, self.graphs, {})

    def hipGraphAddKernelNode(self, where, graph, dependencies, count, parameters):
        nodes = self.graphs[graph]
        assert list((ctypes.c_uint64 * count).from_address(dependencies)) == list(nodes)[-1:]
        self._new(where, nodes, self._node(parameters))

    def hipGraphInstantiateWithFlags(self, where, graph, flags):
        self._new(where, self.graphs, dict(self.graphs[graph]))

    def hipGraphLaunch(self, executable, stream):
        assert stream == 0
        self.launches.append((self.device, stream))
        self.queue.extend(self.graphs[executable].values())

    def hipGraphDestroy(self, graph):
        del self.graphs[graph]

    hipGraphExecDestroy = hipGraphDestroy

    def hipDeviceSynchronize(self):
        self.finish()

    def hipStreamSynchronize(self, stream):
        self.finish()

    def hipStreamIsCapturing(self, stream, where):
        _give(where, 0, ctypes.c_int)

    def hipStreamWaitEvent(self, stream, event, flags):
        assert self.events[event] is not None
        self.stream_waits.append(stream)

    def hipEventCreateWithFlags(self, where, flags):
        self._new(where, self.events, None)

    def hipEventDestroy(self, event):
        del self.events[event]

    def hipEventRecord(self, event, stream):
        self.events[event] = len(self.queue)

    def hipEventQuery(self, event):
        return NOT_READY * (self.events[event] > self.done)

    def hipEventSynchronize(self, event):
        self.finish(self.events[event])

    def hipEventElapsedTime(self, where, start, stop):
        """A millisecond for each piece of work between them."""
        _give(where, self.events[stop] - self.events[start], ctypes.c_float)
