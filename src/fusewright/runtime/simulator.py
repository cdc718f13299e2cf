"""The simulator as a device: a checker for kernels and plans, and never a fallback."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from fusewright.dtypes import Array
from fusewright.errors import DeviceError, KernelError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel.simulator import Report, simulate
from fusewright.runtime import host
from fusewright.runtime.device import CompiledPlan, Device, Feeds, LoadedPlan, Tensor
from fusewright.runtime.faults import Faults
from fusewright.schedule.plan import Launch

_NO_CLOCK = "the simulator checks kernels, and cannot time them"


class SimulatorDevice(Device):
    name = "the simulator"

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        return SimulatedPlan(compiled)


class SimulatedPlan(LoadedPlan):
    """`reports` has one for each launch of the latest run."""

    def __init__(self, compiled: CompiledPlan) -> None:
        self._plan, self._arena, self._lock = compiled.plan, compiled.arena, threading.Lock()
        self._faults, self._banks = Faults(compiled, host.allocate), compiled.chip.banks
        launches = (*self._plan.setup, *self._plan.launches)
        used = dict.fromkeys(buffer for launch in launches for buffer in launch.arguments)
        self._resident = {b: _flat(b.data) for b in used if b.data is not None}
        self._resident |= {b: _zeros(b) for b in used if b.role is Role.PACKED}
        self._resident |= self._faults.flags
        self._counters = compiled.buffers(Role.COUNTER)
        self._packed = _unwritten(compiled.buffers(Role.PACKED))
        self.setup_reports = [
            _launch(each, self._resident, self._packed, self._banks) for each in self._plan.setup
        ]
        self.reports: list[Report] = []

    def run(self, feeds: Feeds) -> dict[str, Tensor]:
        plan = self._plan
        arrays = self._resident | {b: _flat(host.argument(b, feeds[b.name])) for b in plan.inputs}
        arrays |= {buffer: _zeros(buffer) for buffer in (*plan.outputs, *self._counters)}
        arena = host.allocate(self._arena.bytes).array
        for buffer, start in self._arena.offsets.items():
            arrays[buffer] = arena[start : start + buffer.bytes].view(buffer.dtype.numpy)
        written = self._packed | _unwritten([*self._arena.offsets, *plan.outputs])
        with self._lock:
            try:
                self.reports = [
                    _launch(each, arrays, written, self._banks) for each in plan.launches
                ]
            finally:
                self._faults.check()
        for buffer in plan.outputs:
            if missing := np.flatnonzero(~written[buffer]).tolist():
                raise KernelError(
                    f"no launch writes {len(missing)} of the {buffer.size} elements of output "
                    f"{buffer.name!r}; the first is at offset {missing[0]}"
                )
        return {buffer.name: arrays[buffer].reshape(buffer.shape) for buffer in plan.outputs}

    def time_run(self, feeds: Feeds, repeats: int = 30) -> float:
        raise DeviceError(_NO_CLOCK)

    def time_launches(self, feeds: Feeds, repeats: int = 30) -> list[float]:
        raise DeviceError(_NO_CLOCK)


def _launch(
    launch: Launch, arrays: dict[Buffer, Array], written: dict[Buffer, Array], banks: int
) -> Report:
    masks = [written.get(buffer) for buffer in launch.arguments]
    report = simulate(launch.kernel, [arrays[b] for b in launch.arguments], masks, banks=banks)
    for buffer in launch.arguments:
        if buffer.role is Role.COUNTER and arrays[buffer].any():
            raise KernelError(f"{launch.kernel.name} does not leave its counter {buffer} at zero")
    return report


def _flat(array: Array) -> Array:
    return host.dense(array).reshape(-1)


def _zeros(buffer: Buffer) -> Array:
    return np.zeros(buffer.size, buffer.dtype.numpy)


def _unwritten(buffers: Sequence[Buffer]) -> dict[Buffer, Array]:
    return {buffer: np.zeros(buffer.size, bool) for buffer in buffers}
