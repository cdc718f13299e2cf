"""Makes a model's integer division by zero an error.

A kernel divides padding too, and lanes that it then drops. So the divisor is checked apart.
"""

from __future__ import annotations

from dataclasses import replace

from fusewright.core.index import Index
from fusewright.core.scalar import Op, divides_integers
from fusewright.graph import builder as b
from fusewright.graph import nodes as g


def check_divisors(graph: g.Graph) -> g.Graph:
    divisors: dict[g.Node, str] = {}
    for node in g.in_order(graph.roots):
        if isinstance(node, g.Map) and divides_integers(node.op, node.dtype):
            divisors.setdefault(_unrepeated(node.arguments[1]), node.origin)
    checks = []
    for divisor, origin in divisors.items():
        if _may_be_zero(divisor):
            with b.originating_in(origin):
                found = b.reduce(Op.MAX, b.Proxy(divisor).equals(0), range(divisor.rank))
            checks.append(g.Check(found.dtype, (), origin, found.node))
    return replace(graph, effects=(*graph.effects, *checks))


def _unrepeated(node: g.Node) -> g.Node:
    """The tensor that a broadcast or a transpose reads all of."""
    while isinstance(node, g.Read):
        own: dict[Index | g.Node, Index] = {axis.index: axis.extent for axis in node.axes}
        pairs = zip(node.coordinates, node.source.extents, strict=True)
        if not all(n is Index.of(1) or own.pop(at, None) is n for at, n in pairs):
            break
        node = node.source
    return node


def _may_be_zero(node: g.Node) -> bool:
    """What views and casts make of constants and extents is judged here, to spare a launch."""
    match node:
        case g.Constant():
            return not node.value.all()
        case g.Iota():
            return node.index.bounds[0] <= 0 <= node.index.bounds[1]
        case g.Read():
            return _may_be_zero(node.source)
        case g.Map(op=Op.CAST, arguments=(g.Iota() as source,)):
            return not 0 < source.index.bounds[0] <= source.index.bounds[1] <= node.dtype.limits[1]
    return True
