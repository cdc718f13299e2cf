"""Finds the stretches of a graph that may be attention, which other passes leave whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusewright.core.scalar import Op
from fusewright.graph import nodes as g

_MOST_NODES = 64


@dataclass(frozen=True)
class Stretch:
    nodes: frozenset[g.Node]  # from a maximum up to `end`, which is not among them
    mix: g.Reduce  # the sum that the softmax weights
    end: g.Node  # that sum, or the division after it


def softmax_stretch(
    peak: g.Node, users: Mapping[g.Node, Sequence[g.Node]], number: Mapping[g.Node, int]
) -> Stretch | None:
    """It is None if anything else needs one of its nodes, since that would be stored anyway."""
    if not (isinstance(peak, g.Reduce) and peak.op is Op.MAX):
        return None
    nodes: set[g.Node] = set()
    pending: set[g.Node] = {peak}
    mix: g.Reduce | None = None
    while len(nodes) <= _MOST_NODES:
        pending.remove(node := min(pending, key=number.__getitem__))
        if isinstance(node, g.Reduce) and node.source.size > peak.source.size:
            if mix:
                return None
            mix = node
        if mix and not pending:
            return Stretch(frozenset(nodes), mix, node)
        if not users[node]:
            return None
        nodes.add(node)
        pending.update(users[node])
    return None
