"""`autotune`: a kernel that times a few choices of its constants, and keeps the fastest."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, cast

from fusewright.core.recent import Recent
from fusewright.errors import InputError, KernelError
from fusewright.kernel.printer import show
from fusewright.plan.tuning import fastest
from fusewright.session.kernels.decorators import (
    RECORDING,
    Grid,
    KernelCall,
    UserKernel,
    traced_by_torch,
)
from fusewright.session.kernels.handles import is_compiling, new_handle
from fusewright.session.kernels.launcher import MOST_REMEMBERED, Given, PreparedLaunch, exactly

if TYPE_CHECKING:
    from fusewright.simulator import Report

Config = Mapping[str, Any]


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
        self._winners = Recent[Hashable, tuple[Config, Given, PreparedLaunch]](MOST_REMEMBERED)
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
            launch = traced_by_torch(self.handle, self.configs)[geometry]
            return cast("Report | None", launch(*arguments, **keywords))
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
        return launcher.run(self._launch(geometry, self.best), given, addresses, scalars)

    def _search(
        self, geometry: Any, given: Given, addresses: list[int], scalars: tuple[Any, ...]
    ) -> tuple[Config, Given, PreparedLaunch]:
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
        runners = [prepared.runner for _, _, prepared in candidates]
        if len(candidates) == 1 or self.handle[2]:  # the simulator has no clock
            return candidates[0]
        subject = "\n".join([runners[0].name, *(show(each.traced.kernel) for each in runners)])
        times = (
            prepared.runner.time(addresses, (*scalars, *prepared.rows, *each.grid, each.blocks))
            for (_, _, prepared), each in zip(candidates, launches, strict=True)
        )
        return candidates[fastest(subject, [*map(str, range(len(candidates)))], times) or 0]
