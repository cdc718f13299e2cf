"""What of a call decides its plan, and the same with dimensions in place of sizes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import Dimension, dimensions_in, measure, smaller
from fusewright.core.index import Index
from fusewright.core.strides import Least
from fusewright.frontend.steps import Term, Terms
from fusewright.graph.nodes import Shape

Sizes = dict[str, int]
Range = tuple[int, int]  # the least and the most

MOST_NUMBERS = 32  # elements of an input that can each be a dimension


@dataclass(frozen=True, eq=False)
class Request:
    shapes: Mapping[str, Shape]
    values: Mapping[str, Array] = field(default_factory=dict)  # of the inputs used as shapes
    types: Mapping[str, DType] = field(default_factory=dict)  # of a stage's inputs
    inherited: Mapping[str, int] = field(default_factory=dict)  # the sizes of the stage before

    @cached_property
    def numbers(self) -> dict[str, Shape]:
        """The elements of those values that are a few whole numbers."""
        whole = {name: value for name, value in self.values.items() if _is_whole(value)}
        return {name: tuple(map(int, value.flat)) for name, value in whole.items()}


def _is_whole(value: Array) -> bool:
    if value.size > MOST_NUMBERS or not DType.of(value.dtype).is_float:
        return value.size <= MOST_NUMBERS
    numbers = [*map(float, value.flat)]
    return all(x.is_integer() and (x or math.copysign(1, x) > 0) for x in numbers)


def axis_name(name: str, axis: int) -> str:
    return f"{name}.shape[{axis}]"


def element_name(name: str, place: int) -> str:
    return f"{name}[{place}]"


def size_of(term: Term, sizes: Mapping[str, Any]) -> Any:
    """Sizes may be arrays."""
    if isinstance(term, Index):
        return measure(term, sizes)
    return sizes[term] if isinstance(term, str) else term


def names_in(terms: Sequence[Term]) -> list[str]:
    found = ([t] if isinstance(t, str) else sorted(dimensions_in(Index.of(t))) for t in terms)
    return list(dict.fromkeys(name for names in found for name in names))


@dataclass(frozen=True, eq=False)
class Pattern:
    """An input that is used as a shape is in `numbers`, by its elements, or else in `literals`."""

    shapes: Mapping[str, Terms]
    numbers: Mapping[str, Terms] = field(default_factory=dict)
    literals: Mapping[str, Array] = field(default_factory=dict)
    types: Mapping[str, DType] = field(default_factory=dict)

    @cached_property
    def dimensions(self) -> list[str]:
        return names_in([*self.axes, *(term for each in self.numbers.values() for term in each)])

    @cached_property
    def axes(self) -> list[str]:
        """The dimensions that are in shapes."""
        return names_in([term for each in self.shapes.values() for term in each])

    def sizes(self, call: Request) -> Sizes | None:
        """Those with which it gives this call, if there are any."""
        if self.difference(call):
            return None
        sizes = {name: call.inherited[name] for name in self.dimensions if name in call.inherited}
        pairs = [(term, size) for _, term, size in self.pairs(call)]
        for term, size in pairs:
            if isinstance(term, str):
                sizes.setdefault(term, size)
        is_bound = len(sizes) == len(self.dimensions)
        return sizes if is_bound and all(size_of(t, sizes) == size for t, size in pairs) else None

    def difference(self, call: Request) -> str | None:
        """An input that is not of the kind that it describes, whatever the sizes."""
        if odd := self.shapes.keys() ^ call.shapes.keys():
            return min(odd)
        for name, terms in self.shapes.items():
            if len(terms) != len(call.shapes[name]) or self.types.get(name) != call.types.get(name):
                return name
        for name, terms in self.numbers.items():
            if name not in call.numbers or len(call.numbers[name]) != len(terms):
                return name
        for name, value in self.literals.items():
            if name not in call.values or call.values[name].tobytes() != value.tobytes():
                return name
        return None

    def pairs(self, call: Request) -> Iterator[tuple[str, Term, int]]:
        """Each axis and element of a call of its kind: its own name, its term and its size."""
        for name, terms in self.shapes.items():
            for axis, pair in enumerate(zip(terms, call.shapes[name], strict=True)):
                yield axis_name(name, axis), *pair
        for name, terms in self.numbers.items():
            for place, pair in enumerate(zip(terms, call.numbers[name], strict=True)):
                yield element_name(name, place), *pair

    def stated(self, extents: Mapping[str, int]) -> tuple[dict[str, Shape], dict[str, Array]]:
        """The shapes and the values that a front end takes, given each dimension's extent."""

        def shape(terms: Terms) -> Shape:
            return tuple(_restated(term, extents) for term in terms)

        shapes, values = {n: shape(terms) for n, terms in self.shapes.items()}, {**self.literals}
        for name, terms in self.numbers.items():
            values[name] = np.fromiter(shape(terms), object, len(terms)).reshape(shapes[name])
        return shapes, values

    def work(self, sizes: Mapping[str, Any], weighed: Collection[str]) -> Any:
        """The greatest product of the `weighed` dimensions of one input. Sizes may be arrays."""
        groups = {(name,) for name in weighed} | {*self._groups}
        products = (math.prod(abs(sizes[n]) * 1.0 for n in g if n in weighed) for g in groups)
        return reduce(np.maximum, products, 1.0)

    @cached_property
    def _groups(self) -> list[tuple[str, ...]]:
        return [*{tuple(names_in(terms)) for terms in self.shapes.values()}]


def _restated(term: Term, extents: Mapping[str, int]) -> int:
    if not isinstance(term, Index):
        return extents[term] if isinstance(term, str) else term
    total = term.constant
    for atom, factor in term.terms:
        if isinstance(atom, Dimension):
            value = extents[atom.name]
        else:
            combine = smaller if isinstance(atom, Least) else atom.applied
            value = combine(*(_restated(part, extents) for part in atom.parts))
        total = total + factor * value
    return total
