"""Index algebra: integer expressions in a normal form, with known range and alignment.

An index is a constant plus a sum of multiples of atoms. An atom is an axis, a quotient or a
remainder, or an integer loaded from a tensor (which fusion defines). Division rounds down.

A stride, a divisor or an axis's size may be `Symbolic`. It then brings its own arithmetic, from
`core.strides`, and nothing here compares it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar, cast

from fusewright.core.interning import Interned

_Result = TypeVar("_Result")
_REMEMBERED = 1 << 12  # results of each operation


class Atom(Interned):
    """A term that addition and scaling cannot look into."""

    is_strided = False  # it multiplies or divides by a run-time extent

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        raise NotImplementedError

    @property
    def free(self) -> frozenset[Axis]:
        raise NotImplementedError

    @property
    def depth(self) -> int:
        """How deeply other atoms are nested in this one."""
        return 0

    @property
    def parts(self) -> tuple[Index, ...]:
        """The indices that it is computed from."""
        return ()

    @property
    def is_extent(self) -> bool:
        """Whether the host can work it out from a run's sizes."""
        return bool(self.parts) and all(part.is_extent for part in self.parts)

    @property
    def is_plain(self) -> bool:
        """Whether it holds no tensor, and arithmetic on it assumes nothing about a run's sizes."""
        return False

    @property
    def limit(self) -> Index | None:
        """An extent that it stays below, if it is never negative."""
        return None

    def applied(self, *parts: Any) -> Any:
        """The same operation on integers or arrays."""
        raise NotImplementedError

    def over(self, *parts: Index) -> Index:
        """The same operation on other indices."""
        return cast(Index, self.applied(*parts))

    def substituted(self, substitution: Substitution) -> Index:
        return self.over(*map(substitution.index, self.parts))

    @property
    def index(self) -> Index:
        return _plain_index(self) if self.is_plain else _index(self)


@dataclass(frozen=True, eq=False)
class Axis(Atom):
    """A variable that runs from zero up to its extent."""

    name: str
    extent: Index

    @staticmethod
    def of(name: str, extent: Index | int) -> Axis:
        return Axis(name, Index.of(extent))

    @property
    def size(self) -> int:
        """The extent, as it stands in a shape."""
        return self.extent.number

    @property
    def limit(self) -> Index:
        return self.extent

    @property
    def is_plain(self) -> bool:
        return self.extent.is_plain

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return 0, max(self.extent.bounds[1] - 1, 0)

    @property
    def free(self) -> frozenset[Axis]:
        return frozenset((self,))

    def substituted(self, substitution: Substitution) -> Index:
        return substitution.mapping[self]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Size(Atom):
    """A number that is not known at compile time, and that no axis moves."""

    name: str
    least: int
    most: int

    @property
    def bounds(self) -> tuple[int, int]:
        return self.least, self.most

    @property
    def is_plain(self) -> bool:
        return True

    @property
    def free(self) -> frozenset[Axis]:
        return frozenset()

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Division(Atom):
    dividend: Index
    divisor: int

    @property
    def free(self) -> frozenset[Axis]:
        return self.dividend.free

    @property
    def depth(self) -> int:
        return 1 + self.dividend.depth

    @property
    def parts(self) -> tuple[Index, ...]:
        return (self.dividend,)

    @property
    def is_plain(self) -> bool:
        return not self.is_strided and self.dividend.is_plain

    def applied(self, *parts: Any) -> Any:
        return parts[0] // self.divisor if isinstance(self, Quotient) else parts[0] % self.divisor


@dataclass(frozen=True, eq=False)
class Quotient(Division):
    @cached_property
    def bounds(self) -> tuple[int, int]:
        low, high = self.dividend.bounds
        return low // self.divisor, high // self.divisor

    def __str__(self) -> str:
        return f"({_operand(self.dividend)} // {self.divisor})"


@dataclass(frozen=True, eq=False)
class Remainder(Division):
    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.divisor - 1

    def __str__(self) -> str:
        return f"({_operand(self.dividend)} % {self.divisor})"


class Symbolic:
    """An extent that stands where an int would. It does its own arithmetic with indices."""

    index: Index
    kind: ClassVar[Any]  # its one subclass, without which no index has a run-time extent

    def __init_subclass__(cls) -> None:
        Symbolic.kind = cls


Terms = dict[Atom, int]


@dataclass(frozen=True, eq=False)
class Index(Interned):
    """Build one with `Index.of`, `Atom.index` and arithmetic, which keep the normal form."""

    terms: tuple[tuple[Atom, int], ...]
    constant: int
    is_plain = True  # as all its atoms are

    def __post_init__(self) -> None:
        for atom, _ in self.terms:
            if not atom.is_plain:
                object.__setattr__(self, "is_plain", False)

    @staticmethod
    def of(value: Index | int) -> Index:
        if isinstance(value, Index):
            return value
        return value.index if isinstance(value, Symbolic) else _number(int(value))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = self.constant
        for atom, factor in self.terms:
            least, most = atom.bounds
            low += factor * (least if factor > 0 else most)
            high += factor * (most if factor > 0 else least)
        return low, high

    @cached_property
    def free(self) -> frozenset[Axis]:
        return frozenset().union(*(atom.free for atom, _ in self.terms))

    @cached_property
    def depth(self) -> int:
        return max((atom.depth for atom, _ in self.terms), default=0)

    @cached_property
    def is_extent(self) -> bool:
        return all(atom.is_extent for atom, _ in self.terms)

    @cached_property
    def number(self) -> int:
        """An index without axes, as it stands in a shape."""
        return cast(int, Symbolic.kind(self)) if self.terms else self.constant

    @cached_property
    def divisions(self) -> int:
        """How many it has when it is written out, which each reshape can multiply."""
        return sum(
            isinstance(atom, Division) + atom.parts[0].divisions
            for atom, _ in self.terms
            if atom.parts and not atom.is_extent
        )

    @property
    def alignment(self) -> int:
        """A number that divides every value, and 0 if the only value is 0."""
        return math.gcd(self.constant, *(factor for _, factor in self.terms))

    def atoms(self) -> Iterator[Atom]:
        """Every atom, those inside others too, outermost first."""
        for atom, _ in self.terms:
            yield atom
            for part in atom.parts:
                yield from part.atoms()

    def separate(self, axis: Axis) -> tuple[Index, Index]:
        """The part that is free of an axis, and the terms that use it."""
        rest = {atom: factor for atom, factor in self.terms if axis not in atom.free}
        using = {atom: factor for atom, factor in self.terms if axis in atom.free}
        return _sum(rest, self.constant), _sum(using, 0)

    def substitute(self, mapping: Mapping[Axis, Index | int]) -> Index:
        return Substitution(mapping).index(self)

    def evaluate(self, values: Mapping[Atom, Any]) -> Any:
        """The value, given integers or integer arrays for the atoms that have no parts."""
        total = self.constant
        for atom, factor in self.terms:
            if parts := atom.parts:
                value = atom.applied(*[part.evaluate(values) for part in parts])
            else:
                value = values[atom]
            total = total + factor * value
        return total

    def __int__(self) -> int:
        if self.terms:
            raise TypeError(f"{self} is not known at compile time")
        return self.constant

    def __add__(self, other: Index | int) -> Index:
        if type(other) is int or not isinstance(other, (Index, Symbolic)):
            return _shifted(self, int(other)) if other else self
        return weighted_sum(((self, 1), (Index.of(other), 1)))

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        if isinstance(factor, Symbolic):
            return NotImplemented
        return self if factor == 1 else _scaled(self, int(factor))

    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: int) -> Index:
        if isinstance(divisor, Symbolic):
            return NotImplemented
        return _floor_quotient(self, int(divisor))

    def __mod__(self, divisor: int) -> Index:
        if isinstance(divisor, Symbolic):
            return NotImplemented
        return _floor_remainder(self, int(divisor))

    def __str__(self) -> str:
        terms = sorted(self.terms, key=lambda term: -abs(term[1]))
        parts = [str(atom) if factor == 1 else f"{factor}*{atom}" for atom, factor in terms]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")

    __repr__ = __str__


def _remembered(operation: Callable[[Index, int], _Result]) -> Callable[[Index, int], _Result]:
    """Tracing a tile works out the same few indices for element after element."""
    remembered = functools.lru_cache(_REMEMBERED)(operation)

    @functools.wraps(remembered, ["cache_clear"], [])
    def either(index: Index, number: int) -> _Result:
        return (remembered if index.is_plain else operation)(index, number)

    return either


@functools.lru_cache(_REMEMBERED)
def _number(value: int) -> Index:
    return Index((), value)


def _index(atom: Atom) -> Index:
    low, high = atom.bounds
    return _number(low) if low == high else Index(((atom, 1),), 0)


_plain_index = functools.lru_cache(_REMEMBERED)(_index)


@_remembered
def _shifted(index: Index, number: int) -> Index:
    return Index(index.terms, index.constant + number)


@_remembered
def _scaled(index: Index, factor: int) -> Index:
    terms = tuple([(atom, old * factor) for atom, old in index.terms]) if factor else ()
    return Index(terms, index.constant * factor)


@_remembered
def _floor_quotient(index: Index, divisor: int) -> Index:
    whole, rest = _take_multiples(index, divisor)
    return whole + _quotient(rest, divisor)


@_remembered
def _floor_remainder(index: Index, divisor: int) -> Index:
    return _remainder(_take_multiples(index, divisor)[1], divisor)


ZERO, ONE = Index.of(0), Index.of(1)


class Substitution:
    """Replaces axes, all at once, and visits each node once."""

    def __init__(self, mapping: Mapping[Axis, Index | int]) -> None:
        self.mapping = {axis: Index.of(value) for axis, value in mapping.items()}
        self.axes = frozenset(mapping)
        self.done: dict[Any, Any] = {}
        self._family: dict[frozenset[tuple[Axis, Index]], Substitution] = {}

    def nested(self, mapping: Mapping[Axis, Index]) -> Substitution:
        """A substitution for use within this one. Equal ones share what they have done."""
        key = frozenset(mapping.items())
        if key not in self._family:
            self._family[key] = Substitution(mapping)
            self._family[key]._family = self._family
        return self._family[key]

    def index(self, index: Index) -> Index:
        if self.axes.isdisjoint(index.free):
            return index
        result: Index | None = self.done.get(index)
        if result is None:
            parts = [
                (atom.index if self.axes.isdisjoint(atom.free) else atom.substituted(self), factor)
                for atom, factor in index.terms
            ]
            result = self.done[index] = weighted_sum(parts) + index.constant
        return result


def weighted_sum(parts: Sequence[tuple[Index, int]]) -> Index:
    for index, weight in parts:
        if not index.is_plain or type(weight) is not int:
            return _weighted_sum(parts)
    return _plain_sum(tuple(parts))


def _weighted_sum(parts: Sequence[tuple[Index, int]]) -> Index:
    terms: Terms = {}
    constant = 0
    for index, weight in parts:
        constant += index.constant * weight
        for atom, factor in index.terms:
            terms[atom] = terms.get(atom, 0) + factor * weight
    total = _join_digits(_sum(terms, constant))
    return Symbolic.kind.joined(total) if any(atom.is_strided for atom in terms) else total


_plain_sum = functools.lru_cache(_REMEMBERED)(_weighted_sum)


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major position of a coordinate."""
    strides = [math.prod(shape[place + 1 :]) for place in range(len(shape))]
    pairs = list(zip(coordinates, strides, strict=True))
    if any(isinstance(stride, Symbolic) for stride in strides):
        pairs = [(coordinate * stride, 1) for coordinate, stride in pairs]
    return weighted_sum(pairs)


def unflatten(position: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The coordinate at a row-major position. Only in a constant shape does that wrap around."""
    if any(Index.of(extent) is ZERO for extent in shape):
        return tuple(Index.of(0) for _ in shape)
    is_symbolic = any(isinstance(extent, Symbolic) for extent in shape)
    digits = [position // math.prod(shape[place + 1 :]) for place in range(len(shape))]
    return tuple(
        digit if not place and is_symbolic else digit % extent
        for place, (digit, extent) in enumerate(zip(digits, shape, strict=True))
    )


def in_runs(axis: Axis, length: int) -> tuple[dict[Axis, Index], Axis]:
    """The substitution that cuts an axis into runs, and the axis within one."""
    run, within = Axis.of("run", -(-axis.size // length)), Axis.of("within", length)
    return {axis: run.index * length + within.index}, within


def has_runs(offset: Index, axis: Axis, width: int, sharing: int = 1) -> bool:
    """Whether an axis steps through aligned runs of `width` offsets, each taken so many times."""
    point, within = in_runs(axis, width * sharing)
    start = offset.substitute(point) - within.index // sharing
    is_ragged = axis.extent.alignment % within.size
    return not (is_ragged or within in start.free or start.alignment % width)


def coarsen(index: Index, divisor: int = 0) -> tuple[Index, int] | None:
    """Finds `index == step * coarse + fine`, with `0 <= fine < step` and `step > 1`.

    The step is the largest that divides `divisor`. Returns `(coarse, step)`.
    """
    return _coarsened(index, divisor)


@_remembered
def _coarsened(index: Index, divisor: int) -> tuple[Index, int] | None:
    steps, step = [], divisor
    for factor in sorted((abs(factor) for _, factor in index.terms), reverse=True):
        step = math.gcd(step, factor)
        steps.append(step)
    singles = (math.gcd(divisor, factor) for _, factor in index.terms)
    for step in sorted({*steps, *singles} - {1}, reverse=True):
        whole, rest = _take_multiples(index, step)
        low, high = rest.bounds
        if low // step == high // step:
            return whole + low // step, step
    return None


def _is_multiple(number: int, divisor: int) -> bool:
    return not (number.index.alignment if isinstance(number, Symbolic) else number) % divisor


def _operand(index: Index) -> str:
    simple = not index.constant and [factor for _, factor in index.terms] == [1]
    return str(index) if simple else f"({index})"


def _sum(terms: Terms, constant: int) -> Index:
    kept = sorted((term for term in terms.items() if term[1]), key=lambda term: term[0].digest)
    return Index(tuple(kept), constant)


def _take_multiples(index: Index, divisor: int) -> tuple[Index, Index]:
    """`whole` and `rest` such that `index == divisor * whole + rest`."""
    if divisor <= 0:
        raise ValueError(f"an index is divided by positive constants, not by {divisor}")
    whole = tuple((atom, factor // divisor) for atom, factor in index.terms if not factor % divisor)
    rest = tuple((atom, factor) for atom, factor in index.terms if factor % divisor)
    return Index(whole, index.constant // divisor), Index(rest, index.constant % divisor)


def _quotient(index: Index, divisor: int) -> Index:
    low, high = index.bounds
    if low // divisor == high // divisor:
        return Index.of(low // divisor)
    if found := coarsen(index, divisor):
        return found[0] // (divisor // found[1])
    for atom, factor in index.terms:
        if isinstance(atom, Quotient) and factor == 1:
            return _widen_dividend(index, atom) // (atom.divisor * divisor)
    match index:
        case Index(((Remainder(dividend, modulus), 1),), 0) if _is_multiple(modulus, divisor):
            return dividend // divisor % (modulus // divisor)
    return _skewed_quotient(index, divisor) or Quotient(index, divisor).index


def _skewed_quotient(index: Index, divisor: int) -> Index | None:
    """Where a stride is one off the divisor, as when rows are padded and cut to shift them."""
    for atom, factor in index.terms:
        if divisor > 2 and abs(factor - divisor) == 1:
            low, high = (index - atom.index * divisor).bounds
            if low // divisor == high // divisor:
                return atom.index + low // divisor
    return None


def _widen_dividend(index: Index, quotient: Quotient) -> Index:
    """The `x` for which `index == x // quotient.divisor`, given that `quotient` is a term."""
    others = Index(tuple(term for term in index.terms if term[0] is not quotient), index.constant)
    return quotient.dividend + others * quotient.divisor


def _remainder(index: Index, divisor: int) -> Index:
    low, high = index.bounds
    if low // divisor == high // divisor:
        return index - low // divisor * divisor
    if found := coarsen(index, divisor):
        coarse, step = found
        return weighted_sum(((coarse % (divisor // step), step), (index, 1), (coarse, -step)))
    for atom, factor in index.terms:
        if isinstance(atom, Remainder) and _is_multiple(atom.divisor * factor, divisor):
            parts = ((index, 1), (atom.index, -factor), (atom.dividend, factor))
            return weighted_sum(parts) % divisor
    if whole := _skewed_quotient(index, divisor):
        return index - whole * divisor
    return Remainder(index, divisor).index


def _join_digits(index: Index) -> Index:
    """Puts neighbouring digits of one number together again: `4*(x // 4) + x % 4` is `x`."""
    for low, factor in index.terms:
        if not isinstance(low, Remainder) or low.is_strided:
            continue
        for high, high_factor in index.terms:
            if high_factor != factor * low.divisor:
                continue
            joined = _join(high, low)
            if joined is not None:
                others = tuple(term for term in index.terms if term[0] not in (low, high))
                return weighted_sum(((Index(others, index.constant), 1), (joined, factor)))
    return index


def _join(high: Atom, low: Remainder) -> Index | None:
    """`high * low.divisor + low` as one digit, if they are neighbours."""
    upper = high.dividend if isinstance(high, Remainder) else high.index
    for atom, factor in upper.terms:
        if isinstance(atom, Quotient) and factor == 1 and _is_multiple(atom.divisor, low.divisor):
            number = _widen_dividend(upper, atom) // (atom.divisor // low.divisor)
            if number % low.divisor is low.index:
                if isinstance(high, Remainder):
                    return number % (high.divisor * low.divisor)
                return number
    return None
