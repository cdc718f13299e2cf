"""Finds the stretches of a graph that may be attention, which other passes leave whole.

A stretch runs from dots, through pointwise maps and reductions of their rows, to one more dot.
Only fusion can tell whether it is attention.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fusewright.core.extents import likely
from fusewright.core.scalar import TRANSCENDENTALS
from fusewright.graph import nodes as g

Users = Mapping[g.Node, Sequence[g.Node]]

_MOST_NODES = 96

BOOLEAN_FILL = -65537.0
"""Stands for a mask of bool, and so hides a key whatever its score, though it is only added.

A row that has no other keys weighs them by their scores. No 16-bit type holds this number.
"""


@dataclass(frozen=True)
class Stretch:
    dots: frozenset[g.Reduce]
    folds: frozenset[g.Reduce]  # of the scores' rows
    pv: g.Reduce  # the sum that the scores weight
    nodes: frozenset[g.Node]  # all that lie after a dot and before one of those
    skewed: frozenset[g.Reduce] = frozenset()  # dots that the scores read as a bias

    @property
    def whole(self) -> set[g.Node]:
        return {*self.dots, *self.nodes, self.pv}

    @cached_property
    def weighing(self) -> set[g.Node]:
        """The nodes that make the weights, which have not met the values yet."""
        factors = self.nodes.intersection(g.underlying(self.pv.source).operands)
        return {node for each in factors for node in self.before(each)}

    def before(self, node: g.Node) -> set[g.Node]:
        """One of its nodes, and those of them that it is made from."""
        return _reached([node], lambda each: [*self.nodes.intersection(each.operands)])

    def sides(self) -> set[g.Node]:
        """The nearest views and pointwise maps that its masks and biases are made from."""
        own = self.whole
        return _reached([*self.weighing], lambda node: [*set(node.operands) - own]) - own


def find_stretches(
    order: Sequence[g.Node], users: Users, outputs: Container[g.Node]
) -> list[Stretch]:
    """No two share a node."""
    number = {node: place for place, node in enumerate(order)}
    sides: defaultdict[tuple[g.Node, ...], list[Stretch]] = defaultdict(list)
    for dot in (n for n in order if isinstance(n, g.Reduce) and g.is_dot(n) and n.dtype.is_float):
        if found := _after(dot, users, outputs, number):
            factors = g.underlying(found.pv.source).operands
            sides[found.pv, *(each for each in factors if each in found.nodes)].append(found)
    chosen, taken = [], set[g.Node]()
    for each in sorted(map(_joined, sides.values()), key=_likelihood, reverse=True):
        if taken.isdisjoint(each.whole):
            chosen.append(each)
            taken |= each.whole
    return chosen


def detach_outputs(graph: g.Graph) -> g.Graph:
    """An output that lies within a stretch becomes a copy, so that its store cuts nothing."""
    if len(graph.roots) == 1:  # a stretch goes on to another root
        return graph
    order, outputs = g.in_order(graph.roots), dict(graph.outputs)
    stretches = find_stretches(order, g.users_among(order), set(outputs.values()))
    for name, node in graph.outputs.items():
        if any(g.underlying(node) in each.nodes for each in stretches):
            outputs[name] = g.converted(node, node.dtype)
    return replace(graph, outputs=outputs)


def _joined(parts: Sequence[Stretch]) -> Stretch:
    """A sum that is much smaller than the scores, such as a bias for each row, is worth storing.

    So is one that is shifted or gathered on its way to them, as by relative positions.
    """
    common = frozenset.intersection(*(each.nodes for each in parts))
    straight = [each for each in parts if not any(map(_skews, each.nodes - common))] or parts
    skewed = frozenset(dot for each in parts if each not in straight for dot in each.dots)
    parts = straight
    sizes = [max(map(_likely_size, each.dots)) for each in parts]
    rows = [_likely_size(fold.source) for each in parts for fold in each.folds]
    scores = min([*rows, max(sizes)])
    kept = [each for each, size in zip(parts, sizes, strict=True) if 2 * size > scores]
    return Stretch(
        frozenset(dot for each in kept for dot in each.dots),
        frozenset(fold for each in kept for fold in each.folds),
        kept[0].pv,
        frozenset(node for each in kept for node in each.nodes),
        skewed,
    )


def _skews(node: g.Node) -> bool:
    if not isinstance(node, g.Read):
        return False
    return len(node.operands) > 1 or _likely_size(node) < _likely_size(node.source)


def _likelihood(stretch: Stretch) -> tuple[bool, bool, int]:
    """The projections around attention make stretches too, which are deeper and plainer."""
    is_curved = any(isinstance(n, g.Map) and n.op in TRANSCENDENTALS for n in stretch.nodes)
    depth = max(likely(dot.source.extents[-1]) for dot in stretch.dots)
    return is_curved and bool(stretch.folds), is_curved, -depth


def _likely_size(node: g.Node) -> int:
    """It assumes nothing about run-time extents, as a comparison of sizes would."""
    return math.prod(map(likely, node.extents))


def _after(
    dot: g.Reduce, users: Users, outputs: Container[g.Node], number: Mapping[g.Node, int]
) -> Stretch | None:
    """It is None if anything else needs the scores, since they would be stored anyway."""
    scores, folds = _reached([dot], lambda node: users[node]), set[g.Reduce]()
    if len(scores) > _MOST_NODES or any(node in outputs for node in scores):
        return None
    for user in (user for node in scores for user in users[node] if user not in scores):
        if not isinstance(user, g.Reduce):
            return None
        folds.add(user)
    sums = [n for n in folds if g.is_dot(n) and _likely_size(n.source) >= 2 * _likely_size(dot)]
    if len(sums) != 1:
        return None
    folds.remove(sums[0])
    before = _reached([*scores], lambda node: [n for n in node.operands if number[n] > number[dot]])
    between = _reached([*folds], lambda node: [n for n in users[node] if n in before])
    return Stretch(frozenset([dot]), frozenset(folds), sums[0], frozenset(scores - {dot} | between))


def _reached(starts: list[g.Node], step: Callable[[g.Node], Sequence[g.Node]]) -> set[g.Node]:
    """Through views and pointwise maps. It gives up once there are too many for any stretch."""
    found = set(starts)
    while starts and len(found) <= 4 * _MOST_NODES:
        fresh = {each for each in step(starts.pop(0)) if isinstance(each, g.Map | g.Read)} - found
        found |= fresh
        starts += fresh
    return found
