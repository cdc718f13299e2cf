"""Makes every plan that declared ranges can need, for all stages, without running anything."""

from __future__ import annotations

import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import InputError
from fusewright.frontend.steps import Handover, HostLoop, Term, Terms, count_name, term_of
from fusewright.session.domain import Domain, Grid
from fusewright.session.history import named
from fusewright.session.patterns import (
    Range,
    axis_name,
    names_in,
    size_of,
)
from fusewright.session.plans import PlanCache, Specialisation
from fusewright.session.search import OPEN, Arrival, Findings, PlanSearch, TypedShape, Unbounded
from fusewright.session.signature import UNKNOWN, Signature


class _Output(NamedTuple):
    """What one plan gives, and the points at which it runs."""

    dtype: DType
    shape: Terms
    points: Mapping[str, Array]


def compile_ranges(root: PlanCache, signature: Signature) -> None:
    for name, spec in signature.inputs.items():
        if spec.shape is None:
            raise InputError(f"the model gives no rank for input {name!r}; give it in `shapes` too")
    findings = Findings(signature.ranges)
    _Explorer(findings).follow(_first_arrival(root, signature))
    for gap in findings.gaps:
        warnings.warn(f"`run` may still compile, because {gap}", stacklevel=5)


def compile_sample(root: PlanCache, signature: Signature, likely: Mapping[str, int]) -> None:
    """Makes one general plan for each stage, which shows what the model does with its sizes."""
    if all(spec.shape is not None for spec in signature.inputs.values()):
        first = replace(_first_arrival(root, signature), likely=likely)
        _Explorer(Findings((), is_sample=True)).follow(first)


def _first_arrival(root: PlanCache, signature: Signature) -> Arrival:
    inputs, ranges = {}, dict[str, Range]()
    for name, spec in signature.inputs.items():
        shape = named(name, [None if each == UNKNOWN else each for each in spec.shape or ()])
        inputs[name] = TypedShape(spec.dtype, shape)
        ranges |= dict.fromkeys(names_in(shape), (1, OPEN))
    ranges |= {name: (size, size) for name, size in signature.hinted.items()}
    return Arrival(root, inputs, Domain(ranges | signature.ranges))


class _Explorer:
    """Follows the host's steps with shapes in place of tensors."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    def follow(self, first: Arrival) -> dict[str, list[_Output]]:
        """Compiles a stage and all after it. Within a loop, gives what they output."""
        outputs, pending, seen = defaultdict[str, list[_Output]](list), deque([first]), set()
        while pending:
            search = PlanSearch(self._findings, arrival := pending.popleft())
            for plan, mask in search.run():
                for buffer in plan.compiled.plan.outputs if first.handover else ():
                    shape = tuple(map(term_of, buffer.shape))
                    outputs[buffer.name].append(
                        _Output(buffer.dtype, shape, search.grid.points(mask))
                    )
                if plan.rest is None:
                    continue
                try:
                    after = self._after(plan, arrival, search.domain.within(plan.coverage))
                except Unbounded as gap:
                    self._findings.gaps[str(gap)] = None
                    continue
                measured = after.handover and after.handover.measured
                key = after.cache, after.domain.key, str((after.inputs, measured, after.likely))
                if key not in seen:
                    seen.add(key)
                    pending.append(after)
        return outputs

    def _after(self, plan: Specialisation, arrival: Arrival, domain: Domain) -> Arrival:
        rest = plan.rest
        assert rest is not None
        known = {
            b.name: TypedShape(b.dtype, (*map(term_of, b.shape),))
            for b in plan.compiled.plan.outputs
        }
        known |= {name: TypedShape(DType.of(x.dtype), x.shape) for name, x in rest.settled.items()}
        given = {each.name: each for each in plan.compiled.plan.inputs}
        for name, source in rest.passed.items():
            known[name] = TypedShape(given[source].dtype, tuple(map(term_of, given[source].shape)))
        last, own = rest.handovers[-1], dict[str, Range]()
        grid = Grid(domain, {})
        points = grid.points(grid.valid)
        for trim in (each for each in rest.trims if each.result in last.shapes):
            dtype, (rows, *_) = known[trim.padded]
            known[trim.result] = TypedShape(dtype, shape := last.shapes[trim.result])
            own[str(shape[0])] = 0, int(np.max(size_of(rows, points), initial=0))

        def arriving(
            place: int, values: Mapping[str, TypedShape], watched: Collection[str]
        ) -> Arrival:
            handover = rest.handovers[place]
            inputs = {n: values[n] for n in handover.shapes if n not in handover.measured}
            terms = [*(each.shape for each in inputs.values()), *handover.measured.values()]
            names = {*names_in([term for each in terms for term in each]), *watched}
            names |= domain.ranges.keys() & map(count_name, inputs)  # a mask may be counted again
            ranges = {name: own.get(name, (0, OPEN)) for name in sorted(names)}
            likely = {n: plan.coverage.likely[n] for n in plan.coverage.free if n in names}
            reach = domain.only(names).widened(ranges)
            return Arrival(
                plan.stages[place], inputs, reach, handover, likely, {}, frozenset(watched)
            )

        for place, loop in enumerate(rest.loops):
            state = {s: known[name] for s, name in zip(loop.state, loop.initial, strict=True)}
            watched = arrival.watched.union(plan.coverage.free)
            trips = rest.settled.get(loop.trips)
            limits = {
                loop.counter: (0, OPEN if trips is None else min(max(trips.item() - 1, 0), OPEN))
            }
            while True:
                body = arriving(
                    place, {**known, **state, loop.counter: TypedShape(DType.I64, ())}, watched
                )
                found = self.follow(
                    replace(body, limits=limits, watched=frozenset(body.domain.ranges))
                )
                if (following := _next_state(loop, state, found)) == state:
                    break
                state = following
            known |= _results(loop, state, found, last, plan.coverage.free)
        return arriving(len(rest.loops), known, arrival.watched)


def _is_always(term: Term, axis: int, outputs: list[_Output]) -> bool:
    return all(
        {*names_in([term])} <= each.points.keys()
        and np.all(size_of(term, each.points) == size_of(each.shape[axis], each.points))
        for each in outputs
    )


def _check_alike(loop: HostLoop, kinds: Collection[TypedShape | _Output]) -> None:
    if len({(each.dtype, len(each.shape)) for each in kinds}) != 1:
        raise Unbounded(f"only a run shows the rank and type of what node {loop.origin!r} gives")


def _next_state(
    loop: HostLoop, state: Mapping[str, TypedShape], found: Mapping[str, list[_Output]]
) -> dict[str, TypedShape]:
    """An axis that a trip can change becomes a dimension of its own."""
    following = {}
    for (name, typed), output in zip(state.items(), loop.next_state, strict=True):
        _check_alike(loop, [typed, *found[output]])
        shape = (
            term if _is_always(term, axis, found[output]) else axis_name(name, axis)
            for axis, term in enumerate(typed.shape)
        )
        following[name] = TypedShape(typed.dtype, tuple(shape))
    return following


def _results(
    loop: HostLoop,
    state: Mapping[str, TypedShape],
    found: Mapping[str, list[_Output]],
    handover: Handover,
    outer: Collection[str],
) -> Iterator[tuple[str, TypedShape]]:
    for result, (dtype, shape) in zip(loop.results, state.values(), strict=False):
        own = (axis_name(result, n) if isinstance(t, str) else t for n, t in enumerate(shape))
        yield result, TypedShape(dtype, tuple(own))
    for result, row in zip(loop.results[len(state) :], loop.rows, strict=True):
        _check_alike(loop, outputs := found[row])
        stack = list(handover.shapes[result])
        for axis in range(len(outputs[0].shape)):
            terms = (each.shape[axis] for each in outputs)
            fits = (
                t for t in terms if {*names_in([t])} <= {*outer} and _is_always(t, axis, outputs)
            )
            stack.append(next(fits, axis_name(result, axis + 1)))
        yield result, TypedShape(outputs[0].dtype, tuple(stack))
