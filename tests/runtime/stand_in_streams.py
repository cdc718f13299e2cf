"""The stand-in driver, with streams that are ordered by events and by nothing else.

Work runs only when something that follows it is awaited. So a test that finishes one stream first
finds any wait that is missing.
"""

import ctypes
import functools
from dataclasses import dataclass, replace

import numpy as np

from fusewright.simulator import simulate
from tests.runtime.stand_in_driver import OK, StandInDriver, entry

DEFAULT = 1


@dataclass(eq=False)
class Work:
    after: list
    action: object = None
    is_done: bool = False


class StreamedDriver(StandInDriver):
    def __init__(self, **options):
        super().__init__(**options)
        self.last, self.launched_on, self.destroyed = {}, [], set()

    def add(self, stream, action=None, after=()):
        stream = int(stream) or DEFAULT
        assert stream not in self.destroyed
        self.last[stream] = Work([self.last.get(stream), *after], action)
        return self.last[stream]

    def complete(self, work):
        if work and not work.is_done:
            for earlier in work.after:
                self.complete(earlier)
            work.is_done, work.after = True, []
            if work.action:
                work.action()

    def finish(self, *streams):
        for stream in streams or [DEFAULT]:
            self.complete(self.last.get(stream))

    def _copy(self, to, source, size, stream):
        self.add(stream, lambda: np.copyto(self.bytes_at(to, size), self.bytes_at(source, size)))

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync = entry(_copy)

    @entry
    def cuMemsetD8Async(self, address, byte, size, stream):
        self.add(stream, lambda: self.bytes_at(address, size).fill(byte))

    def cuLaunchKernel(self, function, blocks, *rest):
        """Only of kernels on float32 whose one scalar is their grid, or into a capture."""
        if self.captured is not None:
            return super().cuLaunchKernel(function, blocks, *rest)
        *_, stream, pointers, _ = rest
        self.launched_on.append(int(stream) or DEFAULT)
        kernel = replace(self.functions[int(function)].kernel, blocks=blocks)
        slots = (ctypes.c_void_p * len(kernel.parameters)).from_address(pointers)
        bound = [(p, self._address(p, slots[n])) for n, p in enumerate(kernel.parameters)]

        def execute():
            arrays = [self.bytes_at(at, 4 * p.size).view(np.float32) for p, at in bound]
            simulate(kernel, arrays, scalars=[blocks])

        self.add(stream, execute)
        return (OK,)

    @entry
    def cuGraphLaunch(self, executable, stream):
        self.launched_on.append(int(stream))
        for node in self.graphs[int(executable)].values():
            self.add(stream, functools.partial(self._execute, node))

    @entry
    def cuStreamSynchronize(self, stream):
        self.finish(int(stream) or DEFAULT)

    @entry
    def cuCtxSynchronize(self):
        self.finish(*self.last)

    @entry
    def cuStreamWaitEvent(self, stream, event, flags):
        self.add(stream, after=[self.events[int(event)]])

    @entry
    def cuEventRecord(self, event, stream):
        self.events[int(event)] = self.add(stream)

    @entry
    def cuCtxRecordEvent(self, context, event):
        self.events[int(event)] = Work([*self.last.values()])

    @entry
    def cuEventSynchronize(self, event):
        self.complete(self.events[int(event)])

    def cuEventQuery(self, event):
        return (OK if self.events[int(event)].is_done else self.CUresult.CUDA_ERROR_NOT_READY,)
