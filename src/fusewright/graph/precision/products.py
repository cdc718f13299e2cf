"""Finds matmuls and convolutions in a graph, and takes scalar factors out of them."""

from __future__ import annotations

from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.core.extents import choosing
from fusewright.core.scalar import Op
from fusewright.graph.builder import Proxy, originating_in
from fusewright.graph.nodes import Constant, Map, Node, Read, Reduce, with_operands

_LARGEST_MOVED = 16  # the sum that is left behind is larger by as much


def unviewed(node: Node) -> Node:
    while isinstance(node, Read):
        node = node.source
    return node


@choosing()
def factors_of(node: Node) -> tuple[Node, ...]:
    """The operands of a float32 sum of products that reuses one of them. Other nodes have none."""
    match node:
        case Reduce(dtype=DType.F32, op=Op.ADD, source=Map(op=Op.MUL, arguments=(a, b))):
            reads = [each for each in (a, b) if isinstance(each, Read)]
            reuses = any(each.size > each.source.size for each in reads)
            if a is not b and reuses and all(map(_varies_along_sum, reads)):
                return a, b
    return ()


def _varies_along_sum(read: Read) -> bool:
    return any(isinstance(at, Node) or read.axes[-1] in at.free for at in read.coordinates)


def _unscaled(factor: Node) -> tuple[Node, float]:
    """The same views of a value before it is scaled by a modest number, and that number."""
    views, inner = [], factor
    while isinstance(inner, Read):
        views.append(inner)
        inner = inner.source
    match inner:
        case Map(op=Op.MUL | Op.DIV, arguments=(value, number)):
            if inner.op is Op.MUL and isinstance(unviewed(value), Constant):
                value, number = number, value
            scalar = unviewed(number)
            if isinstance(scalar, Constant) and scalar.size == 1:
                scale = float(scalar.value.item())
                if 1 / _LARGEST_MOVED <= abs(scale) <= _LARGEST_MOVED:
                    for view in reversed(views):
                        value = replace(view, source=value)
                    return value, scale if inner.op is Op.MUL else 1 / scale
    return factor, 1.0


def with_scales_outside(node: Node) -> Node:
    """Turns `(a * s) @ b` into `(a @ b) * s`, so that `a` need not be rounded a second time."""
    if factors := factors_of(node):
        (a, left), (b, right) = map(_unscaled, factors)
        if (a, b) != factors:
            total = with_operands(node, [with_operands(node.operands[0], [a, b])])
            with originating_in(node.origin):
                return (Proxy(total) * (left * right)).node
    return node
