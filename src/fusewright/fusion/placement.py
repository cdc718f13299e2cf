"""Placement: which tensors are stored, and in which buffers.

Nodes are taken in order, and each is inlined into its consumer until that gives a bad kernel
(`objections`). Then the latest tensor that avoids the trouble is stored (`cuts`), so that epilogues
stay fused.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.core.index import Index, flatten
from fusewright.core.scalar import Op
from fusewright.fusion import cuts
from fusewright.fusion import expr as e
from fusewright.fusion.attention import find_attention
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.groups import Fused, Group, OpaqueGroup, needed, opaque_group
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.nest import Nest
from fusewright.fusion.objections import Judge
from fusewright.fusion.splitting import position_of
from fusewright.fusion.sums import SHORT_LOOP, unwidened
from fusewright.fusion.updates import copy_of, needs_snapshot, scattering, state_buffer, state_of
from fusewright.graph import nodes as g
from fusewright.graph.softmaxes import Stretch, softmax_stretch

_LONGEST_RANKING = 1024  # candidates that every block can rank for itself
_MOST_SHARED = 256  # nodes that kernel after kernel may inline again, which bounds compile time
_CHECKS = "no result depends on these indices, but they must be in range"


def fuse(graph: g.Graph, launch_cost: int, reliefs: Container[g.Node] = ()) -> Fused:
    """`launch_cost` is the number of loop iterations that take as long as one more kernel.

    `reliefs` are stored in any case, since an earlier attempt gave kernels that did not fit.
    """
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
            reason = "the state is about to change"
            groups.append(Group(copy_of(buffer, state), before, (), reason, holds=state))
    for node in inliner.order:
        if isinstance(node, g.Opaque):
            placer.store_opaque(node, homes.get(node))
        elif isinstance(node, g.Update):
            root = state_of(node)
            placer.store_update(node, states[root] if root else homes.get(node))
        elif isinstance(node, g.Check):
            placer.store(node, "a divisor must not be zero")
        elif node.size and node not in inliner.stored:
            placer.visit(node)
            if node in homes:
                placer.store(node, "it is an output", homes[node])
            elif node in reliefs:
                placer.store(node, "the kernel that reads it would not fit the chip")
    groups += [group for node in inliner.order for group in placer.groups(node)]
    groups += [
        Group(Nest.over(node.axes, inliner.use(node)), buffer, (), "it is an output", holds=node)
        for buffer, node in outputs.items()
        if node.size and homes.get(node) is not buffer
    ]
    checks = [
        Group(nest, Buffer(f"checked{n}", Role.TEMPORARY, DType.I64, (nest.size,)), (at,), _CHECKS)
        for n, (nest, at) in enumerate(inliner.idle_lookups().items())
    ]
    wanted: set[e.Source] = {*outputs, *states.values(), *(group.buffer for group in checks)}
    wanted |= {inliner.stored[node] for node in graph.effects if isinstance(node, g.Check)}
    return Fused(inputs, tuple(outputs), needed([*groups, *checks], wanted))


def _unreshaped(node: g.Node) -> g.Node:
    """The tensor that has the same elements in the same order."""
    while isinstance(node, g.Read) and node.size == node.source.size:
        at = [each for each in node.coordinates if isinstance(each, Index)]
        if len(at) < node.source.rank or flatten(at, node.source.shape) != position_of(node.axes):
            break
        node = node.source
    return node


class _Placer:
    def __init__(self, inliner: Inliner, launch_cost: int, outputs: set[g.Node]) -> None:
        self.inliner, self.outputs = inliner, outputs
        self._judge = Judge(inliner, launch_cost)
        self.reasons: dict[g.Node, str] = {}
        self._results: dict[g.Routine, list[g.Opaque]] = {}
        self._postponed: set[g.Node] = set()  # until the sum that may make them attention
        self._stretches: dict[g.Node, Stretch] = {}  # by their ends

    def groups(self, node: g.Node) -> Iterator[Group | OpaqueGroup]:
        """The launches that store a node. A routine's goes with its first result."""
        inliner, stored = self.inliner, self.inliner.stored
        if isinstance(node, g.Opaque) and node is (results := self._results[node.routine])[0]:
            yield opaque_group(results, list(map(_unreshaped, node.arguments)), stored)
        elif node in self.reasons:
            if isinstance(node, g.Update) and not state_of(node):
                copy = Nest.over(node.axes, inliner.use(node.target))
                reason = "an update starts from a copy"
                yield Group(copy, stored[node], (node.origin,), reason, holds=node.target)
            nest = (
                scattering(node, inliner) if isinstance(node, g.Update) else self.inliner.nest(node)
            )
            origins = inliner.origins(node)
            yield Group(nest, stored[node], origins, self.reasons[node], node.limits, node)

    def store_opaque(self, node: g.Opaque, home: Buffer | None) -> None:
        for operand in map(_unreshaped, node.arguments):
            if operand not in self.inliner.stored and not isinstance(operand, g.Constant):
                self.store(operand, f"{node.routine.name} reads it")
        name = f"t{self.inliner.number[node]}"
        self.inliner.store(node, home or Buffer(name, Role.TEMPORARY, node.dtype, node.shape))
        self._results.setdefault(node.routine, []).append(node)

    def store_update(self, node: g.Update, home: Buffer | None) -> None:
        self._store_shared(node)
        while origins := self.inliner.loop_origins(node.places):  # a store's index runs no loop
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
        for statistic in self._row_statistics(ordered[0]):
            self.store(statistic, "attention reads it many times")
        own = self.inliner.loop_origins(ordered[0]) | {
            self.inliner.number[each] for each in ordered
        }
        terms = stretch.mix.source
        self.inliner.keep_loops(stretch.nodes, kept=True)
        while foreign := self.inliner.loop_origins(terms) - own:
            cut = terms
            while cut in stretch.nodes:  # a test on the weights may hold the loop
                cut = cuts.holder(self.inliner, cut, max(foreign))
            self.store(cut, "attention reads it many times")
        if find_attention(self.inliner.nest(stretch.end)):
            self._judge.attentions.add(self.inliner.number[stretch.mix])
            return
        self.inliner.keep_loops(stretch.nodes, kept=False)
        self._postponed -= stretch.nodes
        for node in ordered:
            self._settle(node)

    def _settle(self, node: g.Node) -> None:
        while found := self._judge.objection(node):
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
            shared = cuts.shared(self.inliner, pending[-1])
            if len(shared) > _MOST_SHARED:
                self._store(shared[_MOST_SHARED // 2], "it ends a long chain that others read")
            elif costly := next(filter(self._judge.is_costly, shared), None):
                pending.append(costly)
            elif (ready := pending.pop()) is not node:
                self._store(ready, "several kernels need it, and it is costly")
        return len(self.reasons) > before

    def _store(self, node: g.Node, reason: str, buffer: Buffer | None = None) -> None:
        name = f"t{self.inliner.number[node]}"
        self.inliner.store(node, buffer or Buffer(name, Role.TEMPORARY, node.dtype, node.shape))
        self.reasons[node] = reason

    def _counts(self, node: g.Node) -> list[g.Node]:
        """The small reductions of integers that are inlined into it, such as a mask's length."""
        found = (self.inliner.order[origin] for origin in sorted(self.inliner.loop_origins(node)))
        return [
            each
            for each in found
            if isinstance(each, g.Reduce) and each.dtype.is_integer and each.size <= node.size
        ]

    def _row_statistics(self, peak: g.Node) -> list[g.Node]:
        """The long reductions that a whole row of scores shares, such as its query's norm."""
        (scores,) = peak.operands
        found = (self.inliner.order[origin] for origin in sorted(self.inliner.loop_origins(scores)))
        return [
            each
            for each in found
            if isinstance(each, g.Reduce) and each.source.size > SHORT_LOOP * each.size
            if each.size <= peak.size < scores.size
        ]

    def _is_view(self, node: g.Node) -> bool:
        is_load = isinstance(unwidened(self.inliner.use(node)), e.Element)
        return is_load and not self.inliner.loop_origins(node)

    def _has_sum(self, node: g.Node) -> bool:
        """Whether its values come from a sum, as scores do. One behind an index does not count."""
        parts = e.walk(self.inliner.use(node), enter=lambda part: isinstance(part, e.Apply))
        return any(isinstance(part, e.Fold) and part.op is Op.ADD for part in parts)
