"""Layouts: the kernels on both sides of a stored tensor vote for the axes that lie innermost.

Convolutions start it, for they want their channels together. The choice then spreads through
whatever reads or writes those tensors, until it meets a model's inputs and outputs. An input gets a
copy in the chosen order if that pays.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import cache

from fusewright.core.extents import is_dynamic, likely
from fusewright.core.index import ONE, Axis, Index, has_runs
from fusewright.core.scalar import Op
from fusewright.core.strides import span, terms_of
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.convolutions import is_dense, patches_of, slides, taps_of
from fusewright.fusion.groups import Group
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.orders import AxisOrder, TapOrder
from fusewright.fusion.product_inputs import LARGE
from fusewright.fusion.splitting import size_of
from fusewright.fusion.sums import factors
from fusewright.graph import nodes as g

_FEW_CHANNELS = 8  # fill no vector, so only padding makes them worth keeping together
_SHORTEST_RUN, _VECTOR_BYTES = 4, 16

Inner = tuple[int, ...]  # the places of the axes that lie innermost


@dataclass(frozen=True)
class _Access:
    """A kernel's load of a stored tensor."""

    reader: g.Node
    tensor: g.Node
    load: e.Element
    moves: tuple[frozenset[Axis], ...]  # for each axis of the tensor, those that move it
    total: e.Fold | None = None  # the product of which it is in a factor
    others: frozenset[Axis] = frozenset()  # the axes of that product's other factors
    patches: g.Read | None = None  # if that is a convolution
    is_image: bool = False  # and not its weights

    @property
    def summed(self) -> Inner:
        """The axes that a product wants together: those of its depth, but for a window's taps."""
        total = self.total
        assert total is not None
        if self.is_image:
            return self._places(lambda moves: moves <= self.others)
        if not self.patches:
            return self._places(lambda moves: total.axis in moves)
        channel = Axis.of("channel", total.axis.size // (taps := taps_of(self.patches)))
        first = self.load.offset.substitute({total.axis: channel.index * taps})
        return tuple(n for n, moves in enumerate(_moves(first, self.tensor)) if channel in moves)

    def after(self, inner: Inner) -> Inner:
        """The reader's axes that go with these of the tensor."""
        axes = frozenset().union(*(self.moves[place] for place in inner))
        if self.total and self.total.axis in axes:
            axes = self.others if self.is_image else self.others - self.load.free
        return tuple(place for place, axis in enumerate(self.reader.axes) if axis in axes)

    def before(self, inner: Inner) -> Inner:
        axes = {self.reader.axes[place] for place in inner}
        return self._places(lambda moves: not moves.isdisjoint(axes))

    def _places(self, test: Callable[[frozenset[Axis]], bool]) -> Inner:
        return tuple(place for place, moves in enumerate(self.moves) if moves and test(moves))


def choose_layouts(
    inliner: Inliner, made: Container[g.Node], launch_cost: int, *, pads: bool
) -> list[Group]:
    """Lays out the tensors that nests have `made`, and gives the copies of inputs."""
    if not any(map(slides, inliner.order)):
        return []
    election = _Election(inliner, made, launch_cost)
    orders = {node: _order(node, inner) for node, inner in election.winners().items()}
    if pads:
        orders |= election.padded(orders)
    copies = []
    for node, order in orders.items():
        buffer = inliner.stored[node]
        if _is_plain(node, order):
            continue
        if isinstance(node, g.Input):
            nest = order.nest(node.axes, inliner.use(node))
            buffer = Buffer(f"{node.name}.repacked", Role.TEMPORARY, node.dtype, node.shape)
            inliner.lay_out(node, order, buffer)
            reason = "a convolution wants its channels together"
            copies.append(Group(nest, inliner.stored[node], (), reason, node, order=order))
        else:
            inliner.lay_out(node, order, buffer)
    for image in election.images:
        _order_taps(inliner, image)
    return copies


class _Election:
    def __init__(self, inliner: Inliner, made: Container[g.Node], launch_cost: int) -> None:
        self._inliner, self._made, self._least = inliner, made, LARGE * launch_cost
        self._nodes: dict[e.Source, g.Node] = {
            buffer: node for node, buffer in inliner.stored.items()
        }
        self._loads = cache(lambda node: list(self._accesses(node)))
        self._readers = defaultdict[g.Node, list[g.Node]](list)
        self.images: list[_Access] = []
        for node in (each for each in inliner.order if each in made):
            cone = inliner.cone(node)
            for operand in {each: None for part in cone for each in part.operands}:
                self._readers[operand].append(node)
            if any(map(patches_of, cone)):
                self.images += (each for each in self._loads(node) if each.is_image)
        self._chosen: dict[g.Node, Inner] = {}

    def winners(self) -> dict[g.Node, Inner]:
        chosen, large = self._chosen, [*filter(self._is_worth_a_copy, self.images)]
        waiting = deque(node for each in self.images for node in (each.tensor, each.reader))
        for image in large:
            if self._has_vectors(image) and not _has_whole_rows(image):
                chosen[image.tensor] = image.summed
                waiting += self._readers[image.tensor]
        while waiting:
            if (node := waiting.popleft()) in chosen or not self._is_free(node):
                continue
            if votes := self._votes(node):
                ((chosen[node], _),) = votes.most_common(1)
                if not _is_plain(node, _order(node, chosen[node])):
                    waiting += self._readers[node]
                    waiting += (each.tensor for each in self._loads(node))
        for image in large:
            inner = chosen.get(image.tensor, ())
            is_last = image.summed == _order(image.tensor, inner).places[-len(image.summed) :]
            for weights in self._weights(image) if is_last else ():
                chosen[weights.tensor] = weights.summed
        return chosen

    def padded(self, orders: dict[g.Node, AxisOrder]) -> dict[g.Node, AxisOrder]:
        """Of a stem, whose copies of a pixel's channels would otherwise be too short."""
        found: dict[g.Node, AxisOrder] = {}
        for image in filter(self._is_worth_a_copy, self.images):
            tensor, unit = image.tensor, _VECTOR_BYTES // image.tensor.dtype.bytes
            count = tensor.shape[image.summed[0]]
            if is_dynamic(count) or not _may_extend(image) or _has_whole_rows(image):
                continue
            zeros = -count % (_SHORTEST_RUN if count <= _SHORTEST_RUN else unit)
            sides = [image, *self._weights(image)]
            if zeros and all(self._may_pad(each.tensor) for each in sides):
                found |= {x.tensor: _order(x.tensor, x.summed)._replace(zeros=zeros) for x in sides}
        return found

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

    def _is_worth_a_copy(self, image: _Access) -> bool:
        assert image.patches is not None
        return bool(image.summed) and is_dense(image.patches) and image.patches.size > self._least

    def _has_vectors(self, image: _Access) -> bool:
        channels = math.prod(image.tensor.shape[place] for place in image.summed)
        return self._may_copy(image.tensor) and channels >= _SHORTEST_RUN

    def _weights(self, image: _Access) -> list[_Access]:
        """Those that arrive at run time, or that a kernel makes."""
        found = (x for x in self._loads(image.reader) if x.total is image.total and not x.is_image)
        return [x for x in found if self._is_free(x.tensor) or self._may_copy(x.tensor)]

    def _votes(self, node: g.Node) -> Counter[Inner]:
        """Each counts as the elements that it would keep in whole vectors."""
        votes, chosen = Counter[Inner](), self._chosen

        def cast(inner: Inner, weight: int) -> None:
            inner = tuple(place for place in inner if likely(node.shape[place]) > 1)
            if likely(math.prod(node.shape[place] for place in inner)) >= _FEW_CHANNELS:
                votes[inner] += likely(weight)

        for access in self._loads(node):
            if access.is_image:
                cast(access.after(access.summed) or _filters(access), 2 * node.size)
            elif access.tensor in chosen and not access.patches:
                cast(access.after(chosen[access.tensor]), min(node.size, access.tensor.size))
        for reader in self._readers[node]:
            for access in (each for each in self._loads(reader) if each.tensor is node):
                if access.total:
                    cast(access.summed, 4 * max(node.size, size_of(access.load.free)))
                elif reader in chosen:
                    cast(access.before(chosen[reader]), node.size)
        return votes

    def _accesses(self, reader: g.Node) -> Iterator[_Access]:
        inliner = self._inliner
        if isinstance(reader, g.Update):
            return
        value = inliner.definition(reader)
        products = [
            node
            for node in e.walk(value, enter=lambda node: not isinstance(node, e.Loop))
            if isinstance(node, e.Fold) and len(_sides(node)) > 1
        ]
        for load in self._stored(value, products):
            tensor = self._nodes[load.tensor]
            yield _Access(reader, tensor, load, _moves(load.offset, tensor))
        for total in products:
            patches = patches_of(inliner.order[total.origin])
            beneath = inliner.cone(patches) if patches else []
            images = {each for part in beneath for each in part.operands}
            for side in (sides := _sides(total)):
                others = frozenset().union(*(each.free for each in sides if each is not side))
                for load in (each for each in self._stored(side) if total.axis in each.free):
                    tensor = self._nodes[load.tensor]
                    # Weights with no axis of their own only mix neighbours, as a resize's do.
                    is_mixed = others <= side.free and not patches
                    product = () if is_mixed else (total, others, patches, tensor in images)
                    yield _Access(reader, tensor, load, _moves(load.offset, tensor), *product)

    def _stored(self, value: e.Expr, outside: Container[e.Expr] = ()) -> Iterator[e.Element]:
        nodes = e.walk(value, enter=lambda node: node not in outside)
        return (n for n in nodes if isinstance(n, e.Element) and n.tensor in self._nodes)


def _sides(total: e.Fold) -> list[e.Expr]:
    """The factors of a sum that vary along it, if no one has all their axes."""
    found = [each for each in factors(total.body) if total.axis in each.free]
    return found if total.op is Op.ADD and len({each.free for each in found}) > 1 else []


def _filters(image: _Access) -> Inner:
    return tuple(place for place, axis in enumerate(image.reader.axes) if axis in image.others)


def _moves(offset: Index, tensor: g.Node) -> tuple[frozenset[Axis], ...]:
    """A term of a row-major offset moves the axes whose strides it spans."""
    shape = [*map(likely, tensor.shape)]
    moves = [frozenset[Axis]() for _ in shape]
    for core, stride in (term for term in terms_of(offset) if term[0].free):
        step = abs(likely(stride.extent))
        reach = step * max(likely(span(core)[1]), 1)
        for place, extent in enumerate(shape):
            own = math.prod(shape[place + 1 :])
            if extent > 1 and step < own * extent and own <= reach:
                moves[place] |= core.free
    return tuple(moves)


def _order(node: g.Node, inner: Inner) -> AxisOrder:
    return AxisOrder((*(place for place in range(node.rank) if place not in inner), *inner))


def _is_plain(node: g.Node, order: AxisOrder) -> bool:
    long = [place for place in order.places if is_dynamic(n := node.shape[place]) or n > 1]
    return not order.zeros and long == sorted(long)


def _has_whole_rows(image: _Access) -> bool:
    """Whether a window's rows are vectors as they lie, like those of a patch embedding."""
    assert image.total is not None
    return has_runs(image.load.offset, image.total.axis, _SHORTEST_RUN)


def _may_extend(image: _Access) -> bool:
    """Whether a sum is a product of loads along all channels, so that more zeros add nothing."""
    assert image.total is not None
    if [image.moves[place] for place in image.summed] != [{image.total.axis}]:
        return False
    nodes = [*e.walk(image.total.body)]
    kinds = {node.op for node in nodes if isinstance(node, e.Apply)}
    numbers = (node.number for node in nodes if isinstance(node, e.Const))
    return kinds <= {Op.MUL, Op.CAST, Op.SELECT} and not any(numbers) and not e.lookups(*nodes)


def _order_taps(inliner: Inliner, image: _Access) -> None:
    """A sum follows its image: where a pixel's channels lie together, it takes them together."""
    assert image.patches is not None and image.total is not None
    axis, order = image.patches.axes[-1], inliner.orders.get(image.tensor)
    taps = taps_of(image.patches)
    loads = (n for n in e.walk(inliner.use(image.patches)) if isinstance(n, e.Element))
    steps = (n.offset.substitute({axis: taps}) - n.offset.substitute({axis: 0}) for n in loads)
    if not is_dynamic(taps, axis.size) and taps > 1 and ONE in steps:
        zeros = order.zeros if order and _may_extend(image) else 0
        inliner.reorder(inliner.order[image.total.origin], TapOrder(taps, zeros))
