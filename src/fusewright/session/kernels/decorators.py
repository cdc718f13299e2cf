"""`kernel`, and what a kernel is to its caller."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import TYPE_CHECKING, Any, Self, cast

from fusewright.errors import InputError
from fusewright.language.definition import Definition, define
from fusewright.language.specialise import MOST_BLOCKS
from fusewright.session.kernels.handles import Handle, is_compiling, new_handle
from fusewright.session.kernels.launcher import Launcher

if TYPE_CHECKING:
    from fusewright.simulator import Report
    from fusewright.target.chip import Chip
    from fusewright.target.compile import Code

Grid = int | tuple[int, ...]
Recorded = tuple["KernelCall", tuple[Any, ...], dict[str, Any]]

# While an operator is expanded, its launch is only noted.
RECORDING: ContextVar[list[Recorded] | None] = ContextVar("recording", default=None)


def kernel(function: Callable[..., None]) -> UserKernel:
    """Makes a kernel of a function that says what one thread does."""
    return UserKernel(define(function), cast(FunctionType, function))


def traced_by_torch(handle: Handle, configs: Sequence[Any] = ()) -> Any:
    from fusewright.session.kernels.torch_tracing import TracedKernel  # which imports PyTorch

    return TracedKernel(handle, configs)


class UserKernel:
    """`kernel[blocks, threads](*arguments)` launches it, and traces it first if need be."""

    def __init__(self, definition: Definition, source: FunctionType) -> None:
        self.launcher = Launcher(definition, source, "auto", simulate=False)
        self.handle = new_handle(self, definition.name)
        self._others: dict[tuple[str, bool], Any] = {self.handle[1:]: self}
        functools.update_wrapper(self, source, updated=())

    def on(self, target: str, *, simulate: bool = False) -> Self:
        """The same kernel for "cuda", "hip", "cpu" or a chip's name, or for the simulator."""
        if is_compiling():
            return cast(Self, traced_by_torch(self.handle).on(target, simulate=simulate))
        if (target, simulate) not in self._others:
            other = self._others[target, simulate] = copy.copy(self)
            other.launcher = self.launcher.on(target, simulate=simulate)
            other.handle = self.handle[0], target, simulate
        found: Self = self._others[target, simulate]
        return found

    @property
    def chip(self) -> Chip:
        """Its target's chip, for choosing tile sizes. Of several GPUs, it is the first's."""
        return cast(
            "Chip", (traced_by_torch(self.handle) if is_compiling() else self.launcher).chip
        )

    def __getitem__(self, geometry: tuple[Grid, int]) -> KernelCall:
        return KernelCall(self, geometry)

    def stored(
        self, geometry: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], **_: bool
    ) -> list[Any]:
        """The arrays that such a launch stores to."""
        return self.launcher.stored(KernelCall(self, geometry), arguments, keywords)

    def __call__(self, *arguments: object, **keywords: object) -> None:
        name = self.launcher.definition.name
        raise InputError(f"a kernel is launched as `{name}[blocks, threads](...)`")


class KernelCall:
    """A kernel with its grid and its block. It can be kept, and called many times."""

    __slots__ = ("blocks", "grid", "kernel", "threads")

    def __init__(self, kernel: UserKernel, geometry: Any) -> None:
        try:
            extents, threads = geometry
            # `torch.compile` takes a size that varies for an int, and `index` would pin it.
            if isinstance(extents, tuple):
                self.grid = tuple([n if type(n) is int else operator.index(n) for n in extents])
                self.blocks = (
                    math.prod(self.grid) if 0 < len(extents) <= 3 and min(extents) >= 0 else -1
                )
            else:
                self.blocks = extents if type(extents) is int else operator.index(extents)
                self.grid = (self.blocks,)
            self.kernel, self.threads = kernel, operator.index(threads)
        except (TypeError, ValueError):
            self.blocks = -1
        if not 0 <= self.blocks <= MOST_BLOCKS:
            raise InputError(
                f"a launch is `[blocks, threads]`, where `blocks` is an integer or up to three, "
                f"for 0 to {MOST_BLOCKS:,} blocks in all, and not {geometry!r}"
            )

    @property
    def launcher(self) -> Launcher:
        return self.kernel.launcher

    def __call__(self, *arguments: Any, **keywords: Any) -> Report | None:
        """Only the simulator gives a report."""
        if is_compiling():
            traced = traced_by_torch(self.kernel.handle)[self.grid, self.threads]
            return cast("Report | None", traced(*arguments, **keywords))
        if (recorded := RECORDING.get()) is not None:
            recorded.append((self, arguments, keywords))
            return None
        launcher = self.kernel.launcher
        return launcher.run(self, *launcher.read(arguments, keywords))

    def compile(self, *arguments: Any, **keywords: Any) -> Code:
        """Its `name`, `assembly` and `binary`. Only the arrays' types and strides are looked at."""
        return self.launcher.compile(self, self.launcher.read(arguments, keywords)[0])
