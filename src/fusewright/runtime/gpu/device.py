"""A GPU as a device. A run replays one graph of launches, on the caller's current stream."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.system import forking
from fusewright.errors import DeviceError, InputError
from fusewright.fusion.buffer import Role
from fusewright.plan.launches import Launch
from fusewright.runtime import dlpack, host
from fusewright.runtime.constants import Constants
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LoadedPlan, live_shape
from fusewright.runtime.faults import Faults
from fusewright.runtime.gpu import memory, timing
from fusewright.runtime.gpu.arrays import (
    DeviceArray,
    Origin,
    OutputPool,
    address_of,
    array_in,
    current_stream_of,
    front_of,
    give_back,
    use_on,
)
from fusewright.runtime.gpu.driver import BoundFunction, Function, Gpu, uses_bulk_copies
from fusewright.runtime.gpu.fetching import Fetcher
from fusewright.runtime.gpu.graphs import Graphs, LaunchGraph
from fusewright.runtime.gpu.turns import RunOrder
from fusewright.runtime.libraries import CurrentStream, stream_of
from fusewright.runtime.room import check_room
from fusewright.runtime.workspace import Workspace, address_table

_ALIGNMENT = 16  # of a kernel's parameters


class GpuDevice(Device):
    lookahead = 2

    def __init__(self, gpu: Gpu) -> None:
        self.name, self._gpu = f"the {gpu.name}", gpu
        self._constants = Constants(partial(memory.DeviceBlock, gpu), partial(memory.upload, gpu))
        self._fetcher = Fetcher(gpu)
        self._current_streams: dict[type, CurrentStream | None] = {}

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        self._gpu.check_runs(compiled.chip, compiled.code, "program")
        check_room(compiled, self.name, self.free_bytes())
        with self._gpu:
            return GpuPlan(self._gpu, compiled, self._constants)

    def zeros(self, dtype: DType, shape: tuple[int, ...]) -> AnyArray:
        with self._gpu:
            block = memory.zeroed(self._gpu, math.prod(shape) * dtype.bytes)
        return array_in(self._gpu, block, dtype.numpy, shape)

    def copy_of(self, array: Array) -> DeviceArray:
        with self._gpu:
            return array_in(self._gpu, memory.upload(self._gpu, array), array.dtype, array.shape)

    def resident(self, tensor: AnyArray) -> DeviceArray:
        if isinstance(tensor, DeviceArray):
            return tensor
        return self.copy_of(host.dense(np.asarray(tensor)))

    def front(self, tensor: AnyArray, rows: int) -> AnyArray:
        if isinstance(tensor, DeviceArray):
            return front_of(tensor, rows)
        return super().front(tensor, rows)

    def stack(self, tensors: Sequence[AnyArray]) -> AnyArray:
        gpu, first = self._gpu, tensors[0]
        rows, size = (
            list(map(self.resident, tensors)),
            math.prod(first.shape) * first.dtype.itemsize,
        )
        with gpu:
            block = memory.DeviceBlock(gpu, size * len(rows))
            borrowed = use_on(gpu, rows, gpu.stream_number)
            for place, row in enumerate(rows if size else ()):
                to = block.address + place * size
                gpu.call(gpu.calls.queue_copy, to, address_of(row), size, gpu.stream)
            if borrowed:
                give_back(gpu, borrowed, gpu.stream_number)
        shape = len(rows), *first.shape
        return array_in(gpu, block, first.dtype, shape, current_stream_of(rows))

    def fetch(self, tensor: AnyArray) -> Callable[[], Array]:
        return self._fetcher(tensor) if isinstance(tensor, DeviceArray) else super().fetch(tensor)

    def free_bytes(self) -> int:
        with self._gpu:
            return int(self._gpu.call(self._gpu.calls.free_and_total_bytes)[0])

    def accept(self, value: object) -> AnyArray:
        if isinstance(value, DeviceArray):
            return value
        if not isinstance(value, np.ndarray | np.generic):
            kind, ordinal = dlpack.place_of(value)
            if kind in self._gpu.kinds and ordinal == self._gpu.place.ordinal:
                return self._borrow(value)
        return super().accept(value)

    def _borrow(self, value: object) -> DeviceArray:
        """It is ready on its library's current stream, or is made ready on the default one."""
        gpu, kind = self._gpu, type(value)
        if kind not in self._current_streams:
            gpu.check_shared()
            self._current_streams[kind] = stream_of(kind, gpu.place.ordinal)
        current = self._current_streams[kind]
        view = dlpack.borrow(value, dlpack.UNORDERED if current else gpu.stream_number)
        if not view.is_contiguous:
            raise InputError("an array on the GPU must be contiguous; pass a copy that is")
        return DeviceArray(gpu, view, Origin(_stream(gpu, current), current))


def _stream(gpu: Gpu, current: CurrentStream | None) -> int:
    return (current() if current else 0) or gpu.stream_number


def _on_device(feeds: Feeds) -> list[DeviceArray]:
    return [each for each in feeds.values() if isinstance(each, DeviceArray)]


class GpuPlan(LoadedPlan):
    def __init__(self, gpu: Gpu, compiled: CompiledPlan, constants: Constants) -> None:
        plan = self._plan = compiled.plan
        self._gpu, self._lock = gpu, forking.lock()
        # Two kernels share a multiprocessor only if they divide its L1 in the same way.
        self._prefer_shared = uses_bulk_copies({launch.kernel for launch in plan.launches})
        self._functions = {
            kernel: Function(gpu, kernel, code.binary, prefer_shared=self._prefer_shared)
            for kernel, code in compiled.code.items()
        }
        self._faults = Faults(compiled, partial(memory.PinnedBlock, gpu))
        placed = constants.place(compiled, self._launch_once)
        self._workspace = Workspace(compiled, placed, self._faults, partial(memory.zeroed, gpu))
        tables = zip(plan.launches, self._workspace.arguments, strict=True)
        self._calls = [
            BoundFunction(gpu, self._functions[each.kernel], table) for each, table in tables
        ]
        self._staging = {b: memory.StagingBuffer(gpu, b) for b in (*plan.inputs, *plan.outputs)}
        self._pools = {buffer: OutputPool(gpu, buffer) for buffer in plan.outputs}
        # After this event, pinned inputs may be rewritten.
        self._sent, self._sending = gpu.call(gpu.calls.create_event, gpu.untimed_flags), False
        gpu.release_with(self, gpu.calls.destroy_event, self._sent)
        self._turns = RunOrder(gpu)
        buffers = *plan.outputs, *self._workspace.inputs
        self._graphs = Graphs(gpu, self._calls, self._workspace, buffers, 1)
        gpu.wait()

    @property
    def graph(self) -> LaunchGraph:
        """The latest run's."""
        return self._graphs.kept[0][1]

    def run(self, feeds: Feeds) -> dict[str, AnyArray]:
        with self._lock, self._gpu:
            if self._faults.any_set:
                self._turns.wait()
                self._faults.check("in an earlier run, ")
            on_device = _on_device(feeds)
            return self._queue(feeds, on_device) if on_device else self._run_from_host(feeds)

    def wait(self) -> None:
        with self._lock, self._gpu:
            self._turns.wait()
            self._faults.check()

    def time_run(self, feeds: Feeds, repeats: int = 30) -> float:
        with self._lock, self._gpu:
            use_on(self._gpu, _on_device(feeds), self._gpu.stream_number)
            replay = partial(self._graphs.replay, self._run_staged(feeds), self._gpu.stream)
            seconds = timing.time_whole(self._gpu, replay, repeats)
            self._faults.check()
        return seconds

    def time_launches(self, feeds: Feeds, repeats: int = 30) -> list[float]:
        with self._lock, self._gpu:
            use_on(self._gpu, _on_device(feeds), self._gpu.stream_number)
            self._graphs.bind(self._run_staged(feeds))
            seconds = timing.time_each_cold(
                self._gpu, self._calls, repeats, prefer_shared=self._prefer_shared
            )
            self._faults.check()
        return seconds

    def _queue(self, feeds: Feeds, on_device: list[DeviceArray]) -> dict[str, AnyArray]:
        gpu, current = self._gpu, current_stream_of(on_device)
        stream, queue = _stream(gpu, current), gpu.stream
        if stream != gpu.stream_number:
            queue = gpu.stream_numbered(stream)
            if gpu.call(gpu.calls.is_capturing, queue):
                raise DeviceError(
                    "a run cannot be captured in a graph, since its outputs' memory is used again; "
                    'capture the model under torch.compile(backend="fusewright")'
                )
        self._turns.precede(stream)
        borrowed = use_on(gpu, on_device, stream)
        origin = Origin(self._turns, current, self._faults)
        outputs: dict[str, AnyArray] = {}
        addresses = []
        try:
            for buffer, pool in self._pools.items():
                array = outputs[buffer.name] = pool.take(live_shape(buffer, feeds), origin, stream)
                addresses.append(address_of(array))
            self._graphs.replay(addresses + self._place_inputs(feeds, queue), queue)
        finally:
            self._turns.ran_on(stream)
            if borrowed:
                give_back(gpu, borrowed, stream)
        return outputs

    def _run_from_host(self, feeds: Feeds) -> dict[str, AnyArray]:
        self._run_staged(feeds)
        pinned = {b.name: self._staging[b].fetch(live_shape(b, feeds)) for b in self._plan.outputs}
        self._gpu.wait()
        self._faults.check()
        return {name: array.copy() for name, array in pinned.items()}

    def _run_staged(self, feeds: Feeds) -> list[int]:
        """On the default stream, which the host must then wait for. Gives the addresses."""
        gpu = self._gpu
        self._turns.precede(gpu.stream_number)
        self._turns.ran_on(gpu.stream_number)
        addresses = [self._staging[buffer].block.address for buffer in self._plan.outputs]
        addresses += self._place_inputs(feeds, gpu.stream, is_awaited=True)
        self._graphs.replay(addresses, gpu.stream)
        return addresses

    def _place_inputs(self, feeds: Feeds, queue: Any, *, is_awaited: bool = False) -> list[int]:
        """Their addresses. Those that kernels cannot read where they lie are copied."""
        gpu, addresses, from_host = self._gpu, [], False
        for buffer in self._workspace.inputs:
            value = feeds[buffer.name]
            if isinstance(value, DeviceArray) and not (at := address_of(value)) % _ALIGNMENT:
                addresses.append(at)
                continue
            if buffer.role is Role.STATE:
                raise InputError(f"the state {buffer.name!r} must be an aligned array on the GPU")
            staging = self._staging[buffer]
            if isinstance(value, DeviceArray):
                staging.align(address_of(value), value.shape, queue)
            else:
                if self._sending:
                    gpu.call(gpu.calls.await_event, self._sent)
                    self._sending = False
                staging.send(np.asarray(value), queue)
                from_host = True
            addresses.append(staging.block.address)
        if from_host and not is_awaited:
            gpu.call(gpu.calls.record_event, self._sent, queue)
            self._sending = True
        return addresses

    def _launch_once(self, launch: Launch, addresses: list[int]) -> None:
        call = BoundFunction(self._gpu, self._functions[launch.kernel], address_table(addresses))
        call.launch(self._gpu.stream)
