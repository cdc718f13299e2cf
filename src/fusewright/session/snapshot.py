"""What a program has compiled and learnt, as plain records that need no device and no model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fusewright.frontend.steps import Rest, Stage
from fusewright.runtime.device import CompiledPlan
from fusewright.session.compiler import PREPARING
from fusewright.session.coverage import Coverage
from fusewright.session.draft import Draft
from fusewright.session.history import History
from fusewright.session.plans import PlanCache, Specialisation, StageCache
from fusewright.session.stages import GraphBuilder


@dataclass(frozen=True)
class KeptPlan:
    coverage: Coverage
    compiled: CompiledPlan
    rest: Rest | None
    stages: tuple[int, ...]  # places in the snapshot
    is_up_front: bool


@dataclass(frozen=True)
class KeptStage:
    history: History | None
    askers: dict[str, str]
    plans: tuple[KeptPlan, ...]  # the latest run's is last


@dataclass(frozen=True)
class Snapshot:
    stages: tuple[KeptStage, ...]  # the model's first, and each after one that leads to it

    @staticmethod
    def of(root: PlanCache) -> Snapshot:
        def kept(cache: PlanCache) -> Iterator[KeptPlan]:
            for each in sorted(cache.plans, key=lambda plan: plan.used):
                stages = tuple(places[stage] for stage in each.stages)
                yield KeptPlan(each.coverage, each.compiled, each.rest, stages, each.is_up_front)

        with PREPARING:
            places = {cache: place for place, cache in enumerate(root.caches())}
            return Snapshot(
                tuple(KeptStage(copy.deepcopy(c.history), c.askers, (*kept(c),)) for c in places)
            )

    @property
    def plans(self) -> list[CompiledPlan]:
        return [plan.compiled for stage in self.stages for plan in stage.plans]

    def rewritten(self, rule: Callable[[KeptPlan], KeptPlan | None]) -> Snapshot:
        """A plan for which `rule` gives None is left out."""
        plans = (tuple(filter(None, map(rule, stage.plans))) for stage in self.stages)
        return Snapshot(tuple(replace(s, plans=p) for s, p in zip(self.stages, plans, strict=True)))

    def restore(self, root: PlanCache) -> None:
        """Gives a cache the plans that were compiled for the same model before."""
        caches, stages = [(root, self.stages[0])], dict[int, StageCache]()
        with PREPARING:
            for cache, kept in caches:
                plans = []
                for each in kept.plans:
                    build = cache.builder(each.coverage.pattern.types)
                    for number, place in enumerate(each.stages):
                        if place not in stages:
                            source = functools.partial(_stage_after, build, each.coverage, number)
                            stages[place] = StageCache(functools.cache(source), root.compiler)
                            caches.append((stages[place], self.stages[place]))
                    parts = each.compiled, each.rest, [stages[place] for place in each.stages]
                    is_up_front = each.is_up_front
                    plans.append(
                        Specialisation(
                            each.coverage, *parts, root.compiler, is_up_front=is_up_front
                        )
                    )
                cache.history, cache.askers = kept.history, kept.askers
                cache.adopt(plans)


def _stage_after(build: GraphBuilder, coverage: Coverage, number: int) -> Stage:
    """Imports a plan's graph again, for the nodes that follow it."""
    stage: Stage = Draft.of(build, coverage).graph().rest.stages[number]
    return stage
