"""A loop nest: all that one kernel computes, apart from the buffers that it is given."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, likely
from fusewright.core.index import Atom, Axis, Index, Quotient, Remainder
from fusewright.core.interning import Interned
from fusewright.core.strides import terms_of
from fusewright.fusion.expr import (
    Element,
    Expr,
    Lookup,
    Loop,
    Pick,
    Source,
    apart,
    as_index,
    index_value,
    indices,
    tensors,
    walk,
)
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import size_of, split


@dataclass(frozen=True, eq=False, repr=False)
class Slot(Interned):
    """Stands for a nest's nth operand, so that repeated layers are the same nest."""

    number: int
    dtype: DType
    size: int
    is_constant: bool

    def __repr__(self) -> str:
        return f"{'const' if self.is_constant else 'in'}{self.number}"


@dataclass(frozen=True, eq=False, repr=False)
class Destination(Interned):
    """Where a nest's values go in a buffer of `room` elements. Indices are over the nest's `flat`.

    A value that several points share, such as a row's scale, is stored where `skip` is zero.
    """

    place: Expr  # an index, held as a value so that rewrites reach its lookups
    room: int
    skip: Index

    @staticmethod
    def at(place: Index, room: int, skip: Index | int = 0) -> Destination:
        return Destination(index_value(place), room, Index.of(skip))


@dataclass(frozen=True, eq=False, repr=False)
class Nest(Interned):
    """At every point of `axes`, a value for each of `stores`."""

    axes: tuple[Axis, ...]
    value: Expr  # all of them, `together`
    stores: tuple[Destination, ...]

    @staticmethod
    def dense(axes: Sequence[Axis], value: Expr) -> Nest:
        """One value, stored in row-major order."""
        size = size_of(axes)
        return Nest(tuple(axes), value, (Destination.at(Axis.of("flat", size).index, size),))

    @staticmethod
    def over(axes: Sequence[Axis], value: Expr, stores: Sequence[Destination] = ()) -> Nest:
        """In the normal form, whose axes are the digits that its indices tell apart."""
        value, digits = split(value, axes)
        return Nest(digits, value, tuple(stores)) if stores else Nest.dense(digits, value)

    @staticmethod
    def outline(axes: Sequence[Axis], value: Expr) -> Nest:
        """Quicker than `over`, and as good for asking about loops, but in no normal form."""
        inside = indices(*(node for node in walk(value) if isinstance(node, Loop)))
        divisions = (
            a for index in inside for a in index.atoms() if isinstance(a, Quotient | Remainder)
        )
        own = {axis.index for axis in axes}
        if any(core in own for each in divisions for core, _ in terms_of(each.dividend)):
            return Nest.over(axes, value)
        return Nest.dense([axis for axis in axes if greatest(axis.size) > 1], value)

    @property
    def size(self) -> int:
        return size_of(self.axes)

    @property
    def flat(self) -> Axis:
        """The position of a point among all."""
        return Axis.of("flat", self.size)

    @property
    def roots(self) -> tuple[Expr, ...]:
        return self.value, *(store.place for store in self.stores)

    def rewritten(self, rule: Callable[[Expr], Expr]) -> Nest:
        stores = (
            Destination(rewrite(each.place, rule), each.room, each.skip) for each in self.stores
        )
        return Nest(self.axes, rewrite(self.value, rule), tuple(stores))

    def holding(self, value: Expr) -> Nest:
        return Nest(self.axes, value, self.stores)

    @cached_property
    def loops(self) -> tuple[Loop, ...]:
        """The loops that need no other loop's axis, inner ones first."""
        axes = frozenset(self.axes)
        return tuple(n for n in walk(self.value) if isinstance(n, Loop) and n.free <= axes)

    @cached_property
    def rows(self) -> tuple[Axis, ...]:
        """The axes that some loop uses. Each loop has one result for each row."""
        return tuple(axis for axis in self.axes if any(axis in loop.free for loop in self.loops))

    @property
    def columns(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis not in self.rows)

    def abstracted(self) -> Nest:
        """This nest over slots, which are numbered as `tensors` finds their operands."""
        operands = tensors(*self.roots)
        slots = {t: Slot(n, t.dtype, t.size, t.is_constant) for n, t in enumerate(operands)}

        def anonymous(node: Expr) -> Expr:
            if isinstance(node, Element):
                return Element(node.dtype, slots[node.tensor], node.offset)
            return node.over(node.axis, node.body, 0) if isinstance(node, Loop) else node

        return self.rewritten(anonymous)

    @cached_property
    def reads(self) -> dict[Source, int]:
        """An estimate of the bytes read of each tensor at the likely sizes, each counted once."""
        touched: Counter[Source] = Counter()
        known: dict[Index, int] = {}
        for node in walk(self.value):
            if isinstance(node, Element):
                touched[node.tensor] += _distinct(node.offset, known)
        return {t: min(count, likely(t.size)) * t.dtype.bytes for t, count in touched.items()}

    @cached_property
    def traffic(self) -> int:
        """The bytes read and written."""
        read = sum(self.reads.values())
        written = zip(self.stores, apart(self.value), strict=True)
        return read + sum(
            min(likely(self.size), likely(at.room)) * value.dtype.bytes for at, value in written
        )

    def __repr__(self) -> str:
        domain = ", ".join(f"{axis} < {axis.extent}" for axis in self.axes)
        places = ", ".join(str(as_index(store.place)) for store in self.stores)
        is_dense = self is Nest.dense(self.axes, self.value)
        return f"out[{domain}] = {self.value}" + ("" if is_dense else f" at {places}")


def _distinct(index: Index, known: dict[Index, int]) -> int:
    """At most how many values an index takes."""
    if index not in known:
        counts = (_distinct_atom(atom, known) for atom, _ in index.terms)
        known[index] = min(likely(size_of(index.free)), math.prod(counts))
    return known[index]


def _distinct_atom(atom: Atom, known: dict[Index, int]) -> int:
    low, high = (0, 0) if atom.is_extent else atom.bounds
    count = high - low + 1 if atom.limit is None else likely(atom.limit)
    if not isinstance(atom, Lookup):
        return count
    if isinstance(atom.value, Pick):
        return min(
            count, likely(size_of(atom.value.ranking.free)) * _distinct(atom.value.place, known)
        )
    return min(count, math.prod(_distinct(index, known) for index in indices(atom.value)))
