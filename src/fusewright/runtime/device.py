"""What every device offers: it loads a compiled plan, which can then be run and timed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from fusewright.dtypes import Array
from fusewright.errors import InputError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel.ir import Kernel
from fusewright.runtime import dlpack
from fusewright.runtime.arena import plan_arena
from fusewright.runtime.overlap import check_overlap
from fusewright.schedule.plan import Plan
from fusewright.target.chip import Chip
from fusewright.target.compile import Code, generate


class Tensor(Protocol):
    """An array on the host or on a device. `np.asarray` brings it to the host."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __array__(self) -> Array: ...


Feeds = Mapping[str, Tensor]


class CompiledPlan:
    """A plan with its memory laid out, its overlaps proved safe, and its machine code."""

    def __init__(self, plan: Plan, chip: Chip) -> None:
        self.plan, self.chip = plan, chip
        self.arena = plan_arena(plan.launches)
        check_overlap(plan.launches, self.arena)

    def buffers(self, role: Role) -> list[Buffer]:
        """Those of one role that the launches use, in order."""
        used = (buffer for launch in self.plan.launches for buffer in launch.arguments)
        return [buffer for buffer in dict.fromkeys(used) if buffer.role is role]

    @cached_property
    def code(self) -> dict[Kernel, Code]:
        """Generated on first use, because the simulator needs none."""
        launches = (*self.plan.setup, *self.plan.launches)
        kernels = list(dict.fromkeys(launch.kernel for launch in launches))
        return dict(zip(kernels, generate(kernels, self.chip), strict=True))


class LoadedPlan(ABC):
    """A plan on a device. Feeds have the plan's types and shapes; any thread may call."""

    @abstractmethod
    def run(self, feeds: Feeds) -> dict[str, Tensor]:
        """The outputs by name, which no later run overwrites."""

    @abstractmethod
    def time_run(self, feeds: Feeds, repeats: int = 30) -> float:
        """The median seconds of all launches together, without copies to or from the host."""

    @abstractmethod
    def time_launches(self, feeds: Feeds, repeats: int = 30) -> list[float]:
        """The median seconds of each launch alone."""


class Device(ABC):
    """Plans that are loaded by one `Device` object share their constants."""

    name: str

    @abstractmethod
    def load(self, compiled: CompiledPlan) -> LoadedPlan: ...

    def accept(self, value: object) -> Tensor:
        """A caller's array as this device's plans take it, without a copy."""
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        place = dlpack.place_of(value)
        if place.kind not in dlpack.HOST_KINDS:
            raise InputError(f"it is on {place}, but the program runs on {self.name}")
        return dlpack.borrow(value).as_host_array()
