"""Keeps scales and zero points out of kernels' code, so that repeated layers share kernels."""

from __future__ import annotations

from functools import cache

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.extents import identical
from fusewright.core.scalar import Op
from fusewright.fusion.quantized.forms import dequantized, multiplies_raw_codes, quantizer
from fusewright.fusion.quantized.parameters import number_in
from fusewright.fusion.quantized.rewriting import remade
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.codes import multiplied_codes
from fusewright.ops.known import is_fed
from fusewright.ops.quantized import CODES

_LINEAR = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV})
_CLIPPING = frozenset({Op.CAST, Op.MAX, Op.MIN, Op.ROUND})


def seal_scales(graph: g.Graph) -> g.Graph:
    order = g.in_order(graph.roots)
    starts = _after_codes(order)
    sealed = (starts.keys() | _before_codes(order)) - _operands(order)

    @cache  # so that codes which are dequantised twice are still converted once
    def datum(number: float, dtype: DType, start: g.Node) -> Proxy:
        return Proxy(g.Sealed(dtype, (), start.origin, np.asarray(number, dtype.numpy)))

    def rule(old: g.Node, node: g.Node) -> g.Node:
        if not (old in sealed and isinstance(old, g.Map) and old.op in _LINEAR):
            return node
        operands = [*node.operands]
        for place, number in enumerate(map(number_in, operands)):
            if number is not None:
                value = datum(number, _type_of(number, old), starts.get(old, old))
                operands[place] = b.broadcast_to(value.cast(node.dtype), node.shape).node
        return g.with_operands(node, operands)

    return remade(graph, rule)


def _type_of(number: float, node: g.Map) -> DType:
    """That of a zero point which follows rounding says that it is whole."""
    first = g.underlying(node.arguments[0])
    follows = node.op is Op.ADD and isinstance(first, g.Map) and first.op is Op.ROUND
    return DType.I16 if follows and abs(number) < 2**15 and number.is_integer() else node.dtype


def _after_codes(order: list[g.Node]) -> dict[g.Node, g.Node]:
    """The arithmetic that follows codes or a sum of their products, with what it follows."""
    starts: dict[g.Node, g.Node] = {}
    scaled: set[g.Node] = set()  # a further factor is an activation's, and the same in every layer
    for node in filter(is_fed, order):
        if multiplies_raw_codes(node):
            starts[node] = node
        elif isinstance(node, g.Map) and node.op in (*_LINEAR, Op.CAST):
            first, *rest = node.arguments
            if first.dtype in CODES:
                starts[node] = first
            elif first in starts and not (first in scaled and node.op in (Op.MUL, Op.DIV)):
                if first in scaled or node.op in (Op.MUL, Op.DIV):
                    scaled.add(node)
                computed = [g.underlying(each) for each in rest if is_fed(each)]
                if not any(identical(each.size, node.size) for each in computed):
                    starts |= dict.fromkeys([node, *computed], starts[first])
    return starts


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
    found.update(
        x for dot in filter(multiplied_codes, order) for x in g.underlying(dot.operands[0]).operands
    )
    for node in (each for each in reversed(order) if each in found):
        if isinstance(node, g.Map | g.Read):  # gathered codes may be unpacked on the way
            found.update(x for x in node.operands if node.dtype not in CODES or x.dtype in CODES)
    return found
