"""Arrays on the GPU: the caller's, and the outputs that are handed to the caller."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fusewright.dtypes import Array
from fusewright.fusion.buffer import Buffer
from fusewright.runtime import dlpack
from fusewright.runtime.faults import Faults
from fusewright.runtime.gpu.driver import Gpu
from fusewright.runtime.gpu.memory import DeviceBlock, download

_UNORDERED = -1  # DLPack's stream for a consumer that orders its own work


class DeviceArray:
    """A dense array on the GPU. `torch.from_dlpack` and its like share it; `np.asarray` waits."""

    __slots__ = ("_faults", "_gpu", "_view")

    def __init__(self, gpu: Gpu, view: dlpack.View, faults: Faults | None = None) -> None:
        self._gpu, self._view, self._faults = gpu, view, faults

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot reach the host without a copy")
        array = np.empty(self.shape, self.dtype)
        with self._gpu:
            download(self._gpu, self._view.address, array)
        if self._faults:
            self._faults.check()
        return array if dtype is None else array.astype(dtype, copy=False)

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
        if copy or (dl_device is not None and tuple(dl_device) != self._gpu.place):
            raise BufferError("this array is only shared where it lies; np.asarray copies it")
        if stream not in (None, 0, self._gpu.stream_number):
            if isinstance(self._view.owner, _Lease):
                self._view.owner.slot.left_the_stream = True
            if stream != _UNORDERED:
                with self._gpu:
                    self._gpu.lead(stream)
        return dlpack.lend(self._view, self._gpu.place)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on {self._gpu.place})"


def address_of(array: DeviceArray) -> int:
    return array._view.address


def front_of(array: DeviceArray, rows: int) -> DeviceArray:
    view = replace(array._view, shape=(rows, *array.shape[1:]), strides=None)
    return DeviceArray(array._gpu, view, array._faults)


def is_borrowed(array: DeviceArray) -> bool:
    """Whether another library may give its memory to another stream once it is dropped."""
    return not isinstance(array._view.owner, _Lease)


class _Slot:
    def __init__(self, block: DeviceBlock) -> None:
        self.block = block
        self.left_the_stream = False  # so work that is not ordered with ours may still read it


class _Lease:
    """Returns a slot to its pool when the array and every consumer's view of it are gone."""

    __slots__ = ("_free", "slot")

    def __init__(self, slot: _Slot, free: list[_Slot]) -> None:
        self.slot, self._free = slot, free

    def __del__(self) -> None:
        self._free.append(self.slot)


def array_in(
    gpu: Gpu, block: DeviceBlock, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> DeviceArray:
    """It owns the block."""
    return DeviceArray(
        gpu, dlpack.View(block.address, dtype, shape, None, _Lease(_Slot(block), []))
    )


class OutputPool:
    """Arrays for one output. It grows only while the caller holds all that it has."""

    def __init__(self, gpu: Gpu, buffer: Buffer, faults: Faults) -> None:
        self._gpu, self._buffer, self._faults = gpu, buffer, faults
        self._free: list[_Slot] = []

    def take(self, shape: tuple[int, ...]) -> DeviceArray:
        buffer = self._buffer
        slot = self._free.pop() if self._free else _Slot(DeviceBlock(self._gpu, buffer.bytes))
        if slot.left_the_stream:
            self._gpu.follow_all_streams()
            slot.left_the_stream = False
        lease = _Lease(slot, self._free)
        view = dlpack.View(slot.block.address, buffer.dtype.numpy, shape, None, lease)
        return DeviceArray(self._gpu, view, self._faults)
