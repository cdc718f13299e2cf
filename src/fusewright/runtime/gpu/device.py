"""A GPU as a device. A run replays one graph of launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fusewright import forking
from fusewright.dtypes import Array, DType
from fusewright.errors import InputError
from fusewright.fusion.buffer import Role
from fusewright.runtime import dlpack, host
from fusewright.runtime.constants import Constants
from fusewright.runtime.device import CompiledPlan, Device, Feeds, LoadedPlan, Tensor, live_shape
from fusewright.runtime.faults import Faults
from fusewright.runtime.gpu import memory, timing
from fusewright.runtime.gpu.arrays import (
    DeviceArray,
    OutputPool,
    address_of,
    array_in,
    front_of,
    is_borrowed,
)
from fusewright.runtime.gpu.driver import Gpu
from fusewright.runtime.gpu.fetching import Fetcher
from fusewright.runtime.gpu.launch import Call, Function, LaunchGraph, uses_bulk_copies
from fusewright.runtime.room import check_room
from fusewright.runtime.workspace import Workspace, address_table
from fusewright.schedule.plan import Launch

_PARAMETER_ALIGNMENT = 16


class GpuDevice(Device):
    lookahead = 2

    def __init__(self, gpu: Gpu) -> None:
        self.name, self._gpu = f"the {gpu.name}", gpu
        self._constants = Constants(partial(memory.DeviceBlock, gpu), partial(memory.upload, gpu))
        self._fetcher = Fetcher(gpu)

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        self._gpu.check_runs(compiled.chip, compiled.code, "program")
        check_room(compiled, self.name, self.free_bytes())
        with self._gpu:
            return GpuPlan(self._gpu, compiled, self._constants)

    def zeros(self, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        with self._gpu:
            block = memory.zeroed(self._gpu, math.prod(shape) * dtype.bytes)
        return array_in(self._gpu, block, dtype.numpy, shape)

    def copy_of(self, array: Array) -> Tensor:
        with self._gpu:
            return array_in(self._gpu, memory.upload(self._gpu, array), array.dtype, array.shape)

    def resident(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DeviceArray):
            return tensor
        return self.copy_of(host.dense(np.asarray(tensor)))

    def front(self, tensor: Tensor, rows: int) -> Tensor:
        if isinstance(tensor, DeviceArray):
            return front_of(tensor, rows)
        return super().front(tensor, rows)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        gpu, first = self._gpu, tensors[0]
        rows, size = (
            list(map(self.resident, tensors)),
            math.prod(first.shape) * first.dtype.itemsize,
        )
        with gpu:
            block = memory.DeviceBlock(gpu, size * len(rows))
            for place, row in enumerate(rows if size else ()):
                assert isinstance(row, DeviceArray)
                to = block.address + place * size
                gpu.call(gpu.calls.queue_copy, to, address_of(row), size, gpu.stream)
        return array_in(gpu, block, first.dtype, (len(rows), *first.shape))

    def fetch(self, tensor: Tensor) -> Callable[[], Array]:
        return self._fetcher(tensor) if isinstance(tensor, DeviceArray) else super().fetch(tensor)

    def free_bytes(self) -> int:
        with self._gpu:
            return int(self._gpu.call(self._gpu.calls.free_and_total_bytes)[0])

    def accept(self, value: object) -> Tensor:
        if isinstance(value, DeviceArray):
            return value
        if not isinstance(value, np.ndarray | np.generic):
            kind, ordinal = dlpack.place_of(value)
            if kind in self._gpu.kinds and ordinal == self._gpu.place.ordinal:
                view = dlpack.borrow(value, self._gpu.stream_number)
                if not view.is_contiguous:
                    raise InputError("an array on the GPU must be contiguous; pass a copy that is")
                return DeviceArray(self._gpu, view)
        return super().accept(value)


def _lies_ready(value: Tensor) -> bool:
    return isinstance(value, DeviceArray) and not address_of(value) % _PARAMETER_ALIGNMENT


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
        self._calls = [Call(gpu, self._functions[each.kernel], table) for each, table in tables]
        self._staging = {b: memory.Staging(gpu, b) for b in (*plan.inputs, *plan.outputs)}
        self._pools = {buffer: OutputPool(gpu, buffer, self._faults) for buffer in plan.outputs}
        self._sent = gpu.call(gpu.calls.create_event, 0)  # after it, pinned inputs may be rewritten
        gpu.release_with(self, gpu.calls.destroy_event, self._sent)
        self._sending = False
        self.graph: LaunchGraph | None = None  # captured by the first run, with its addresses
        gpu.wait()

    def run(self, feeds: Feeds) -> dict[str, Tensor]:
        with self._lock, self._gpu:
            if self._faults.any_set:
                self._gpu.wait()
                self._faults.check("in an earlier run, ")
            on_device = [each for each in feeds.values() if isinstance(each, DeviceArray)]
            return self._queue(feeds, on_device) if on_device else self._run_from_host(feeds)

    def wait(self) -> None:
        with self._lock, self._gpu:
            self._gpu.wait()
            self._faults.check()

    def time_run(self, feeds: Feeds, repeats: int = 30) -> float:
        with self._lock, self._gpu:
            self._run_staged(feeds)
            seconds = timing.time_whole(self._gpu, self._replay, repeats)
            self._faults.check()
        return seconds

    def time_launches(self, feeds: Feeds, repeats: int = 30) -> list[float]:
        with self._lock, self._gpu:
            self._run_staged(feeds)
            seconds = timing.time_each_cold(
                self._gpu, self._calls, repeats, prefer_shared=self._prefer_shared
            )
            self._faults.check()
        return seconds

    def _queue(self, feeds: Feeds, on_device: list[DeviceArray]) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        for buffer, pool in self._pools.items():
            array = outputs[buffer.name] = pool.take(live_shape(buffer, feeds))
            self._workspace.bind(buffer, address_of(array))
        if self._bind_inputs(feeds):
            self._gpu.call(self._gpu.calls.record_event, self._sent, self._gpu.stream)
            self._sending = True
        self._replay()
        if borrowed := list(filter(is_borrowed, on_device)):
            self._gpu.hold(borrowed)
        return outputs

    def _run_from_host(self, feeds: Feeds) -> dict[str, Tensor]:
        self._run_staged(feeds)
        pinned = {b.name: self._staging[b].fetch(live_shape(b, feeds)) for b in self._plan.outputs}
        self._gpu.wait()
        self._faults.check()
        return {name: array.copy() for name, array in pinned.items()}

    def _run_staged(self, feeds: Feeds) -> None:
        for buffer in self._plan.outputs:
            self._workspace.bind(buffer, self._staging[buffer].block.address)
        self._bind_inputs(feeds)
        self._replay()

    def _bind_inputs(self, feeds: Feeds) -> bool:
        """Says whether any came from the host."""
        from_host = False
        for buffer in self._workspace.inputs:
            value, staging = feeds[buffer.name], self._staging[buffer]
            if buffer.role is Role.STATE and not _lies_ready(value):
                raise InputError(f"the state {buffer.name!r} must be an aligned array on the GPU")
            if not isinstance(value, DeviceArray):
                if self._sending:
                    self._gpu.call(self._gpu.calls.await_event, self._sent)
                    self._sending = False
                staging.send(np.asarray(value))
                from_host, address = True, staging.block.address
            elif (address := address_of(value)) % _PARAMETER_ALIGNMENT:
                staging.align(address, value.shape)
                address = staging.block.address
            self._workspace.bind(buffer, address)
        return from_host

    def _replay(self) -> None:
        if not self._calls:
            return
        if self.graph is None:
            self.graph = LaunchGraph(self._gpu, self._calls)
        else:
            self.graph.patch(self._workspace.changed)
        self._workspace.changed.clear()
        self.graph.replay()

    def _launch_once(self, launch: Launch, addresses: list[int]) -> None:
        call = Call(self._gpu, self._functions[launch.kernel], address_table(addresses))
        call.launch(self._gpu.stream)
