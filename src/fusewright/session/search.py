"""Covers the sizes that can reach one stage with plans.

It builds for a point that no plan covers yet, until there is none. A point at which the model is
invalid is covered by that error, together with the assumptions that were made up to it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import FusewrightError, InputError, ModelError, UnsupportedError
from fusewright.frontend.inputs import NeedsValues
from fusewright.frontend.steps import Handover, Terms
from fusewright.session import policy
from fusewright.session.coverage import Coverage, asker
from fusewright.session.domain import MOST_DIMENSIONS, Domain, Grid
from fusewright.session.draft import Draft
from fusewright.session.patterns import (
    MOST_NUMBERS,
    Pattern,
    Range,
    Sizes,
    element_name,
)
from fusewright.session.plans import PlanCache, Specialisation

OPEN = 1 << 24  # the most of a size that nothing bounds
_VAST = 1 << 20  # work past which open dimensions need no plan up front
_USUAL = 32 * policy.LIKELY_OPEN  # the most of an open dimension that each band must serve
_WORK_WEIGHT = 32  # so that a plan is for the very top of its band, if any sizes give that
_MOST_ATTEMPTS = 8 * policy.MOST_UP_FRONT


class TypedShape(NamedTuple):
    dtype: DType
    shape: Terms


@dataclass(frozen=True, eq=False)
class Arrival:
    """A stage, and all that is known of the calls that reach it in one way."""

    cache: PlanCache
    inputs: Mapping[str, TypedShape]
    domain: Domain
    handover: Handover | None = None  # None for the model's first stage
    likely: Mapping[str, int] = field(default_factory=dict)  # the sizes of the plan before
    limits: Mapping[str, Range] = field(default_factory=dict)  # of inputs' elements
    watched: frozenset[str] = frozenset()  # the dimensions that an enclosing loop's shapes use


class Unbounded(FusewrightError):
    """Some plans have to be left to `run`."""


@dataclass(frozen=True)
class Findings:
    """What the searches of one model share."""

    declared: Collection[str]  # the dimensions that were given ranges
    is_sample: bool = False  # one plan for each stage is enough
    gaps: dict[str, None] = field(default_factory=dict)  # why `run` may still compile
    refused: dict[PlanCache, list[Coverage]] = field(default_factory=dict)  # sizes with no plan


class PlanSearch:
    """Covers the points of one arrival with plans."""

    def __init__(self, findings: Findings, arrival: Arrival) -> None:
        self._findings, self._arrival, self._cache = findings, arrival, arrival.cache
        self._policy = policy.policy_for(self._cache.compiler.target.chip)
        self._refused, self._errors = (
            findings.refused.setdefault(self._cache, []),
            list[FusewrightError](),
        )
        self._attempts = self._made = 0
        self.domain = arrival.domain

    def run(self) -> list[tuple[Specialisation, Array]]:
        """The plans that it can reach, each with its points of `grid`."""
        try:
            self._begin()
            try:
                while found := self._uncovered():
                    self._attempt(*found)
            except Unbounded as gap:
                self._findings.gaps[str(gap)] = None
            if self._errors and not (
                self._cache.plans or self._arrival.handover or self._findings.gaps
            ):
                raise self._errors[0]
        except Unbounded as gap:
            self._findings.gaps[str(gap)] = None
            return []
        finally:
            self._errors.clear()  # their tracebacks hold the caller's frame, and so its model
        masks = ((plan, self.grid.holds(plan.coverage) & self.grid.valid) for plan in self._plans())
        return [(plan, mask) for plan, mask in masks if mask.any()]

    def _begin(self) -> None:
        arrival, handover = self._arrival, self._arrival.handover
        shapes = {name: each.shape for name, each in arrival.inputs.items()}
        numbers, ranges = dict(handover.measured if handover else {}), dict[str, Range]()
        shapes |= {name: handover.shapes[name] for name in numbers} if handover else {}
        for name, origin in self._cache.askers.items():
            dtype, shape = arrival.inputs[name]
            sizes = [size for size in shape if isinstance(size, int)]
            if len(sizes) < len(shape) or math.prod(sizes) > MOST_NUMBERS:
                raise Unbounded(f"{asker(origin)} must know the values of {name!r}")
            if dtype.is_float and not handover:
                self._findings.gaps[f"{asker(origin)} must know any fractions in {name!r}"] = None
            numbers[name] = names = tuple(element_name(name, n) for n in range(math.prod(sizes)))
            least, most = (0, 1) if dtype is DType.BOOL else dtype.limits
            ends = arrival.limits.get(name, (int(max(least, -OPEN)), int(min(most, OPEN))))
            ranges |= dict.fromkeys(names, ends)
        types = {name: each.dtype for name, each in arrival.inputs.items()} if handover else {}
        self._pattern, domain = Pattern(shapes, numbers, {}, types), arrival.domain.widened(ranges)
        if len(free := [n for n, (a, b) in domain.ranges.items() if a < b]) > MOST_DIMENSIONS:
            listed = ", ".join(map(repr, free))
            raise Unbounded(f"more than {MOST_DIMENSIONS} sizes vary by themselves ({listed})")
        self.domain, self._elements = domain, ranges.keys()
        self._flags = {
            n
            for name in self._cache.askers
            if arrival.inputs[name].dtype is DType.BOOL
            for n in numbers[name]
        }
        self._target = {
            name: arrival.likely.get(name, self._likely(name, place))
            for place, name in enumerate(domain.ranges)
        }
        self.grid = Grid(domain, {name: [size] for name, size in self._target.items()})
        self.grid.refine(self._coverages())

    def _likely(self, name: str, place: int) -> int:
        """Open dimensions differ, so that no plan relies on their being equal."""
        least, most = self.domain.ranges[name]
        is_declared = name in self._findings.declared
        return most if is_declared else min(max(policy.LIKELY_OPEN + 8 * place, least), most)

    def _fits(self, coverage: Coverage) -> bool:
        """Whether it describes this arrival's calls, in the same dimensions."""
        mine, other = self._pattern, coverage.pattern
        if other.types != mine.types or not {*other.dimensions} <= self.domain.ranges.keys():
            return False
        return other.shapes.keys() == mine.shapes.keys() and all(
            name in ours and str(terms) == str(ours[name])
            for theirs, ours in ((other.shapes, mine.shapes), (other.numbers, mine.numbers))
            for name, terms in theirs.items()
        )

    def _plans(self) -> list[Specialisation]:
        return [plan for plan in self._cache.plans if self._fits(plan.coverage)]

    def _coverages(self) -> list[Coverage]:
        return [*(plan.coverage for plan in self._plans()), *filter(self._fits, self._refused)]

    @property
    def _weighed(self) -> list[str]:
        history = self._cache.history
        assert history is not None
        return [name for name in history.weighed(self._pattern) if name in self._findings.declared]

    def _uncovered(self) -> tuple[Sizes, Array] | None:
        """The best point to build for next, and the points of its band."""
        grid, plans = self.grid, [plan.coverage for plan in self._plans()]
        if plans and self._findings.is_sample:
            return None
        wanted = grid.valid & ~self._is_vast(grid.sizes)
        for coverage in filter(self._fits, self._refused):
            wanted &= ~grid.holds(coverage)
        for coverage in plans:  # an unusual size needs a plan, but not one for its own band
            wanted &= self._is_usual(grid.sizes) | ~grid.holds(coverage)
        work = np.broadcast_to(self._pattern.work(grid.sizes, self._weighed), wanted.shape)
        for band, target, serving in self._bands(work, plans):
            left = wanted & band
            for coverage in serving:
                left &= ~grid.holds(coverage)
            if left.any():
                cost = _distance(grid.sizes, target)
                cost = cost + _WORK_WEIGHT * _distance({"": work}, {"": self._work(target)})
                return grid.point(int(np.argmin(np.where(left, cost, np.inf)))), band & grid.valid
        return None

    @property
    def _open(self) -> list[str]:
        return [name for name in self._pattern.dimensions if name not in self._findings.declared]

    def _is_usual(self, sizes: Mapping[str, Any]) -> Any:
        verdicts = ((sizes[name] > 0) & (sizes[name] <= _USUAL) for name in self._open)
        filled = (sizes[name] > 0 for name in self._weighed)
        return functools.reduce(operator.and_, (*verdicts, *filled), np.True_)

    def _is_vast(self, sizes: Mapping[str, Any]) -> Any:
        """Whether open dimensions take an input past any size that is worth a plan up front."""
        work = self._pattern.work
        names = [name for name in self._open if self.domain.ranges[name][1] >= OPEN]
        is_large = work(sizes, names) > work(self._target, names)
        return np.logical_and(is_large, work(sizes, self._pattern.dimensions) > _VAST)

    def _work(self, sizes: Mapping[str, Any]) -> float:
        return float(self._pattern.work({**self._target, **sizes}, self._weighed))

    def _bands(
        self, work: Array, plans: list[Coverage]
    ) -> Iterator[tuple[Any, Mapping[str, float], list[Coverage]]]:
        """Points, the sizes that are best for them, and the plans that may serve them.

        A later stage is built for the likely sizes of the plan before it.
        """
        if self._arrival.handover:
            likely = self._work(self._target)
            near = [each for each in plans if self._policy.is_near(likely, self._work(each.likely))]
            if not any(each.holds(self._target) for each in near):
                yield _distance(self.grid.sizes, self._target) == 0, self._target, near
            yield np.True_, self._target, plans
            return
        tops = self._policy.bands(self._work(self._target))
        for below, top in reversed(list(zip([0, *tops], tops, strict=False))):
            serving = [each for each in plans if below < self._work(each.likely) <= top]
            yield (below < work) & (work <= top), self._diagonal(top), serving

    def _diagonal(self, work: float) -> dict[str, float]:
        """The sizes with this much work, on the way from the least to the most."""
        steps = np.linspace(0, 1, 64)
        ends = {name: [max(n, 1) for n in self.domain.ranges[name]] for name in self._weighed}
        line = {name: least * (most / least) ** steps for name, (least, most) in ends.items()}
        works = np.log(np.broadcast_to(self._pattern.work(line, line), steps.shape))
        found = {name: np.interp(np.log(work), works, np.log(line[name])) for name in line}
        return {**self._target, **{name: float(np.exp(size)) for name, size in found.items()}}

    def _attempt(self, point: Sizes, band: Array) -> None:
        cache, pattern = self._cache, self._pattern
        assert cache.history is not None
        sizes = {name: point[name] for name in pattern.dimensions}
        ranges = {name: self._range(name, sizes, band) for name in sizes}
        draft = Draft(cache.builder(pattern.types), pattern, sizes, ranges, self._weighed)
        self._attempts += 1
        try:
            if cache.history.finds_cache(pattern, draft.graph()):
                return
            if self._is_affordable(draft):
                plan = cache.compile(draft, is_up_front=True)
                if self._is_affordable(draft):
                    self._made += 1
                    self.grid.refine([cache.keep(plan).coverage])
        except NeedsValues as needed:
            cache.ask_for(needed)
            self._begin()
            return
        except (ModelError, InputError, UnsupportedError) as error:
            is_first = not self._arrival.handover and self._is_usual(sizes)
            if isinstance(error, _TooMany) or (is_first and isinstance(error, UnsupportedError)):
                raise
            self._errors.append(error)
            if self._is_affordable(draft):
                self._refuse(draft.failure or draft.coverage)
        if self._made > policy.MOST_UP_FRONT or self._attempts > _MOST_ATTEMPTS:
            self._give_up(draft.setback or draft.coverage)

    def _range(self, name: str, sizes: Sizes, band: Array) -> Range:
        (least, most), size = self.domain.ranges[name], sizes[name]
        if name in self._flags:
            return size, size
        if name in self._elements:
            is_signed = any(sizes[each] < 1 for each in self._elements - self._flags)
            return (least, most) if is_signed else (max(least, 1), most)
        is_banded = name in self._weighed and not self._arrival.handover
        if is_banded and np.ptp(self.grid.points(band)[name]) == 0:
            return size, size
        return (max(least, 1), most) if size > 0 else (least, -1) if size else (0, 0)

    def _refuse(self, coverage: Coverage) -> None:
        self._refused.append(coverage)
        self.grid.refine([coverage])

    def _is_affordable(self, draft: Draft) -> bool:
        """Whether the dimensions that it needs as numbers have few enough sizes."""
        if not draft.setback or self._findings.is_sample:
            return True
        points = self.grid.points(draft.setback.holds(self.grid.sizes) & self.grid.valid)
        counts = {name: len(np.unique(points[name])) for name in draft.needed}
        if math.prod(counts.values()) <= policy.MOST_UP_FRONT:
            return True
        name = max(counts, key=lambda name: (name not in self._findings.declared, counts[name]))
        cause = f"dimension {name!r} takes a plan for each size, as {draft.needed[name]}"
        if counts.keys() <= {*self._findings.declared}:
            raise _TooMany(cause)
        self._findings.gaps[cause] = None
        self._refuse(draft.setback)
        return False

    def _give_up(self, coverage: Coverage) -> None:
        made = list(coverage.assumptions.made)
        causes = [f"dimension {name!r}: {reason}" for name, reason in coverage.fixers.items()]
        cause = "; ".join([*causes, *map(coverage.limit, made[-3:])])
        error = Unbounded if self._open else _TooMany
        raise error(f"each plan serves only a few sizes ({cause})")


class _TooMany(InputError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"the ranges need more than {policy.MOST_UP_FRONT} plans: {cause}; pin that dimension, "
            "narrow its range, or leave it open so that `run` compiles the sizes that it meets"
        )


def _distance(sizes: Mapping[str, Any], target: Mapping[str, float]) -> Any:
    """Sizes below 1 are far, so that the plans for them are made last."""
    gaps = (
        np.abs(np.log((np.abs(sizes[n]) + 0.5) / (abs(at) + 0.5)))
        + 8 * ((sizes[n] < 1) != (at < 1))
        for n, at in target.items()
    )
    return sum(gaps, np.zeros(()))
