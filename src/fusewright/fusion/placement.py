"""Placement: which tensors are stored, and in which buffers.

Nodes are taken in order, and each is inlined into its consumer until that gives a bad kernel
(`objections`). Then the latest tensor that avoids the trouble is stored (`cuts`), so that epilogues
stay fused.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from functools import partial

from fusewright.core.dtypes import DType
from fusewright.core.extents import choosing
from fusewright.core.scalar import Op
from fusewright.fusion import cuts
from fusewright.fusion import expr as e
from fusewright.fusion.attention import WIDEST_HEAD, WIDEST_PAGED_HEAD, Attention, find_attention
from fusewright.fusion.attention_inputs import AttentionInputs
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.convolutions import patches_of
from fusewright.fusion.groups import Fused, Group, OpaqueGroup, needed, opaque_group
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.layouts import choose_layouts
from fusewright.fusion.nest import Nest
from fusewright.fusion.objections import Judge
from fusewright.fusion.siblings import join_siblings
from fusewright.fusion.sums import SHORT_LOOP, unwidened
from fusewright.fusion.updates import copy_of, needs_snapshot, scattering, state_buffer, state_of
from fusewright.graph import nodes as g
from fusewright.graph.stretches import Stretch
from fusewright.ops.quantized import CODES

_LONGEST_RANKING = 1024  # candidates that every block can rank for itself
_MOST_SHARED = 256  # nodes that kernel after kernel may inline again, which bounds compile time
_WIDEST_MLP = 8  # hidden units for each input
_CHECKS = "no result depends on these indices, but they must be in range"


@choosing()
def fuse(
    graph: g.Graph, launch_cost: int, reliefs: Container[g.Node] = (), on_gpu: bool = False
) -> Fused:
    """`launch_cost` is the number of loop iterations that take as long as one more kernel.

    `reliefs` are stored in any case, since an earlier attempt gave kernels that did not fit.
    A GPU fills a convolution's few channels up to a whole vector, and stages a window's image.
    """
    placer = _Placer(Inliner(graph), launch_cost, set(graph.outputs.values()), on_gpu)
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
        if isinstance(node, g.Opaque | g.Update):
            home = states[root] if (root := state_of(node)) else homes.get(node)
            if isinstance(node, g.Opaque):
                placer.store_opaque(node, home)
            else:
                placer.store_update(node, home)
        elif isinstance(node, g.Check):
            placer.store(node, "a divisor must not be zero")
        elif node.size and node not in inliner.stored:
            placer.visit(node)
            if node in homes:
                placer.store(node, "it is an output", homes[node])
            elif node in reliefs:
                placer.store(node, "the kernel that reads it would not fit the chip")
            for each, reason in placer.attention_inputs.after(node):
                placer.store(each, reason)
    groups += choose_layouts(inliner, placer.reasons, launch_cost, on_gpu=on_gpu)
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
    kept = needed([*groups, *checks], wanted)
    return Fused(inputs, tuple(outputs), tuple(join_siblings(kept, placer.judge)))


def _unreshaped(node: g.Node) -> g.Node:
    """The tensor that has the same elements in the same order."""
    while g.is_reshape(node):
        node = node.source
    return node


class _Placer:
    def __init__(
        self, inliner: Inliner, launch_cost: int, outputs: set[g.Node], on_gpu: bool
    ) -> None:
        self.inliner, self.outputs = inliner, outputs
        self.judge = Judge(inliner, launch_cost, on_gpu)
        self.reasons: dict[g.Node, str] = {}
        self._results: dict[g.Routine, list[g.Opaque]] = {}
        stretches = list(filter(_may_be_attention, inliner.stretches))
        self.attention_inputs = AttentionInputs(inliner, stretches, launch_cost)
        self._stretches = {node: each for each in stretches for node in each.whole}
        self._inlined: set[g.Node] = set()  # the sums of attention that no kernel holds yet
        self._waiting: set[g.Node] = set()  # for the sum that may make them attention
        self._shared = inliner.once(partial(cuts.shared, inliner))
        self._is_inflated = inliner.once(partial(cuts.is_inflated, inliner))
        self._narrowest = inliner.once(partial(cuts.narrowest, inliner))
        self._is_view = inliner.once(partial(_is_view, inliner))
        self._is_good_attention = inliner.once(partial(_is_good_attention, inliner))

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
            body, origins = inliner.body(node, self._nest), inliner.origins(node)
            yield Group(
                body,
                stored[node],
                origins,
                self.reasons[node],
                node,
                order=inliner.orders.get(node),
            )

    def _nest(self, node: g.Node) -> Nest:
        inliner = self.inliner
        return scattering(node, inliner) if isinstance(node, g.Update) else inliner.nest(node)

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
        stretch = self._stretches.get(node)
        if stretch is None:
            self._settle(node)
        elif node is stretch.pv:
            if not self._is_attention(stretch):
                self._give_up(stretch)
        elif node in stretch.dots or not self._must_wait(node, stretch):
            self._settle(node)
        else:
            self._waiting.add(node)

    def _must_wait(self, node: g.Node, stretch: Stretch) -> bool:
        """Whether only attention could make a good kernel of it."""
        if node in stretch.folds or not self._waiting.isdisjoint(node.operands):
            return True
        origins = self.inliner.loop_origins(node)
        dots = [dot for dot in stretch.dots if self.inliner.number[dot] in origins]
        return len(dots) > 1 or (cuts.repeats(node) and bool(dots))

    def _is_attention(self, stretch: Stretch) -> bool:
        inliner, before, nodes = self.inliner, len(self.reasons), stretch.whole
        inliner.take_for_attention(stretch, taken=True)
        own = {inliner.number[each] for each in nodes}
        rows = max(dot.size for dot in stretch.dots) // stretch.pv.source.shape[-1]
        while foreign := inliner.loop_origins(stretch.pv) - own:
            # A mask's length or a query's norm is smaller than anything that is made from it.
            cut = inliner.order[max(foreign)]
            in_dot = any(max(foreign) in inliner.loop_origins(dot) for dot in stretch.dots)
            is_small = cut.size <= rows and (in_dot or cut.dtype.is_integer)
            if not (is_small and isinstance(cut, g.Reduce)):
                cut = stretch.pv
                while cut in nodes:
                    cut = cuts.holder(inliner, cut, max(foreign))
            self.store(cut, "attention reads it many times")
        if self._is_good_attention(stretch.pv):
            self._inlined.add(stretch.pv)
            return True
        for node in list(self.reasons)[before:]:
            inliner.release(node)
            del self.reasons[node]
        return False

    def _give_up(self, stretch: Stretch) -> None:
        nodes = stretch.whole
        self.inliner.take_for_attention(stretch, taken=False)
        for node in nodes:
            del self._stretches[node]
        for node in sorted(
            nodes & {*self._waiting, stretch.pv}, key=self.inliner.number.__getitem__
        ):
            self._settle(node)

    def _settle(self, node: g.Node) -> None:
        while found := self.judge.objection(node):
            cut, reason = self._narrowest(found[0]), found[1]
            if (stretch := self.judge.row_state(cut)) and stretch.pv in self._inlined:
                self.store(stretch.pv, "other kernels need its row state")
            # Once what it shares is stored, it may be a mere view of that.
            if not (self._store_shared(cut) and self._is_view(cut)):
                self._store(cut, reason)
        if isinstance(node, g.TopK) and (
            node.shape[-1] > SHORT_LOOP or node.source.shape[-1] > _LONGEST_RANKING
        ):
            self.store(node, "the ranking is too long to repeat")
        elif self._is_running_sum(node):
            self.store(node, "later kernels would each add up its terms again")

    def _is_running_sum(self, node: g.Node) -> bool:
        """A residual that norms or collectives add to is no kernel's epilogue, and only grows."""
        inliner, is_sum = self.inliner, isinstance(node, g.Map) and node.op is Op.ADD
        if not is_sum or node in inliner.stored or len(inliner.users[node]) < 2:
            return False
        fresh = [each for each in node.operands if len(inliner.users[each]) == 1]
        is_residual = not any(map(self._is_inflated, node.operands))
        if len(fresh) == 1 and is_residual and node not in self._stretches:
            loops = (inliner.order[each] for each in inliner.loop_origins(fresh[0]))
            if any(each.size < each.operands[0].size == node.size for each in loops):
                return True
        read = {x for each in inliner.cone(node) for x in each.operands} if self._results else ()
        terms = (each for each in read if isinstance(each, g.Opaque) and each.dtype.is_float)
        return sum(each.extents == node.extents for each in terms) > 1

    def store(self, node: g.Node, reason: str, buffer: Buffer | None = None) -> None:
        self._store_shared(node)
        self._store(node, reason, buffer)

    def _store_shared(self, node: g.Node) -> bool:
        """Stores the costly parts of a node that others need too, and says if there were any."""
        pending, before = [] if node in self.inliner.stored else [node], len(self.reasons)
        while pending:
            shared = self._shared(pending[-1])
            if len(shared) > _MOST_SHARED:
                self._store(shared[_MOST_SHARED // 2], "it ends a long chain that others read")
            elif costly := next(filter(partial(self._is_kept_with, node), shared), None):
                pending.append(costly)
            elif (ready := pending.pop()) is not node:
                self._store(self._narrowest(ready), "several kernels need it, and it is costly")
        return len(self.reasons) > before

    def _is_kept_with(self, node: g.Node, part: g.Node) -> bool:
        """A scale that is found for codes is stored by their launch, at no cost."""
        is_scale = node.dtype in CODES and part.size < node.size and self.inliner.loop_origins(part)
        return bool(is_scale) or self.judge.is_costly(part)

    def _store(self, node: g.Node, reason: str, buffer: Buffer | None = None) -> None:
        name = f"t{self.inliner.number[node]}"
        if self._inlined:
            self._inlined -= {self.inliner.order[n] for n in self.inliner.loop_origins(node)}
        self.inliner.store(node, buffer or Buffer(name, Role.TEMPORARY, node.dtype, node.shape))
        self.reasons[node] = reason


def _is_view(inliner: Inliner, node: g.Node) -> bool:
    return isinstance(unwidened(inliner.use(node)), e.Element) and not inliner.loop_origins(node)


def _is_good_attention(inliner: Inliner, pv: g.Node) -> bool:
    found, stretch = find_attention(inliner.nest(pv)), inliner.attentions[pv]
    return bool(found and (stretch.folds or _spares_traffic(found, stretch)))


def _may_be_attention(stretch: Stretch) -> bool:
    if any(map(patches_of, (*stretch.dots, stretch.pv))):
        return False
    is_quantised = any(node.dtype in CODES for node in stretch.nodes)
    if is_quantised and all(fold.op is not Op.ADD for fold in stretch.folds):
        return False  # an MLP, whose bounds only give a scale
    depth = max(dot.source.shape[-1] for dot in stretch.dots)
    if stretch.folds:
        return depth <= WIDEST_PAGED_HEAD
    return depth <= WIDEST_HEAD and depth < stretch.pv.source.shape[-1]


def _spares_traffic(found: Attention, stretch: Stretch) -> bool:
    """Without row state it is two products, which are as good apart unless the scores are large.

    An MLP's are better apart. Its matrices are constant or chosen, as experts are. Or all rows
    share them, and are far more than the keys, or the keys are a few times a row's width.
    """
    batch, rows, keys = found.batch.size, found.row.size, found.key.size
    is_repeated = batch * rows * keys > max(dot.size for dot in stretch.dots)
    has_weights = any(map(is_constant, (found.values, *(dot.right for _, dot in found.dots))))
    may_be_head = rows == keys and 2 * found.depth <= WIDEST_HEAD  # of self-attention
    is_widening = keys <= _WIDEST_MLP * found.depth and not may_be_head
    is_shared = batch == 1 and (rows > 2 * keys or is_widening)
    is_mlp = has_weights or is_shared or bool(e.lookups(found.values))
    return keys > found.column.size and not (is_repeated or is_mlp)
