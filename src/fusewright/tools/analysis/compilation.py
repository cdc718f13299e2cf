"""A model that is compiled as a program would be, with what each of its plans was made from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fusewright import passes
from fusewright.core.dtypes import Array
from fusewright.passes import Derivation
from fusewright.plan.launches import Plan
from fusewright.runtime.device import CompiledPlan, Device
from fusewright.runtime.targets import Target
from fusewright.session.executable import Compiler, Executable
from fusewright.session.recipe import Recipe
from fusewright.session.stages import graph_for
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
        compiler = Compiler(target, self.device, tune=tune, observe=self._derivations.__setitem__)
        self.executable = Executable(recipe.signature, recipe.graphs, compiler)
        if saved:
            snapshot = saved.snapshot()
            exact = {k: plan for k, plan in snapshot.plans.items() if not plan.plan.extents}
            self.executable.restore(replace(snapshot, plans=exact))
        self.sized, self.tensors = self.executable.prepare(self.feeds)

    def run(self) -> dict[str, Array]:
        return {name: np.asarray(each) for name, each in self.sized.run(self.tensors).items()}

    @property
    def has_stages(self) -> bool:
        return self.sized.whole.rest is not None

    @property
    def plans(self) -> list[CompiledPlan]:
        """Those of the latest run, in order. A loop's comes once for each trip."""
        return self.sized.whole.ran

    def derivation(self, compiled: CompiledPlan) -> Derivation:
        if compiled.plan not in self._derivations:  # it was saved, by this same build
            graph = graph_for(self.recipe.graphs, self.feeds)
            again = passes.plan(graph, compiled.chip, None, self._derivations.__setitem__)
            self._derivations[compiled.plan] = self._derivations.pop(again)
        return self._derivations[compiled.plan]
