"""Each graph node as an expression of the tensors that are stored."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.nest import Nest
from fusewright.fusion.regular import formula
from fusewright.fusion.splitting import position_of
from fusewright.fusion.sums import flat_reduce
from fusewright.graph import nodes as g
from fusewright.graph.stretches import Stretch, find_stretches


class Inliner:
    """Keeps what is stored so far, and what every other node is made of given that."""

    def __init__(self, graph: g.Graph) -> None:
        order = g.in_order([*graph.inputs, *graph.roots])
        self.users = g.users_among(order)
        self.stretches = find_stretches(order, self.users, set(graph.outputs.values()))
        self.order = _stretches_first(order, self.stretches)
        self.number = {node: place for place, node in enumerate(self.order)}
        self.stored: dict[g.Node, Buffer] = {
            node: Buffer(node.name, Role.INPUT, node.dtype, node.shape) for node in graph.inputs
        }
        self._definitions: dict[g.Node, e.Expr] = {}
        self._plain: set[g.Node] = set()

    def store(self, node: g.Node, buffer: Buffer) -> None:
        self.stored[node] = buffer
        self._forget(self.users[node])

    def release(self, node: g.Node) -> None:
        """Takes a store back."""
        del self.stored[node]
        self._forget(self.users[node])

    def keep_plain(self, nodes: Iterable[g.Node], *, kept: bool) -> None:
        """Whether these keep the forms that the laws know: one loop each, and plain formulas."""
        changed = {node for node in nodes if isinstance(node, g.Reduce | g.Refined)}
        (self._plain.update if kept else self._plain.difference_update)(changed)
        self._forget(changed)

    def _forget(self, nodes: Iterable[g.Node]) -> None:
        stale = list(nodes)
        while stale:
            user = stale.pop()
            if self._definitions.pop(user, None) and user not in self.stored:
                stale += self.users[user]

    def use(self, node: g.Node) -> e.Expr:
        """What a consumer sees: a load, or the node's definition."""
        if node.size == 0:
            return e.const(0, node.dtype)
        if node in self.stored:
            return e.load(self.stored[node], position_of(node.axes))
        return self.definition(node)

    def definition(self, root: g.Node) -> e.Expr:
        pending = [root]
        while pending:
            node = pending.pop()
            if node in self._definitions:
                continue
            missing = [
                operand
                for operand in node.operands
                if operand.size and operand not in self.stored and operand not in self._definitions
            ]
            if missing:
                pending += [node, *missing]
            else:
                self._definitions[node] = self._define(node)
        return self._definitions[root]

    def cone(self, root: g.Node) -> list[g.Node]:
        """The nodes that are inlined into `root`, and itself, latest first."""
        found, pending = {root}, [root]
        while pending:
            fresh = {each for each in pending.pop().operands if each not in self.stored} - found
            found |= fresh
            pending += fresh
        return sorted(found, key=self.number.__getitem__, reverse=True)

    def outline(self, node: g.Node) -> Nest:
        return Nest.outline(node.axes, self.definition(node))

    def nest(self, node: g.Node) -> Nest:
        return Nest.over(node.axes, self.definition(node))

    def origins(self, node: g.Node) -> tuple[str, ...]:
        computed = (n for n in reversed(self.cone(node)) if n.operands and not _only_converts(n))
        return tuple(dict.fromkeys(each.origin for each in computed if each.origin))

    def loop_origins(self, node: g.Node) -> set[int]:
        return {each.origin for each in e.walk(self.use(node)) if isinstance(each, e.Loop)}

    def idle_lookups(self) -> dict[Nest, str]:
        """Indices that no gather checks, as they choose among equal values; and their origins."""
        idle: dict[Nest, str] = {}
        checked: set[Nest] = set()
        for node in self.order:
            if not (isinstance(node, g.Read) and node.size):
                continue
            for axis, chosen in zip(node.source.axes, node.coordinates, strict=True):
                if isinstance(chosen, Index):
                    continue
                index = e.lookup(self.use(chosen), axis.size)
                if index is not e.Lookup(self.use(chosen), axis.size).index:
                    continue  # it is known to be in range
                nest = Nest.over([a for a in node.axes if a in index.free], e.index_value(index))
                if axis in self.use(node.source).free:
                    checked.add(nest)
                else:
                    idle[nest] = node.origin
        return {nest: origin for nest, origin in idle.items() if nest not in checked}

    def _define(self, node: g.Node) -> e.Expr:
        origin = self.number[node]
        match node:
            case g.Constant():
                return _constant(node, f"c{origin}")
            case g.Iota():
                return e.index_value(node.index)
            case g.Refined() if node in self._plain:
                return self.use(node.arguments[-1])
            case g.Map():
                return e.apply(node.op, *map(self.use, node.arguments), dtype=node.dtype)
            case g.Read():
                source = node.source
                at = {
                    axis: each if isinstance(each, Index) else e.lookup(self.use(each), axis.size)
                    for axis, each in zip(source.axes, node.coordinates, strict=True)
                }
                return e.substitute(self.use(source), at)
            case g.Reduce():
                reduce = e.reduce if node in self._plain else flat_reduce
                return reduce(node.op, node.source.axes[-1], self.use(node.source), origin)
            case g.Check():
                return e.ZeroDivisor(node.dtype, self.use(node.source))
            case g.TopK():
                axis, keys = node.source.axes[-1], self.use(node.source)
                if axis.size == 1:
                    return e.const(0, node.dtype)
                ranking = e.rank(axis, keys, origin, node.shape[-1], node.largest)
                pick = e.Pick(node.dtype, ranking, node.axes[-1].index)
                return e.index_value(e.lookup(pick, axis.size))
        raise TypeError(node)


def _stretches_first(order: list[g.Node], stretches: Sequence[Stretch]) -> list[g.Node]:
    """Whatever else needs a stretch's row state waits until the stretch has ended."""
    turns = {node: float(place) for place, node in enumerate(order)}
    inside = {node: stretch.pv for stretch in stretches for node in stretch.nodes}
    for node in order:
        ends = {inside[each] for each in node.operands if each in inside} - {inside.get(node), node}
        after = [turns[each] for each in (node, *node.operands)]
        turns[node] = max([*after, *(turns[end] + 0.5 for end in ends)])
    return sorted(order, key=turns.__getitem__)


def _constant(node: g.Constant, name: str) -> e.Expr:
    buffer = Buffer(name, Role.CONSTANT, node.dtype, node.shape, node.value)
    return formula(node.value, node.axes) or e.load(buffer, position_of(node.axes))


def _only_converts(node: g.Node) -> bool:
    """Whether it is a cast that the compiler put on a weight or an input, and named after that."""
    first = node.operands[0]
    is_cast = isinstance(node, g.Map) and node.op is Op.CAST
    return is_cast and not first.operands and first.origin == node.origin
