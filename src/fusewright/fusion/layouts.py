"""Layouts: the kernels on both sides of a stored tensor vote for the axes that lie innermost.

Convolutions start it, for they want their channels together. The choice then spreads through
whatever reads or writes those tensors, until it meets a model's inputs and outputs. An input gets a
copy in the chosen order if that pays. On a GPU, bytes that are multiplied lie along their sum.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Container
from functools import partial

from fusewright.core.extents import divides, is_dynamic, likely
from fusewright.core.index import ONE, ZERO
from fusewright.fusion import expr as e
from fusewright.fusion.accesses import SHORTEST_RUN, Accesses, Inner, TensorLoad
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.convolutions import is_dense, patches_of, slides, taps_of
from fusewright.fusion.groups import Group
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.orders import AxisOrder, TapOrder
from fusewright.fusion.product_inputs import LARGE
from fusewright.fusion.quantized.forms import multiplies_raw_codes
from fusewright.fusion.splitting import size_of
from fusewright.graph import nodes as g
from fusewright.ops.quantized import CODES

_FEW_CHANNELS = 8  # fill no vector, so only padding makes them worth keeping together
_VECTOR_BYTES = 16
_MANY_USES = 512  # of each element of an input, which pay for turning it
_CODES_TOGETHER = "tensor cores read bytes only along their sum"


def choose_layouts(
    inliner: Inliner, made: Container[g.Node], launch_cost: int, *, on_gpu: bool
) -> list[Group]:
    """Lays out the tensors that nests have `made`, and gives the copies of inputs."""
    is_across = inliner.once(partial(_reads_codes_across, inliner))
    of_codes = {node for node in inliner.order if on_gpu and node in made and is_across(node)}
    if not of_codes and not any(map(slides, inliner.order)):
        return []
    election = _Election(inliner, made, launch_cost, of_codes)
    orders = {node: election.order(node, inner) for node, inner in election.winners().items()}
    if on_gpu:
        orders |= election.padded()
    copies = []
    for node, order in orders.items():
        buffer = inliner.stored[node]
        if _is_plain(node, order):
            continue
        if isinstance(node, g.Input):
            nest = order.nest(node.axes, inliner.use(node))
            buffer = Buffer(f"{node.name}.repacked", Role.TEMPORARY, node.dtype, node.shape)
            inliner.lay_out(node, order, buffer)
            is_codes = any(each.tensor is node for each in election.codes)
            reason = _CODES_TOGETHER if is_codes else "a convolution wants its channels together"
            copies.append(Group(nest, inliner.stored[node], (), reason, node, order=order))
        else:
            inliner.lay_out(node, order, buffer)
    for image in election.images:
        _order_taps(inliner, image)
    return copies


class _Election:
    def __init__(
        self, inliner: Inliner, made: Container[g.Node], launch_cost: int, of_codes: set[g.Node]
    ) -> None:
        self._inliner, self._made, self._least = inliner, made, LARGE * launch_cost
        self._accesses = Accesses(inliner)
        self._readers = defaultdict[g.Node, list[g.Node]](list)
        self.images: list[TensorLoad] = []
        self.codes: list[TensorLoad] = []  # the factors of other products of bytes
        for node in (each for each in inliner.order if each in made):
            cone = inliner.cone(node)
            for operand in {each: None for part in cone for each in part.operands}:
                self._readers[operand].append(node)
            if any(map(patches_of, cone)):
                self.images += (each for each in self._accesses.by(node) if each.is_image)
            elif node in of_codes:
                self.codes += filter(self._is_worth_turning, self._accesses.by(node))
        self._chosen: dict[g.Node, Inner] = {}

    def winners(self) -> dict[g.Node, Inner]:
        chosen, large = self._chosen, [*filter(self._is_worth_a_copy, self.images)]
        waiting = deque(node for each in self.images for node in (each.tensor, each.reader))
        for image in large:
            if self._has_vectors(image) and not image.has_whole_rows:
                chosen[image.tensor] = image.summed
                waiting += self._readers[image.tensor]
        while waiting:
            if (node := waiting.popleft()) in chosen or not self._is_free(node):
                continue
            if votes := self._votes(node):
                ((chosen[node], _),) = votes.most_common(1)
                if not _is_plain(node, self.order(node, chosen[node])):
                    waiting += self._readers[node]
                    waiting += (each.tensor for each in self._accesses.by(node))
        for image in large:
            inner = chosen.get(image.tensor, ())
            is_last = image.summed == self.order(image.tensor, inner).places[-len(image.summed) :]
            for weights in self._weights(image) if is_last else ():
                chosen[weights.tensor] = weights.summed
        for factor in self.codes:
            chosen.setdefault(factor.tensor, factor.summed)
        return chosen

    def padded(self) -> dict[g.Node, AxisOrder]:
        """Of a stem, whose copies of a pixel's channels would otherwise be too short."""
        found: dict[g.Node, AxisOrder] = {}
        for image in filter(self._is_worth_a_copy, self.images):
            unit = _VECTOR_BYTES // image.tensor.dtype.bytes
            count = image.shape[image.summed[0]]
            if is_dynamic(count) or not image.may_extend or image.has_whole_rows:
                continue
            zeros = -count % (SHORTEST_RUN if count <= SHORTEST_RUN else unit)
            sides = [image, *self._weights(image)]
            if zeros and all(self._may_pad(each.tensor) for each in sides):
                found |= {
                    x.tensor: self.order(x.tensor, x.summed)._replace(zeros=zeros) for x in sides
                }
        return found

    def order(self, node: g.Node, inner: Inner) -> AxisOrder:
        outer = (n for n in range(len(self._accesses.shape(node))) if n not in inner)
        return AxisOrder(self._accesses.digits(node), (*outer, *inner))

    def _is_free(self, node: g.Node) -> bool:
        """Whether only nests touch it, through their index maps."""
        is_own = node in self._made and self._inliner.stored[node].role is Role.TEMPORARY
        return is_own and not isinstance(node, g.Update) and not self._is_pinned(node)

    def _is_pinned(self, node: g.Node) -> bool:
        """A routine takes a buffer as it lies, under any reshape."""
        users = self._inliner.users[node]
        views = (each for each in users if isinstance(each, g.Read) and each.size == node.size)
        return any(isinstance(each, g.Opaque) for each in users) or any(map(self._is_pinned, views))

    def _may_copy(self, node: g.Node) -> bool:
        return isinstance(node, g.Input) and not (node.mutable or self._is_pinned(node))

    def _may_pad(self, node: g.Node) -> bool:
        if self._is_free(node):
            return not any(isinstance(n, e.Loop) for n in e.walk(self._inliner.definition(node)))
        return self._may_copy(node)

    def _is_worth_a_copy(self, image: TensorLoad) -> bool:
        assert image.patches is not None
        return bool(image.summed) and is_dense(image.patches) and image.patches.size > self._least

    def _is_worth_turning(self, factor: TensorLoad) -> bool:
        if not factor.total or factor.tensor.dtype not in CODES or not factor.summed:
            return False
        if not divides(_VECTOR_BYTES, factor.total.axis.size):  # its lines would be out of step
            return False
        uses = likely(size_of(factor.others - factor.load.free))
        is_large = uses >= _MANY_USES and uses * likely(factor.tensor.size) > self._least
        return self._is_free(factor.tensor) or (is_large and self._may_copy(factor.tensor))

    def _has_vectors(self, image: TensorLoad) -> bool:
        channels = math.prod(image.shape[place] for place in image.summed)
        return self._may_copy(image.tensor) and channels >= SHORTEST_RUN

    def _weights(self, image: TensorLoad) -> list[TensorLoad]:
        """Those that arrive at run time, or that a kernel makes."""
        found = (
            x for x in self._accesses.by(image.reader) if x.total is image.total and not x.is_image
        )
        return [x for x in found if self._is_free(x.tensor) or self._may_copy(x.tensor)]

    def _votes(self, node: g.Node) -> Counter[Inner]:
        """Each counts as the elements that it would keep in whole vectors."""
        votes, chosen, shape = Counter[Inner](), self._chosen, self._accesses.shape(node)

        def cast(inner: Inner, weight: int) -> None:
            inner = tuple(place for place in inner if likely(shape[place]) > 1)
            if likely(math.prod(shape[place] for place in inner)) >= _FEW_CHANNELS:
                votes[inner] += likely(weight)

        for access in self._accesses.by(node):
            if access.is_image:
                cast(access.after(access.summed) or access.filters, 2 * node.size)
            elif access.tensor in chosen and not access.patches:
                cast(access.after(chosen[access.tensor]), min(node.size, access.tensor.size))
        for reader in self._readers[node]:
            for access in (each for each in self._accesses.by(reader) if each.tensor is node):
                if access.total:
                    cast(access.summed, 4 * max(node.size, size_of(access.load.free)))
                elif reader in chosen:
                    cast(access.before(chosen[reader]), node.size)
        return votes


def _reads_codes_across(inliner: Inliner, node: g.Node) -> bool:
    """Whether a product of codes in it reads a tensor that does not lie along its sum."""
    origins = {inliner.number[each] for each in filter(multiplies_raw_codes, inliner.cone(node))}
    parts = e.walk(inliner.definition(node)) if origins and not isinstance(node, g.Update) else ()
    return any(
        load.offset.separate(total.axis)[1] not in (ZERO, total.axis.index)
        for total in parts
        if isinstance(total, e.Fold) and total.origin in origins
        for load in e.walk(total.body)
        if isinstance(load, e.Element) and not load.tensor.is_constant
    )


def _is_plain(node: g.Node, order: AxisOrder) -> bool:
    shape = order.digits.shape(node.shape)
    long = [place for place in order.places if is_dynamic(shape[place]) or shape[place] > 1]
    return not order.zeros and long == sorted(long)


def _order_taps(inliner: Inliner, image: TensorLoad) -> None:
    """A sum follows its image: where a pixel's channels lie together, it takes them together."""
    assert image.patches is not None and image.total is not None
    axis, order = image.patches.axes[-1], inliner.orders.get(image.tensor)
    taps = taps_of(image.patches)
    loads = (n for n in e.walk(inliner.use(image.patches)) if isinstance(n, e.Element))
    steps = (n.offset.substitute({axis: taps}) - n.offset.substitute({axis: 0}) for n in loads)
    if not is_dynamic(taps, axis.size) and taps > 1 and ONE in steps:
        zeros = order.zeros if order and image.may_extend else 0
        inliner.reorder(inliner.order[image.total.origin], TapOrder(taps, zeros))
