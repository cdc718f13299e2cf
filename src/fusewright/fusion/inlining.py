"""Each graph node as an expression of the tensors that are stored."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.nest import Nest
from fusewright.fusion.orders import AxisOrder, TapOrder, in_memory_order
from fusewright.fusion.regular import formula
from fusewright.fusion.repeats import Cone, RepeatedNest, Repeats
from fusewright.fusion.splitting import position_of
from fusewright.fusion.sums import flat_reduce
from fusewright.graph import nodes as g
from fusewright.graph.stretches import Stretch, find_stretches

T = TypeVar("T")


class Inliner:
    """Keeps what is stored so far, and what every other node is made of given that.

    A node's expression is made only when it is asked for, which `once` spares a repeated layer.
    """

    def __init__(self, graph: g.Graph) -> None:
        order = g.in_order([*graph.inputs, *graph.roots])
        self.users = g.users_among(order)
        self.stretches = find_stretches(order, self.users, set(graph.outputs.values()))
        self.order = _stretches_first(order, self.stretches)
        self.number = {node: place for place, node in enumerate(self.order)}
        self.stored: dict[g.Node, Buffer] = {
            node: Buffer(node.name, Role.INPUT, node.dtype, node.shape) for node in graph.inputs
        }
        self.attentions: dict[g.Node, Stretch] = {}  # by each of their nodes
        self.orders: dict[g.Node, AxisOrder] = {}  # of stored tensors that are not row-major
        self.tap_orders: dict[g.Node, TapOrder] = {}
        self._padded: dict[e.Source, tuple[int, int]] = {}
        self.repeats = Repeats()
        self._definitions: dict[g.Node, e.Expr] = {}
        self._parts: dict[g.Node, Cone | None] = {}
        self._loops = self.once(self._find_loops)

    def store(self, node: g.Node, buffer: Buffer) -> None:
        self.stored[node] = buffer
        self._forget(self.users[node])

    def lay_out(self, node: g.Node, order: AxisOrder, buffer: Buffer) -> None:
        self.orders[node] = order
        self.store(node, replace(buffer, shape=order.shape(node.shape)))
        if order.zeros:
            self._padded[self.stored[node]] = order.shape(node.shape)[-1] - order.zeros, order.zeros

    def reorder(self, total: g.Node, order: TapOrder) -> None:
        self.tap_orders[total] = order
        self._forget([total])

    def release(self, node: g.Node) -> None:
        """Takes a store back."""
        del self.stored[node]
        self._forget(self.users[node])

    def take_for_attention(self, stretch: Stretch, *, taken: bool) -> None:
        """Attention keeps the forms that the laws know: one loop each, and plain formulas."""
        for node in (nodes := stretch.whole):
            if taken:
                self.attentions[node] = stretch
            else:
                del self.attentions[node]
        self._forget(nodes)

    def _forget(self, nodes: Iterable[g.Node]) -> None:
        stale = list(nodes)
        while stale:
            user = stale.pop()
            was_known = user in self._parts or user in self._definitions
            self._parts.pop(user, None)
            self._definitions.pop(user, None)
            if was_known and user not in self.stored:
                stale += self.users[user]

    def part(self, root: g.Node) -> Cone | None:
        """A node's cone and the buffers that it reads, with all that placement asks of them."""
        parts, stored, pending = self._parts, self.stored, [root]
        while root not in parts:
            node = pending[-1]
            if missing := [n for n in node.operands if n not in parts and n not in stored]:
                pending += missing
            elif pending.pop() not in parts:
                parts[node] = self._part(node)
        return parts[root]

    def _part(self, node: g.Node) -> Cone | None:
        repeats, number = self.repeats, self.number
        kind = operation(node), len(self.users[node]), self.tap_orders.get(node)
        own = repeats.single(kind, number[node])
        if isinstance(node, g.Constant):
            buffer = Buffer(f"c{number[node]}", Role.CONSTANT, node.dtype, node.shape, node.value)
            repeats.enrol(buffer, number[node])
            return own
        parts = [self.load_of(n) if n in self.stored else self._parts[n] for n in node.operands]
        if stretch := self.attentions.get(node):
            sides = stretch.dots, stretch.folds
            roles = ((node in side, frozenset(each.extents for each in side)) for side in sides)
            parts.append(repeats.single(tuple(roles), number[stretch.pv]))
        return repeats.joined([own, *parts])

    def load_of(self, node: g.Node) -> Cone:
        member = self.repeats.enrol(self.stored[node])
        return self.repeats.single((node.dtype, node.extents, self.orders.get(node)), member)

    def once(self, question: Callable[[g.Node], T]) -> Callable[[g.Node], T]:
        """Asks about each pattern once. The answer must follow from a node's `part` alone.

        Any nodes in an answer, or in its tuples, must be of the node's cone.
        """
        answers: dict[tuple[int, bool], tuple[T, Cone]] = {}

        def moved(answer: Any, first: Cone, part: Cone) -> Any:
            if isinstance(answer, g.Node):
                return self.order[first.counterpart(self.number[answer], part)]
            if isinstance(answer, tuple):
                return tuple(moved(each, first, part) for each in answer)
            return answer

        def ask(node: g.Node) -> T:
            if (part := self.part(node)) is None:
                return question(node)
            if (key := (part.pattern, node in self.stored)) not in answers:
                answers[key] = question(node), part
            answer, first = answers[key]
            return cast(T, moved(answer, first, part)) if answer and first != part else answer

        return ask

    def use(self, node: g.Node) -> e.Expr:
        """What a consumer sees: a load, or the node's definition."""
        if node.size == 0:
            return e.const(0, node.dtype)
        if node in self.stored:
            order = self.orders.get(node)
            offset = order.offset(node.axes) if order else position_of(node.axes)
            return e.load(self.stored[node], offset)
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
        over = self.orders[node].nest if node in self.orders else Nest.over
        return over(node.axes, self.definition(node))

    def body(self, node: g.Node, make: Callable[[g.Node], Nest]) -> Nest | RepeatedNest:
        """What `make` gives for a node, by way of the first that had its pattern."""
        repeats, part = self.repeats, self.part(node)
        if order := self.orders.get(node):
            part = repeats.joined([part, repeats.single(order, self.number[node])])
        body = repeats.nest(part, lambda: make(node))
        assert body is not None
        return body

    def origins(self, node: g.Node) -> tuple[str, ...]:
        computed = (n for n in reversed(self.cone(node)) if n.operands and not _only_converts(n))
        return tuple(dict.fromkeys(each.origin for each in computed if each.origin))

    def loop_origins(self, node: g.Node) -> set[int]:
        return set() if node in self.stored else {self.number[each] for each in self._loops(node)}

    def _find_loops(self, node: g.Node) -> tuple[g.Node, ...]:
        return tuple(
            {self.order[n.origin] for n in e.walk(self.use(node)) if isinstance(n, e.Loop)}
        )

    def idle_lookups(self) -> dict[Nest, str]:
        """Indices that no gather checks, as they choose among equal values; and their origins."""
        gathers = [n for n in self.order if isinstance(n, g.Read) and n.operands[1:] and n.size]
        if all(map(self.once(lambda node: all(used for _, used in self._lookups(node))), gathers)):
            return {}
        idle: dict[Nest, str] = {}
        checked: set[Nest] = set()
        for node in gathers:
            for index, is_used in self._lookups(node):
                nest = Nest.over([a for a in node.axes if a in index.free], e.index_value(index))
                if is_used:
                    checked.add(nest)
                else:
                    idle[nest] = node.origin
        return {nest: origin for nest, origin in idle.items() if nest not in checked}

    def _lookups(self, node: g.Node) -> Iterator[tuple[Index, bool]]:
        """A gather's indices that may be out of range, and whether its source depends on each."""
        assert isinstance(node, g.Read)
        for axis, chosen in zip(node.source.axes, node.coordinates, strict=True):
            if not isinstance(chosen, Index):
                index = e.lookup(self.use(chosen), axis.size)
                if index is e.Lookup(self.use(chosen), axis.size).index:
                    yield index, axis in self.use(node.source).free

    def _define(self, node: g.Node) -> e.Expr:
        origin, stretch = self.number[node], self.attentions.get(node)
        is_plain = stretch and node not in stretch.dots
        match node:
            case g.Constant():
                self.part(node)
                load = e.load(self.repeats.buffers[origin], position_of(node.axes))
                return _formula(node) or load
            case g.Iota():
                return e.index_value(node.index)
            case g.Refined() if is_plain:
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
            case g.Reduce() if g.is_extreme(node):
                axis = node.source.axes[-1]
                term = in_memory_order(self.use(node.source), axis)
                return flat_reduce(node.op, axis, term, origin)
            case g.Reduce():
                reduce = e.reduce if is_plain else flat_reduce
                total = reduce(node.op, node.source.axes[-1], self.use(node.source), origin)
                if node in self.tap_orders and isinstance(total, e.Fold):
                    return self.tap_orders[node].fold(total, self._padded)
                return total
            case g.Check():
                return e.ZeroDivisor(node.dtype, self.use(node.source))
            case g.TopK():
                axis, keys = node.source.axes[-1], self.use(node.source)
                if axis.size == 1:
                    return e.const(0, node.dtype)
                ranking = e.rank(axis, keys, origin, int(node.shape[-1]), node.largest)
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


def operation(node: g.Node) -> tuple[Any, ...]:
    """All that fusion sees of a node but its operands. Of a constant, that is its formula."""
    if isinstance(node, g.Constant):
        return g.Constant, node.dtype, node.extents, _formula(node)
    fields = (getattr(node, name) for name in node.__dataclass_fields__ if name != "origin")
    return type(node), *map(_without_nodes, fields)


def _formula(node: g.Constant) -> e.Expr | None:
    return (
        formula(node.value, node.axes)
        if node.value.size and not isinstance(node, g.Sealed)
        else None
    )


def _without_nodes(field: Any) -> Any:
    if type(field) is tuple:
        return tuple(None if isinstance(each, g.Node) else each for each in field)
    return None if isinstance(field, g.Node) else field


def _only_converts(node: g.Node) -> bool:
    """Whether it is a cast that the compiler put on a weight or an input, and named after that."""
    first = node.operands[0]
    is_cast = isinstance(node, g.Map) and node.op is Op.CAST
    return is_cast and not first.operands and first.origin == node.origin
