"""Devices that take the place of a real one: to watch its runs, or because it is absent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.fusion.buffer import Buffer
from fusewright.graph import reference
from fusewright.graph.nodes import Graph
from fusewright.plan.launches import Plan
from fusewright.runtime import host
from fusewright.runtime.device import (
    EXACT,
    AnyArray,
    CompiledPlan,
    Device,
    Feeds,
    LiveSizes,
    LoadedPlan,
)

Watcher = Callable[[CompiledPlan, LoadedPlan, Feeds, LiveSizes], dict[str, AnyArray]]


def at_capacity(plan: Plan, feeds: Feeds, live: LiveSizes) -> dict[Buffer, Array]:
    """What a run supplies, each in the whole of its buffer, which may have room to spare."""
    given: dict[Buffer, object] = {buffer: feeds[buffer.name] for buffer in plan.inputs}
    if plan.extents:
        given[plan.extents] = live.scalars
    values = {}
    for buffer, feed in given.items():
        flat = np.asarray(feed).astype(buffer.dtype.numpy, copy=False).reshape(-1)
        spare = np.zeros(buffer.size - flat.size, flat.dtype)
        values[buffer] = (np.concatenate([flat, spare]) if spare.size else flat).reshape(
            buffer.shape
        )
    return values


class _Examined(LoadedPlan):
    def __init__(
        self, run: Callable[[Feeds, LiveSizes], dict[str, AnyArray]], wait: Callable[[], None]
    ) -> None:
        self._run, self._wait = run, wait

    def run(self, feeds: Feeds, live: LiveSizes = EXACT) -> dict[str, AnyArray]:
        return self._run(feeds, live)

    def wait(self) -> None:
        self._wait()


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

        def run(feeds: Feeds, live: LiveSizes) -> dict[str, AnyArray]:
            watcher = self.watcher
            return watcher(compiled, loaded, feeds, live) if watcher else loaded.run(feeds, live)

        return _Examined(run, loaded.wait)


class ReferenceDevice(Device):
    """Loads nothing. A run evaluates the plan's graph, which shows the stages that come next."""

    name = "the reference"

    def __init__(self, graph_of: Callable[[CompiledPlan], Graph]) -> None:
        self._graph_of = graph_of

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        def run(feeds: Feeds, live: LiveSizes) -> dict[str, AnyArray]:
            plan = compiled.plan
            given = {b.name: value for b, value in at_capacity(plan, feeds, live).items()}
            found = reference.evaluate(self._graph_of(compiled), given)
            return {b.name: host.front(found[b.name], live.shape(b)) for b in plan.outputs}

        return _Examined(run, lambda: None)
