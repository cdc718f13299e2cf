"""Finds the stretches of a graph that may be attention, which other passes leave whole.

A stretch runs from dots, through pointwise maps and reductions of their rows, to one more dot.
Only fusion can tell whether it is attention.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

from fusewright.graph import nodes as g

Users = Mapping[g.Node, Sequence[g.Node]]

_MOST_NODES = 96


@dataclass(frozen=True)
class Stretch:
    dots: frozenset[g.Reduce]
    folds: frozenset[g.Reduce]  # of the scores' rows
    pv: g.Reduce  # the sum that the scores weight
    nodes: frozenset[g.Node]  # all that lie after a dot and before one of those


def find_stretches(
    order: Sequence[g.Node], users: Users, outputs: Container[g.Node]
) -> list[Stretch]:
    """No two share a node. One with row state wins, and then the one that spares more memory."""
    number = {node: place for place, node in enumerate(order)}
    sides: dict[tuple[g.Node, ...], Stretch] = {}
    for dot in (
        node
        for node in order
        if isinstance(node, g.Reduce) and g.is_dot(node) and node.dtype.is_float
    ):
        if found := _after(dot, users, outputs, number):
            side = (
                found.pv,
                *(each for each in g.underlying(found.pv.source).operands if each in found.nodes),
            )
            # A smaller sum, such as a bias for each row, is worth storing.
            other = sides.setdefault(side, found)
            if _scores(found) > _scores(other):
                sides[side] = found
            elif _scores(found) == _scores(other):
                dots, folds = other.dots | found.dots, other.folds | found.folds
                sides[side] = Stretch(dots, folds, found.pv, other.nodes | found.nodes)
    chosen, taken = [], set[g.Node]()
    for each in sorted(sides.values(), key=lambda s: (bool(s.folds), _scores(s)), reverse=True):
        if taken.isdisjoint(own := {*each.dots, *each.nodes, each.pv}):
            chosen.append(each)
            taken |= own
    return chosen


def _scores(stretch: Stretch) -> int:
    return max(map(_most_elements, stretch.dots))


def _most_elements(node: g.Node) -> int:
    """It assumes nothing about run-time extents, as a comparison of sizes would."""
    return math.prod(extent.bounds[1] for extent in node.extents)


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
    sums = [n for n in folds if g.is_dot(n) and _most_elements(n.source) >= 2 * _most_elements(dot)]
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
