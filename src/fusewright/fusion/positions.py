"""Finds index arithmetic behind running sums, by which models number their tokens and texts.

Inlining follows positions through views and pointwise maps by itself, but not through a loop.
"""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.masks import position
from fusewright.fusion.rewrite import rewrite
from fusewright.graph import builder as b
from fusewright.graph import nodes as g

_MOST_NODES = 256
_MOST_CASES = 3  # tests, each of which doubles them


def fold_positions(graph: g.Graph) -> g.Graph:
    """A running sum of one whole number is a multiple of the position."""
    if not any(isinstance(node, g.Scan) for node in g.in_order(graph.roots)):
        return graph
    return graph.rewritten(_counted)


def expression_of(root: g.Node) -> e.Expr | None:
    """A node as far as views and pointwise maps make it, unless they are very many."""
    nodes = g.in_order([root], without=_Loaded())
    if len(nodes) > _MOST_NODES:
        return None
    needed = dict.fromkeys(each for node in nodes for each in node.operands) | {root: None}
    loaded = (each for each in needed if each in _Loaded())
    inputs = {each: g.Input(each.dtype, each.extents, "", f"x{n}") for n, each in enumerate(loaded)}
    made: dict[g.Node, g.Node] = {**inputs}
    for node in nodes:
        made[node] = g.with_operands(node, [made[each] for each in node.operands])
    return Inliner(g.Graph(tuple(inputs.values()), {"value": made[root]})).use(made[root])


class _Loaded:
    def __contains__(self, node: object) -> bool:
        return not isinstance(node, g.Constant | g.Iota | g.Read | g.Map)


def _counted(node: g.Node) -> g.Node:
    if not (isinstance(node, g.Scan) and node.op is Op.ADD and node.dtype is not DType.BOOL):
        return node
    value = expression_of(node.source)
    if value is None or e.lookups(value) or (term := _uniform(value, _MOST_CASES)) is None:
        return node
    if node.dtype.is_float and term.number not in (0, 1):  # other sums round as they go
        return node
    at = node.axes[node.axis]
    before = at.extent - 1 - at.index if node.reverse else at.index
    with b.originating_in(node.origin):
        counts = b.iota(node.shape, before + (not node.exclusive))
        return (counts.cast(node.dtype) * b.constant(term.array)).node


def _as_index(value: e.Expr) -> e.Expr:
    """Some models count in floats."""
    index = position(value) if value.dtype.is_integer else None
    return value if index is None else e.index_value(index, value.dtype)


def _uniform(value: e.Expr, cases: int) -> e.Const | None:
    """The one number that it is, on both sides of where the pieces of a concatenation meet."""
    if isinstance(value := rewrite(value, _as_index), e.Const):
        return value
    for test in (node for node in e.walk(value) if isinstance(node, e.Negative) and cases):
        match test.index.terms:
            case ((Axis() as axis, 1 | -1 as sign),):
                turn = -test.index.constant if sign == 1 else test.index.constant + 1
                before, after = Axis.of(axis.name, turn), Axis.of(axis.name, axis.extent - turn)
                one, other = (
                    _uniform(e.substitute(value, {axis: side}), cases - 1)
                    for side in (before.index, after.index + turn)
                )
                return one if one is other else None
    return None
