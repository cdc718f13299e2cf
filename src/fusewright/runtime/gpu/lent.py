"""A GPU, for plans that run on another library's memory and streams.

A graph bakes in its addresses, and a caching allocator hands out the same few again and again. So
a plan keeps a graph for each of the latest sets of addresses, and patches one only for a new set.
"""

from __future__ import annotations

from typing import Any

from fusewright.dtypes import Array
from fusewright.errors import DeviceError
from fusewright.runtime.constants import Constants
from fusewright.runtime.device import CompiledPlan, LoadedPlan
from fusewright.runtime.gpu import memory
from fusewright.runtime.gpu.device import GpuDevice, GpuPlan
from fusewright.runtime.gpu.driver import Gpu
from fusewright.runtime.gpu.launch import LaunchGraph
from fusewright.runtime.lent import extents_buffer, lent_buffers

MOST_GRAPHS = 4


class LentGpuDevice(GpuDevice):
    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        self._gpu.check_runs(compiled.chip, compiled.code, "program")
        with self._gpu:
            return LentGpuPlan(self._gpu, compiled, self._constants)


class _Graph(LaunchGraph):
    def replay_on(self, stream: Any) -> None:
        self._gpu.call(self._gpu.calls.launch_graph, self._executable, stream)


def _moved(before: list[int], now: list[int]) -> list[int]:
    return [n for n, address in enumerate(now) if address != before[n]]


class LentGpuPlan(GpuPlan):
    def __init__(self, gpu: Gpu, compiled: CompiledPlan, constants: Constants) -> None:
        super().__init__(gpu, compiled, constants)
        self._lent = lent_buffers(compiled.plan)
        self._users: dict[object, set[int]] = {buffer: set() for buffer in self._lent}
        for place, launch in enumerate(compiled.plan.launches):
            for buffer in self._users.keys() & launch.arguments:
                self._users[buffer].add(place)
        self._bound = [0] * len(self._lent)
        self._graphs: list[tuple[list[int], _Graph]] = []  # the latest first
        self._extents: Array | None = None
        self._extents_memory: tuple[memory.DeviceBlock, memory.PinnedBlock] | None = None
        self._stream: tuple[int, Any] | None = None  # of the latest run: its handle, and itself
        self._done, self._extents_sent = (
            gpu.call(gpu.calls.create_event, gpu.untimed_flags) for _ in range(2)
        )
        gpu.call(gpu.calls.record_event, self._done, gpu.stream)
        for event in (self._done, self._extents_sent):
            gpu.release_with(self, gpu.calls.destroy_event, event)
        # Releases happen last to first, so all that this plan owns outlasts its runs.
        gpu.release_with(self, gpu.calls.await_event, self._done)

    def run_at(self, addresses: list[int], extents: Array | None, stream: int) -> None:
        gpu, calls = self._gpu, self._gpu.calls
        with self._lock, gpu:
            if stream and gpu.call(calls.is_capturing, gpu.stream_numbered(stream)):
                self._record(addresses, extents, gpu.stream_numbered(stream))
                return
            if self._faults.any_set:
                gpu.call(calls.await_event, self._done)
                self._faults.check("in an earlier call, ")
            if self._stream is None or self._stream[0] != stream:
                self._stream = stream, gpu.stream_numbered(stream or gpu.stream_number)
                gpu.call(calls.follow_event, self._stream[1], self._done, 0)  # runs share the arena
            queue = self._stream[1]
            if extents is not None and extents is not self._extents:
                self._send(extents, queue)
            if self._calls:
                self._graph_for(addresses).replay_on(queue)
            gpu.call(calls.record_event, self._done, queue)

    def _graph_for(self, addresses: list[int]) -> _Graph:
        graphs = self._graphs
        for place, (baked, graph) in enumerate(graphs):
            if baked == addresses:
                graphs.insert(0, graphs.pop(place))
                return graph
        self._bind_lent(addresses)
        if len(graphs) < MOST_GRAPHS:
            graph = _Graph(self._gpu, self._calls)
        else:
            baked, graph = graphs.pop()
            graph.patch({p for n in _moved(baked, addresses) for p in self._users[self._lent[n]]})
        graphs.insert(0, (addresses, graph))
        return graph

    def _bind_lent(self, addresses: list[int]) -> None:
        for n in _moved(self._bound, addresses):
            self._workspace.bind(self._lent[n], addresses[n])
        self._bound = addresses

    def _send(self, extents: Array, queue: Any) -> None:
        gpu, size = self._gpu, extents.nbytes
        if self._extents_memory is None:
            self._extents_memory = memory.DeviceBlock(gpu, size), memory.PinnedBlock(gpu, size)
            self._workspace.bind(extents_buffer(self._plan), self._extents_memory[0].address)
        else:
            gpu.call(gpu.calls.await_event, self._extents_sent)
        block, pinned = self._extents_memory
        pinned.array.view(extents.dtype)[:] = extents
        gpu.call(gpu.calls.queue_upload, block.address, pinned.host_address, size, queue)
        gpu.call(gpu.calls.record_event, self._extents_sent, queue)
        self._extents = extents

    def _record(self, addresses: list[int], extents: Array | None, queue: Any) -> None:
        """Adds the launches to a graph that the caller is capturing."""
        if extents is not None:
            raise DeviceError(
                "a program whose sizes vary cannot be captured in a graph; "
                "compile it with dynamic=False"
            )
        self._bind_lent(addresses)
        for place, call in enumerate(self._calls):
            call.launch(queue, early=place > 0 and call.function.overlaps)
