"""`kernel` and `function`, and what a kernel is to its caller."""

from __future__ import annotations

import copy
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, cast

from fusewright.errors import InputError, KernelError
from fusewright.lang.annotations import formals
from fusewright.lang.handles import Handle, is_compiling, new_handle, unique_name
from fusewright.lang.specialise import MOST_BLOCKS, Definition
from fusewright.lang.syntax.source import rewritten
from fusewright.lang.tracer import current

if TYPE_CHECKING:
    from fusewright.kernel.simulator import Report
    from fusewright.lang.launcher import Launcher
    from fusewright.target.chip import Chip
    from fusewright.target.compile import Code

_P = ParamSpec("_P")
_R = TypeVar("_R")
Grid = int | tuple[int, ...]
Recorded = tuple["Launch", tuple[Any, ...], dict[str, Any]]

# While an operator is expanded, its launch is only noted.
RECORDING: ContextVar[list[Recorded] | None] = ContextVar("recording", default=None)


def kernel(function: Callable[..., None]) -> Kernel:
    """Makes a kernel of a function that says what one thread does."""
    plain = _plain(function)
    traceable = rewritten(plain)
    name = re.sub(r"\W", "_", plain.__name__, flags=re.ASCII)
    name = name if name.strip("_") else "kernel"
    return Kernel(Definition(name, traceable or plain, formals(plain), bool(traceable)), plain)


def function(helper: Callable[_P, _R]) -> Callable[_P, _R]:
    """Lets a kernel's helper use `if`, `for` and `while` on run-time values. It is inlined."""
    plain = _plain(helper)
    traceable = rewritten(plain)

    @functools.wraps(plain)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        if traceable is None:
            current().unread.append(plain.__name__)
        result: _R = (traceable or plain)(*arguments, **keywords)
        return result

    vars(call)["unique_name"] = unique_name(plain.__name__)
    return call


def _plain(function: object) -> FunctionType:
    if not isinstance(function, FunctionType):
        raise KernelError(f"this decorates a Python function, not a {type(function).__name__}")
    return function


def traced_by_torch(handle: Handle, configs: Sequence[Any] = ()) -> Any:
    from fusewright.lang.torch_tracing import TracedKernel  # which imports PyTorch

    return TracedKernel(handle, configs)


class Kernel:
    """`kernel[blocks, threads](*arguments)` launches it, and traces it first if need be."""

    def __init__(self, definition: Definition, source: FunctionType) -> None:
        # The runtime is itself a user of the language, so it cannot be imported along with it.
        from fusewright.lang.launcher import Launcher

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

    def __getitem__(self, geometry: tuple[Grid, int]) -> Launch:
        return Launch(self, geometry)

    def stored(
        self, geometry: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], **_: bool
    ) -> list[Any]:
        """The arrays that such a launch stores to."""
        return self.launcher.stored(Launch(self, geometry), arguments, keywords)

    def __call__(self, *arguments: object, **keywords: object) -> None:
        name = self.launcher.definition.name
        raise InputError(f"a kernel is launched as `{name}[blocks, threads](...)`")


class Launch:
    """A kernel with its grid and its block. It can be kept, and called many times."""

    __slots__ = ("blocks", "grid", "kernel", "threads")

    def __init__(self, kernel: Kernel, geometry: Any) -> None:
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
