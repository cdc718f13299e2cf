"""Which tensor to store when a group's kernel does not fit the chip."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.core.extents import choosing
from fusewright.fusion import cuts
from fusewright.fusion import expr as e
from fusewright.fusion.groups import Fused, Group
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.sums import SHORT_LOOP, unwidened
from fusewright.graph import nodes as g


@choosing()
def reliefs(graph: g.Graph, fused: Fused, groups: Sequence[Group]) -> dict[Group, g.Node]:
    """For each of the groups that could be simpler, a tensor that is inlined into it."""
    inliner = Inliner(graph)
    for group in fused.groups:
        for buffer, node in group.contents.items():
            if node is not None:
                inliner.store(node, buffer)
    found = {group: _relief(inliner, group.holds) for group in groups if group.holds}
    return {group: node for group, node in found.items() if node is not None}


def _relief(inliner: Inliner, root: g.Node) -> g.Node | None:
    """The computed operand with the most loads, or else the first of several long loops."""
    loops = _long_loops(inliner, root)
    operands = (
        _smallest_form(inliner, each) for loop in loops for each in cuts.broadcasts(inliner, loop)
    )
    computed = [each for each in operands if each and not _long_loops(inliner, each)]
    if computed:
        return max(computed, key=lambda each: len(_loads(inliner, each)))
    return loops[-1] if len(loops) > 1 else None


def _long_loops(inliner: Inliner, node: g.Node) -> list[g.Reduce]:
    reductions = (each for each in inliner.cone(node) if isinstance(each, g.Reduce))
    return [each for each in reductions if each.source.shape[-1] > SHORT_LOOP]


def _smallest_form(inliner: Inliner, node: g.Node) -> g.Node | None:
    """Goes back through views, padding and conversions, so that int8 is stored as int8."""
    forms = []
    while node not in inliner.stored and _is_computed(inliner, node):
        forms.append(node)
        varying = [
            each
            for each in node.operands
            if any(not load.tensor.is_constant for load in _loads(inliner, each))
        ]
        if len(varying) != 1 and not isinstance(node, g.Read):
            break
        node = node.source if isinstance(node, g.Read) else varying[0]
    return min(forms, key=lambda each: each.size * each.dtype.bits, default=None)


def _is_computed(inliner: Inliner, node: g.Node) -> bool:
    return bool(_loads(inliner, node)) and not isinstance(unwidened(inliner.use(node)), e.Element)


def _loads(inliner: Inliner, node: g.Node) -> list[e.Element]:
    return [each for each in e.walk(inliner.use(node)) if isinstance(each, e.Element)]
