"""The CPU, for plans that run on another library's memory."""

from __future__ import annotations

from functools import cached_property

from fusewright.core.dtypes import Array
from fusewright.fusion.buffer import Buffer
from fusewright.runtime.cpu.device import CpuDevice, CpuPlan
from fusewright.runtime.cpu.pool import TURN, launcher
from fusewright.runtime.device import CompiledPlan, LoadedPlan
from fusewright.runtime.lent import extents_buffer, lent_buffers


class LentCpuDevice(CpuDevice):
    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        return LentCpuPlan(compiled, self._constants)


class LentCpuPlan(CpuPlan):
    @cached_property
    def _lent(self) -> list[Buffer]:
        return lent_buffers(self._plan)

    def run_at(self, addresses: list[int], extents: Array | None, stream: int) -> None:
        with TURN:
            for buffer, address in zip(self._lent, addresses, strict=True):
                self._workspace.bind(buffer, address)
            if extents is not None:
                self._workspace.bind(extents_buffer(self._plan), extents.ctypes.data)
            launcher(self._threads)(self._table.address, len(self._plan.launches))
            self._faults.check()
