"""The CPU as a device. One foreign call runs all of a plan's launches."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.system import forking, host_memory
from fusewright.plan.arena import Arena
from fusewright.plan.launches import Launch
from fusewright.runtime import host
from fusewright.runtime.constants import Constants
from fusewright.runtime.cpu.jit import Library
from fusewright.runtime.cpu.pool import LONG_SECONDS, TURN, interruptibly, launch_table, launcher
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LiveSizes, LoadedPlan
from fusewright.runtime.peers import Peers, peers_for
from fusewright.runtime.workspace import CheckRoom, Workspace, address_table

_WARM_UP = 2
_UNREAD = np.empty(0)


class CpuDevice(Device):
    name = "the CPU"

    def __init__(self, threads: int, *, is_lent: bool = False) -> None:
        self._constants = Constants(host.allocate, lambda data: host.HostBlock(host.dense(data)))
        self._threads, self._is_lent = threads, is_lent

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        def check_room(arena: Arena, size: Callable[[int], int]) -> None:
            if not self._is_lent:
                compiled.check_room("the host", host_memory.available_bytes(), arena, size)

        if peers := peers_for(compiled.plan, self.peers):
            return CpuCollectivePlan(compiled, self._constants, self._threads, check_room, peers)
        return CpuPlan(compiled, self._constants, self._threads, check_room)


class CpuPlan(LoadedPlan):
    def __init__(
        self, compiled: CompiledPlan, constants: Constants, threads: int, check_room: CheckRoom
    ) -> None:
        plan = self._plan = compiled.plan
        self._threads = threads
        self._libraries = {k: Library(code.binary, k.name) for k, code in compiled.code.items()}
        placed = constants.place(compiled, self._launch_once)
        space = self._workspace = Workspace(
            compiled, placed, host.allocate, host.allocate, check_room
        )
        # A kernel takes its arguments side by side, so each launch has a copy of its words.
        self._places = np.array([place for each in space.arguments for place in each], np.intp)
        self._copies = space.words[self._places]
        tables = np.split(self._copies, np.cumsum([*map(len, space.arguments)], dtype=np.intp))
        self._rows = host.HostBlock(launch_table(map(self._row, plan.launches, tables)))
        grids = [(row, place) for row, place in enumerate(space.grids) if place is not None]
        self._grids = np.array(grids, np.intp).T if grids else None
        self._bound: tuple[Any, ...] | None = None  # the scalars that the rows have
        self._seconds = math.inf  # of the last run

    def run_at(
        self, addresses: list[int], scalars: tuple[Any, ...], stream: int, stop: int = 0
    ) -> None:
        """`stop` is as for `launcher`."""
        with TURN:
            self._bind(addresses, scalars)
            launcher(self._threads)(self._rows.address, len(self._plan.launches), stop)
            self._workspace.faults.check()

    def run(self, feeds: Feeds, live: LiveSizes = LiveSizes()) -> dict[str, AnyArray]:
        arrays, start = self._arrays(feeds, live), time.perf_counter()
        if self._seconds > LONG_SECONDS and threading.current_thread() is threading.main_thread():
            interruptibly(lambda stop: self.run_at(_addresses(arrays), live.scalars, 0, stop))
        else:
            self.run_at(_addresses(arrays), live.scalars, 0)
        self._seconds = time.perf_counter() - start
        return {buffer.name: arrays[n] for n, buffer in enumerate(self._plan.outputs)}

    def time_runs(self, feeds: Feeds, repeats: int, live: LiveSizes = LiveSizes()) -> list[float]:
        return self._time(feeds, live, [(self._rows.address, len(self._plan.launches))], repeats)[0]

    def time_launches(
        self, feeds: Feeds, repeats: int, live: LiveSizes = LiveSizes()
    ) -> list[float]:
        rows = [(row.ctypes.data, 1) for row in self._rows.array]
        return list(map(statistics.median, self._time(feeds, live, rows, repeats)))

    def _time(
        self, feeds: Feeds, live: LiveSizes, parts: list[tuple[int, int]], repeats: int
    ) -> list[list[float]]:
        """Runs the parts in order, so that each reads what it would in a run."""
        samples: list[list[float]] = [[] for _ in parts]
        arrays = self._arrays(feeds, live)
        with TURN:
            self._bind(_addresses(arrays), live.scalars)
            run = launcher(self._threads)
            for _ in range(_WARM_UP + repeats):
                for seconds, (address, count) in zip(samples, parts, strict=True):
                    start = time.perf_counter()
                    run(address, count)
                    seconds.append(time.perf_counter() - start)
                self._workspace.faults.check()
        return [seconds[_WARM_UP:] for seconds in samples]

    def _arrays(self, feeds: Feeds, live: LiveSizes) -> list[Array]:
        if not self._workspace.fits(live.scalars):  # first, as that says if the outputs would not
            with TURN:
                self._workspace.grow(live.scalars)
        inputs = [
            _UNREAD if name is None else host.argument(b, feeds[name])
            for b, name in self._workspace.inputs
        ]
        return [np.empty(live.shape(b), b.dtype.numpy) for b in self._plan.outputs] + inputs

    def _bind(self, addresses: list[int], scalars: tuple[Any, ...]) -> None:
        if not self._workspace.fits(scalars):
            self._workspace.grow(scalars)
        self._workspace.pack(addresses, scalars)
        words = self._workspace.words
        words.take(self._places, None, self._copies, "clip")  # the one mode that needs no buffer
        if self._grids is not None and scalars is not self._bound:
            self._rows.array[self._grids[0], 2] = words[self._grids[1]]
            self._bound = scalars

    def _row(self, launch: Launch, arguments: Array) -> tuple[int, Array, int]:
        kernel = launch.kernel
        return self._libraries[kernel][kernel.name], arguments, kernel.blocks

    def _launch_once(self, launch: Launch, addresses: list[int]) -> None:
        arguments = address_table(addresses)
        table = launch_table([self._row(launch, arguments)])
        with TURN:
            launcher(self._threads)(table.ctypes.data, 1)


class CpuCollectivePlan(CpuPlan):
    """One foreign call runs the launches between two collectives."""

    def __init__(
        self,
        compiled: CompiledPlan,
        constants: Constants,
        threads: int,
        check_room: CheckRoom,
        peers: Peers,
    ) -> None:
        super().__init__(compiled, constants, threads, check_room)
        self._peers, self._lock = peers, forking.lock()
        self._steps = [(n, each) for n, each in enumerate(self._plan.launches) if each.collective]

    def run(self, feeds: Feeds, live: LiveSizes = LiveSizes()) -> dict[str, AnyArray]:
        """It returns to Python often enough for Ctrl-C."""
        with self._lock:
            arrays = self._arrays(feeds, live)
            self.run_at(_addresses(arrays), live.scalars, 0)
        return {buffer.name: arrays[n] for n, buffer in enumerate(self._plan.outputs)}

    def run_at(
        self, addresses: list[int], scalars: tuple[Any, ...], stream: int, stop: int = 0
    ) -> None:
        """Other plans get the cores while it waits, as its peers may be waiting in one of those."""
        space, first = self._workspace, 0
        with self._lock:
            self._bind(addresses, scalars)
            for place, step in self._steps:
                self._run_rows(first, place)
                operand, result = space.words[space.arguments[place]].tolist()
                self._peers.exchange(step, operand, result, 0)
                first = place + 1
            self._run_rows(first, len(self._plan.launches))
            space.faults.check()

    def _run_rows(self, first: int, end: int) -> None:
        address = self._rows.address + first * self._rows.array.strides[0]
        with TURN:
            launcher(self._threads)(address, end - first)


def _addresses(arrays: list[Array]) -> list[int]:
    return [array.ctypes.data for array in arrays]
