"""`kernel` and `autotune`, and what a kernel is to its caller."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from types import FunctionType
from typing import Any, Self, cast

from fusewright.core.recent import Recent
from fusewright.errors import InputError, KernelError
from fusewright.kernel.printer import show
from fusewright.language.definition import Definition, define
from fusewright.language.specialise import MOST_BLOCKS
from fusewright.plan.tuning import fastest
from fusewright.session.kernels.handles import Handle, is_compiling, new_handle
from fusewright.session.kernels.launcher import MOST_REMEMBERED, Given, Launcher, exactly
from fusewright.session.kernels.runners import Runner
from fusewright.simulator import Report
from fusewright.target.chip import Chip
from fusewright.target.compile import Code

Config = Mapping[str, Any]
Grid = int | tuple[int, ...]
Recorded = tuple["KernelCall", tuple[Any, ...], dict[str, Any]]

# While an operator is expanded, its launch is only noted.
RECORDING: ContextVar[list[Recorded] | None] = ContextVar("recording", default=None)


def kernel(function: Callable[..., None]) -> UserKernel:
    """Makes a kernel of a function that says what one thread does."""
    return UserKernel(define(function), cast(FunctionType, function))


def traced_by_torch(handle: Handle, configs: Sequence[Any] = ()) -> Any:
    from fusewright.session.kernels.torch_operator import TracedKernel  # which imports PyTorch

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
        given, addresses, scalars = launcher.read(arguments, keywords)
        return launcher.prepare(self, given).run(addresses, scalars, self)

    def compile(self, *arguments: Any, **keywords: Any) -> Code:
        """Its `name`, `assembly` and `binary`. Only the arrays' types and strides are looked at."""
        return self.launcher.compile(self, self.launcher.read(arguments, keywords)[0])


def autotune(configs: Iterable[Config]) -> Callable[[UserKernel], TunedKernel]:
    """Goes above `kernel`. Each config gives values to some of its `Const` parameters."""
    return functools.partial(TunedKernel, configs=[dict(config) for config in configs])


class TunedKernel:
    """In `kernel[blocks, threads]`, either may be a function of the config."""

    def __init__(self, kernel: UserKernel, configs: list[Config]) -> None:
        if not isinstance(kernel, UserKernel) or not configs:
            raise KernelError("`autotune` takes at least one config, and goes above `fl.kernel`")
        self._kernel, self.configs = kernel, configs
        self._names = [formal.name for formal in kernel.launcher.constants]
        for config in configs:
            if config.keys() != configs[0].keys() or not config.keys() <= set(self._names):
                raise KernelError(
                    f"every config of {kernel.launcher.definition.name} sets the same ones of its "
                    f"constants {self._names}, unlike {config}"
                )
        self._winners = Recent[Hashable, tuple[Config, Given, Runner]](MOST_REMEMBERED)
        self._others: dict[UserKernel, Any] = {kernel: self}
        self.handle = new_handle(self, kernel.launcher.definition.name, *kernel.handle[1:])
        self.best: Config | None = None  # the config of the latest launch

    def on(self, target: str, *, simulate: bool = False) -> Self:
        if is_compiling():
            traced = traced_by_torch(self.handle, self.configs)
            return cast(Self, traced.on(target, simulate=simulate))
        kernel = self._kernel.on(target, simulate=simulate)
        if kernel not in self._others:
            other = self._others[kernel] = copy.copy(self)
            other._kernel, other._winners, other.best = kernel, Recent(MOST_REMEMBERED), None
            other.handle = self.handle[0], target, simulate
        return cast(Self, self._others[kernel])

    def __getitem__(
        self, geometry: tuple[Grid | Callable[[Config], Grid], int | Callable[[Config], int]]
    ) -> Callable[..., Report | None]:
        if not isinstance(geometry, tuple) or len(geometry) != 2:
            raise InputError(f"a launch is `[blocks, threads]`, and not {geometry!r}")
        return functools.partial(self._run, geometry)

    def stored(
        self,
        geometry: Any,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        *,
        launched: bool = False,
    ) -> list[Any]:
        """The arrays that any config stores to, or the one that was just `launched`."""
        found, launcher = [], self._kernel.launcher
        for config in [self.best] if launched and self.best else self.configs:
            with suppress(KernelError):
                launch = self._launch(geometry, config)
                found += launcher.stored(launch, arguments, {**keywords, **config})
        return found

    def _launch(self, geometry: Any, config: Config) -> KernelCall:
        blocks, threads = geometry
        blocks = blocks(config) if callable(blocks) else blocks
        return self._kernel[blocks, threads(config) if callable(threads) else threads]

    def _run(self, geometry: Any, /, *arguments: Any, **keywords: Any) -> Report | None:
        if is_compiling():
            traced = traced_by_torch(self.handle, self.configs)[geometry]
            return cast("Report | None", traced(*arguments, **keywords))
        launcher, first = self._kernel.launcher, self.configs[0]
        if not first.keys().isdisjoint(keywords):
            raise InputError(f"the arguments {list(first)} are tuned, and cannot be given")
        if RECORDING.get() is not None:  # an operator has no arrays to be timed on
            return self._launch(geometry, first)(*arguments, **keywords, **first)
        given, addresses, scalars = launcher.read(arguments, {**keywords, **first})
        key = given[0], *map(exactly, given[1])
        try:
            known = self._winners.get(key)
        except TypeError:
            raise launcher.unhashable(given) from None
        if known is None or not known[2].captures.are_current():
            known = self._winners.keep(key, self._search(geometry, given, addresses, scalars))
        self.best, given, _ = known
        launch = self._launch(geometry, self.best)
        return launcher.prepare(launch, given).run(addresses, scalars, launch)

    def _search(
        self, geometry: Any, given: Given, addresses: list[int], scalars: tuple[Any, ...]
    ) -> tuple[Config, Given, Runner]:
        """A config that the chip cannot run is passed over."""
        candidates, launches, refusals = [], [], []
        for config in self.configs:
            values = dict(zip(self._names, given.constants, strict=True)) | dict(config)
            chosen = given._replace(constants=tuple(values.values()))
            launch = self._launch(geometry, config)
            try:
                candidates.append((config, chosen, self._kernel.launcher.prepare(launch, chosen)))
                launches.append(launch)
            except KernelError as refusal:
                refusals.append(refusal)
        if not candidates:
            raise refusals[0]
        refusals.clear()  # their tracebacks hold the caller's frame, and so its arrays
        if len(candidates) == 1 or self.handle[2]:  # the simulator has no clock
            return candidates[0]
        runners = [runner for _, _, runner in candidates]
        texts = runners[0].device.name, *(show(each.traced.kernel) for each in runners)
        times = (
            r.time(addresses, scalars, each) for r, each in zip(runners, launches, strict=True)
        )
        return candidates[fastest("\n".join(texts), [*map(str, range(len(runners)))], times) or 0]
