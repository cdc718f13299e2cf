"""The GPU's memory, pinned host memory, and the copies between them. All need the context."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import DeviceError
from fusewright.fusion.buffer import Buffer
from fusewright.graph.nodes import Shape
from fusewright.runtime import host
from fusewright.runtime.gpu.driver import Gpu
from fusewright.runtime.workspace import with_spare


class DeviceBlock:
    def __init__(self, gpu: Gpu, size: int) -> None:
        status, pointer = gpu.calls.allocate(max(size, 1))
        if status:
            raise DeviceError(
                f"the {gpu.name} cannot allocate {size:,} more bytes: {status.name}; "
                "use smaller shapes or a narrower `precision`, or free some of its memory"
            )
        self.address = int(pointer)
        gpu.release_with(self, gpu.calls.free, self.address)


class PinnedBlock(host.HostBlock):
    """Host memory that the driver copies asynchronously, and that kernels can reach."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        calls = gpu.calls
        pointer = gpu.call(calls.allocate_pinned, max(size, 1), gpu.pinned_flags)
        self.host_address = int(pointer)
        memory = (ctypes.c_uint8 * size).from_address(self.host_address)
        gpu.release_with(memory, calls.free_pinned, self.host_address)  # every view holds it
        self.array: Array = np.frombuffer(memoryview(memory), np.uint8)
        self.address = int(gpu.call(calls.map_pinned, self.host_address, 0))


def zeroed(gpu: Gpu, size: int) -> DeviceBlock:
    block = DeviceBlock(gpu, size)
    if size:
        gpu.call(gpu.calls.queue_fill, block.address, 0, size, gpu.stream)
    return block


def upload(gpu: Gpu, array: Array) -> DeviceBlock:
    block, dense = DeviceBlock(gpu, array.nbytes), host.dense(array)
    if array.nbytes:
        gpu.call(gpu.calls.upload, block.address, dense.ctypes.data, array.nbytes)
    return block


def download(gpu: Gpu, address: int, array: Array) -> None:
    """Fills a dense array, once the default stream's work is done."""
    gpu.wait()
    if array.nbytes:
        gpu.call(gpu.calls.download, array.ctypes.data, address, array.nbytes)


class StagingBuffer:
    """A place on the GPU for an input or output that the caller has elsewhere.

    Each side is allocated when it is first needed, and again when a run needs more.
    """

    def __init__(self, gpu: Gpu, buffer: Buffer) -> None:
        self._gpu, self._buffer, self._room = gpu, buffer, -1
        self._pinned: PinnedBlock | None = None
        self._array = np.empty(0)  # the pinned side, in the latest shape

    def address(self, shape: Shape) -> int:
        if (size := math.prod(shape) * self._buffer.dtype.bytes) > self._room:
            room = with_spare(size, self._room)
            self._block, self._room, self._pinned = DeviceBlock(self._gpu, room), room, None
        return self._block.address

    def send(self, array: Array, stream: Any) -> None:
        """Queues a copy from the host. The one before it must be done."""
        address = self.address(array.shape)  # first, so that nothing is pinned that cannot be sent
        pinned = self._pin(array.shape)
        np.copyto(self._array, array)
        self._copy(self._gpu.calls.queue_upload, address, pinned, array.shape, stream)

    def align(self, address: int, shape: Shape, stream: Any) -> None:
        """Queues a copy from elsewhere on the GPU."""
        self._copy(self._gpu.calls.queue_copy, self.address(shape), address, shape, stream)

    def fetch(self, shape: Shape) -> Array:
        """Queues a copy to the pinned array that it gives."""
        address, gpu = self.address(shape), self._gpu
        self._copy(gpu.calls.queue_download, self._pin(shape), address, shape, gpu.stream)
        return self._array

    def _pin(self, shape: Shape) -> int:
        if self._pinned is None or shape != self._array.shape:
            self._pinned = self._pinned or PinnedBlock(self._gpu, self._room)
            dtype = self._buffer.dtype
            whole = self._pinned.array[: math.prod(shape) * dtype.bytes]
            self._array = whole.view(dtype.numpy).reshape(shape)
        return self._pinned.host_address

    def _copy(
        self, function: Callable[..., Any], to: int, source: int, shape: Shape, stream: Any
    ) -> None:
        if size := math.prod(shape) * self._buffer.dtype.bytes:
            self._gpu.call(function, to, source, size, stream)
