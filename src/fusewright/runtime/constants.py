"""Puts constants on a device once, and shares them between the plans of one model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakValueDictionary

from fusewright.core.dtypes import Array
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel.ir import Access
from fusewright.plan.launches import Launch
from fusewright.runtime.device import CompiledPlan


class Block(Protocol):
    """A device's memory, freed with this object."""

    @property
    def address(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Resident:
    """A constant on the device."""

    block: Block
    sources: Sequence[Array]  # kept, so that the addresses in its key cannot be used again


class Constants:
    """A constant stays on the device while any loaded plan holds its `Resident`."""

    def __init__(self, allocate: Callable[[int], Block], upload: Callable[[Array], Block]) -> None:
        self._allocate, self._upload = allocate, upload
        self._residents: WeakValueDictionary[Hashable, Resident] = WeakValueDictionary()

    def place(
        self, compiled: CompiledPlan, launch_once: Callable[[Launch, list[int]], None]
    ) -> dict[Buffer, Resident]:
        """The constants that the launches read. What only `setup` reads is freed as it goes."""
        plan = compiled.plan
        kept = dict.fromkeys(compiled.buffers(Role.CONSTANT) + compiled.buffers(Role.PACKED))
        last_use = {buffer: launch for launch in plan.setup for buffer in launch.arguments}
        placed: dict[Buffer, Resident] = {}
        for launch in plan.setup:
            self._pack(launch, compiled.code[launch.kernel].binary, placed, launch_once)
            for buffer in launch.arguments:
                if last_use[buffer] is launch and buffer not in kept:
                    placed.pop(buffer, None)
        return {buffer: placed.get(buffer) or self._resident(buffer) for buffer in kept}

    def _pack(
        self,
        launch: Launch,
        binary: bytes,
        placed: dict[Buffer, Resident],
        launch_once: Callable[[Launch, list[int]], None],
    ) -> None:
        kernel = launch.kernel
        bound = zip(kernel.parameters, launch.arguments, strict=True)
        (result,) = (buffer for parameter, buffer in bound if parameter.access is Access.WRITE)
        sources = [buffer for buffer in launch.arguments if buffer is not result]
        arrays = [_data(buffer) for buffer in sources]
        key = binary, kernel.blocks, kernel.threads, result.bytes, *map(_identity, arrays)
        if packed := self._residents.get(key):
            placed[result] = packed
            return
        placed[result] = Resident(self._allocate(result.bytes), arrays)
        placed.update((buffer, self._resident(buffer)) for buffer in sources)
        launch_once(launch, [placed[buffer].block.address for buffer in launch.arguments])
        self._residents[key] = placed[result]

    def _resident(self, buffer: Buffer) -> Resident:
        data = _data(buffer)
        resident = self._residents.get(key := _identity(data))
        if resident is None:
            resident = self._residents[key] = Resident(self._upload(data), [data])
        return resident


def _data(buffer: Buffer) -> Array:
    assert buffer.role is Role.CONSTANT and buffer.data is not None, buffer
    return buffer.data


def _identity(array: Array) -> Hashable:
    """Equal for one array, and for views of the same elements that were made anew."""
    layout = array.nbytes if array.flags.c_contiguous else (array.shape, array.strides)
    return array.ctypes.data, array.dtype, layout
