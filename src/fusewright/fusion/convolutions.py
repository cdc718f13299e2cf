"""Finds convolutions in the graph: reads that slide along a tensor, and the padding around it."""

from __future__ import annotations

import math

from fusewright.core.extents import likely
from fusewright.core.index import Axis, Index, Quotient
from fusewright.core.scalar import Op
from fusewright.fusion.splitting import periods
from fusewright.graph import nodes as g

_FEW_FILTERS = 4


def slides(node: g.Node) -> bool:
    """Whether it is a read whose last axis, which a reduction takes, moves along with another."""
    if not isinstance(node, g.Read) or not node.rank or not node.size > node.source.size:
        return False
    indices = (each for each in node.coordinates if isinstance(each, Index))
    return any(node.axes[-1] in each.free and len(each.free) > 1 for each in indices)


def patches_of(node: g.Node) -> g.Read | None:
    """The read that slides, if a node is a convolution: a sum of its products with weights."""
    if not (isinstance(node, g.Reduce) and g.is_dot(node)):
        return None
    pending, seen = [node.source], set()
    while pending:
        if isinstance(part := pending.pop(), g.Read) and slides(part):
            return part
        if isinstance(part, g.Map) and part not in seen:
            seen.add(part)
            pending += part.operands
    return None


def taps_of(patches: g.Read) -> int:
    """How many terms of the sum each channel has."""
    indices = (each for each in patches.coordinates if isinstance(each, Index))
    return max(periods(patches.axes[-1], indices), default=1)


def is_dense(patches: g.Read) -> bool:
    """Whether many filters share each patch, as none do in a depthwise convolution."""
    indices = [each for each in patches.coordinates if isinstance(each, Index)]
    atoms = [atom for index in indices for atom, _ in index.terms]

    def sharing(axis: Axis) -> int:
        own = (atom for atom in atoms if axis in atom.free)
        runs = (atom.divisor if isinstance(atom, Quotient) else 1 for atom in own)
        return min(map(likely, (axis.size, *runs)))

    return math.prod(map(sharing, patches.axes)) >= _FEW_FILTERS


def unpadded(node: g.Node) -> g.Node:
    """The tensor that a node only surrounds with a number, or else the node itself."""
    inner = node
    while isinstance(inner, g.Map) and inner.op is Op.SELECT and is_positional(inner.arguments[0]):
        kept = [each for each in inner.arguments[1:] if g.underlying(each).size > 1]
        if len(kept) != 1:
            break
        (inner,) = kept
        if isinstance(inner, g.Read) and inner.rank == inner.source.rank:
            if not inner.size > inner.source.size:
                break
            node = inner = inner.source
    return node


def is_positional(test: g.Node) -> bool:
    parts = [*map(g.underlying, test.operands)]
    is_plain = all(isinstance(each, g.Iota) or each.size == 1 for each in parts)
    return isinstance(test, g.Map) and is_plain
