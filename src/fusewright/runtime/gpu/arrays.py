"""Arrays on the GPU: the caller's, and the outputs that are handed to the caller."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fusewright.core.dtypes import Array
from fusewright.core.system.lifetimes import hidden
from fusewright.fusion.buffer import Buffer
from fusewright.runtime import dlpack
from fusewright.runtime.gpu.driver import Gpu, RunOrder
from fusewright.runtime.gpu.memory import DeviceBlock, PinnedBlock, download
from fusewright.runtime.libraries import CurrentStream
from fusewright.runtime.workspace import Faults, with_spare

_PER_THREAD = 2  # one number, for a stream that differs in each thread


class Origin(NamedTuple):
    """Where an array's contents come from."""

    writer: RunOrder | int  # a plan's runs, or the stream on which it is ready
    current_stream: CurrentStream | None = None  # of the library that it, or a run's input, is from
    faults: Faults | None = None


class DeviceArray:
    """A dense array on the GPU. `torch.from_dlpack` and its like share it; `np.asarray` waits."""

    __slots__ = ("_gpu", "_origin", "_view")

    def __init__(self, gpu: Gpu, view: dlpack.ExportedMemory, origin: Origin) -> None:
        self._gpu, self._view, self._origin = gpu, view, origin

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot reach the host without a copy")
        gpu, array = self._gpu, np.empty(self.shape, self.dtype)
        with gpu:
            _follow(gpu, self._origin.writer, 0)
            download(gpu, self._view.address, array)
        if self._origin.faults:
            self._origin.faults.check()
        return array if dtype is None else array.astype(dtype, copy=False)

    def is_on(self, gpu: Gpu) -> bool:
        return self._gpu is gpu

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._gpu.place.kind, self._gpu.place.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A capsule of the unversioned kind, which the protocol allows for any `max_version`."""
        gpu = self._gpu
        if copy or (dl_device is not None and tuple(dl_device) != gpu.place):
            raise BufferError("this array is only shared where it lies; np.asarray copies it")
        with gpu:
            use_on(gpu, [self], 0 if stream == gpu.dlpack_stream else stream or 0)
        return dlpack.lend(self._view, gpu.place)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on {self._gpu.place})"


def address_of(array: DeviceArray) -> int:
    return array._view.address


def front_of(array: DeviceArray, rows: int) -> DeviceArray:
    view = replace(array._view, shape=(rows, *array.shape[1:]), strides=None)
    return DeviceArray(array._gpu, view, array._origin)


def current_stream_of(arrays: Iterable[DeviceArray]) -> CurrentStream | None:
    for array in arrays:
        if array._origin.current_stream:
            return array._origin.current_stream
    return None


def use_on(gpu: Gpu, arrays: Sequence[DeviceArray], stream: int) -> list[DeviceArray]:
    """Makes a stream wait until they are written. Gives those that are another library's."""
    borrowed, writers = [], set()
    for array in arrays:
        writers.add(array._origin.writer)
        if type(lease := array._view.owner) is np.ndarray:
            lease.item().slot.readers.add(stream)
        else:
            borrowed.append(array)
    if stream != dlpack.UNORDERED:
        for writer in writers:
            _follow(gpu, writer, stream)
    return borrowed


def give_back(gpu: Gpu, borrowed: Sequence[DeviceArray], stream: int) -> None:
    """Their libraries may neither write to them nor free them before the stream gets this far."""
    for home in {array._origin.writer for array in borrowed}:
        assert isinstance(home, int)
        gpu.order(stream, home)
    gpu.hold(borrowed, stream)


def _follow(gpu: Gpu, writer: RunOrder | int, stream: int) -> None:
    if isinstance(writer, int):
        gpu.order(writer, stream)
    else:
        writer.precede(stream)


class _Slot:
    def __init__(self, block: DeviceBlock) -> None:
        self.block = block
        self.readers: set[int] = set()  # the streams that may still read it

    def lend(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], free: list[_Slot]
    ) -> dlpack.ExportedMemory:
        lease = hidden(_Lease(self, free))
        return dlpack.ExportedMemory(self.block.address, dtype, shape, None, lease)


class _Lease:
    """Returns a slot to its pool when the array and every consumer's view of it are gone."""

    __slots__ = ("_free", "slot")

    def __init__(self, slot: _Slot, free: list[_Slot]) -> None:
        self.slot, self._free = slot, free

    def __del__(self) -> None:
        self._free.append(self.slot)


def array_in(
    gpu: Gpu,
    block: DeviceBlock,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    current_stream: CurrentStream | None = None,
) -> DeviceArray:
    """It owns the block, which the default stream has written."""
    return DeviceArray(gpu, _Slot(block).lend(dtype, shape, []), Origin(0, current_stream))


class OutputPool:
    """Arrays for one output. It grows only while the caller holds all that it has."""

    def __init__(self, gpu: Gpu, buffer: Buffer) -> None:
        self._gpu, self._buffer, self._room = gpu, buffer, 0
        self._free: list[_Slot] = []

    def take(self, shape: tuple[int, ...], origin: Origin, stream: int) -> DeviceArray:
        """For a run on this stream to write."""
        buffer = self._buffer
        if (size := math.prod(shape) * buffer.dtype.bytes) > self._room:
            self._room, self._free = with_spare(size, self._room), []
        slot = self._free.pop() if self._free else _Slot(DeviceBlock(self._gpu, self._room))
        if slot.readers:
            if slot.readers != {stream} or stream == _PER_THREAD:
                self._gpu.follow_all_streams(stream)
            slot.readers.clear()
        return DeviceArray(self._gpu, slot.lend(buffer.dtype.numpy, shape, self._free), origin)


class _Landing:
    """Where one copy arrives, and the event that says when."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.block, self.event = PinnedBlock(gpu, size), gpu.event_of(self)


class Fetcher:
    """Reads arrays while later work is queued behind them.

    Landings are used again, because allocating or freeing one waits for the GPU.
    """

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
            use_on(gpu, [array], 0)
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
