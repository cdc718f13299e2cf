"""The flags that kernels set on a bad index or divisor. They lie in the host's memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fusewright.errors import InputError, KernelError
from fusewright.fusion.buffer import Role
from fusewright.runtime import host
from fusewright.runtime.device import CompiledPlan
from fusewright.schedule.frame import ZERO_DIVISOR

_STRIDE = 16  # a GPU kernel's parameters are aligned to this
_MOST_NAMED = 12


class Faults:
    def __init__(self, compiled: CompiledPlan, allocate: Callable[[int], host.HostBlock]) -> None:
        buffers = compiled.buffers(Role.FAULT)
        self._launches = compiled.plan.launches
        self._block = (allocate if buffers else host.allocate)(len(buffers) * _STRIDE)
        self._words = self._block.array.view(np.uint32)[:: _STRIDE // 4]
        self._words.fill(0)
        self.flags = {b: self._words[place : place + 1] for place, b in enumerate(buffers)}
        self.addresses = {b: self._block.address + i * _STRIDE for i, b in enumerate(buffers)}

    @property
    def any_set(self) -> bool:
        return bool(self.flags and np.count_nonzero(self._words))

    def check(self, when: str = "") -> None:
        """Raises if a flag is set, and clears them all. No launch may be running."""
        if not self.any_set:
            return
        raised = {buffer: int(flag[0]) for buffer, flag in self.flags.items() if flag[0]}
        self._words.fill(0)
        # Later launches may only be passing on what the first one read in place of the element.
        launch = next(each for each in self._launches if raised.keys() & each.arguments)
        if launch.checked:
            raise KernelError(
                f"{launch.checked[raised[launch.arguments[-1]] - 1]} is out of bounds"
            )
        names = ", ".join(launch.origins[:_MOST_NAMED]) or f"kernel {launch.kernel.name}"
        more = len(launch.origins) - _MOST_NAMED
        others = f" and {more} more" if more > 0 else ""
        if all(each.name.endswith(ZERO_DIVISOR.name) for each in raised.keys() & launch.arguments):
            raise InputError(
                f"{when}an integer is divided by zero in {launch.origins[-1]}; "
                "no element of its divisor may be zero"
            )
        raise InputError(
            f"{when}an index is out of range in {names}{others}; "
            "an index must be below the size of the axis that it selects from"
        )
