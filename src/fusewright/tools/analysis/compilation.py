"""A model that is compiled as a program would be, with what each of its plans was made from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fusewright import passes
from fusewright.core.dtypes import Array
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.groups import Fused, Group, OpaqueGroup
from fusewright.graph import reference
from fusewright.graph.nodes import at_sizes
from fusewright.kernel.ir import Access
from fusewright.passes import Derivation
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LiveSizes, LoadedPlan
from fusewright.runtime.targets import Target
from fusewright.session.compiler import Compiler
from fusewright.session.draft import Draft
from fusewright.session.executable import Executable
from fusewright.session.recipe import Recipe
from fusewright.session.snapshot import KeptPlan, Snapshot


class Compilation:
    def __init__(
        self,
        recipe: Recipe,
        target: Target,
        feeds: Mapping[str, Array],
        device: Device | None,
        saved: Executable | None = None,
    ) -> None:
        """Takes the code that `saved` has for exactly these shapes or a range, or else compiles.

        Without a device nothing is loaded, and the reference takes its place in a run.
        """
        self.recipe, self.target, self.feeds = recipe, target, feeds
        self._derivations: dict[Plan, Derivation] = {}
        self.device = device or _Reference(self)
        tune = recipe.tune and device is not None and not target.simulate
        observe = self._derivations.__setitem__
        compiler = Compiler(
            target,
            self.device,
            narrow=recipe.narrow,
            allows_tf32=recipe.allows_tf32,
            tune=tune,
            observe=observe,
        )
        self.executable = Executable(recipe.signature, recipe.graphs, compiler)
        if saved:
            Snapshot.of(saved).rewritten(_if_usable).restore(self.executable)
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
            known, observe = self.sized.whole.coverage, self._derivations.__setitem__
            again = Draft.of(self.recipe.graphs, known).through(
                lambda graph: passes.plan(self.recipe.narrow(graph), compiled.chip, None, observe)
            )
            graph, fused = self._derivations.pop(again)
            self._derivations[compiled.plan] = Derivation(graph, _as_launched(fused, compiled.plan))
        return self._derivations[compiled.plan]


def _if_usable(plan: KeptPlan) -> KeptPlan | None:
    return plan if not plan.rest and (plan.is_up_front or not plan.coverage.free) else None


def label(buffer: Buffer) -> tuple[str, Role]:
    """What a saved plan's buffer has in common with that of the same plan when made again."""
    return buffer.name, buffer.role


def _as_launched(fused: Fused, saved: Plan) -> Fused:
    """Which nests are side by side depends on their configs, which tuning may have changed."""
    writers = defaultdict[tuple[str, Role], list[Group]](list)
    for group in (each for each in fused.groups if isinstance(each, Group)):
        for nest in replace(group, beside=()), *group.beside:
            for buffer in nest.contents:
                writers[label(buffer)].append(nest)
    opaque = (each for each in fused.groups if isinstance(each, OpaqueGroup))

    def launched(launch: Launch) -> Group | OpaqueGroup:
        if not launch.config:
            return next(opaque)
        bound = zip(launch.kernel.parameters, launch.arguments, strict=True)
        written = dict.fromkeys(label(b) for each, b in bound if each.access is Access.WRITE)
        first, *others = dict.fromkeys(writers[each].pop(0) for each in written if writers[each])
        return replace(first, beside=tuple(others))

    return replace(fused, groups=tuple(map(launched, saved.launches)))


class _Reference(Device):
    """Loads nothing. A run evaluates the plan's graph, which shows the stages that come next."""

    name = "the reference"

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        return _Evaluated(compiled, self._compilation)


class _Evaluated(LoadedPlan):
    def __init__(self, compiled: CompiledPlan, compilation: Compilation) -> None:
        self._compiled, self._compilation = compiled, compilation

    def run(self, feeds: Feeds, live: LiveSizes = LiveSizes()) -> dict[str, AnyArray]:
        graph = self._compilation.derivation(self._compiled).graph
        exact = graph.rebuilt(at_sizes(graph.roots, live.sizes))
        return {**reference.evaluate(exact, {name: np.asarray(x) for name, x in feeds.items()})}
