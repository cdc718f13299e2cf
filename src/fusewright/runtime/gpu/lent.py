"""A GPU, for plans that run on another library's memory and streams."""

from __future__ import annotations

from typing import Any

from fusewright.core.dtypes import Array
from fusewright.errors import DeviceError
from fusewright.runtime.constants import Constants
from fusewright.runtime.device import CompiledPlan, LoadedPlan
from fusewright.runtime.gpu import memory
from fusewright.runtime.gpu.device import GpuDevice, GpuPlan
from fusewright.runtime.gpu.driver import Gpu
from fusewright.runtime.gpu.graphs import Graphs
from fusewright.runtime.lent import extents_buffer, lent_buffers

MOST_GRAPHS = 4


class LentGpuDevice(GpuDevice):
    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        self._gpu.check_runs(compiled.chip, compiled.code, "program")
        with self._gpu:
            return LentGpuPlan(self._gpu, compiled, self._constants)


class LentGpuPlan(GpuPlan):
    def __init__(self, gpu: Gpu, compiled: CompiledPlan, constants: Constants) -> None:
        super().__init__(gpu, compiled, constants)
        lent = lent_buffers(compiled.plan)
        self._graphs = Graphs(gpu, self._calls, self._workspace, lent, MOST_GRAPHS)
        self._extents: Array | None = None
        self._extents_memory: tuple[memory.DeviceBlock, memory.PinnedBlock] | None = None

    def run_at(self, addresses: list[int], extents: Array | None, stream: int) -> None:
        gpu, queue = self._gpu, self._gpu.stream
        stream = stream or gpu.stream_number
        with self._lock, gpu:
            if stream != gpu.stream_number:
                queue = gpu.stream_numbered(stream)
                if gpu.call(gpu.calls.is_capturing, queue):
                    self._record(addresses, extents, queue)
                    return
            if self._faults.any_set:
                self._turns.wait()
                self._faults.check("in an earlier call, ")
            self._turns.precede(stream)
            try:
                if extents is not None and extents is not self._extents:
                    self._send(extents, queue)
                self._graphs.replay(addresses, queue)
            finally:
                self._turns.ran_on(stream)

    def _send(self, extents: Array, queue: Any) -> None:
        gpu, size = self._gpu, extents.nbytes
        if self._extents_memory is None:
            self._extents_memory = memory.DeviceBlock(gpu, size), memory.PinnedBlock(gpu, size)
            self._workspace.bind(extents_buffer(self._plan), self._extents_memory[0].address)
        else:
            gpu.call(gpu.calls.await_event, self._sent)
        block, pinned = self._extents_memory
        pinned.array.view(extents.dtype)[:] = extents
        gpu.call(gpu.calls.queue_upload, block.address, pinned.host_address, size, queue)
        gpu.call(gpu.calls.record_event, self._sent, queue)
        self._extents = extents

    def _record(self, addresses: list[int], extents: Array | None, queue: Any) -> None:
        """Adds the launches to a graph that the caller is capturing."""
        if extents is not None:
            raise DeviceError(
                "a program whose sizes vary cannot be captured in a graph; "
                "compile it with dynamic=False"
            )
        self._graphs.bind(addresses)
        for place, call in enumerate(self._calls):
            call.launch(queue, early=place > 0 and call.function.overlaps)
