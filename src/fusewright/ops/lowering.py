"""Replaces the primitives whose best algorithm depends on the chip and on their size."""

from __future__ import annotations

from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.ops.rankings import lowered_ranking
from fusewright.ops.scans import lowered_scan
from fusewright.target.chip import Chip


def lower_scans_and_rankings(graph: g.Graph, chip: Chip) -> g.Graph:
    def rule(node: g.Node) -> g.Node:
        if not isinstance(node, g.Scan | g.TopK):
            return node
        with b.originating_in(node.origin):
            if isinstance(node, g.Scan):
                return lowered_scan(node, chip).node
            return lowered_ranking(node, chip).node

    has_any = any(isinstance(node, g.Scan | g.TopK) for node in g.in_order(graph.roots))
    return graph.rewritten(rule) if has_any else graph
