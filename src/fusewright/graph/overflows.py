"""Lets a model that tests for overflow see it.

Kernels keep narrow floats in float32, where they stay finite for longer. So each result of the
model's own nodes that leads to a test for infinity or NaN overflows as its type would.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.scalar import COMPARISONS, Op
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.stretches import Users, find_stretches

_OVERFLOWING = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FMA, Op.POW, Op.EXP})
_LEAST_LIMIT = DType.F16.largest_finite  # a comparison with this much or more looks for overflow


def expose_overflows(graph: g.Graph) -> g.Graph:
    order, outputs = g.in_order(graph.roots), set(graph.outputs.values())
    if not any(map(_is_narrow, order)):
        return graph
    users = g.users_among(order)
    tests = {n for n in order if _is_test(n) and _leaves_its_node(n, users, outputs)}
    attention = _in_attention(order, users, outputs) if tests else set()
    # A NaN between a softmax and its product is a row that a mask hides, not an overflow.
    guards = {test for test in tests & attention if _compares_with_itself(test)}
    if not (tested := _leading_to(tests - guards, order)):
        return graph
    wide: set[g.Node] = set()  # these may hold more than their type can
    made: dict[g.Node, g.Node] = {}
    limited = cache(_limited)
    for node in order:
        operands, inherits = [], False
        for each in node.operands:
            is_result = each.origin != node.origin  # not a step within one operator
            if each in wide and node in tested and is_result and each not in attention:
                operands.append(limited(made[each]))
            else:
                operands.append(made[each])
                inherits |= each in wide
        made[node] = g.with_operands(node, operands)
        op = node.op if isinstance(node, g.Map | g.Reduce) else None
        if _is_narrow(node) and op is not Op.CAST and (inherits or op in _OVERFLOWING):
            wide.add(node)
    return graph.rebuilt(made)


def _is_narrow(node: g.Node) -> bool:
    return node.dtype.wide is not node.dtype


def _limited(node: g.Node) -> g.Node:
    """What overflows its type becomes infinity. The rest keeps its bits, as a router needs."""
    x = b.Proxy(node)
    with b.originating_in(node.origin):
        rounded = x.widened().cast(x.dtype)
        return b.where(abs(rounded) <= x.dtype.largest_finite, x, rounded).node


def _is_test(node: g.Node) -> bool:
    if not (
        isinstance(node, g.Map) and node.op in COMPARISONS and node.arguments[0].dtype.is_float
    ):
        return False
    limits = (each for each in map(g.underlying, node.arguments) if isinstance(each, g.Constant))
    sizes = (np.abs(each.value.astype(np.float64)) for each in limits if not each.dtype.is_coded)
    return _compares_with_itself(node) or any((each >= _LEAST_LIMIT).any() for each in sizes)


def _compares_with_itself(test: g.Node) -> bool:
    return g.underlying(test.operands[0]) is g.underlying(test.operands[1])


def _leaves_its_node(test: g.Node, users: Users, outputs: set[g.Node]) -> bool:
    """Whether the model sees its answer. Many an operator tests values for its own ends."""
    return test in outputs or any(
        user.origin != test.origin
        or (user.dtype is DType.BOOL and _leaves_its_node(user, users, outputs))
        for user in users[test]
    )


def _in_attention(order: Sequence[g.Node], users: Users, outputs: set[g.Node]) -> set[g.Node]:
    """The nodes from a softmax's maximum up to its product, which must keep their form."""
    number, found = {node: place for place, node in enumerate(order)}, set[g.Node]()
    for stretch in find_stretches(order, users, outputs):
        after: set[g.Node] = {fold for fold in stretch.folds if fold.op is Op.MAX}
        for node in sorted(stretch.nodes, key=number.__getitem__):
            if not after.isdisjoint(node.operands):
                after.add(node)
        if any(isinstance(node, g.Map) and node.op is Op.EXP for node in after):
            found |= after
    return found


def _leading_to(tests: set[g.Node], order: Sequence[g.Node]) -> set[g.Node]:
    """The nodes whose operands could pass an overflow on to a test."""
    found = set(tests)
    for node in filter(found.__contains__, reversed(order)):
        match node:
            case g.Reduce(op=Op.ADD, source=g.Map(op=Op.MUL) as terms):
                # A limit on dequantised weights would keep their scales inside the sum.
                if any(map(_is_dequantised, terms.arguments)):
                    found.update(each for each in terms.arguments if not _is_dequantised(each))
                    continue
        found.update(each for each in node.operands if each.dtype.is_float)
    return found


def _is_dequantised(node: g.Node) -> bool:
    def is_code(part: g.Node) -> bool:
        while part.dtype.bits > 8 and part.operands:
            if isinstance(part, g.Map) and part.op not in (Op.CAST, Op.SUB):
                return False
            part = part.operands[0]
        return part.dtype.bits == 8 and part.dtype is not DType.BOOL

    value = g.underlying(node)
    return isinstance(value, g.Map) and value.op is Op.MUL and any(map(is_code, value.arguments))
