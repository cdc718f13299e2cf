"""The way from a graph to a plan. Internal."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from fusewright.fusion.groups import Fused, check_sizes
from fusewright.fusion.placement import fuse
from fusewright.graph.decisions import widen_decisions
from fusewright.graph.nodes import Graph
from fusewright.routines.merge_sort import sort_long_rankings
from fusewright.schedule.plan import Plan
from fusewright.schedule.planner import Tuner, schedule
from fusewright.target.chip import Chip

_LAUNCH_ITERATIONS = 1 << 13  # of one processor's loops, in the time that a launch takes


class Derivation(NamedTuple):
    """What a plan was made from. It has one launch for each group, in the same order."""

    graph: Graph
    fused: Fused


_record: ContextVar[dict[Plan, Derivation] | None] = ContextVar("record", default=None)


def plan(graph: Graph, chip: Chip, tuner: Tuner | None = None) -> Plan:
    groups = fused(graph, chip)
    check_sizes(groups)
    made = schedule(groups, chip, tuner)
    if (record := _record.get()) is not None:
        record[made] = Derivation(graph, groups)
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
    return fuse(sort_long_rankings(widen_decisions(graph)), launch_cost(chip))


def launch_cost(chip: Chip) -> int:
    # A CPU's core count stays out of it, so that every machine rounds at the same places.
    return _LAUNCH_ITERATIONS * (chip.processors if chip.lanes > 1 else 2)
