"""The simulator as a device: a checker for kernels and plans, and never a fallback."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.system import forking, host_memory
from fusewright.errors import KernelError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.graph.nodes import Limit
from fusewright.kernel.ir import Scalar
from fusewright.plan.launches import Launch
from fusewright.runtime import dlpack, host
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LiveSizes, LoadedPlan
from fusewright.runtime.workspace import Faults, converted
from fusewright.simulator import Report, simulate

_POISON = 0xFF  # NaN in every float type


class SimulatorDevice(Device):
    name = "the simulator"

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        compiled.check_room("the host", host_memory.available_bytes())
        return SimulatedPlan(compiled)


class SimulatedPlan(LoadedPlan):
    """`reports` has one for each launch of the latest run."""

    def __init__(self, compiled: CompiledPlan) -> None:
        self._plan, self._arena, self._lock = compiled.plan, compiled.arena, forking.lock()
        self._faults, self._banks = Faults(compiled, host.allocate), compiled.chip.banks
        launches = (*self._plan.setup, *self._plan.launches)
        used = dict.fromkeys(buffer for launch in launches for buffer in launch.arguments)
        self._resident = {b: _flat(b.data) for b in used if b.data is not None}
        self._resident |= {b: _zeros(b) for b in used if b.role is Role.PACKED}
        self._resident |= self._faults.flags
        self._counters = compiled.buffers(Role.COUNTER)
        self._packed = _unwritten(compiled.buffers(Role.PACKED))
        for launch in self._plan.setup:
            _launch(launch, self._resident, self._packed, {}, self._banks)
        self.reports: list[Report] = []

    def run(self, feeds: Feeds, live: LiveSizes = LiveSizes()) -> dict[str, AnyArray]:
        plan = self._plan
        arrays = {b: _flat(host.argument(b, feeds[b.name])) for b in plan.inputs}
        arrays |= {buffer: _zeros(buffer) for buffer in plan.outputs}
        self._launch_all(arrays, live.scalars)
        return {b.name: host.front(arrays[b], live.shape(b)) for b in plan.outputs}

    def run_at(self, addresses: list[int], scalars: tuple[Any, ...], stream: int) -> Report:
        given = zip((*self._plan.outputs, *self._plan.inputs), addresses, strict=True)
        arrays = {b: dlpack.host_array(address, b.dtype, b.size) for b, address in given}
        return self._launch_all(arrays, scalars)[-1]

    def _launch_all(self, given: Mapping[Buffer, Array], scalars: Sequence[Any]) -> list[Report]:
        plan, numbers = self._plan, converted(self._plan, scalars)
        if plan.extents:
            given = {**given, plan.extents: np.array(scalars, np.int32)}
        arrays = {**self._resident, **given, **{b: _zeros(b) for b in self._counters}}
        arena = host.allocate(self._arena.bytes).array
        for buffer, start in self._arena.offsets.items():
            arrays[buffer] = arena[start : start + buffer.bytes].view(buffer.dtype.numpy)
        written = self._packed | _unwritten([*self._arena.offsets, *plan.outputs])
        for buffer, front in given.items():
            if front.size < buffer.size:  # the rest is not the caller's
                arrays[buffer] = _zeros(buffer)
                arrays[buffer][: front.size] = front
                written[buffer] = np.arange(buffer.size) < front.size
        pending = dict(plan.limits)
        with self._lock:
            reports = self.reports = []
            try:
                for launch in plan.launches:
                    for buffer in pending.keys() & launch.arguments:
                        _poison(arrays[buffer], written[buffer], pending.pop(buffer), scalars)
                    reports.append(_launch(launch, arrays, written, numbers, self._banks))
            finally:
                self._faults.check()
        for buffer in plan.outputs:
            if missing := np.flatnonzero(~written[buffer]).tolist():
                raise KernelError(
                    f"no launch writes {len(missing)} of the {buffer.size} elements of output "
                    f"{buffer.name!r}; the first is at offset {missing[0]}"
                )
        return reports


def _launch(
    launch: Launch,
    arrays: Mapping[Buffer, Array],
    written: Mapping[Buffer, Array],
    numbers: Mapping[Scalar, Any],
    banks: int,
) -> Report:
    kernel = (
        replace(launch.kernel, blocks=numbers[launch.blocks]) if launch.blocks else launch.kernel
    )
    masks, scalars = [*map(written.get, launch.arguments)], [numbers[s] for s in launch.scalars]
    report = simulate(
        kernel, [arrays[b] for b in launch.arguments], masks, banks=banks, scalars=scalars
    )
    for buffer in launch.arguments:
        if buffer.role is Role.COUNTER and arrays[buffer].any():
            raise KernelError(f"{launch.kernel.name} does not leave its counter {buffer} at zero")
    return report


def _poison(array: Array, written: Array, limits: Sequence[Limit], extents: Sequence[int]) -> None:
    """A dead element may be read unwritten, so it holds what would spoil any result it reached."""
    for stride, capacity, slot in limits:
        dead = np.s_[:, extents[slot] :]
        array.view(np.uint8).reshape(-1, capacity, stride * array.itemsize)[dead] = _POISON
        written.reshape(-1, capacity, stride)[dead] = True


def _flat(array: Array) -> Array:
    return host.dense(array).reshape(-1)


def _zeros(buffer: Buffer) -> Array:
    return np.zeros(buffer.size, buffer.dtype.numpy)


def _unwritten(buffers: Sequence[Buffer]) -> dict[Buffer, Array]:
    return {buffer: np.zeros(buffer.size, bool) for buffer in buffers}
