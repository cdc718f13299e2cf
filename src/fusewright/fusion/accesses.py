"""How kernels read stored tensors: which of their own axes move which of a tensor's."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from fusewright.core.extents import likely
from fusewright.core.index import Axis, Index, has_runs
from fusewright.core.scalar import Op
from fusewright.core.strides import span, terms_of
from fusewright.fusion import expr as e
from fusewright.fusion.convolutions import patches_of, taps_of
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.orders import Digits
from fusewright.fusion.sums import factors
from fusewright.graph import nodes as g

SHORTEST_RUN = 4  # elements that a thread copies at once

Inner = tuple[int, ...]  # the places of the axes that lie innermost


@dataclass(frozen=True)
class TensorLoad:
    """A kernel's load of a stored tensor."""

    reader: g.Node
    axes: tuple[Axis, ...]  # the reader's digits
    tensor: g.Node
    shape: tuple[int, ...]  # of the tensor's digits
    load: e.Element
    total: e.Fold | None = None  # the product of which it is in a factor
    others: frozenset[Axis] = frozenset()  # the axes of that product's other factors
    patches: g.Read | None = None  # if that is a convolution
    is_image: bool = False  # and not its weights

    @cached_property
    def moves(self) -> tuple[frozenset[Axis], ...]:
        """For each digit of the tensor, the axes that move it."""
        return _moves(self.load.offset, self.shape)

    @cached_property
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
        return tuple(n for n, moves in enumerate(_moves(first, self.shape)) if channel in moves)

    def after(self, inner: Inner) -> Inner:
        """The reader's axes that go with these of the tensor."""
        axes = frozenset().union(*(self.moves[place] for place in inner))
        if self.total and self.total.axis in axes:
            axes = self.others if self.is_image else self.others - self.load.free
        return tuple(place for place, axis in enumerate(self.axes) if axis in axes)

    def before(self, inner: Inner) -> Inner:
        axes = {self.axes[place] for place in inner}
        return self._places(lambda moves: not moves.isdisjoint(axes))

    @property
    def filters(self) -> Inner:
        """The reader's axes that a convolution's weights have."""
        return tuple(place for place, axis in enumerate(self.axes) if axis in self.others)

    @property
    def has_whole_rows(self) -> bool:
        """Whether a window's rows are vectors as they lie, like those of a patch embedding."""
        return self.total is not None and has_runs(self.load.offset, self.total.axis, SHORTEST_RUN)

    @property
    def may_extend(self) -> bool:
        """Whether a sum is a product of loads along all channels, so that zeros add nothing."""
        if not self.total or [self.moves[n] for n in self.summed] != [{self.total.axis}]:
            return False
        nodes = [*e.walk(self.total.body)]
        kinds = {node.op for node in nodes if isinstance(node, e.Apply)}
        numbers = (node.number for node in nodes if isinstance(node, e.Const))
        return kinds <= {Op.MUL, Op.CAST, Op.SELECT} and not any(numbers) and not e.lookups(*nodes)

    def _places(self, test: Callable[[frozenset[Axis]], bool]) -> Inner:
        return tuple(place for place, moves in enumerate(self.moves) if moves and test(moves))


class Accesses:
    """Of the tensors that are stored so far, all of which are still row-major."""

    def __init__(self, inliner: Inliner) -> None:
        self._inliner = inliner
        self._nodes: dict[e.Source, g.Node] = {x: node for node, x in inliner.stored.items()}
        self.by = cache(lambda reader: list(self._accesses(reader)))
        self.digits = cache(self._digits)

    def shape(self, node: g.Node) -> tuple[int, ...]:
        return self.digits(node).shape(node.shape)

    def _digits(self, node: g.Node) -> Digits:
        """Those that the convolutions which make a tensor tell apart."""
        inliner, is_made = self._inliner, isinstance(node, g.Read | g.Map | g.Reduce)
        loops = (
            (n for n in e.walk(inliner.definition(node)) if isinstance(n, e.Loop))
            if is_made
            else ()
        )
        sums = (each for each in loops if patches_of(inliner.order[each.origin]))
        return Digits.of(node.axes, [*e.indices(*sums)])

    def _accesses(self, reader: g.Node) -> Iterator[TensorLoad]:
        inliner = self._inliner
        if isinstance(reader, g.Update):
            return
        axes, value = self.digits(reader).split(reader.axes, inliner.definition(reader))
        products = [
            node
            for node in e.walk(value, enter=lambda node: not isinstance(node, e.Loop))
            if isinstance(node, e.Fold) and len(_sides(node)) > 1
        ]
        for load in self._stored(value, products):
            tensor = self._nodes[load.tensor]
            yield TensorLoad(reader, axes, tensor, self.shape(tensor), load)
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
                    yield TensorLoad(reader, axes, tensor, self.shape(tensor), load, *product)

    def _stored(self, value: e.Expr, outside: Container[e.Expr] = ()) -> Iterator[e.Element]:
        nodes = e.walk(value, enter=lambda node: node not in outside)
        return (n for n in nodes if isinstance(n, e.Element) and n.tensor in self._nodes)


def _sides(total: e.Fold) -> list[e.Expr]:
    """The factors of a sum that vary along it, if no one has all their axes."""
    found = [each for each in factors(total.body) if total.axis in each.free]
    return found if total.op is Op.ADD and len({each.free for each in found}) > 1 else []


def _moves(offset: Index, extents: tuple[int, ...]) -> tuple[frozenset[Axis], ...]:
    """A term of a row-major offset moves the axes whose strides it spans."""
    shape = [*map(likely, extents)]
    moves = [frozenset[Axis]() for _ in shape]
    for core, stride in (term for term in terms_of(offset) if term[0].free):
        step = abs(likely(stride.extent))
        reach = step * max(likely(span(core)[1]), 1)
        for place, extent in enumerate(shape):
            own = math.prod(shape[place + 1 :])
            if extent > 1 and step < own * extent and own <= reach:
                moves[place] |= core.free
    return tuple(moves)
