"""What makes a bad kernel, judged by how much work inlining would repeat."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.core.extents import identical, is_dynamic
from fusewright.fusion import cuts
from fusewright.fusion import expr as e
from fusewright.fusion.attention import find_attention
from fusewright.fusion.contraction import find_contraction, is_constant
from fusewright.fusion.convolutions import is_dense, patches_of, unpadded
from fusewright.fusion.cost import FEW_ROWS, bulk, inner_loops, iterations, operations, work
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.matmul import LARGE_MATRIX, find_matmul, find_sides, has_codes, long_sums
from fusewright.fusion.nest import Nest
from fusewright.fusion.product_inputs import LARGE, ProductInputs
from fusewright.fusion.splitting import size_of
from fusewright.fusion.sums import SHORT_LOOP, factors
from fusewright.fusion.window import find_window
from fusewright.graph import nodes as g
from fusewright.graph.stretches import Stretch
from fusewright.ops.quantized import CODES

_MOST_DEPTH, _MOST_NODES = 64, 400  # they bound compile time and registers
_MOST_NESTED = 64  # iterations of the short loops that one thread runs within another loop
CHEAP_OPERATIONS = 64  # pointwise work that is cheaper to repeat than to store
_LONGEST_ROW = 1 << 22  # elements that one block can normalise alone
_LONGEST_EPILOGUE = 256  # iterations, which take one thread about as long as a launch
_SPREAD = "a run-time extent would spread a matrix product"
_OWN_KERNEL = "attention is a kernel of its own"


class Judge:
    def __init__(self, inliner: Inliner, launch_cost: int, on_gpu: bool) -> None:
        self.inliner, self.launch_cost = inliner, launch_cost
        self.attentions, self._on_gpu = inliner.attentions, on_gpu
        self._products = ProductInputs(inliner, launch_cost, on_gpu)
        self.objection = inliner.once(self._objection)
        self.is_costly = inliner.once(self._is_costly)

    def _objection(self, node: g.Node) -> tuple[g.Node, str] | None:
        """A tensor that should be stored before `node` uses it, and why."""
        inlined = [each for each in node.operands if each not in self.inliner.stored and each.size]
        if not inlined:
            return None
        value = self.inliner.definition(node)
        if value.depth > _MOST_DEPTH or bulk(value) > _MOST_NODES:
            found = cuts.largest_part(self.inliner, node)
            if found is not None:
                return found, "the expression grew too large"
        if cuts.repeats(node) and node.operands[0] in inlined:
            source = unpadded(node.operands[0])
            cost = operations(self.inliner.use(source))
            if cost > CHEAP_OPERATIONS and cost * (node.size - source.size) > self.launch_cost:
                # Each layer has its own view of a table that they all read.
                views = (n for n in cuts.shared(self.inliner, source) if n.size == source.size)
                table = next((n for n in views if operations(self.inliner.use(n)) == cost), source)
                return table, "a broadcast would repeat its arithmetic"
            if self._products.repeats_a_product(node):
                return source, "a broadcast would repeat a small product"
        if awkward := self._products.objection(node):
            return awkward
        looping = [each for each in inlined if self.inliner.loop_origins(each)]
        state = self.row_state(node) if isinstance(node, g.Map) and looping else None
        if state and size_of(value.free) > max(fold.size for fold in state.folds):
            origin = min(self.inliner.loop_origins(node))
            return cuts.holder(self.inliner, node, origin), _OWN_KERNEL
        if not looping or (isinstance(node, g.Map) and len(looping) == 1):
            return None
        bad = self._gathered_products(node) + self._bad_loops(self.inliner.outline(node))
        own = {origin for each in looping for origin in self.inliner.loop_origins(each)}
        if not (bad := [each for each in bad if each[0] in own]):
            return None
        reason = bad[0][1]
        # Of several that would do, codes cost least to store.
        held = [cuts.holder(self.inliner, node, origin) for origin, why in bad if why == reason]
        codes = (x for x in held if cuts.narrowest(self.inliner, x).dtype in CODES)
        return next(codes, held[0]) if held[1:] else held[0], reason

    def allows(self, nest: Nest) -> bool:
        is_small = nest.value.depth <= _MOST_DEPTH and bulk(nest.value) <= _MOST_NODES
        return is_small and not self._bad_loops(nest)

    def row_state(self, node: g.Node) -> Stretch | None:
        """The attention from whose row state a node is made, with no other loop."""
        loops = {self.inliner.order[origin] for origin in self.inliner.loop_origins(node)}
        found = {self.attentions.get(loop) for loop in loops}
        stretch = found.pop() if len(found) == 1 else None
        return stretch if stretch and stretch.pv not in loops and loops & stretch.folds else None

    def _is_costly(self, node: g.Node) -> bool:
        value, stretch = self.inliner.use(node), self.attentions.get(node)
        if (stretch and node is not stretch.pv) or self.row_state(node):
            return False  # attention's kernel stores whatever is needed of these
        if cuts.is_inflated(self.inliner, node):
            return False
        if self.inliner.loop_origins(node):
            done = work(self.inliner.outline(node))
            repeatable = {o for o in done if self._is_routing(o) and not self._is_window(o)}
            return sum(done[o] for o in done.keys() - repeatable) > self.launch_cost
        return operations(value) > CHEAP_OPERATIONS

    def _bad_loops(self, nest: Nest) -> list[tuple[int, str]]:
        """The origins of loops that do not belong in this nest, the worst first."""
        loops = [node for node in e.walk(nest.value) if isinstance(node, e.Loop)]
        made = {self.inliner.order[loop.origin]: loop.origin for loop in loops}
        if stretches := {self.attentions[node] for node in made if node in self.attentions}:
            sums = [made[each.pv] for each in stretches if each.pv in made]
            state = sorted(made[fold] for each in stretches for fold in each.folds if fold in made)
            is_state = not sums and all(node in self.attentions for node in made)
            whole = len(stretches) == 1 and (is_state or find_attention(nest))
            return [] if whole else [(o, _OWN_KERNEL) for o in (*sorted(sums), *state)]
        found = [
            (inner.origin, "its loop would run inside another")
            for loop in loops
            for inner in inner_loops(loop)
            if inner.axis.size > SHORT_LOOP
            or iterations(inner) > _MOST_NESTED
            or self._is_window(inner.origin)
        ]
        if size_of(nest.columns) > _LONGEST_ROW:
            long = (loop for loop in nest.loops if loop.axis.size > _LONGEST_ROW)
            found += [(loop.origin, "its row is too long for one block") for loop in long]
        done = work(nest)
        repeated = {o: count - self.inliner.order[o].operands[0].size for o, count in done.items()}
        excess = sum(count for count in repeated.values() if count > 0)
        # Widening codes takes all the instructions that their time in memory leaves.
        is_busy = excess > self.launch_cost and any(map(has_codes, long_sums(nest)))
        if is_busy or excess > (done.total() - excess) // 2 + self.launch_cost:
            worst = sorted(repeated, key=repeated.__getitem__, reverse=True)
            found += [(o, "inlining would repeat its loop") for o in worst if repeated[o] > 0]
        matvec = find_contraction(nest) if is_dynamic(size_of(nest.columns)) else None
        if matvec and matvec.is_constant:
            spread = {term.reduce for term in matvec.terms}
            found += [(loop.origin, _SPREAD) for loop in nest.loops if loop in spread]
        found += self._spoiled_products(nest, repeated)
        return found + _spoiled_matvecs(nest) if self._on_gpu else found

    def _large_products(self, nest: Nest) -> list[int]:
        """A product may be read at several places, as a rotary embedding reads its two halves."""
        sums = long_sums(nest)
        return [
            loop.origin
            for loop in sums
            for parts in [[loop] * sum(each.origin == loop.origin for each in sums)]
            if size_of(loop.free) * loop.axis.size > self.launch_cost
            and find_sides(parts, [axis for axis in nest.axes if axis in loop.free])
        ]

    def _gathered_products(self, node: g.Node) -> list[tuple[int, str]]:
        """Rows that are looked up one by one share no operand, which only a few can afford."""
        is_gather = isinstance(node, g.Read) and len(node.operands) > 1
        if not is_gather or (source := node.operands[0]) in self.inliner.stored:
            return []
        if node.size * FEW_ROWS < source.size:
            return []
        kept = self._large_products(self.inliner.outline(node))
        if not identical(node.size, source.size):  # a crop would make each phase a product
            kept = [
                each for each in kept if not self._products.large_patches(self.inliner.order[each])
            ]
        lost = (
            origin
            for origin in self._large_products(self.inliner.outline(source))
            if origin not in kept
        )
        return [(origin, "a gather would take a matrix product apart") for origin in lost]

    def _spoiled_products(self, nest: Nest, repeated: Mapping[int, int]) -> list[tuple[int, str]]:
        """A large matrix product is worth a kernel that is shaped for it, and no work twice."""
        large = self._large_products(nest)
        sums = {loop.origin for loop in long_sums(nest)}
        patches = ((o, patches_of(self.inliner.order[o])) for o in sums)
        windows = {o for o, x in patches if x and x.size > self.launch_cost and is_dense(x)}
        if nest.columns or windows != sums:  # few filters want tiles too, and nothing beside them
            large += sorted(windows)
        if large and not find_matmul(nest):
            long = {loop.origin for loop in nest.loops if loop.axis.size > SHORT_LOOP}
            ordered = sorted(long, key=lambda origin: (origin in large, origin))
            return [(origin, "a matrix product needs a kernel of its own") for origin in ordered]
        again = (origin for origin in large if repeated[origin] > 0)
        return [(origin, "inlining would repeat part of a matrix product") for origin in again]

    def _is_window(self, origin: int) -> bool:
        """Whether a loop is a large pool's or convolution's, whose results share what they read."""
        node = self.inliner.order[origin]
        if not node.operands[0].size > LARGE * self.launch_cost:
            return False
        value = self.inliner.definition(node)
        return isinstance(value, e.Fold) and find_window(value) is not None

    def _is_routing(self, origin: int) -> bool:
        """Whether a loop is a short ranking or one of the reductions around it."""
        node = self.inliner.order[origin]
        return isinstance(node, g.TopK) or node.operands[0].shape[-1] <= SHORT_LOOP


def _spoiled_matvecs(nest: Nest) -> list[tuple[int, str]]:
    """Beside sums like its own, a matvec's kernel suits only the long loops of its vectors."""
    found = []
    for total in sorted(long_sums(nest), key=lambda each: size_of(each.free) * each.axis.size):
        vectors = (each for each in factors(total.body) if not is_constant(each))
        rows, within = total.free.difference(*(each.free for each in vectors)), {*e.walk(total)}
        for loop in nest.loops if size_of(rows) > FEW_ROWS else ():
            if loop.axis.size <= SHORT_LOOP or (loop.axis, loop.free) == (total.axis, total.free):
                continue
            if not loop.free.isdisjoint(rows):
                if size_of(rows) * total.axis.size >= LARGE_MATRIX:
                    found.append((total.origin, "a matrix product needs a kernel of its own"))
            elif loop.free and loop not in within and loop.axis.size > _LONGEST_EPILOGUE:
                found.append((loop.origin, "one thread would run its loop after a product"))
    return found
