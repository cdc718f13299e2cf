"""Makes one node of gathers that put the same rows' columns in the same constant order.

Products whose weights lie in one order then read one vector, so they can share a launch.
"""

from __future__ import annotations

from collections.abc import Hashable

from fusewright.graph import nodes as g


def share_gathers(graph: g.Graph) -> g.Graph:
    if not any(map(reorders_columns, g.in_order(graph.roots))):
        return graph
    first: dict[Hashable, g.Node] = {}
    return graph.rewritten(lambda x: first.setdefault(_key(x), x) if reorders_columns(x) else x)


def reorders_columns(node: g.Node) -> bool:
    if not (isinstance(node, g.Read) and node.coordinates and node.source.rank > 1):
        return False
    order = node.coordinates[-1]
    return isinstance(order, g.Node) and isinstance(g.underlying(order), g.Constant)


def _key(node: g.Node) -> Hashable:
    """Constants count as equal only if they are one array, since plans outlive their values."""
    if isinstance(node, g.Read):
        at = (_key(each) if isinstance(each, g.Node) else each for each in node.coordinates)
        return node.extents, _key(node.source), *at
    return id(node.value) if isinstance(node, g.Constant) else node
