"""Reads arrays from the GPU while later work is queued behind them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache

from fusewright.core.dtypes import Array
from fusewright.runtime.gpu.arrays import DeviceArray, address_of, use_on
from fusewright.runtime.gpu.driver import Gpu
from fusewright.runtime.gpu.memory import PinnedBlock


class _Landing:
    """Where one copy arrives, and the event that says when."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.block = PinnedBlock(gpu, size)
        self.event = gpu.call(gpu.calls.create_event, gpu.untimed_flags)
        gpu.release_with(self, gpu.calls.destroy_event, self.event)


class Fetcher:
    """Landings are used again, because allocating or freeing one waits for the GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._spare: defaultdict[int, list[_Landing]] = defaultdict(list)

    def __call__(self, array: DeviceArray) -> Callable[[], Array]:
        gpu, size = self._gpu, math.prod(array.shape) * array.dtype.itemsize
        with gpu:
            try:
                landing = self._spare[size].pop()
            except IndexError:
                landing = _Landing(gpu, size)
            use_on(gpu, [array], gpu.stream_number)
            ends = landing.block.host_address, address_of(array)
            gpu.call(gpu.calls.queue_download, *ends, size, gpu.stream)
            gpu.call(gpu.calls.record_event, landing.event, gpu.stream)

        @cache
        def arrival() -> Array:
            with gpu:
                gpu.call(gpu.calls.await_event, landing.event)
            contents = landing.block.array.view(array.dtype).reshape(array.shape).copy()
            self._spare[size].append(landing)
            return contents

        return arrival
