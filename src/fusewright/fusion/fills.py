"""Finds the masks of bool in a stretch of the graph, by the low numbers that they fill in."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion.band import LOWEST_FILL, outweighs
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.graph.stretches import Stretch

Views = tuple[g.Read, ...]  # the outermost first

_MOST_CONJUNCTS = 8


class Mask(NamedTuple):
    node: g.Node  # of bool, whose last axes are the queries and the keys
    shows: bool  # the value that it has for a visible key

    @property
    def visible(self) -> Proxy:
        return Proxy(self.node) if self.shows else ~Proxy(self.node)


class SoleMask(NamedTuple):
    """A softmax takes `scores`, which are dots under `views` of a finite mask, and no bias."""

    scores: g.Node
    mask: Mask
    views: Views


def hard_masks(stretch: Stretch) -> set[Mask]:
    """Those that give a key minus infinity for its score."""
    keys = stretch.pv.source.extents[-1:]
    fills = (
        _fill(each) for each in (*stretch.weighing, *stretch.sides()) if each.extents[-1:] == keys
    )
    return {_bare(fill[0])[0] for fill in fills if fill and fill[1] == -math.inf}


def sole_mask(stretch: Stretch) -> SoleMask | None:
    """If a row's visible keys are sure to take all its weight."""
    if not (scores := _softmax_scores(stretch)):
        return None
    whole, before = stretch.whole, stretch.before(scores)
    operands = [each for node in before for each in node.operands if each not in whole]
    sides = [each for each in operands if g.number_of(each) is None]
    if len(sides) != 1 or (side := sides[0]) not in scores.operands:
        return None
    views, choice = g.views_of(side) if _is(scores, Op.ADD) else ((), scores)
    if not (fill := _fill(choice)) or fill[1] == -math.inf:
        return None
    (mask, number), is_added = fill, choice is not scores
    if is_added and g.number_of(choice.operands[1 if mask.shows else 2]) != 0:
        return None
    if not all(outweighs(number, dot.dtype) for dot in stretch.dots):
        return None
    mask, inner = _bare(mask)
    return SoleMask(scores, mask, (*views, *inner))


def _softmax_scores(stretch: Stretch) -> g.Node | None:
    """Those of its one softmax, if they serve nothing else, so that minus infinity does no harm."""
    peaks = {each for each in stretch.folds if each.op is Op.MAX}

    def readers(node: g.Node) -> list[g.Node]:
        computed = (each for each in stretch.nodes - peaks if each is g.underlying(each))
        return [each for each in computed if node in map(g.underlying, each.operands)]

    for power in (each for each in stretch.nodes if _is(each, Op.EXP)):
        if _is(shifted := g.underlying(power.operands[0]), Op.SUB):
            scores, top = map(g.underlying, shifted.operands)
            is_plain = top in peaks and g.underlying(top.operands[0]) is scores
            if is_plain and readers(scores) == [shifted] and readers(shifted) == [power]:
                return scores
    return None


def zero_biases(stretch: Stretch) -> Iterator[g.Node]:
    """What exporters fold a mask that hides nothing into."""
    for node in {each for user in (*stretch.weighing, *stretch.sides()) for each in user.operands}:
        if isinstance(node, g.Constant) and node.value.size > 1 and _is_zero(node):
            yield node


def conjuncts(whole: Mask) -> list[tuple[Mask, Views]]:
    """The tests that a key must all pass, each with the views that give it the whole's shape."""
    found, pending = list[tuple[Mask, Views]](), [(whole, Views())]
    while pending:
        mask, outer = pending.pop()
        mask, inner = _bare(mask)
        is_few = len(found) + len(pending) < _MOST_CONJUNCTS
        if is_few and _is(mask.node, Op.AND if mask.shows else Op.OR):
            pending += ((Mask(each, mask.shows), outer + inner) for each in mask.node.operands)
        else:
            found.append((mask, outer + inner))
    return found


def _is_zero(bias: g.Constant) -> bool:
    return bias.dtype.is_float and not bias.value.view(f"u{bias.value.itemsize}").any()


def _is(node: g.Node, op: Op) -> bool:
    return isinstance(node, g.Map) and node.op is op


def _fill(node: g.Node) -> tuple[Mask, float] | None:
    """For a choice that hides keys: its mask, and what it fills in."""
    if _is(node, Op.SELECT) and node.dtype.is_float:
        test, *sides = node.operands
        for shows, number in zip((False, True), map(g.number_of, sides), strict=True):
            if number is not None and number <= LOWEST_FILL:
                return Mask(test, shows), number
    return None


def _bare(mask: Mask) -> tuple[Mask, Views]:
    """Without the views and the negations that each layer has for itself."""
    (node, shows), views = mask, list[g.Read]()
    while True:
        if isinstance(node, g.Read) and _keeps_plane(node):
            views.append(node)
        elif _is(node, Op.NOT):
            shows = not shows
        else:
            return Mask(node, shows), tuple(views)
        node = node.operands[0]


def _keeps_plane(view: g.Read) -> bool:
    """Whether it leaves the last two axes as they are, or repeats one row."""
    if min(view.rank, view.source.rank) < 2 or view.operands[1:]:
        return False
    (*_, row, key), (*_, rows, keys) = view.coordinates, view.source.extents
    has_rows = rows is Index.of(1) or (rows is view.extents[-2] and row is view.axes[-2].index)
    return has_rows and keys is view.extents[-1] and key is view.axes[-1].index
