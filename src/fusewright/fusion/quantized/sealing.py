"""Keeps scales and zero points out of kernels' code, so that repeated layers share kernels."""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion.quantized.forms import dequantized, quantizer
from fusewright.fusion.quantized.parameters import number_in
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.known import is_fed
from fusewright.ops.quantized import CODES

_LINEAR = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV})
_CLIPPING = frozenset({Op.CAST, Op.MAX, Op.MIN, Op.ROUND})


def seal_scales(graph: g.Graph) -> g.Graph:
    order = g.in_order(graph.roots)
    sealed = (_after_codes(order) | _before_codes(order)) - _operands(order)
    made: dict[g.Node, g.Node] = {}
    for node in order:
        operands = [made[each] for each in node.operands]
        if node in sealed and isinstance(node, g.Map) and node.op in _LINEAR:
            first = g.underlying(node.arguments[0])
            is_zero_point = node.op is Op.ADD and isinstance(first, g.Map) and first.op is Op.ROUND
            operands = [_sealed(each, is_zero_point) for each in operands]
        made[node] = g.with_operands(node, operands)
    return graph.rebuilt(made)


def _sealed(node: g.Node, is_zero_point: bool) -> g.Node:
    """A zero point's type says that it is whole."""
    if (number := number_in(node)) is None:
        return node
    dtype = (
        DType.I16 if is_zero_point and abs(number) < 2**15 and number.is_integer() else node.dtype
    )
    value = Proxy(g.Sealed(dtype, (), node.origin, np.asarray(number, dtype.numpy)))
    return b.broadcast_to(value.cast(node.dtype), node.shape).node


def _after_codes(order: list[g.Node]) -> set[g.Node]:
    """The arithmetic that follows codes, or a sum of their products."""
    found: set[g.Node] = set()
    for node in order:
        if isinstance(node, g.Reduce) and g.is_dot(node):
            if all(_is_raw(each) for each in g.underlying(node.source).operands):
                found.add(node)
        elif isinstance(node, g.Map) and is_fed(node):
            first, *rest = node.arguments
            starts = node.op is Op.CAST and first.dtype in CODES
            goes_on = node.op in (*_LINEAR, Op.CAST) and (
                node.dtype is DType.I32 or not any(map(is_fed, rest))
            )
            if starts or (goes_on and first in found):
                found.add(node)
    return found


def _is_raw(factor: g.Node) -> bool:
    return g.underlying(factor).dtype in CODES


def _before_codes(order: list[g.Node]) -> set[g.Node]:
    reached, found = {node for node in order if is_fed(node) and quantizer(node)}, set[g.Node]()
    for node in reversed(order):
        if node not in reached or not (isinstance(node, g.Map) and node.op in _LINEAR | _CLIPPING):
            continue
        if node.op is Op.ADD or not any(map(is_fed, node.arguments[1:])):
            found.add(node)
            reached.update(node.arguments)
    return found


def _operands(order: list[g.Node]) -> set[g.Node]:
    """What products compute from codes. Their schedules must see which values that can have."""
    terms = (g.underlying(x.source) for x in order if isinstance(x, g.Reduce) and g.is_dot(x))
    found = {factor for term in terms for factor in term.operands if dequantized(factor)}
    for node in reversed(order):
        if node in found and node.dtype not in CODES and isinstance(node, g.Map | g.Read):
            found.update(node.operands)
    return found
