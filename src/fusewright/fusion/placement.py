"""Placement: which tensors are stored, judged by how much work inlining them would repeat.

Nodes are taken in order, and each is inlined into its consumer until that gives a bad kernel.
Then the latest tensor that avoids the trouble is stored, so that epilogues stay fused.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from fusewright.dtypes import DType
from fusewright.fusion import expr as e
from fusewright.fusion.attention import find_attention
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.cost import FEW_ROWS, bulk, inner_loops, iterations, operations, work
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.matmul import find_matmul, find_sides, long_sums
from fusewright.fusion.nest import Nest
from fusewright.fusion.online import Stretch, softmax_stretch
from fusewright.fusion.opaque import OpaqueGroup, opaque_group
from fusewright.fusion.splitting import position_of, size_of
from fusewright.fusion.sums import SHORT_LOOP, unwidened
from fusewright.fusion.updates import copy_of, needs_snapshot, scattering, state_buffer, state_of
from fusewright.graph import nodes as g
from fusewright.index import Index, flatten
from fusewright.scalar import Op

_MOST_DEPTH, _MOST_NODES = 64, 400  # they bound compile time and registers
_MOST_NESTED = 64  # iterations of the short loops that one thread runs within another loop
_CHEAP_OPERATIONS = 64  # pointwise work that is cheaper to repeat than to store
_LONGEST_RANKING = 1024  # candidates that every block can rank for itself
_LONGEST_ROW = 1 << 22  # elements that one block can normalise alone
_CHECKS = "no result depends on these indices, but they must be in range"


@dataclass(frozen=True)
class Group:
    """One kernel's worth of the graph."""

    nest: Nest
    buffer: Buffer
    origins: tuple[str, ...]
    reason: str  # why its result is stored
    limits: tuple[g.Limit, ...] = ()

    def __str__(self) -> str:
        return f"{self.buffer}: {self.nest}  # {self.reason}"


@dataclass(frozen=True)
class Fused:
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    groups: tuple[Group | OpaqueGroup, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.groups))


def fuse(graph: g.Graph, launch_cost: int) -> Fused:
    """`launch_cost` is the number of loop iterations that take as long as one more kernel."""
    placer = _Placer(Inliner(graph), launch_cost, set(graph.outputs.values()))
    outputs = {
        Buffer(name, Role.OUTPUT, node.dtype, node.shape): _unreshaped(node)
        for name, node in graph.outputs.items()
    }
    homes = {
        node: buffer
        for buffer, node in outputs.items()
        if node.size and not isinstance(node, g.Input | g.Constant) and not state_of(node)
    }
    inliner = placer.inliner
    states = {node: state_buffer(node) for node in graph.inputs if node.mutable}
    inputs = tuple(states.get(node) or inliner.stored[node] for node in graph.inputs)
    groups: list[Group | OpaqueGroup] = []
    for state, buffer in states.items():
        inliner.store(state, buffer)
        if needs_snapshot(state, inliner, placer.outputs):
            before = Buffer(f"{state.name}.before", Role.TEMPORARY, state.dtype, state.shape)
            inliner.store(state, before)
            groups.append(Group(copy_of(buffer, state), before, (), "the state is about to change"))
    for node in inliner.order:
        if isinstance(node, g.Opaque):
            placer.store_opaque(node, homes.get(node))
        elif isinstance(node, g.Update):
            root = state_of(node)
            placer.store_update(node, states[root] if root else homes.get(node))
        elif node.size and node not in inliner.stored:
            placer.visit(node)
            if node in homes:
                placer.store(node, "it is an output", homes[node])
    groups += [group for node in inliner.order for group in placer.groups(node)]
    groups += [
        Group(Nest.over(node.axes, inliner.use(node)), buffer, (), "it is an output")
        for buffer, node in outputs.items()
        if node.size and homes.get(node) is not buffer
    ]
    checks = [
        Group(nest, Buffer(f"checked{n}", Role.TEMPORARY, DType.I64, (nest.size,)), (at,), _CHECKS)
        for n, (nest, at) in enumerate(inliner.idle_lookups().items())
    ]
    wanted: set[e.Tensor] = {*outputs, *states.values(), *(group.buffer for group in checks)}
    needed = _needed([*groups, *checks], wanted)
    return Fused(inputs, tuple(outputs), needed)


def _needed(
    groups: list[Group | OpaqueGroup], read: set[e.Tensor]
) -> tuple[Group | OpaqueGroup, ...]:
    kept: list[Group | OpaqueGroup] = []
    for group in reversed(groups):
        if isinstance(group, OpaqueGroup):
            if not read.isdisjoint(group.results):
                kept.append(group)
                read.update(group.inputs)
        elif group.buffer in read:
            kept.append(group)
            read.update(e.tensors(*group.nest.roots))
    return tuple(reversed(kept))


def _unreshaped(node: g.Node) -> g.Node:
    """The tensor that has the same elements in the same order."""
    while isinstance(node, g.Read) and node.size == node.source.size:
        at = [each for each in node.coordinates if isinstance(each, Index)]
        if len(at) < node.source.rank or flatten(at, node.source.shape) != position_of(node.axes):
            break
        node = node.source
    return node


def _repeats(node: g.Node) -> bool:
    return isinstance(node, g.Read) and node.size > node.source.size


def _spread_over_capacity(node: g.Node, value: e.Expr) -> int | None:
    """The origin of a loop whose every result goes all along a dynamic axis that it is not over."""
    for stride, capacity, _ in node.limits:
        along = (position_of(node.axes) // stride % capacity).free
        for loop in (each for each in e.walk(value) if isinstance(each, e.Loop)):
            if along.isdisjoint(loop.free) and SHORT_LOOP < loop.axis.size != capacity > 1:
                return loop.origin
    return None


class _Placer:
    def __init__(self, inliner: Inliner, launch_cost: int, outputs: set[g.Node]) -> None:
        self.inliner, self.launch_cost, self.outputs = inliner, launch_cost, outputs
        self.reasons: dict[g.Node, str] = {}
        self._results: dict[g.Routine, list[g.Opaque]] = {}
        self._postponed: set[g.Node] = set()  # until the sum that may make them attention
        self._stretches: dict[g.Node, Stretch] = {}  # by their ends
        self._attentions: set[int] = set()  # the origins of the sums that did

    def outline(self, node: g.Node) -> Nest:
        return Nest.outline(node.axes, self.inliner.definition(node))

    def nest(self, node: g.Node) -> Nest:
        return Nest.over(node.axes, self.inliner.definition(node))

    def origins(self, node: g.Node) -> tuple[str, ...]:
        computed = (each for each in reversed(self.inliner.cone(node)) if each.operands)
        return tuple(dict.fromkeys(each.origin for each in computed if each.origin))

    def groups(self, node: g.Node) -> Iterator[Group | OpaqueGroup]:
        """The launches that store a node. A routine's goes with its first result."""
        inliner, stored = self.inliner, self.inliner.stored
        if isinstance(node, g.Opaque) and node is (results := self._results[node.routine])[0]:
            yield opaque_group(results, list(map(_unreshaped, node.arguments)), stored)
        elif node in self.reasons:
            if isinstance(node, g.Update) and not state_of(node):
                copy = Nest.over(node.axes, inliner.use(node.target))
                yield Group(copy, stored[node], (node.origin,), "an update starts from a copy")
            nest = scattering(node, inliner) if isinstance(node, g.Update) else self.nest(node)
            yield Group(nest, stored[node], self.origins(node), self.reasons[node], node.limits)

    def store_opaque(self, node: g.Opaque, home: Buffer | None) -> None:
        for operand in map(_unreshaped, node.arguments):
            if operand not in self.inliner.stored and not isinstance(operand, g.Constant):
                self.store(operand, f"{node.routine.name} reads it")
        name = f"t{self.inliner.number[node]}"
        self.inliner.store(node, home or Buffer(name, Role.TEMPORARY, node.dtype, node.shape))
        self._results.setdefault(node.routine, []).append(node)

    def store_update(self, node: g.Update, home: Buffer | None) -> None:
        self._store_shared(node)
        while origins := self._loop_origins(node.places):  # a store's index runs no loop
            self.store(self.inliner.order[max(origins)], "it says where an update goes")
        self._store(node, "it is updated in place", home)

    def visit(self, node: g.Node) -> None:
        """Stores whatever it takes for `node` to make a good kernel, unless that can wait."""
        found = softmax_stretch(node, self.inliner.users, self.inliner.number)
        if found and self.outputs.isdisjoint(found.nodes) and self._has_sum(node.operands[0]):
            self._postponed |= found.nodes
            nodes = found.nodes | self._stretches.get(found.end, found).nodes
            self._stretches[found.end] = replace(found, nodes=nodes)
        if node in self._stretches:
            self._settle_stretch(self._stretches.pop(node))
        if node not in self._postponed:
            self._settle(node)

    def _settle_stretch(self, stretch: Stretch) -> None:
        ordered = sorted(stretch.nodes, key=self.inliner.number.__getitem__)
        for count in self._counts(ordered[0]):
            self.store(count, "attention's mask needs it for every score")
        own = self._loop_origins(ordered[0]) | {self.inliner.number[each] for each in ordered}
        terms = stretch.mix.source
        self.inliner.keep_loops(stretch.nodes, kept=True)
        while foreign := self._loop_origins(terms) - own:
            self.store(self._cut(terms, max(foreign)), "attention reads it many times")
        if find_attention(self.nest(stretch.end)):
            self._attentions.add(self.inliner.number[stretch.mix])
            return
        self.inliner.keep_loops(stretch.nodes, kept=False)
        self._postponed -= stretch.nodes
        for node in ordered:
            self._settle(node)

    def _settle(self, node: g.Node) -> None:
        while found := self._objection(node):
            cut, reason = found
            # Once what it shares is stored, it may be a mere view of that.
            if not (self._store_shared(cut) and self._is_view(cut)):
                self._store(cut, reason)
        if isinstance(node, g.TopK) and (
            node.shape[-1] > SHORT_LOOP or node.source.shape[-1] > _LONGEST_RANKING
        ):
            self.store(node, "the ranking is too long to repeat")

    def store(self, node: g.Node, reason: str, buffer: Buffer | None = None) -> None:
        self._store_shared(node)
        self._store(node, reason, buffer)

    def _store_shared(self, node: g.Node) -> bool:
        """Stores the costly parts of a node that others need too, and says if there were any."""
        pending, before = [] if node in self.inliner.stored else [node], len(self.reasons)
        while pending:
            if shared := next(filter(self._is_costly, self._shared(pending[-1])), None):
                pending.append(shared)
            elif (ready := pending.pop()) is not node:
                self._store(ready, "several kernels need it, and it is costly")
        return len(self.reasons) > before

    def _store(self, node: g.Node, reason: str, buffer: Buffer | None = None) -> None:
        name = f"t{self.inliner.number[node]}"
        self.inliner.store(node, buffer or Buffer(name, Role.TEMPORARY, node.dtype, node.shape))
        self.reasons[node] = reason

    def _objection(self, node: g.Node) -> tuple[g.Node, str] | None:
        """A tensor that should be stored before `node` uses it, and why."""
        inlined = [each for each in node.operands if each not in self.inliner.stored and each.size]
        if not inlined:
            return None
        value = self.inliner.definition(node)
        if value.depth > _MOST_DEPTH or bulk(value) > _MOST_NODES:
            found = self._largest_part(node)
            if found is not None:
                return found, "the expression grew too large"
        if _repeats(node) and node.operands[0] in inlined:
            source = node.operands[0]
            cost = operations(self.inliner.use(source))
            if cost > _CHEAP_OPERATIONS and cost * (node.size - source.size) > self.launch_cost:
                return source, "a broadcast would repeat its arithmetic"
        looping = [each for each in inlined if self._loop_origins(each)]
        if looping and (origin := _spread_over_capacity(node, value)) is not None:
            return self._cut(node, origin), "its kernel would write all of a capacity"
        if not looping or (isinstance(node, g.Map) and len(looping) == 1):
            return None
        for origin, reason in self._gathered_products(node) + self._bad_loops(self.outline(node)):
            if any(origin in self._loop_origins(each) for each in looping):
                return self._cut(node, origin), reason
        return None

    def _bad_loops(self, nest: Nest) -> list[tuple[int, str]]:
        """The origins of loops that do not belong in this nest, the worst first."""
        loops = [node for node in e.walk(nest.value) if isinstance(node, e.Loop)]
        if attentions := [loop.origin for loop in loops if loop.origin in self._attentions]:
            whole = len(attentions) == 1 and find_attention(nest)
            return [] if whole else [(o, "attention is a kernel of its own") for o in attentions]
        found = [
            (inner.origin, "its loop would run inside another")
            for loop in loops
            for inner in inner_loops(loop)
            if inner.axis.size > SHORT_LOOP or iterations(inner) > _MOST_NESTED
        ]
        if size_of(nest.columns) > _LONGEST_ROW:
            long = (loop for loop in nest.loops if loop.axis.size > _LONGEST_ROW)
            found += [(loop.origin, "its row is too long for one block") for loop in long]
        done = work(nest)
        repeated = {o: count - self.inliner.order[o].operands[0].size for o, count in done.items()}
        excess = sum(count for count in repeated.values() if count > 0)
        if excess > (done.total() - excess) // 2 + self.launch_cost:
            worst = sorted(repeated, key=repeated.__getitem__, reverse=True)
            found += [(o, "inlining would repeat its loop") for o in worst if repeated[o] > 0]
        return found + self._spoiled_products(nest, repeated)

    def _large_products(self, nest: Nest) -> list[int]:
        return [
            loop.origin
            for loop in long_sums(nest)
            if size_of(loop.free) * loop.axis.size > self.launch_cost
            and find_sides([loop], [axis for axis in nest.axes if axis in loop.free])
        ]

    def _gathered_products(self, node: g.Node) -> list[tuple[int, str]]:
        """Rows that are looked up one by one share no operand, which only a few can afford."""
        is_gather = isinstance(node, g.Read) and len(node.operands) > 1
        if not is_gather or (source := node.operands[0]) in self.inliner.stored:
            return []
        if node.size * FEW_ROWS < source.size:
            return []
        kept = self._large_products(self.outline(node))
        lost = (
            origin for origin in self._large_products(self.outline(source)) if origin not in kept
        )
        return [(origin, "a gather would take a matrix product apart") for origin in lost]

    def _spoiled_products(self, nest: Nest, repeated: Mapping[int, int]) -> list[tuple[int, str]]:
        """A large matrix product is worth a kernel that is shaped for it, and no work twice."""
        large = self._large_products(nest)
        if large and not find_matmul(nest):
            long = {loop.origin for loop in nest.loops if loop.axis.size > SHORT_LOOP}
            ordered = sorted(long, key=lambda origin: (origin in large, origin))
            return [(origin, "a matrix product needs a kernel of its own") for origin in ordered]
        again = (origin for origin in large if repeated[origin] > 0)
        return [(origin, "inlining would repeat part of a matrix product") for origin in again]

    def _loop_origins(self, node: g.Node) -> set[int]:
        return {each.origin for each in e.walk(self.inliner.use(node)) if isinstance(each, e.Loop)}

    def _counts(self, node: g.Node) -> list[g.Node]:
        """The small reductions of integers that are inlined into it, such as a mask's length."""
        found = (self.inliner.order[origin] for origin in sorted(self._loop_origins(node)))
        return [
            each
            for each in found
            if isinstance(each, g.Reduce) and each.dtype.is_integer and each.size <= node.size
        ]

    def _is_view(self, node: g.Node) -> bool:
        is_load = isinstance(unwidened(self.inliner.use(node)), e.Load)
        return is_load and not self._loop_origins(node)

    def _has_sum(self, node: g.Node) -> bool:
        """Whether its values come from a sum, as scores do. One behind an index does not count."""
        parts = e.walk(self.inliner.use(node), enter=lambda part: isinstance(part, e.Apply))
        return any(isinstance(part, e.Reduce) and part.op is Op.ADD for part in parts)

    def _cut(self, node: g.Node, origin: int) -> g.Node:
        """The latest tensor before `node` that holds a loop's work without repeating it."""

        def holds(each: g.Node) -> bool:
            return origin in self._loop_origins(each)

        cut = next(filter(holds, node.operands))
        if not isinstance(node, g.Read):
            # A reduction's operand may be an outer product, which must never be stored.
            broadcasts = (n for n in self.inliner.cone(cut) if _repeats(n) and holds(n))
            broadcast = next(broadcasts, None)
            if broadcast and (not isinstance(node, g.Map) or self._is_inflated(cut)):
                cut = broadcast
        while isinstance(cut, g.Read) and (cut.size >= cut.source.size or not holds(cut.source)):
            cut = next(filter(holds, cut.operands))
        cut = next(filter(holds, self._shared(cut)), cut)
        is_cast = isinstance(cut, g.Map) and cut.op is Op.CAST
        return cut.operands[0] if is_cast and cut.operands[0].dtype.bits < cut.dtype.bits else cut

    def _is_inflated(self, node: g.Node) -> bool:
        """Whether a tensor is larger than each tensor and reduction that it is made from."""
        value = self.inliner.use(node)
        sizes = [size_of(each.free) for each in e.walk(value) if isinstance(each, e.Loop)]
        sizes += [tensor.size for tensor in e.tensors(value)]
        return _repeats(node) or node.size > max(sizes, default=0)

    def _largest_part(self, node: g.Node) -> g.Node | None:
        """The inlined tensor that shrinks the expression most, sparing broadcasts if it can."""

        def nodes(each: g.Node) -> int:
            return bulk(self.inliner.use(each))

        parts = [each for each in self.inliner.cone(node)[1:] if each.operands and each.size]
        compact = [each for each in parts[:32] if not self._is_inflated(each) and nodes(each) > 8]
        return max(compact or parts[:32], key=nodes, default=None)

    def _shared(self, node: g.Node) -> list[g.Node]:
        """The nodes inlined into `node` that something else needs too, latest first."""
        cone = self.inliner.cone(node)
        inside = set(cone)
        return [
            each
            for each in cone[1:]
            if each.size and not _repeats(each) and not inside.issuperset(self.inliner.users[each])
        ]

    def _is_costly(self, node: g.Node) -> bool:
        value = self.inliner.use(node)
        if self._is_inflated(node):
            return False
        if self._loop_origins(node):
            done = work(self.outline(node))
            repeatable = {o for o in done if self._is_routing(o)}
            return sum(done[o] for o in done.keys() - repeatable) > self.launch_cost
        return operations(value) > _CHEAP_OPERATIONS

    def _is_routing(self, origin: int) -> bool:
        """Whether a loop is a short ranking or one of the reductions around it."""
        node = self.inliner.order[origin]
        return isinstance(node, g.TopK) or node.operands[0].shape[-1] <= SHORT_LOOP
