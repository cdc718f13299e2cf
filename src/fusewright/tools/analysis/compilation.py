"""A model that is compiled as a program would be, with what each of its plans was made from."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from fusewright import passes
from fusewright.core.dtypes import Array
from fusewright.passes import Derivation
from fusewright.plan.launches import Plan
from fusewright.runtime.device import CompiledPlan, Device
from fusewright.runtime.targets import Target
from fusewright.session.executable import Executable
from fusewright.session.recipe import Recipe
from fusewright.session.stages import Staged, graph_for
from fusewright.tools.analysis.devices import ReferenceDevice


class Compilation:
    def __init__(
        self,
        recipe: Recipe,
        target: Target,
        feeds: Mapping[str, Array],
        device: Device | None,
        saved: Executable | None = None,
    ) -> None:
        """Takes the code that `saved` has for exactly these shapes, or else compiles.

        Without a device nothing is loaded, and the reference takes its place in a run.
        """
        self.recipe, self.target, self.feeds = recipe, target, feeds
        self._derivations: dict[Plan, Derivation] = {}
        self.device = device or ReferenceDevice(lambda each: self.derivation(each).graph)
        tune = recipe.tune and device is not None and not target.simulate
        self.executable = Executable(
            recipe.signature, recipe.graphs, target, tune=tune, device=self.device, lazy=True
        )
        if saved:
            snapshot = saved.snapshot()
            exact = tuple(each for each in snapshot.plans if each[2] is None)
            self.executable.restore(replace(snapshot, plans=exact))
        with self.recording():
            self.loaded, self.tensors = self.executable.prepare(self.feeds)

    def recording(self) -> AbstractContextManager[None]:
        """Runs need it too, since later stages are compiled as they are reached."""
        return passes.recording(self._derivations)

    def run(self) -> dict[str, Array]:
        with self.recording():
            return {name: np.asarray(each) for name, each in self.loaded.run(self.tensors).items()}

    @property
    def has_stages(self) -> bool:
        return isinstance(self.loaded, Staged)

    @property
    def plans(self) -> list[CompiledPlan]:
        """Those of the latest run, in order. A loop's comes once for each trip."""
        if isinstance(self.loaded, Staged):
            return self.loaded.ran
        return [self.executable.latest.compiled]

    def derivation(self, compiled: CompiledPlan) -> Derivation:
        if compiled.plan not in self._derivations:  # it was saved, by this same build
            graph = graph_for(self.recipe.graphs, self.feeds)
            _, self._derivations[compiled.plan] = passes.derive(graph, compiled.chip)
        return self._derivations[compiled.plan]
