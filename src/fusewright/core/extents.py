"""Extents that are known only at run time, and what a graph assumes about them.

An `Extent` stands in a shape where an int would. It does arithmetic, but refuses to become a
number, so code that is not ready for it raises `NeedsSizes` and never takes a capacity for a size.
`==` says whether two are equal for all sizes. An ordering that the ranges leave open is answered
for the sizes at hand, and becomes an assumption that later sizes have to meet.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NoReturn, cast

from fusewright.core.index import (
    Atom,
    Axis,
    Division,
    Index,
    Size,
    Substitution,
    Symbolic,
)
from fusewright.errors import FusewrightError

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "*": operator.mul,
    "//": lambda a, b: a // max(b, 1),
    "min": min,
}


class NeedsSizes(FusewrightError):
    """The graph can be built only if these dimensions are fixed."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)
        super().__init__(f"the sizes of {', '.join(sorted(self.names))} must be known")


@dataclass(frozen=True, eq=False)
class Combined(Atom):
    """A product, a minimum, or a quotient by something positive, of two indices."""

    operation: str
    left: Index
    right: Index

    @cached_property
    def bounds(self) -> tuple[int, int]:
        combine = _OPERATIONS[self.operation]
        corners = [combine(a, b) for a in self.left.bounds for b in self.right.bounds]
        return min(corners), max(corners)

    @property
    def free(self) -> frozenset[Axis]:
        return self.left.free | self.right.free

    def substituted(self, substitution: Substitution) -> Index:
        return Combined(self.operation, *map(substitution.index, (self.left, self.right))).index

    def __str__(self) -> str:
        return f"(({self.left}) {self.operation} ({self.right}))"


def dimensions_in(index: Index) -> set[str]:
    found = set()
    for atom in index.atoms():
        if isinstance(atom, Size):
            found.add(atom.name)
        elif isinstance(atom, Combined):
            found |= dimensions_in(atom.left) | dimensions_in(atom.right)
    return found


def measure(index: Index, sizes: Mapping[str, int]) -> int:
    """The value of an index that has no axes."""
    total = index.constant
    for atom, factor in index.terms:
        if isinstance(atom, Size):
            value = sizes[atom.name]
        elif isinstance(atom, Division):
            value = atom.applied(measure(atom.dividend, sizes))
        else:
            assert isinstance(atom, Combined), atom
            combine = _OPERATIONS[atom.operation]
            value = combine(measure(atom.left, sizes), measure(atom.right, sizes))
        total += factor * value
    return total


@dataclass
class Assumptions:
    """The sizes that a graph is being built for, and what others must have in common with them."""

    sizes: Mapping[str, int]
    negative: set[Index] = field(default_factory=set)

    def hold_for(self, sizes: Mapping[str, int]) -> bool:
        return all(measure(index, sizes) < 0 for index in self.negative)

    def is_negative(self, index: Index) -> bool:
        outcome = measure(index, self.sizes) < 0
        assumed = index if outcome else -index - 1
        if assumed.bounds[1] >= 0:
            self.negative.add(assumed)
        return outcome


_ASSUMPTIONS: ContextVar[Assumptions] = ContextVar("assumptions")


@contextmanager
def assuming(assumptions: Assumptions) -> Iterator[None]:
    token = _ASSUMPTIONS.set(assumptions)
    try:
        yield
    finally:
        _ASSUMPTIONS.reset(token)


@contextmanager
def tentatively() -> Iterator[Assumptions]:
    """Collects assumptions apart, without making them."""
    with assuming(apart := Assumptions(_ASSUMPTIONS.get().sizes)):
        yield apart


def extent_of(index: Index) -> int:
    """An index without axes, as it stands in a shape."""
    return cast(int, Extent(index)) if index.terms else index.constant


def is_dynamic(*extents: object) -> bool:
    return any(isinstance(extent, Extent) for extent in extents)


def same(a: int, b: int) -> bool:
    """Whether two extents are equal now. If they are, they are assumed always to be."""
    if not is_dynamic(a, b):
        return a == b
    return not measure(Index.of(a - b), _ASSUMPTIONS.get().sizes) and a <= b <= a


def smaller(a: int, b: int) -> int:
    """`min`, which assumes nothing."""
    low, high = Index.of(a - b).bounds
    if high <= 0 or low >= 0:
        return a if high <= 0 else b
    return extent_of(Combined("min", *sorted(map(Index.of, (a, b)), key=str)).index)


def _monomials(index: Index) -> list[tuple[list[Atom], int]]:
    def factors(atom: Atom) -> list[Atom]:
        if isinstance(atom, Combined) and atom.operation == "*":
            return [f for side in (atom.left, atom.right) for f in factors(side.terms[0][0])]
        return [atom]

    return [*((factors(atom), factor) for atom, factor in index.terms), ([], index.constant)]


def _monomial(atoms: list[Atom]) -> Index:
    ordered = [atom.index for atom in sorted(atoms, key=lambda atom: atom.digest)]
    return reduce(lambda a, b: Combined("*", a, b).index, ordered) if atoms else Index.of(1)


def _product(a: Index, b: Index) -> Index:
    """Multiplied out and sorted, so that equal products are the same index."""
    terms = (_monomial(x + y) * (m * n) for x, m in _monomials(a) for y, n in _monomials(b))
    return sum(terms, Index.of(0))


def _quotient(a: Index, b: Index) -> Index:
    if not b.terms:
        return a // b.constant if b.constant > 0 else -a // -b.constant
    if not extent_of(b) > 0:
        raise NeedsSizes(dimensions_in(b))
    # Where the division is exact, the terms that hold b's longest term give the quotient.
    atoms, scale = max(_monomials(b), key=lambda term: len(term[0]))
    guess = Index.of(0)
    for held, factor in _monomials(a):
        if all(held.count(atom) >= atoms.count(atom) for atom in atoms):
            for atom in atoms:
                held.remove(atom)
            guess += _monomial(held) * (factor // scale)
    return guess if _product(guess, b) is a else Combined("//", a, b).index


def _remainder(a: Index, b: Index) -> Index:
    return a % b.constant if b.constant > 0 and not b.terms else a - _product(_quotient(a, b), b)


def _arithmetic(combine: Callable[[Index, Index], Index], reflected: bool = False) -> Any:
    def method(self: Extent, other: Any) -> Any:
        if isinstance(other, float):
            self.refuse()
        if not (isinstance(other, Index) or hasattr(type(other), "__index__")):
            return NotImplemented
        operands = self.index, Index.of(other)
        result = combine(*(operands[::-1] if reflected else operands))
        return result if isinstance(other, Index) else extent_of(result)

    return method


def _ordering(difference: Callable[[Index, Index], Index]) -> Any:
    def method(self: Extent, other: Any) -> Any:
        if isinstance(other, float):
            if not (math.isfinite(other) and other.is_integer()):
                self.refuse()
        elif not hasattr(type(other), "__index__"):
            return NotImplemented
        return _ASSUMPTIONS.get().is_negative(difference(self.index, Index.of(other)))

    return method


@dataclass(frozen=True)
class Extent(Symbolic):
    index: Index

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise NeedsSizes(dimensions_in(self.index))

    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = __pow__ = __rpow__ = refuse
    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(_product)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __floordiv__, __rfloordiv__ = _arithmetic(_quotient), _arithmetic(_quotient, True)
    __mod__, __rmod__ = _arithmetic(_remainder), _arithmetic(_remainder, True)
    __lt__, __le__ = _ordering(lambda a, b: a - b), _ordering(lambda a, b: a - b - 1)
    __gt__, __ge__ = _ordering(lambda a, b: b - a), _ordering(lambda a, b: b - a - 1)

    def __neg__(self) -> Extent:
        return Extent(-self.index)

    def __abs__(self) -> Extent:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self > 0 or self < 0)

    def __repr__(self) -> str:
        return str(self.index)
