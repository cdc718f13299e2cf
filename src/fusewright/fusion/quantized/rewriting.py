"""Applies a rule to each node of a graph. What it makes has that node's origin."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from fusewright.graph import nodes as g
from fusewright.graph.builder import originating_in

Uses = Counter[g.Node]


def remade(graph: g.Graph, rule: Callable[[g.Node, g.Node], g.Node]) -> g.Graph:
    def with_origin(old: g.Node, node: g.Node) -> g.Node:
        with originating_in(old.origin):
            return rule(old, node)

    return graph.remade(with_origin)


def rewritten(graph: g.Graph, rule: Callable[[g.Node, Uses], g.Node]) -> g.Graph:
    """The rule may look at how many users a node has. What it makes takes those over."""
    operands = (each for node in g.in_order(graph.roots) for each in node.operands)
    before, uses = Uses([*graph.roots, *operands]), Uses()

    def counted(old: g.Node, node: g.Node) -> g.Node:
        uses[made := rule(node, uses)] += before[old]
        return made

    return remade(graph, counted)
