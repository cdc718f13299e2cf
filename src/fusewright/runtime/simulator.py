"""The simulator as a device: a checker for kernels and plans, and never a fallback."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.system import forking, host_memory
from fusewright.errors import KernelError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel.ir import Scalar
from fusewright.plan.arena import plan_arena
from fusewright.plan.launches import Launch
from fusewright.runtime import dlpack, host
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LiveSizes, LoadedPlan
from fusewright.runtime.peers import Peers, peers_for
from fusewright.runtime.workspace import Faults, converted
from fusewright.simulator import Report, simulate


class SimulatorDevice(Device):
    name = "the simulator"

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        if not compiled.plan.has_extents:
            compiled.check_room("the host", host_memory.available_bytes(), compiled.arena, int)
        return SimulatedPlan(compiled, peers_for(compiled.plan, self.peers))


class SimulatedPlan(LoadedPlan):
    """`reports` has one for each launch of the latest run."""

    def __init__(self, compiled: CompiledPlan, peers: Peers | None = None) -> None:
        self._peers = peers
        self._plan, self._compiled, self._lock = compiled.plan, compiled, forking.lock()
        self._faults, self._banks = Faults(compiled, host.allocate), compiled.chip.banks
        launches = (*self._plan.setup, *self._plan.variants)
        used = dict.fromkeys(buffer for launch in launches for buffer in launch.arguments)
        self._resident = {b: _flat(b.data) for b in used if b.data is not None}
        self._resident |= {b: _zeros(b) for b in used if b.role is Role.PACKED}
        self._resident |= self._faults.flags
        self._counters = compiled.buffers(Role.COUNTER)
        self._packed = _unwritten(compiled.buffers(Role.PACKED), self._resident)
        for launch in self._plan.setup:
            _launch(launch, self._resident, self._packed, {}, self._banks)
        self.reports: list[Report] = []

    def run(self, feeds: Feeds, live: LiveSizes = LiveSizes()) -> dict[str, AnyArray]:
        plan = self._plan
        arrays = {b: _flat(host.argument(b, feeds[b.name])) for b in plan.inputs}
        arrays |= {b: np.zeros(math.prod(live.shape(b)), b.dtype.numpy) for b in plan.outputs}
        self._launch_all(arrays, live.scalars)
        return {b.name: arrays[b].reshape(live.shape(b)) for b in plan.outputs}

    def run_at(self, addresses: list[int], scalars: tuple[Any, ...], stream: int) -> Report:
        given = zip((*self._plan.outputs, *self._plan.inputs), addresses, strict=True)
        size = self._compiled.bytes_in(scalars)
        arrays = {
            b: dlpack.host_array(address, b.dtype, size(b.bytes) // b.dtype.bytes)
            for b, address in given
        }
        return self._launch_all(arrays, scalars)[-1]

    def _launch_all(self, given: Mapping[Buffer, Array], scalars: Sequence[Any]) -> list[Report]:
        plan, numbers = self._plan, converted(self._plan, scalars)
        size = self._compiled.bytes_in(scalars)
        arrays, arena = {**self._resident, **given}, plan_arena(plan.launches, size)
        arrays |= {
            b: host.allocate(size(b.bytes)).array.view(b.dtype.numpy) for b in self._counters
        }
        memory = host.allocate(arena.bytes).array
        for buffer, start in arena.offsets.items():
            arrays[buffer] = memory[start : start + size(buffer.bytes)].view(buffer.dtype.numpy)
        written = self._packed | _unwritten([*arena.offsets, *plan.outputs], arrays)
        with self._lock:
            reports = self.reports = []
            try:
                for launch in plan.chosen(scalars):
                    reports.append(_launch(launch, arrays, written, numbers, self._banks))
                    if launch.collective:
                        self._exchange(launch, arrays, written)
            finally:
                self._faults.check()
        for buffer in plan.outputs:
            if missing := np.flatnonzero(~written[buffer]).tolist():
                raise KernelError(
                    f"no launch writes {len(missing)} of the {arrays[buffer].size} elements "
                    f"of output {buffer.name!r}; the first is at offset {missing[0]}"
                )
        return reports

    def _exchange(
        self, step: Launch, arrays: Mapping[Buffer, Array], written: Mapping[Buffer, Array]
    ) -> None:
        assert self._peers
        operand, result = step.arguments
        if operand in written and not written[operand].all():
            raise KernelError(f"{step.kernel.name} reads {operand}, which is not all written")
        self._peers.exchange(step, arrays[operand].ctypes.data, arrays[result].ctypes.data, 0)
        written[result].fill(True)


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


def _flat(array: Array) -> Array:
    return host.dense(array).reshape(-1)


def _zeros(buffer: Buffer) -> Array:
    return np.zeros(buffer.size, buffer.dtype.numpy)


def _unwritten(buffers: Sequence[Buffer], arrays: Mapping[Buffer, Array]) -> dict[Buffer, Array]:
    return {buffer: np.zeros(arrays[buffer].size, bool) for buffer in buffers}
