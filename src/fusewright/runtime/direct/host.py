"""Runs a kernel on arrays in the host's memory: in the simulator, or on the CPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fusewright.errors import DeviceError, KernelError
from fusewright.kernel.arguments import Traced
from fusewright.runtime.cpu.jit import Library
from fusewright.runtime.cpu.pool import TURN, launch_table, launcher
from fusewright.runtime.direct.arrays import Description
from fusewright.runtime.direct.runner import REPEATS, Runner
from fusewright.simulator import Report, simulate
from fusewright.target.chip import Chip
from fusewright.target.compile import generate

_libraries: WeakKeyDictionary[Traced, Library] = WeakKeyDictionary()


class SimulatedRunner(Runner):
    name, has_clock = "the simulator", False

    def __init__(self, traced: Traced, tensors: Sequence[Description], chip: Chip) -> None:
        super().__init__(traced, tensors)
        self._banks = chip.banks

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> Report:
        kernel, arrays = self.traced.kernel, self.host_arrays(addresses)
        with self.lock:
            self.pack(addresses, scalars)
            numbers = self.layout.unpack(self.table.tobytes())[len(kernel.parameters) :]
        arguments = [arrays[source] for source in self.traced.sources]
        return simulate(
            replace(kernel, blocks=blocks), arguments, banks=self._banks, scalars=numbers
        )

    def time(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> float:
        raise DeviceError("the simulator checks kernels, and cannot time them")


class CpuRunner(Runner):
    name = "the CPU"

    def __init__(self, traced: Traced, tensors: Sequence[Description], chip: Chip) -> None:
        super().__init__(traced, tensors)
        kernel = traced.kernel
        if traced not in _libraries:
            _libraries[traced] = Library(generate([kernel], chip)[0].binary, kernel.name)
        self._entry, self._cores = _libraries[traced][kernel.name], chip.processors
        self._failed = np.zeros(1, np.uint32)

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> None:
        self.check_alignment(addresses, [tensor.type.dtype.bytes for tensor in self.tensors])
        with TURN:
            self._failed[0] = 0
            self.pack(addresses, scalars, self._failed.ctypes.data)
            row = launch_table([(self._entry, self.table, blocks)])
            if blocks:
                launcher(self._cores)(row.ctypes.data, 1)
            if number := int(self._failed[0]):
                raise KernelError(f"{self.traced.checked[number - 1]} is out of bounds")

    def time(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> float:
        samples = []
        for _ in range(REPEATS):
            arrays = enumerate(self.host_arrays(addresses))
            copies = [array.copy() if self.traced.writes(n) else array for n, array in arrays]
            places, start = [each.ctypes.data for each in copies], time.perf_counter()
            self.run(places, scalars, blocks)
            samples.append(time.perf_counter() - start)
        return statistics.median(samples)
