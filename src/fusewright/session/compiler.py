"""Turns the graphs of one model into plans with machine code. Internal."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

from fusewright import passes
from fusewright.core.system import forking
from fusewright.core.system.collector import collecting_seldom
from fusewright.errors import InputError
from fusewright.graph.nodes import Graph
from fusewright.plan import tuning
from fusewright.plan.launches import Plan
from fusewright.runtime.cpu import pool
from fusewright.runtime.device import CompiledPlan, Device
from fusewright.runtime.targets import Target
from fusewright.session import stored_plans
from fusewright.session.plan_keys import PlanIdentity
from fusewright.target.chip import Family
from fusewright.target.chips import with_tf32
from fusewright.target.compile import head_start

# Compiling and loading share tables across programs. A run of what is ready takes no part in this.
PREPARING = forking.lock()


def _as_it_is(graph: Graph) -> Graph:
    return graph


class Compiler:
    """Makes plans for one device, where they share constants and stages, and can share state.

    `observe` is told what each plan was made from, which a program has no use for.
    """

    def __init__(
        self,
        target: Target,
        device: Device | None = None,
        *,
        narrow: passes.Pass = _as_it_is,
        allows_tf32: bool = False,
        tune: bool = False,
        observe: Callable[[Plan, passes.Derivation], None] | None = None,
    ) -> None:
        if tune and target.simulate:
            raise InputError("`tune` times kernels on a device, so it cannot go with `simulate`")
        if device is not None:
            self.device = device
        self.target, self._narrow, self._observe = target, narrow, observe
        self.chip = with_tf32(target.chip) if allows_tf32 else target.chip
        self._tuned_on = self.device.name if tune else None
        self.stages: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()  # their plans
        self.turn = forking.lock()  # for a run of several stages

    @cached_property
    def device(self) -> Device:
        return self.target.open()

    @collecting_seldom()
    def compile(self, graph: Graph) -> CompiledPlan:
        graph = self._narrow(graph)
        # These need the kernels' IR, or what was measured.
        if self.target.simulate or self._observe or self._tuned_on:
            return self._compile(graph, False)
        graph = passes.prepared(graph, self.chip)
        return stored_plans.recalled(graph, self.chip, partial(self._compile, graph, True))

    @collecting_seldom()
    def compile_described(self, identity: PlanIdentity, build: Callable[[], Graph]) -> CompiledPlan:
        """As `compile`, but the graph is not built if its plan is on disk."""
        if self.target.simulate or self._observe or self._tuned_on or self._narrow is not _as_it_is:
            return self.compile(build())
        return stored_plans.recalled(identity, self.chip, lambda: self._compile(build(), False))

    def _compile(self, graph: Graph, is_prepared: bool) -> CompiledPlan:
        chip, name = self.chip, self._tuned_on
        tuner = partial(tuning.tune, chip=chip, device=name, timer=self._timer) if name else None
        begin = None if self.target.simulate else head_start(chip)
        if begin and chip.family is Family.CPU:
            pool.begin_object(chip.triple)
        plan = passes.plan(graph, chip, tuner, self._observe, is_prepared, begin)
        compiled = CompiledPlan(plan, chip)
        if not self.target.simulate:
            _ = compiled.code  # so that a chip that is absent gets its errors now too
        return compiled

    def _timer(self, plan: Plan) -> Callable[[int], float]:
        return partial(self.device.load(CompiledPlan(plan, self.chip)).time_run, {})
