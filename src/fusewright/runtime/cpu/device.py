"""The CPU as a device. One foreign call runs all of a plan's launches."""

from __future__ import annotations

import statistics
import time

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.system import host_memory
from fusewright.fusion.buffer import Buffer
from fusewright.plan.launches import Launch
from fusewright.runtime import host
from fusewright.runtime.constants import Constants
from fusewright.runtime.cpu.interrupts import Interruptible
from fusewright.runtime.cpu.jit import Library
from fusewright.runtime.cpu.pool import TURN, launch_table, launcher
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LoadedPlan, live_shape
from fusewright.runtime.faults import Faults
from fusewright.runtime.room import check_room
from fusewright.runtime.workspace import Workspace, address_table

_WARM_UP = 2


def _trimmed(array: Array, shape: tuple[int, ...]) -> Array:
    """A copy, if a view would keep spare capacity from being freed."""
    return array if array.shape == shape else host.front(array, shape).copy()


class CpuDevice(Device):
    name = "the CPU"

    def __init__(self) -> None:
        self._constants = Constants(host.allocate, lambda data: host.HostBlock(host.dense(data)))

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        check_room(compiled, "the host", host_memory.available_bytes())
        return CpuPlan(compiled, self._constants)


class CpuPlan(LoadedPlan):
    def __init__(self, compiled: CompiledPlan, constants: Constants) -> None:
        self._plan, self._threads = compiled.plan, compiled.chip.processors
        self._libraries = {k: Library(code.binary, k.name) for k, code in compiled.code.items()}
        self._faults = Faults(compiled, host.allocate)
        placed = constants.place(compiled, self._launch_once)
        self._workspace = Workspace(compiled, placed, self._faults, host.allocate)
        rows = map(self._row, self._plan.launches, self._workspace.arguments)
        self._table = host.HostBlock(launch_table(rows))
        self._interruptible = Interruptible()

    def run(self, feeds: Feeds) -> dict[str, AnyArray]:
        arrays = self._arrays(feeds)

        def launch(stop: int) -> None:
            with TURN:
                self._bind(arrays)
                launcher(self._threads)(self._table.address, len(self._plan.launches), stop)
                self._faults.check()

        self._interruptible(launch)
        return {b.name: _trimmed(arrays[b], live_shape(b, feeds)) for b in self._plan.outputs}

    def time_run(self, feeds: Feeds, repeats: int = 30) -> float:
        return statistics.median(self.time_runs(feeds, repeats))

    def time_runs(self, feeds: Feeds, repeats: int = 30) -> list[float]:
        return self._time(feeds, [(self._table.address, len(self._plan.launches))], repeats)[0]

    def time_launches(self, feeds: Feeds, repeats: int = 30) -> list[float]:
        rows = [(row.ctypes.data, 1) for row in self._table.array]
        return list(map(statistics.median, self._time(feeds, rows, repeats)))

    def _time(self, feeds: Feeds, parts: list[tuple[int, int]], repeats: int) -> list[list[float]]:
        """Runs the parts in order, so that each reads what it would in a run."""
        samples: list[list[float]] = [[] for _ in parts]
        arrays = self._arrays(feeds)
        with TURN:
            self._bind(arrays)
            run = launcher(self._threads)
            for _ in range(_WARM_UP + repeats):
                for seconds, (address, count) in zip(samples, parts, strict=True):
                    start = time.perf_counter()
                    run(address, count)
                    seconds.append(time.perf_counter() - start)
                self._faults.check()
        return [seconds[_WARM_UP:] for seconds in samples]

    def _arrays(self, feeds: Feeds) -> dict[Buffer, Array]:
        inputs = {b: host.argument(b, feeds[b.name]) for b in self._workspace.inputs}
        return inputs | {b: np.empty(b.shape, b.dtype.numpy) for b in self._plan.outputs}

    def _bind(self, arrays: dict[Buffer, Array]) -> None:
        for buffer, array in arrays.items():
            self._workspace.bind(buffer, array.ctypes.data)

    def _row(self, launch: Launch, arguments: Array) -> tuple[int, Array, int]:
        kernel = launch.kernel
        return self._libraries[kernel][kernel.name], arguments, kernel.blocks

    def _launch_once(self, launch: Launch, addresses: list[int]) -> None:
        arguments = address_table(addresses)
        table = launch_table([self._row(launch, arguments)])
        with TURN:
            launcher(self._threads)(table.ctypes.data, 1)
