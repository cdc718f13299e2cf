"""Finds index arithmetic behind loops, as in the running sum of ones that numbers a text's tokens.

Fusion follows positions through views and pointwise maps by itself, but not through a loop.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import InputError
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.reference import fold

_LARGEST_CONSTANT = 1 << 16  # elements; larger ones are weights
_LARGEST_RESULT = 1 << 18
_LARGEST_STEP = 32 * _LARGEST_RESULT


def fold_positions(graph: g.Graph) -> g.Graph:
    """Integers that no input leads to, and that a loop hides, become a number or a progression."""
    values: dict[g.Node, g.Node] = {}  # for each known node, one that is quick to evaluate
    hidden: set[g.Node] = set()
    regular: dict[g.Node, g.Node] = {}
    order = g.in_order(graph.roots)
    for node in order:
        if not (all(each in values for each in node.operands) and _can_evaluate(node)):
            continue
        values[node] = g.with_operands(node, [values[each] for each in node.operands])
        if not (isinstance(node, g.Reduce | g.Scan) or hidden.intersection(node.operands)):
            continue
        hidden.add(node)
        if node.size <= _LARGEST_RESULT and not node.dtype.is_float:
            with suppress(InputError), b.originating_in(node.origin):  # a run will report it
                value = fold(values[node])
                values[node] = b.constant(value).node
                if found := _regular(value, node):
                    regular[node] = found
                    hidden.remove(node)
    if not regular:
        return graph
    made: dict[g.Node, g.Node] = {}
    for node in order:
        made[node] = regular.get(node) or g.with_operands(node, [made[n] for n in node.operands])
    return graph.rebuilt(made)


def _can_evaluate(node: g.Node) -> bool:
    is_pure = isinstance(node, g.Constant | g.Iota | g.Read | g.Map | g.Reduce | g.Scan)
    most = _LARGEST_CONSTANT if isinstance(node, g.Constant) else _LARGEST_STEP
    return is_pure and not g.dimensions_of(node) and 0 < node.size <= most


def _regular(value: Array, node: g.Node) -> g.Node | None:
    if (value == value.flat[0]).all():
        return b.full(node.shape, value.flat[0], node.dtype).node
    if node.dtype is DType.BOOL or max(-int(value.min()), int(value.max())) >= 2**31:
        return None
    index = b.as_progression(value.astype(np.int64), b.indices_of(node.shape))
    return None if index is None else b.iota(node.shape, index).cast(node.dtype).node
