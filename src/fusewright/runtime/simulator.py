"""The simulator as a device: a checker for kernels and plans, and never a fallback."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.system import forking, host_memory
from fusewright.errors import DeviceError, KernelError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.graph.nodes import LIVE_EXTENTS, Limit
from fusewright.plan.launches import Launch
from fusewright.runtime import host
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LoadedPlan, live_shape
from fusewright.runtime.faults import Faults
from fusewright.runtime.room import check_room
from fusewright.simulator import Report, simulate

_POISON = 0xFF  # NaN in every float type
_NO_CLOCK = "the simulator checks kernels, and cannot time them"


class SimulatorDevice(Device):
    name = "the simulator"

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        check_room(compiled, "the host", host_memory.available_bytes())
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
            _launch(launch, self._resident, self._packed, self._banks)
        self.reports: list[Report] = []

    def run(self, feeds: Feeds) -> dict[str, AnyArray]:
        plan = self._plan
        arrays = self._resident | {b: _flat(host.argument(b, feeds[b.name])) for b in plan.inputs}
        arrays |= {buffer: _zeros(buffer) for buffer in (*plan.outputs, *self._counters)}
        arena = host.allocate(self._arena.bytes).array
        for buffer, start in self._arena.offsets.items():
            arrays[buffer] = arena[start : start + buffer.bytes].view(buffer.dtype.numpy)
        written = self._packed | _unwritten([*self._arena.offsets, *plan.outputs])
        for buffer in (each for each in plan.inputs if arrays[each].size < each.size):
            given, arrays[buffer] = arrays[buffer], _zeros(buffer)
            arrays[buffer][: given.size] = given
            written[buffer] = np.arange(buffer.size) < given.size  # the rest is not the caller's
        pending = dict(plan.limits)
        with self._lock:
            try:
                self.reports = []
                for launch in plan.launches:
                    for buffer in pending.keys() & launch.arguments:
                        extents = np.asarray(feeds[LIVE_EXTENTS])
                        _poison(arrays[buffer], written[buffer], pending.pop(buffer), extents)
                    self.reports.append(_launch(launch, arrays, written, self._banks))
            finally:
                self._faults.check()
        for buffer in plan.outputs:
            if missing := np.flatnonzero(~written[buffer]).tolist():
                raise KernelError(
                    f"no launch writes {len(missing)} of the {buffer.size} elements of output "
                    f"{buffer.name!r}; the first is at offset {missing[0]}"
                )
        return {b.name: host.front(arrays[b], live_shape(b, feeds)) for b in plan.outputs}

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


def _poison(array: Array, written: Array, limits: Sequence[Limit], extents: Array) -> None:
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
