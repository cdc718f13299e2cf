"""Devices that take the place of a real one: to watch its runs, or because it is absent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import DeviceError
from fusewright.fusion.buffer import Buffer
from fusewright.graph import reference
from fusewright.graph.nodes import Graph
from fusewright.runtime import host
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LoadedPlan, live_shape

Watcher = Callable[[CompiledPlan, LoadedPlan, Feeds], dict[str, AnyArray]]


def at_capacity(buffer: Buffer, feed: AnyArray) -> Array:
    """A feed in the whole of its buffer, which may have room to spare."""
    flat = np.asarray(feed).astype(buffer.dtype.numpy, copy=False).reshape(-1)
    spare = np.zeros(buffer.size - flat.size, flat.dtype)
    return (np.concatenate([flat, spare]) if spare.size else flat).reshape(buffer.shape)


class _Untimed(LoadedPlan):
    def __init__(
        self, run: Callable[[Feeds], dict[str, AnyArray]], wait: Callable[[], None]
    ) -> None:
        self._run, self._wait = run, wait

    def run(self, feeds: Feeds) -> dict[str, AnyArray]:
        return self._run(feeds)

    def wait(self) -> None:
        self._wait()

    def time_run(self, feeds: Feeds, repeats: int = 30) -> float:
        raise DeviceError("this plan is only being examined, and cannot be timed")

    def time_launches(self, feeds: Feeds, repeats: int = 30) -> list[float]:
        return [self.time_run(feeds, repeats)]


class Watched:
    """A device whose runs are left to `watcher`, while there is one."""

    def __init__(self, real: Device) -> None:
        self.real = real
        self.watcher: Watcher | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    @property
    def as_device(self) -> Device:
        return cast(Device, self)

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        loaded = self.real.load(compiled)

        def run(feeds: Feeds) -> dict[str, AnyArray]:
            return self.watcher(compiled, loaded, feeds) if self.watcher else loaded.run(feeds)

        return _Untimed(run, loaded.wait)


class ReferenceDevice(Device):
    """Loads nothing. A run evaluates the plan's graph, which shows the stages that come next."""

    name = "the reference"

    def __init__(self, graph_of: Callable[[CompiledPlan], Graph]) -> None:
        self._graph_of = graph_of

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        def run(feeds: Feeds) -> dict[str, AnyArray]:
            plan = compiled.plan
            given = {each.name: at_capacity(each, feeds[each.name]) for each in plan.inputs}
            found = reference.evaluate(self._graph_of(compiled), given)
            return {b.name: host.front(found[b.name], live_shape(b, feeds)) for b in plan.outputs}

        return _Untimed(run, lambda: None)
