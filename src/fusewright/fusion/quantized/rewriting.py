"""Applies a rule that may look at how many users a node has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from fusewright.graph import nodes as g
from fusewright.graph.builder import originating_in

Uses = Counter[g.Node]


def rewritten(graph: g.Graph, rule: Callable[[g.Node, Uses], g.Node]) -> g.Graph:
    """As `Graph.rewritten`. What a rule makes has its node's origin, and takes over its users."""
    order = g.in_order(graph.roots)
    before = Uses([*graph.roots, *(each for node in order for each in node.operands)])
    made, uses = dict[g.Node, g.Node](), Uses()
    for node in order:
        with originating_in(node.origin):
            made[node] = rule(g.with_operands(node, [made[each] for each in node.operands]), uses)
        uses[made[node]] += before[node]
    return graph.rebuilt(made)
