"""The calls that one plan can run, and why it cannot run others."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fusewright.core.extents import Assumption, Assumptions, dimensions_in
from fusewright.session.patterns import Pattern, Range, Request, Sizes


@dataclass(frozen=True, eq=False)
class Coverage:
    pattern: Pattern
    ranges: Mapping[str, Range]  # of each dimension; one that is fixed has a single size
    assumptions: Assumptions
    fixers: Mapping[str, str]  # what in the model has fixed a dimension, in words
    weighed: frozenset[str]  # the dimensions that count as work

    @property
    def likely(self) -> Mapping[str, int]:
        return self.assumptions.sizes

    @cached_property
    def free(self) -> list[str]:
        """The dimensions that are run-time values."""
        return [name for name, (least, most) in self.ranges.items() if least < most]

    def work(self, sizes: Mapping[str, Any]) -> Any:
        return self.pattern.work(sizes, self.weighed)

    def works(self, sizes: Mapping[str, int]) -> tuple[float, float]:
        """That of these sizes, and that of its likely ones."""
        return self.work(sizes), self.work(self.likely)

    def sizes(self, call: Request) -> Sizes | None:
        """None unless it covers the call."""
        sizes = self.pattern.sizes(call)
        return sizes if sizes is not None and self._within(sizes) and self.holds(sizes) else None

    def holds(self, sizes: Mapping[str, Any]) -> Any:
        """Sizes may be arrays that broadcast."""
        return self._within(sizes) & self.assumptions.hold_for(sizes)

    def _within(self, sizes: Mapping[str, Any]) -> Any:
        verdict = True
        for name, (least, most) in self.ranges.items():
            verdict = verdict & ((least <= sizes[name]) & (sizes[name] <= most))
        return verdict

    def likely_call(self) -> Request:
        shapes, values = self.pattern.stated(self.likely)
        values |= {name: values[name].astype(np.int64) for name in self.pattern.numbers}
        return Request(shapes, values, self.pattern.types, self.likely)

    def objection(self, call: Request, askers: Mapping[str, str]) -> str:
        """Why it does not cover a call. `askers` are the nodes that use inputs as shapes."""
        pattern = self.pattern
        if name := pattern.difference(call):
            if name in askers:
                return f"input {name!r} has new values, which node {askers[name]!r} must know"
            return f"input {name!r} has a new rank or type"
        if (sizes := pattern.sizes(call)) is None:
            return _mismatch(pattern, call)
        for name, (least, most) in self.ranges.items():
            if not least <= (size := sizes[name]) <= most:
                origin = askers.get(name.rpartition("[")[0])
                subject = f"dimension {name!r}" + (f" of node {origin!r}" if origin else "")
                if name in self.fixers:
                    return f"{subject} is {size}, not {least}, and {self.fixers[name]}"
                covered = f"{least}..{most}" if least < most else f"only {least}"
                return f"{subject} is {size}, and the plan so far takes {covered}"
        broken = next(each for each in self.assumptions.made if not each.holds_for(sizes))
        return f"{self.listed(sizes, dimensions_in(broken.index))}, and {self.limit(broken)}"

    def distance(self, sizes: Mapping[str, int]) -> str:
        likely = ", ".join(str(self.likely[name]) for name in sorted(self.weighed))
        return f"{self.listed(sizes)}, far from the {likely} that its kernels were chosen for"

    def listed(self, sizes: Mapping[str, int], names: Collection[str] = ()) -> str:
        shown = sorted(names or self.weighed)
        return " and ".join(f"dimension {name!r} is {sizes[name]}" for name in shown)

    def limit(self, assumption: Assumption) -> str:
        return f"{asker(self.assumptions.made[assumption])} is compiled for {assumption}"


def _mismatch(pattern: Pattern, call: Request) -> str:
    sizes = dict(call.inherited)
    for own, term, size in pattern.pairs(call):
        if isinstance(term, str) and sizes.setdefault(term, size) != size:
            return f"dimension {term!r} is {sizes[term]}, but {own} is {size}"
        if isinstance(term, int) and term != size:
            return f"dimension {own!r} is {size}, and the plan so far takes only {term}"
    return "the stage before it has a new plan"


def asker(origin: str) -> str:
    return f"node {origin!r}" if origin else "a kernel"
