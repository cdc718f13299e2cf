"""Finds the stretches of a graph that may be attention, so that placement can leave them whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright.graph import nodes as g
from fusewright.scalar import Op

_MOST_NODES = 64


def softmax_stretch(
    peak: g.Node, users: Mapping[g.Node, Sequence[g.Node]]
) -> tuple[set[g.Node], g.Reduce] | None:
    """The nodes from a maximum to a sum that is weighted by its softmax, and that sum.

    It is None if anything else needs one of those nodes, since it would then be stored anyway.
    """
    if not (isinstance(peak, g.Reduce) and peak.op is Op.MAX):
        return None
    stretch: set[g.Node] = {peak}
    ends: set[g.Reduce] = set()
    pending: list[g.Node] = [peak]
    while pending and len(stretch) <= _MOST_NODES:
        following = users[pending.pop()]
        if not following:
            return None
        for user in set(following) - stretch:
            if isinstance(user, g.Reduce) and user.source.size > peak.source.size:
                ends.add(user)
            else:
                stretch.add(user)
                pending.append(user)
    return (stretch, ends.pop()) if len(ends) == 1 and not pending else None
