"""Makes every plan that declared ranges can need, for all stages, without running anything.

It builds for a point that no plan covers yet, until there is none. A point at which the model is
invalid is covered by that error, together with the assumptions that were made up to it.
"""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.index import Index
from fusewright.errors import FusewrightError, InputError, ModelError, UnsupportedError
from fusewright.frontend.inputs import NeedsValues
from fusewright.frontend.steps import Handover, HostLoop, Term, Terms, count_name
from fusewright.session import policy
from fusewright.session.coverage import Coverage, asker
from fusewright.session.domain import MOST_DIMENSIONS, Domain, Grid
from fusewright.session.draft import Draft
from fusewright.session.history import named
from fusewright.session.patterns import (
    MOST_NUMBERS,
    Pattern,
    Range,
    Sizes,
    axis_name,
    element_name,
    names_in,
    size_of,
)
from fusewright.session.plans import PlanCache, Specialisation
from fusewright.session.signature import UNKNOWN, Signature

_OPEN = 1 << 24  # the most of a size that nothing bounds
_VAST = 1 << 20
_USUAL = 32 * policy.LIKELY_OPEN
_WORK_WEIGHT = 32  # so that a plan is for the very top of its band, if any sizes give that
_MOST_ATTEMPTS = 8 * policy.MOST_UP_FRONT


class _Typed(NamedTuple):
    dtype: DType
    shape: Terms


class _Output(NamedTuple):
    """What one plan gives, and the points at which it runs."""

    dtype: DType
    shape: Terms
    points: Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class _Arrival:
    """A stage, and all that is known of the calls that reach it in one way."""

    cache: PlanCache
    inputs: Mapping[str, _Typed]
    domain: Domain
    handover: Handover | None = None  # None for the model's first stage
    likely: Mapping[str, int] = field(default_factory=dict)  # the sizes of the plan before
    limits: Mapping[str, Range] = field(default_factory=dict)  # of inputs' elements
    watched: frozenset[str] = frozenset()  # the dimensions that an enclosing loop's shapes use


class _Unbounded(FusewrightError):
    """Some plans have to be left to `run`."""


def compile_ranges(root: PlanCache, signature: Signature) -> None:
    for name, spec in signature.inputs.items():
        if spec.shape is None:
            raise InputError(f"the model gives no rank for input {name!r}; give it in `shapes` too")
    explorer = _Explorer(signature.ranges)
    explorer.follow(_first_arrival(root, signature))
    for gap in explorer.gaps:
        warnings.warn(f"`run` may still compile, because {gap}", stacklevel=5)


def compile_sample(root: PlanCache, signature: Signature, likely: Mapping[str, int]) -> None:
    """Makes one general plan for each stage, which shows what the model does with its sizes."""
    if all(spec.shape is not None for spec in signature.inputs.values()):
        _Explorer((), is_sample=True).follow(
            replace(_first_arrival(root, signature), likely=likely)
        )


def _first_arrival(root: PlanCache, signature: Signature) -> _Arrival:
    inputs, ranges = {}, dict[str, Range]()
    for name, spec in signature.inputs.items():
        shape = named(name, [None if each == UNKNOWN else each for each in spec.shape or ()])
        inputs[name] = _Typed(spec.dtype, shape)
        ranges |= dict.fromkeys(names_in(shape), (1, _OPEN))
    ranges |= {name: (size, size) for name, size in signature.hinted.items()}
    return _Arrival(root, inputs, Domain(ranges | signature.ranges))


class _Explorer:
    def __init__(self, declared: Collection[str], *, is_sample: bool = False) -> None:
        self.declared, self.is_sample, self.gaps = declared, is_sample, dict[str, None]()
        self.refused = defaultdict[PlanCache, list[Coverage]](list)  # where no plan is made

    def follow(self, first: _Arrival) -> dict[str, list[_Output]]:
        """Compiles a stage and all after it. Within a loop, gives what they output."""
        outputs, pending, seen = defaultdict[str, list[_Output]](list), deque([first]), set()
        while pending:
            search = _Search(self, arrival := pending.popleft())
            for plan, mask in search.run():
                for buffer in plan.compiled.plan.outputs if first.handover else ():
                    shape = tuple(map(_term, buffer.shape))
                    outputs[buffer.name].append(
                        _Output(buffer.dtype, shape, search.grid.points(mask))
                    )
                if plan.rest is None:
                    continue
                try:
                    after = self._after(plan, arrival, search.domain.within(plan.coverage))
                except _Unbounded as gap:
                    self.gaps[str(gap)] = None
                    continue
                measured = after.handover and after.handover.measured
                key = after.cache, after.domain.key, str((after.inputs, measured, after.likely))
                if key not in seen:
                    seen.add(key)
                    pending.append(after)
        return outputs

    def _after(self, plan: Specialisation, arrival: _Arrival, domain: Domain) -> _Arrival:
        rest = plan.rest
        assert rest is not None
        known = {
            b.name: _Typed(b.dtype, (*map(_term, b.shape),)) for b in plan.compiled.plan.outputs
        }
        known |= {name: _Typed(DType.of(x.dtype), x.shape) for name, x in rest.settled.items()}
        given = {each.name: each for each in plan.compiled.plan.inputs}
        for name, source in rest.passed.items():
            known[name] = _Typed(given[source].dtype, tuple(map(_term, given[source].shape)))
        last, own = rest.handovers[-1], dict[str, Range]()
        grid = Grid(domain, {})
        points = grid.points(grid.valid)
        for trim in (each for each in rest.trims if each.result in last.shapes):
            dtype, (rows, *_) = known[trim.padded]
            known[trim.result] = _Typed(dtype, shape := last.shapes[trim.result])
            own[str(shape[0])] = 0, int(np.max(size_of(rows, points), initial=0))

        def arriving(
            place: int, values: Mapping[str, _Typed], watched: Collection[str]
        ) -> _Arrival:
            handover = rest.handovers[place]
            inputs = {n: values[n] for n in handover.shapes if n not in handover.measured}
            terms = [*(each.shape for each in inputs.values()), *handover.measured.values()]
            names = {*names_in([term for each in terms for term in each]), *watched}
            names |= domain.ranges.keys() & map(count_name, inputs)  # a mask may be counted again
            ranges = {name: own.get(name, (0, _OPEN)) for name in sorted(names)}
            likely = {n: plan.coverage.likely[n] for n in plan.coverage.free if n in names}
            reach = domain.only(names).widened(ranges)
            return _Arrival(
                plan.stages[place], inputs, reach, handover, likely, {}, frozenset(watched)
            )

        for place, loop in enumerate(rest.loops):
            state = {s: known[name] for s, name in zip(loop.state, loop.initial, strict=True)}
            watched = arrival.watched.union(plan.coverage.free)
            trips = rest.settled.get(loop.trips)
            limits = {
                loop.counter: (0, _OPEN if trips is None else min(max(trips.item() - 1, 0), _OPEN))
            }
            while True:
                body = arriving(
                    place, {**known, **state, loop.counter: _Typed(DType.I64, ())}, watched
                )
                found = self.follow(
                    replace(body, limits=limits, watched=frozenset(body.domain.ranges))
                )
                if (following := _next_state(loop, state, found)) == state:
                    break
                state = following
            known |= _results(loop, state, found, last, plan.coverage.free)
        return arriving(len(rest.loops), known, arrival.watched)


def _term(extent: Any) -> Term:
    index = Index.of(extent)
    return index if index.terms else index.constant


def _is_always(term: Term, axis: int, outputs: list[_Output]) -> bool:
    return all(
        {*names_in([term])} <= each.points.keys()
        and np.all(size_of(term, each.points) == size_of(each.shape[axis], each.points))
        for each in outputs
    )


def _check_alike(loop: HostLoop, kinds: Collection[_Typed | _Output]) -> None:
    if len({(each.dtype, len(each.shape)) for each in kinds}) != 1:
        raise _Unbounded(f"only a run shows the rank and type of what node {loop.origin!r} gives")


def _next_state(
    loop: HostLoop, state: Mapping[str, _Typed], found: Mapping[str, list[_Output]]
) -> dict[str, _Typed]:
    """An axis that a trip can change becomes a dimension of its own."""
    following = {}
    for (name, typed), output in zip(state.items(), loop.next_state, strict=True):
        _check_alike(loop, [typed, *found[output]])
        shape = (
            term if _is_always(term, axis, found[output]) else axis_name(name, axis)
            for axis, term in enumerate(typed.shape)
        )
        following[name] = _Typed(typed.dtype, tuple(shape))
    return following


def _results(
    loop: HostLoop,
    state: Mapping[str, _Typed],
    found: Mapping[str, list[_Output]],
    handover: Handover,
    outer: Collection[str],
) -> Iterator[tuple[str, _Typed]]:
    for result, (dtype, shape) in zip(loop.results, state.values(), strict=False):
        own = (axis_name(result, n) if isinstance(t, str) else t for n, t in enumerate(shape))
        yield result, _Typed(dtype, tuple(own))
    for result, row in zip(loop.results[len(state) :], loop.rows, strict=True):
        _check_alike(loop, outputs := found[row])
        stack = list(handover.shapes[result])
        for axis in range(len(outputs[0].shape)):
            terms = (each.shape[axis] for each in outputs)
            fits = (
                t for t in terms if {*names_in([t])} <= {*outer} and _is_always(t, axis, outputs)
            )
            stack.append(next(fits, axis_name(result, axis + 1)))
        yield result, _Typed(outputs[0].dtype, tuple(stack))


class _Search:
    """Covers the points of one arrival with plans."""

    def __init__(self, explorer: _Explorer, arrival: _Arrival) -> None:
        self._explorer, self._arrival, self._cache = explorer, arrival, arrival.cache
        self._policy = policy.policy_for(self._cache.compiler.target.chip)
        self._refused, self._errors = explorer.refused[self._cache], list[FusewrightError]()
        self._attempts = self._made = 0
        self.domain = arrival.domain

    def run(self) -> list[tuple[Specialisation, Array]]:
        """The plans that it can reach, each with its points of `grid`."""
        try:
            self._begin()
            try:
                while found := self._uncovered():
                    self._attempt(*found)
            except _Unbounded as gap:
                self._explorer.gaps[str(gap)] = None
        except _Unbounded as gap:
            self._explorer.gaps[str(gap)] = None
            return []
        if self._errors and not (
            self._cache.plans or self._arrival.handover or self._explorer.gaps
        ):
            raise self._errors[0]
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
                raise _Unbounded(f"{asker(origin)} must know the values of {name!r}")
            if dtype.is_float and not handover:
                self._explorer.gaps[f"{asker(origin)} must know any fractions in {name!r}"] = None
            numbers[name] = names = tuple(element_name(name, n) for n in range(math.prod(sizes)))
            least, most = (0, 1) if dtype is DType.BOOL else dtype.limits
            ends = arrival.limits.get(name, (int(max(least, -_OPEN)), int(min(most, _OPEN))))
            ranges |= dict.fromkeys(names, ends)
        types = {name: each.dtype for name, each in arrival.inputs.items()} if handover else {}
        self._pattern, domain = Pattern(shapes, numbers, {}, types), arrival.domain.widened(ranges)
        if len(free := [n for n, (a, b) in domain.ranges.items() if a < b]) > MOST_DIMENSIONS:
            listed = ", ".join(map(repr, free))
            raise _Unbounded(f"more than {MOST_DIMENSIONS} sizes vary by themselves ({listed})")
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
        is_declared = name in self._explorer.declared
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
        return [name for name in history.weighed(self._pattern) if name in self._explorer.declared]

    def _uncovered(self) -> tuple[Sizes, Array] | None:
        """The best point to build for next, and the points of its band."""
        grid, plans = self.grid, [plan.coverage for plan in self._plans()]
        if plans and self._explorer.is_sample:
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
        return [name for name in self._pattern.dimensions if name not in self._explorer.declared]

    def _is_usual(self, sizes: Mapping[str, Any]) -> Any:
        verdicts = ((sizes[name] > 0) & (sizes[name] <= _USUAL) for name in self._open)
        return functools.reduce(operator.and_, verdicts, np.True_)

    def _is_vast(self, sizes: Mapping[str, Any]) -> Any:
        """Whether open dimensions take an input past any size that is worth a plan up front."""
        work, names = (
            self._pattern.work,
            [n for n in self._open if self.domain.ranges[n][1] >= _OPEN],
        )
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
        if not draft.setback or self._explorer.is_sample:
            return True
        points = self.grid.points(draft.setback.holds(self.grid.sizes) & self.grid.valid)
        counts = {name: len(np.unique(points[name])) for name in draft.needed}
        if math.prod(counts.values()) <= policy.MOST_UP_FRONT:
            return True
        name = max(counts, key=lambda name: (name not in self._explorer.declared, counts[name]))
        cause = f"dimension {name!r} takes a plan for each size, as {draft.needed[name]}"
        if counts.keys() <= {*self._explorer.declared}:
            raise _TooMany(cause)
        self._explorer.gaps[cause] = None
        self._refuse(draft.setback)
        return False

    def _give_up(self, coverage: Coverage) -> None:
        made = list(coverage.assumptions.made)
        causes = [f"dimension {name!r}: {reason}" for name, reason in coverage.fixers.items()]
        cause = "; ".join([*causes, *map(coverage.limit, made[-3:])])
        if {*self._pattern.dimensions} <= {*self._explorer.declared}:
            raise _TooMany(f"each plan serves only a few sizes ({cause})")
        raise _Unbounded(f"each plan serves only a few sizes ({cause})")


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
