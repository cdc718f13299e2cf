"""Runs a plan's own kernels one launch at a time, and brings what each stores to the host."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.fusion.buffer import Buffer, Role
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, LoadedPlan
from fusewright.runtime.simulator import SimulatorDevice

_POISON = 0xFF  # NaN in most float types, so that an element that is never written stands out
_MOST_LOADED = 64  # for the launches that a loop repeats


class Stepper:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._loaded = functools.lru_cache(_MOST_LOADED)(self._load)

    def launch(
        self,
        compiled: CompiledPlan,
        launch: Launch,
        results: Collection[Buffer],
        values: Mapping[Buffer, Array],
    ) -> dict[Buffer, Array]:
        """`values` has what the inputs and the earlier launches hold. They are not changed."""
        read = tuple(b for b in dict.fromkeys(launch.arguments) if b in values and b not in results)
        loaded = self._loaded(compiled, launch, read, tuple(results))
        given: list[AnyArray] = [values[buffer].reshape(-1) for buffer in read]
        for buffer in results:
            before = values[buffer] if buffer in values else _poisoned(buffer)
            given.append(self._device.copy_of(before.reshape(-1)))
        loaded.run({str(place): tensor for place, tensor in enumerate(given)})
        loaded.wait()
        filled = zip(results, given[len(read) :], strict=True)
        return {buffer: np.asarray(tensor).reshape(buffer.shape) for buffer, tensor in filled}

    def _load(
        self,
        compiled: CompiledPlan,
        launch: Launch,
        read: tuple[Buffer, ...],
        results: tuple[Buffer, ...],
    ) -> LoadedPlan:
        """Results become state, since a kernel may update only part of one."""
        fed = {
            old: Buffer(
                str(place), Role.INPUT if old in read else Role.STATE, old.dtype, (old.size,)
            )
            for place, old in enumerate((*read, *results))
        }
        alone = replace(launch, arguments=tuple(fed.get(each, each) for each in launch.arguments))
        packed = {buffer for buffer in launch.arguments if buffer.role is Role.PACKED}
        setup = tuple(each for each in compiled.plan.setup if not packed.isdisjoint(each.arguments))
        excerpt = CompiledPlan(Plan(tuple(fed.values()), (), setup, (alone,)), compiled.chip)
        if not isinstance(self._device, SimulatorDevice):  # which needs none
            excerpt.code = {each.kernel: compiled.code[each.kernel] for each in (*setup, alone)}
        return self._device.load(excerpt)


def _poisoned(buffer: Buffer) -> Array:
    byte = 1 if buffer.dtype is DType.BOOL else _POISON
    return np.full(buffer.bytes, byte, np.uint8).view(buffer.dtype.numpy)
