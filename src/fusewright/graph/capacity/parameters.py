"""The input that holds the live extents, and indices as tensors that are computed from it."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.core.dtypes import DType
from fusewright.core.extents import Combined, NeedsSizes, dimensions_in
from fusewright.core.index import Atom, Axis, Division, Index, Quotient
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.builder.functions import clip, modulo
from fusewright.graph.builder.tensor import indices_of, positions
from fusewright.graph.nodes import LIVE_EXTENTS, LIVE_SLOTS, Node, Shape


def capacity_of(node: Node) -> Shape:
    return tuple(extent.bounds[1] for extent in node.extents)


class Parameters:
    """The host works out whatever has no axes, and puts it in a slot."""

    def __init__(self) -> None:
        self.input = b.placeholder(LIVE_EXTENTS, DType.I32, [LIVE_SLOTS])
        self.slots: dict[Index, int] = {}

    def slot(self, index: Index) -> int:
        if self.slots.setdefault(index, len(self.slots)) >= LIVE_SLOTS or index.bounds[1] >= 2**31:
            raise NeedsSizes(dimensions_in(index))
        return self.slots[index]

    def load(self, index: Index) -> Proxy:
        """A scalar that is never negative."""
        raw = b.read(self.input, (), [Index.of(self.slot(index))])
        return b.position(raw, index.bounds[1] + 1)

    def alive(self, node: Node, axis: int) -> Proxy:
        return positions(capacity_of(node), axis) < self.load(node.extents[axis])

    def value(self, index: Index, node: Node) -> Proxy:
        """An index over a node's axes, as int64."""
        shape = capacity_of(node)
        static = [term for term in index.terms if not dimensions_in(term[0].index)]
        total = b.iota(shape, Index(tuple(static), index.constant).substitute(_axes(node)))
        for atom, factor in index.terms:
            if (atom, factor) not in static:
                total += self._atom(atom, node) * factor
        return total

    def coordinate(self, index: Index, node: Node, capacity: int) -> Index | Proxy:
        """The index, which dead elements too must keep below `capacity`."""
        if not dimensions_in(index):
            index = index.substitute(_axes(node))
            return index if 0 <= index.bounds[0] <= index.bounds[1] < capacity else index % capacity
        value, (low, high) = self.value(index, node), index.bounds
        if low >= 0 and high < capacity:
            return value
        if any(isinstance(atom, Combined) and atom.free for atom in index.atoms()):
            return clip(value, 0, capacity - 1)
        return _divided(value, low, capacity)[1]  # unlike a clip, this is still an index

    def _atom(self, atom: Atom, node: Node) -> Proxy:
        if not atom.free:
            least = atom.bounds[0]
            return self.load(atom.index - least) + least
        if isinstance(atom, Division):
            dividend = self.value(atom.dividend, node)
            quotient, remainder = _divided(dividend, atom.dividend.bounds[0], atom.divisor)
            return quotient if isinstance(atom, Quotient) else remainder
        assert isinstance(atom, Combined) and atom.operation != "min", atom
        reach = max(map(abs, (*atom.bounds, *atom.left.bounds, *atom.right.bounds)))
        dtype = DType.I32 if reach < 2**30 else DType.I64  # narrow division is much quicker
        left, right = (self.value(side, node).cast(dtype) for side in (atom.left, atom.right))
        if atom.operation == "*":
            return (left * right).cast(DType.I64)
        if atom.left.bounds[0] < 0:
            left -= modulo(left, right)
        return (left / right).cast(DType.I64)


def _axes(node: Node) -> Mapping[Axis, Index]:
    return dict(zip(node.axes, indices_of(capacity_of(node)), strict=True))


def _divided(value: Proxy, least: int, divisor: int) -> tuple[Proxy, Proxy]:
    """The quotient, rounded down, and the remainder."""
    lift = max(-(least // divisor), 0)
    lifted = value + lift * divisor
    return lifted / divisor - lift, b.apply(Op.REM, lifted, divisor)
