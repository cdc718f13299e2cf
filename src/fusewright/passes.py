"""Every pass, in order. Internal.

A front end gives its graph to `finished`, a program with a `precision` gives that to a `narrower`,
and `plan` does the rest. Barriers are derived as each kernel is traced, and `target.compile` makes
its machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.fusion.groups import Fused, check_sizes
from fusewright.fusion.measures import measure_masks
from fusewright.fusion.nest import Nest
from fusewright.fusion.placement import fuse
from fusewright.fusion.positions import fold_positions
from fusewright.fusion.quantized import compute_in_codes
from fusewright.fusion.quantized.fnuz import halve_into_fnuz
from fusewright.fusion.quantized.stems import fold_strides
from fusewright.fusion.relief import reliefs
from fusewright.graph.decisions import widen_decisions
from fusewright.graph.divisors import check_divisors
from fusewright.graph.gathers import share_gathers
from fusewright.graph.nodes import Graph, Node
from fusewright.graph.overflows import expose_overflows
from fusewright.graph.precision.narrowing import Narrower
from fusewright.graph.stretches import detach_outputs
from fusewright.kernel.ir import Kernel
from fusewright.ops.grouping import group_by_index, rank_while_sorting
from fusewright.ops.lowering import lower_scans_and_rankings
from fusewright.ops.quantized import BYTES
from fusewright.plan.launches import Plan
from fusewright.plan.planner import Tuner, Unfit, schedule
from fusewright.schedule.generic.statistics import separate_statistics
from fusewright.target.chip import Chip

Pass = Callable[[Graph], Graph]

# These are part of what a model means, so the reference sees them too.
_FINISHING: tuple[Pass, ...] = (expose_overflows, check_divisors, share_gathers, group_by_index)
_BEFORE_FUSION: tuple[Pass, ...] = (fold_positions, widen_decisions, rank_while_sorting)

_LAUNCH_ITERATIONS = 1 << 13  # of one processor's loops, in the time that a launch takes


class Derivation(NamedTuple):
    """What a plan was made from. It has one launch for each group, in the same order."""

    graph: Graph
    fused: Fused


def finished(graph: Graph) -> Graph:
    return _through(_FINISHING, graph)


def narrower(precision: str | None) -> Pass:
    """One serves all graphs of a model, which then share the weights that it converts."""
    return (lambda graph: graph) if precision is None else Narrower(precision)


def _through(passes: Sequence[Pass], graph: Graph) -> Graph:
    for each in passes:
        graph = each(graph)
    return graph


def prepared(graph: Graph, chip: Chip) -> Graph:
    """The graph that fusion sees. Nothing after this reads a constant, but for its formula."""
    graph = group_by_index(graph, chip) if chip.atoms else graph
    graph = halve_into_fnuz(graph) if any(each.operand.is_fnuz for each in chip.atoms) else graph
    graph = _through(_BEFORE_FUSION, compute_in_codes(graph, _byte_pairs(chip)))
    graph = fold_strides(graph, launch_cost(chip)) if chip.lanes > 1 else graph
    graph = measure_masks(graph, launch_cost(chip))
    return detach_outputs(lower_scans_and_rankings(graph, chip))


def _byte_pairs(chip: Chip) -> set[tuple[DType, ...]]:
    """The types of activations and weights that it multiplies. Failing any, they are VNNI's."""
    found = {tuple(atom.operands) for atom in chip.atoms if atom.operand in BYTES}
    found |= {(a, b) for a, b, sums in chip.integer_dots if a in BYTES and sums is DType.I32}
    return found or {(DType.U8, DType.I8)}


def fused(graph: Graph, chip: Chip) -> Fused:
    """The groups as they are at first, before any is found not to fit the chip."""
    return _grouped(prepared(graph, chip), chip)


def _grouped(graph: Graph, chip: Chip, stored: Container[Node] = ()) -> Fused:
    return separate_statistics(fuse(graph, launch_cost(chip), stored, chip.lanes > 1), chip)


def plan(
    graph: Graph,
    chip: Chip,
    tuner: Tuner | None = None,
    observe: Callable[[Plan, Derivation], None] | None = None,
    is_prepared: bool = False,
    begin: Callable[[Kernel], None] | None = None,
) -> Plan:
    """Where a kernel does not fit the chip, stores a part of it and plans again.

    One that has no part left to store gets the generic schedule, which stages nothing.
    """
    ready = graph if is_prepared else prepared(graph, chip)
    stored: set[Node] = set()
    generic: set[Nest] = set()
    while True:
        groups = _grouped(ready, chip, stored)
        check_sizes(groups)
        try:
            made, groups = schedule(groups, chip, tuner, generic, begin)
        except Unfit as unfit:
            found = reliefs(ready, groups, unfit.groups)
            stuck = (each for each in unfit.groups if each not in found or found[each] in stored)
            generic.update(each.algorithm.nest for each in stuck)
            stored.update(found.values())
        else:
            if observe:
                observe(made, Derivation(graph, groups))
            return made


def launch_cost(chip: Chip) -> int:
    # A CPU's core count stays out of it, so that every machine rounds at the same places.
    return _LAUNCH_ITERATIONS * (chip.processors if chip.lanes > 1 else 2)
