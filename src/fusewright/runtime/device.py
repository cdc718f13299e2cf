"""What every device offers: it loads a compiled plan, which can then be run and timed."""

from __future__ import annotations

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import is_dynamic, measure
from fusewright.core.index import Atom, Index
from fusewright.core.system import host_memory
from fusewright.errors import DeviceError, InputError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel.ir import Kernel
from fusewright.plan.arena import Arena, plan_arena
from fusewright.plan.launches import Plan
from fusewright.plan.overlap import check_overlap
from fusewright.runtime import dlpack, host
from fusewright.runtime.peers import Peers
from fusewright.simulator import Report
from fusewright.target.chip import Chip
from fusewright.target.compile import Code, generate

_NO_CLOCK = "the simulator checks kernels, and cannot time them"


class AnyArray(Protocol):
    """An array on the host or on a device. `np.asarray` brings it to the host."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __array__(self) -> Array: ...


Feeds = Mapping[str, AnyArray]


class LiveSizes(NamedTuple):
    """What a run's sizes come to, for a plan with run-time extents."""

    scalars: tuple[int, ...] = ()
    shapes: Mapping[str, tuple[int, ...]] = MappingProxyType({})  # of the outputs
    sizes: Mapping[str, int] = MappingProxyType({})

    def shape(self, output: Buffer) -> tuple[int, ...]:
        return self.shapes.get(output.name, output.shape)


class CompiledPlan:
    """A plan with its memory laid out, its overlaps proved safe, and its machine code."""

    def __init__(self, plan: Plan, chip: Chip) -> None:
        self.plan, self.chip = plan, chip
        self.arena = plan_arena(plan.launches)
        check_overlap(plan.launches, self.arena)

    def at(self, sizes: Mapping[str, int]) -> LiveSizes:
        known: dict[Atom, Any] = {}

        def value(extent: Index | int | None) -> int:
            assert extent is not None
            return int(measure(Index.of(extent), sizes, known))

        shapes = {each.name: tuple(map(value, each.shape)) for each in self.plan.outputs}
        return LiveSizes(tuple(value(each.extent) for each in self.plan.scalars), shapes, sizes)

    def bytes_in(self, scalars: Sequence[int]) -> Callable[[int], int]:
        """Gives a buffer's number of bytes in a run with these scalars."""
        given = dict(zip((each.extent for each in self.plan.scalars), scalars, strict=False))
        return lambda count: given[Index.of(count)] if is_dynamic(count) else count

    def buffers(self, role: Role) -> list[Buffer]:
        """Those of one role that the launches use, in order."""
        used = (buffer for launch in self.plan.variants for buffer in launch.arguments)
        return [buffer for buffer in dict.fromkeys(used) if buffer.role is role]

    @cached_property
    def code(self) -> dict[Kernel, Code]:
        """Generated on first use, because the simulator needs none."""
        launches = (*self.plan.setup, *self.plan.variants)
        kernels = list(dict.fromkeys(launch.kernel for launch in launches))
        return dict(zip(kernels, generate(kernels, self.chip), strict=True))

    def check_room(
        self, device: str, free_bytes: int, arena: Arena, size: Callable[[int], int]
    ) -> None:
        """Counts what a run writes, since inputs and weights may be on the device already.

        A host lends memory that it does not have, and kills the process that then uses it.
        """
        outputs = self.plan.outputs
        if (needed := arena.bytes + sum(size(output.bytes) for output in outputs)) <= free_bytes:
            return
        largest = max([*outputs, *arena.offsets], key=lambda buffer: size(buffer.bytes))
        name = f"the output {largest.name!r}"
        if largest.role is not Role.OUTPUT:
            writer = next(each for each in self.plan.variants if largest in each.arguments)
            name = f"a result of node {writer.origins[-1]!r}" if writer.origins else "a temporary"
        amount = f", of {size(largest.bytes):,} bytes" if is_dynamic(largest.size) else ""
        raise DeviceError(
            f"a run needs {needed:,} bytes of memory, but {device} has {free_bytes:,} free: "
            f"{name} is {largest.dtype}{list(largest.shape)}{amount}; "
            "use smaller shapes, or a device with more memory"
        )


class LoadedPlan(ABC):
    """A plan on a device. Feeds have the plan's types and shapes; any thread may call."""

    @abstractmethod
    def run(self, feeds: Feeds, live: LiveSizes = LiveSizes()) -> dict[str, AnyArray]:
        """The outputs by name, which no later run overwrites."""

    def run_at(self, addresses: list[int], scalars: tuple[Any, ...], stream: int) -> Report | None:
        """Runs on the caller's memory, whose sizes and alignment the caller has checked.

        A GPU queues the run on the stream with this handle, or for 0 on the default one, and does
        not wait. Only the simulator gives a report, which is of the last launch.
        """
        raise NotImplementedError

    def time_runs(self, feeds: Feeds, repeats: int, live: LiveSizes = LiveSizes()) -> list[float]:
        """Samples of the seconds of all launches together, without copies to or from the host."""
        raise DeviceError(_NO_CLOCK)

    def time_launches(
        self, feeds: Feeds, repeats: int, live: LiveSizes = LiveSizes()
    ) -> list[float]:
        """The median seconds of each launch alone."""
        raise DeviceError(_NO_CLOCK)

    def time_run(self, feeds: Feeds, repeats: int = 30) -> float:
        return statistics.median(self.time_runs(feeds, repeats))

    def wait(self) -> None:  # noqa: B027
        """Returns once its runs are done, and raises what they found."""


class Arrays:
    """What the host does with a device's arrays between stages. The defaults suit its own."""

    def resident(self, tensor: AnyArray) -> AnyArray:
        """The tensor where kernels can read it."""
        return tensor

    def front(self, tensor: AnyArray, rows: int) -> AnyArray:
        """A view."""
        return np.asarray(tensor)[:rows]

    def stack(self, tensors: Sequence[AnyArray]) -> AnyArray:
        return np.stack([np.asarray(each) for each in tensors])


class Device(Arrays, ABC):
    """Plans that are loaded by one `Device` object share their constants.

    State is a feed that a run changes where it lies. The defaults here keep it on the host.
    A device `is_lent` if another library allocates its plans' outputs, and calls their `run_at`.
    """

    name: str
    lookahead = 0  # runs to queue past the one that is awaited, so that it never idles
    peers: Peers | None = None  # for the plans that have collectives

    @abstractmethod
    def load(self, compiled: CompiledPlan) -> LoadedPlan: ...

    def zeros(self, dtype: DType, shape: tuple[int, ...]) -> AnyArray:
        """An array in this device's memory, which any of its plans can take as state."""
        block = host.allocate_sparse(math.prod(shape) * dtype.bytes)
        return block.array.view(dtype.numpy).reshape(shape)

    def copy_of(self, array: Array) -> AnyArray:
        """Like `zeros`, with these contents."""
        return np.array(array, order="C")

    def fetch(self, tensor: AnyArray) -> Callable[[], Array]:
        """Gives what waits for a tensor as the runs so far leave it, and not for later runs."""
        return np.array(tensor).copy

    def free_bytes(self) -> int:
        return host_memory.total_bytes()  # the weights may have been read already

    def accept(self, value: object) -> AnyArray:
        """A caller's array as this device's plans take it, without a copy."""
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        place = dlpack.place_of(value)
        if place.kind not in dlpack.HOST_KINDS:
            raise InputError(f"it is on {place}, but the program runs on {self.name}")
        return dlpack.borrow(value).as_host_array()
