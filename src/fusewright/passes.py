"""Every pass, in order. Internal.

A front end gives its graph to `finished`, a program with a `precision` gives that to a `narrower`,
and `plan` does the rest. Barriers are derived as each kernel is traced, and `target.compile` makes
its machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from fusewright.fusion.groups import Fused, check_sizes
from fusewright.fusion.nest import Nest
from fusewright.fusion.placement import fuse
from fusewright.fusion.relief import reliefs
from fusewright.graph.capacity import at_capacity
from fusewright.graph.decisions import widen_decisions
from fusewright.graph.divisors import check_divisors
from fusewright.graph.nodes import Graph, Node
from fusewright.graph.overflows import expose_overflows
from fusewright.graph.precision import Narrower
from fusewright.ops.routines.merge_sort import sort_long_rankings
from fusewright.plan.launches import Plan
from fusewright.plan.planner import Tuner, Unfit, schedule
from fusewright.target.chip import Chip

Pass = Callable[[Graph], Graph]

# These are part of what a model means, so the reference sees them too.
_FINISHING: tuple[Pass, ...] = (expose_overflows, check_divisors, at_capacity)
_BEFORE_FUSION: tuple[Pass, ...] = (widen_decisions, sort_long_rankings)

_LAUNCH_ITERATIONS = 1 << 13  # of one processor's loops, in the time that a launch takes


class Derivation(NamedTuple):
    """What a plan was made from. It has one launch for each group, in the same order."""

    graph: Graph
    fused: Fused


_record: ContextVar[dict[Plan, Derivation] | None] = ContextVar("record", default=None)


def finished(graph: Graph) -> Graph:
    return _through(_FINISHING, graph)


def narrower(precision: str | None) -> Pass:
    """One serves all graphs of a model, which then share the weights that it converts."""
    return (lambda graph: graph) if precision is None else Narrower(precision)


def _through(passes: Sequence[Pass], graph: Graph) -> Graph:
    for each in passes:
        graph = each(graph)
    return graph


def plan(graph: Graph, chip: Chip, tuner: Tuner | None = None) -> Plan:
    made, derivation = derive(graph, chip, tuner)
    if (record := _record.get()) is not None:
        record[made] = derivation
    return made


@contextmanager
def recording(record: dict[Plan, Derivation]) -> Iterator[None]:
    """Keeps the derivation of each plan that is made meanwhile, which a program has no use for."""
    token = _record.set(record)
    try:
        yield
    finally:
        _record.reset(token)


def fused(graph: Graph, chip: Chip) -> Fused:
    """The groups as they are at first, before any is found not to fit the chip."""
    return fuse(_through(_BEFORE_FUSION, graph), launch_cost(chip))


def derive(graph: Graph, chip: Chip, tuner: Tuner | None = None) -> tuple[Plan, Derivation]:
    """Where a kernel does not fit the chip, stores a part of it and plans again.

    One that has no part left to store gets the generic schedule, which stages nothing.
    """
    prepared = _through(_BEFORE_FUSION, graph)
    stored: set[Node] = set()
    generic: set[Nest] = set()
    while True:
        groups = fuse(prepared, launch_cost(chip), stored)
        check_sizes(groups)
        try:
            return schedule(groups, chip, tuner, generic), Derivation(graph, groups)
        except Unfit as unfit:
            found = reliefs(prepared, groups, unfit.groups)
            stuck = (each for each in unfit.groups if each not in found or found[each] in stored)
            generic.update(each.algorithm.nest for each in stuck)
            stored.update(found.values())


def launch_cost(chip: Chip) -> int:
    # A CPU's core count stays out of it, so that every machine rounds at the same places.
    return _LAUNCH_ITERATIONS * (chip.processors if chip.lanes > 1 else 2)
