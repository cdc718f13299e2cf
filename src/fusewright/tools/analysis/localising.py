"""Finds the first launch that goes wrong. The plans and their code are those of the whole run."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import InputError, KernelError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.graph.nodes import Input, Node, in_order
from fusewright.plan.launches import Launch
from fusewright.runtime import host
from fusewright.runtime.device import EXACT, AnyArray, CompiledPlan, Feeds, LiveSizes, LoadedPlan
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.devices import Watched, at_capacity
from fusewright.tools.analysis.judging import Outcome, judge
from fusewright.tools.analysis.kernels import results_of
from fusewright.tools.analysis.stepping import Stepper
from fusewright.tools.tolerance import Comparison, compare


@dataclass(frozen=True)
class CheckedLaunch:
    number: int  # as in `KernelFacts`
    trip: int  # how often the run had launched it before
    launch: Launch
    outcome: Outcome
    comparison: Comparison


class _Stop(Exception):
    pass


class Localiser:
    """Each launch is compared with the reference of its own nodes, on the values that it read.

    So the error of earlier launches is not held against it.
    """

    def __init__(self, compilation: Compilation, device: Watched, tolerance: float | None) -> None:
        self._compilation, self._device, self._tolerance = compilation, device, tolerance
        self._stepper, self._launched = Stepper(device.real), 0
        self._seen: dict[Launch, tuple[int, int]] = {}  # a number and a trip
        self.worst: dict[Launch, CheckedLaunch] = {}
        self.first: dict[Outcome, CheckedLaunch] = {}
        self.is_wrong_together = False  # a whole plan does not give what its launches do alone

    def run(self, *, past_wrong: bool) -> None:
        self._past_wrong, self._device.watcher = past_wrong, self._check
        try:
            with suppress(_Stop):
                self._compilation.run()
        finally:
            self._device.watcher = None

    def _check(
        self, compiled: CompiledPlan, loaded: LoadedPlan, feeds: Feeds, live: LiveSizes
    ) -> dict[str, AnyArray]:
        stepped = self._step_through(compiled, feeds, live)
        try:
            outputs = loaded.run(feeds, live)
            loaded.wait()
        except (KernelError, InputError):
            self.is_wrong_together = True
            raise _Stop from None
        for buffer in (each for each in compiled.plan.outputs if each in stepped):
            alone = host.front(stepped[buffer], live.shape(buffer))
            if compare(np.asarray(outputs[buffer.name]), alone, None).problem:
                self.is_wrong_together = True
        return outputs

    def _step_through(
        self, compiled: CompiledPlan, feeds: Feeds, live: LiveSizes
    ) -> dict[Buffer, Array]:
        plan, groups = compiled.plan, self._compilation.derivation(compiled).fused.groups
        values = at_capacity(plan, feeds, live)
        fed = {buffer.name: value for buffer, value in values.items()}
        held = (node for group in groups for node in group.contents.values() if node)
        known: dict[Node, Array] = {n: fed[n.name] for n in in_order(held) if isinstance(n, Input)}
        last_use = {buffer: launch for launch in plan.launches for buffer in launch.arguments}
        holders: dict[Buffer, list[Node]] = {}
        for launch, group in zip(plan.launches, groups, strict=True):
            nodes = {b: group.contents[own] for b, own in results_of(launch, group).items()}
            try:
                results = self._stepper.launch(compiled, launch, nodes, values)
            except (KernelError, InputError) as error:  # a fault, or an index out of range
                self._note(launch, Outcome.WRONG, Comparison(str(error)))
                raise _Stop from None
            verdicts = [
                judge(node, results[b], known, _in_use(b, node, live), self._tolerance)
                for b, node in nodes.items()
                if node
            ]
            self._note(launch, *max(verdicts, key=_badness, default=(Outcome.UNCHECKED, _NOTHING)))
            values |= results
            for buffer, node in nodes.items():
                if node and node not in known:
                    known[node] = results[buffer]
                    holders.setdefault(buffer, []).append(node)
            for buffer in launch.arguments:
                if buffer.role is Role.TEMPORARY and last_use[buffer] is launch:
                    values.pop(buffer, None)
                    for node in holders.pop(buffer, ()):
                        del known[node]
        return values

    def _note(self, launch: Launch, outcome: Outcome, comparison: Comparison) -> None:
        number, trip = self._seen.get(launch, (self._launched, 0))
        self._seen[launch], self._launched = (number, trip + 1), self._launched + 1
        step = CheckedLaunch(number, trip, launch, outcome, comparison)
        self.first.setdefault(outcome, step)
        before = self.worst.setdefault(launch, step)
        if _badness((outcome, comparison)) > _badness((before.outcome, before.comparison)):
            self.worst[launch] = step
        if outcome is Outcome.WRONG and not self._past_wrong:
            raise _Stop


_NOTHING = Comparison(None)


def _badness(verdict: tuple[Outcome, Comparison]) -> tuple[Outcome, float]:
    return verdict[0], verdict[1].error or 0.0


def _in_use(buffer: Buffer, node: Node, live: LiveSizes) -> Array | None:
    """The elements that are, in a plan with spare capacity."""
    if live is EXACT:
        return None
    used = np.ones(buffer.size, bool)
    for stride, capacity, slot in node.limits:
        used.reshape(-1, capacity, stride)[:, live.scalars[slot] :] = False
    if buffer.role is Role.OUTPUT:
        used[math.prod(live.shape(buffer)) :] = False
    return used.reshape(buffer.shape)
