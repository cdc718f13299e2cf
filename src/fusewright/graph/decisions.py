"""Keeps the values that a top-k ranks in float32.

Rounding a router's logits to 16 bits makes ties, and then another expert is chosen: an error
that no tolerance absorbs, for a tensor that is tiny.
"""

from __future__ import annotations

from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.core.extents import choosing
from fusewright.core.scalar import Op
from fusewright.graph import nodes as g


def widen_decisions(graph: g.Graph) -> g.Graph:
    order = g.in_order(graph.roots)
    decisive = _decisive(order, set(graph.outputs.values()))
    if not decisive:
        return graph
    same: dict[g.Node, g.Node] = {}  # of its old type
    wide: dict[g.Node, g.Node] = {}

    def widened(node: g.Node) -> g.Node:
        if node not in wide:
            wide[node] = g.converted(same[node], DType.F32) if _is_narrow(node) else same[node]
        return wide[node]

    for node in order:
        if node in decisive:
            wide[node] = replace(
                g.with_operands(node, [*map(widened, node.operands)]), dtype=DType.F32
            )
            same[node] = g.converted(wide[node], node.dtype)
        elif isinstance(node, g.TopK) and node.source in decisive:
            same[node] = replace(node, source=wide[node.source])
        else:
            same[node] = g.with_operands(node, [same[each] for each in node.operands])
    return graph.rebuilt(same)


@choosing()
def _decisive(order: list[g.Node], outputs: set[g.Node]) -> set[g.Node]:
    """Walks back from each ranking, as far as a cast, an output, or the sum that made it."""
    found: set[g.Node] = set()
    pending = [(node.source, node.source.size) for node in order if isinstance(node, g.TopK)]
    while pending:
        node, most = pending.pop()
        computed = isinstance(node, g.Read | g.Reduce) or (
            isinstance(node, g.Map) and node.op not in (Op.CAST, Op.BITCAST)
        )
        large = node.size > most or (isinstance(node, g.Read) and node.source.size > most)
        if (
            computed
            and _is_narrow(node)
            and not large
            and node not in found
            and node not in outputs
        ):
            found.add(node)
            pending += ((operand, most) for operand in node.operands)
    return found


def _is_narrow(node: g.Node) -> bool:
    return node.dtype in (DType.F16, DType.BF16)
