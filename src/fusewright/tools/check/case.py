"""A case is compiled into a trial, which needs no device, and which another process can run."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.fusion.buffer import Role
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.targets import Target
from fusewright.tools.tolerance import TOLERANCE, compare

Facts = dict[str, Any]  # for the report, as JSON

_RUNS = 3  # later ones replay a graph, reuse the counters, and may show a race
_MOST_SHOWN = 1024  # elements of a wrong output, from which a lane layout can be worked out


class CaseFailure(Exception):
    def __init__(self, problem: str, **facts: Any) -> None:
        super().__init__(problem)
        self.facts = facts


class Trial(Protocol):
    def facts(self) -> Facts:
        """What is known before it runs."""

    def run(self, target: Target) -> Facts:
        """Raises CaseFailure if a result is wrong."""


class Case(NamedTuple):
    name: str
    prepare: Callable[[], Trial]
    covers: tuple[object, ...] = ()  # the classes of schedules, and the routines, that it must take
    is_timed: bool = False  # so it runs alone


Catalog = Callable[[Target], Mapping[str, Case]]


@dataclass(frozen=True)
class PlanTrial:
    compiled: CompiledPlan
    feeds: Mapping[str, Array]
    wanted: Mapping[str, Array]  # outputs, and states after a run
    is_exact: bool = False

    def facts(self) -> Facts:
        return {"kernels": kernel_facts(self.compiled)}

    def run(self, target: Target) -> Facts:
        device = target.open()
        loaded = device.load(self.compiled)
        states = [each.name for each in self.compiled.plan.inputs if each.role is Role.STATE]

        def results() -> dict[str, Array]:
            held = {name: device.copy_of(self.feeds[name]) for name in states}
            outputs = loaded.run({**self.feeds, **held}) | held
            return {name: np.asarray(outputs[name]) for name in self.wanted}

        facts = judged(first := results(), self.wanted, is_exact=self.is_exact)
        for number in range(2, 2 if target.simulate else _RUNS + 1):
            for name, again in results().items():
                if problem := compare(again, first[name], None).problem:
                    raise CaseFailure(f"run {number} differs from the first in {name}: {problem}")
        return facts


def kernel_facts(compiled: CompiledPlan) -> list[Facts]:
    """The digest shows whether another machine has made the same code."""
    return [
        {
            "name": launch.kernel.name,
            "config": launch.config,
            "blocks": launch.kernel.blocks,
            "threads": launch.kernel.threads,
            "code": hashlib.sha256(compiled.code[launch.kernel].binary).hexdigest()[:16],
        }
        for launch in (*compiled.plan.setup, *compiled.plan.launches)
    ]


def judged(
    got: Mapping[str, Array], wanted: Mapping[str, Array], *, is_exact: bool = False
) -> Facts:
    errors = [0.0]
    for name, right in wanted.items():
        found = compare(got[name], right, None if is_exact else TOLERANCE.get(right.dtype.name))
        if found.problem:
            shown = {"got": _text(got[name]), "expected": _text(right)}
            raise CaseFailure(f"{name}: {found.problem}", **shown)
        errors.append(found.error or 0.0)
    return {"relative_error": max(errors)}


def _text(values: Array) -> str:
    numbers = values.ravel()[:_MOST_SHOWN].tolist()
    return " ".join(f"{each:.9g}" if isinstance(each, float) else str(each) for each in numbers)
