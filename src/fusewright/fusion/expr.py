"""Scalar expressions of indices. A tensor is one of these over its axes.

Every expression is defined at every point of its axes, so it may be evaluated early, or twice.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import greatest
from fusewright.core.index import Atom, Axis, Index, Substitution, coarsen
from fusewright.core.interning import Interned
from fusewright.core.scalar import Op, evaluate, identity, result_type
from fusewright.core.strides import is_below, is_nonnegative, is_symbolic


class Source(Protocol):
    """What can be loaded from."""

    @property
    def dtype(self) -> DType: ...
    @property
    def size(self) -> int: ...
    @property
    def is_constant(self) -> bool: ...


@dataclass(frozen=True, eq=False, repr=False)
class Expr(Interned):
    dtype: DType

    def __post_init__(self) -> None:
        _ = self.free, self.depth  # cached bottom up, so that asking later never recurses

    @property
    def parts(self) -> tuple[Expr | Index, ...]:
        return ()

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        """The operands, and the expressions that the indices look up."""
        found: list[Expr] = []
        for part in self.parts:
            if isinstance(part, Expr):
                found.append(part)
            else:
                found += (atom.value for atom in part.atoms() if isinstance(atom, Lookup))
        return tuple(found)

    @cached_property
    def free(self) -> frozenset[Axis]:
        return frozenset().union(*(part.free for part in self.parts))

    @cached_property
    def depth(self) -> int:
        return 1 + max((part.depth for part in self.parts), default=0)

    def __repr__(self) -> str:
        return show(self)


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    bits: bytes

    @property
    def array(self) -> Array:
        return np.frombuffer(self.bits, self.dtype.numpy).reshape(())

    @property
    def number(self) -> float:
        return float(self.array) if self.dtype.is_float else int(self.array)


@dataclass(frozen=True, eq=False, repr=False)
class IndexValue(Expr):
    index: Index

    @property
    def parts(self) -> tuple[Index]:
        return (self.index,)


@dataclass(frozen=True, eq=False, repr=False)
class Negative(Expr):
    """Whether an index is below zero."""

    index: Index

    @property
    def parts(self) -> tuple[Index]:
        return (self.index,)


@dataclass(frozen=True, eq=False, repr=False)
class Element(Expr):
    tensor: Source
    offset: Index

    @property
    def parts(self) -> tuple[Index]:
        return (self.offset,)


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    op: Op
    operands: tuple[Expr, ...]

    @property
    def parts(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(frozen=True, eq=False, repr=False)
class Weighted(Apply):
    """A product whose first operand multiplied a whole sum, before it was folded into each term."""


@dataclass(frozen=True, eq=False, repr=False)
class ZeroDivisor(Expr):
    """`found`, which is a fault if it is true."""

    found: Expr

    @property
    def parts(self) -> tuple[Expr]:
        return (self.found,)


@dataclass(frozen=True, eq=False, repr=False)
class Several(Expr):
    """Values that are made together, and share loops and loads. Its type is the first's."""

    values: tuple[Expr, ...]

    @property
    def parts(self) -> tuple[Expr, ...]:
        return self.values


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Expr):
    """An expression that visits `body` all along an axis of its own."""

    axis: Axis
    body: Expr
    origin: int  # tells placement whose work this is

    @property
    def parts(self) -> tuple[Expr]:
        return (self.body,)

    @cached_property
    def free(self) -> frozenset[Axis]:
        return self.body.free - {self.axis}

    def at(self, position: Index | int) -> Expr:
        return substitute(self.body, {self.axis: position})

    def over(self, axis: Axis, body: Expr, origin: int) -> Loop:
        """The same kind of loop over something else."""
        details = (getattr(self, field.name) for field in fields(self)[len(fields(Loop)) :])
        return type(self)(self.dtype, axis, body, origin, *details)


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Loop):
    op: Op


@dataclass(frozen=True, eq=False, repr=False)
class OnlineSum(Loop):
    """A reduction whose state is a tuple: the maximum of a score, and a sum that is scaled by it.

    `body` is the score and any factors, `together`. The value is the sum of their product with
    `exp(rate * (score - maximum))`, in which a maximum that is not finite counts as zero.
    """

    rate: float


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Loop):
    """The positions of the `count` best values of `body`. Only a `Pick` uses one."""

    count: int
    largest: bool


@dataclass(frozen=True, eq=False, repr=False)
class Pick(Expr):
    ranking: Ranking
    place: Index

    @property
    def parts(self) -> tuple[Expr, Index]:
        return self.ranking, self.place


@dataclass(frozen=True, eq=False)
class Lookup(Atom):
    """An integer from data, as an index below `extent`. A negative one counts from the end.

    One that is out of range is a fault, and reads as some index that is in range.
    """

    value: Expr
    extent: int

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, greatest(self.extent) - 1

    @property
    def limit(self) -> Index:
        return Index.of(self.extent)

    @property
    def index(self) -> Index:
        return Index(((self, 1),), 0)  # even with one possible value, since it must be checked

    @property
    def free(self) -> frozenset[Axis]:
        return self.value.free

    @property
    def depth(self) -> int:
        return 1 + self.value.depth

    def substituted(self, substitution: Substitution) -> Index:
        return lookup(_substitute(self.value, substitution), self.extent)

    def __str__(self) -> str:
        return f"<{show(self.value)}>"


Change: TypeAlias = Callable[[Any], Any]


def const(value: float | Array, dtype: DType) -> Const:
    return Const(dtype, np.asarray(value, dtype.numpy).tobytes())


def index_value(index: Index, dtype: DType = DType.I64) -> Expr:
    return IndexValue(dtype, index) if index.terms else const(index.constant, dtype)


def negative(index: Index) -> Expr:
    low, high = index.bounds
    if high < 0 or low >= 0:
        return const(high < 0, DType.BOOL)
    if is_symbolic(index) and (is_nonnegative(index) or is_nonnegative(-index - 1)):
        return const(not is_nonnegative(index), DType.BOOL)
    found = coarsen(index)
    return negative(found[0]) if found else Negative(DType.BOOL, index)


def load(tensor: Source, offset: Index) -> Element:
    return Element(tensor.dtype, tensor, offset)


def as_index(value: Expr) -> Index | None:
    if isinstance(value, Const) and value.dtype.is_integer:
        return Index.of(int(value.number))
    return value.index if isinstance(value, IndexValue) else None


def lookup(value: Expr, extent: int) -> Index:
    index = as_index(value)
    if index is not None and is_below(index + extent, Index.of(2 * extent)):
        return index % extent
    return Lookup(value, extent).index


def apply(op: Op, *operands: Expr, dtype: DType | None = None) -> Expr:
    """A scalar operation, simplified. Only casts need `dtype`."""
    dtype = dtype or result_type(op, [operand.dtype for operand in operands])
    constants = [operand.array for operand in operands if isinstance(operand, Const)]
    if len(constants) == len(operands):
        return const(evaluate(op, constants, dtype), dtype)
    match op, operands:
        case Op.SELECT, (Const() as condition, if_true, if_false):
            return if_true if condition.number else if_false
        case Op.SELECT, (_, if_true, if_false) if if_true is if_false:
            return if_true
        case Op.SELECT, (test, Const(DType.BOOL) as if_true, Const()):
            return test if if_true.number else apply(Op.NOT, test)
        case Op.AND | Op.OR, (Const(DType.BOOL) as known, other) | (
            other,
            Const(DType.BOOL) as known,
        ):
            return other if bool(known.number) == (op is Op.AND) else known
        case Op.CAST, (source,) if source.dtype is dtype:
            return source
        case Op.CAST, (Apply(DType.I8 | DType.U8 as narrow, Op.CAST, (number,)),):
            if number.dtype is dtype and _is_code_of(narrow, number):
                return number
        case (Op.MUL, (Const() as one, other)) | (Op.MUL | Op.DIV, (other, Const() as one)):
            if one.number == 1:
                return other
    return _on_indices(op, operands, dtype) or Apply(dtype, op, operands)


def _is_code_of(dtype: DType, value: Expr) -> bool:
    """Whether a float is one of a type's integers already, as it is between two quantised steps."""
    match value:
        case Apply(_, Op.MIN, (Apply(_, Op.MAX, (whole, Const() as low)), Const() as high)):
            least, most = dtype.limits
            fits = all(least <= x.number <= most and not x.number % 1 for x in (low, high))
            return fits and _is_whole(whole) and not any(map(_may_make_nan, walk(whole)))
    return False


def _is_whole(value: Expr) -> bool:
    match value:
        case Apply(_, Op.ADD, operands):
            return all(map(_is_whole, operands))
        case Apply(_, Op.CAST, (source,)):
            return source.dtype.is_integer
        case Const():
            return not value.number % 1
    return isinstance(value, Apply) and value.op is Op.ROUND


def _may_make_nan(node: Expr) -> bool:
    match node:
        case Apply(_, Op.DIV, (Const() as dividend, _)):
            return not dividend.number
        case Apply(dtype, op, _):
            return dtype.is_float and op in (Op.DIV, Op.REM, Op.LOG, Op.SQRT, Op.POW, Op.BITCAST)
    return isinstance(node, Element) and node.dtype.is_float and not node.tensor.is_constant


def _on_indices(op: Op, operands: tuple[Expr, ...], dtype: DType) -> Expr | None:
    """Keeps integer arithmetic in the index algebra, wherever it cannot wrap."""
    if not any(isinstance(operand, IndexValue) for operand in operands):
        return None
    match op, [as_index(operand) for operand in operands]:
        case Op.LT, [Index() as a, Index() as b]:
            return negative(a - b)
        case Op.LE, [Index() as a, Index() as b]:
            return negative(a - b - 1)
        case Op.CAST, [Index() as a] if dtype.is_integer:
            result = a
        case Op.ADD, [Index() as a, Index() as b]:
            result = a + b
        case Op.SUB, [Index() as a, Index() as b]:
            result = a - b
        case Op.MUL, [Index() as a, Index((), factor)] | [Index((), factor), Index() as a]:
            result = a * factor
        case Op.MUL, [Index() as a, Index() as b] if b.is_extent and b.bounds[0] > 0:
            result = a * b.number
        case Op.MUL, [Index() as a, Index() as b] if a.is_extent and a.bounds[0] > 0:
            result = b * a.number
        case Op.DIV | Op.REM, [Index() as a, Index((), divisor)] if divisor > 0 <= a.bounds[0]:
            result = a // divisor if op is Op.DIV else a % divisor
        case _:
            return None
    (low, high), (least, most) = result.bounds, dtype.limits
    fits = max(least, -(2**48)) <= low and high <= min(most, 2**48)
    return index_value(result, dtype) if fits else None


def weighted(weight: Expr, term: Expr) -> Expr:
    plain = apply(Op.MUL, weight, term)
    is_kept = isinstance(plain, Apply) and plain.operands == (weight, term)
    return Weighted(plain.dtype, Op.MUL, (weight, term)) if is_kept else plain


def together(values: Sequence[Expr]) -> Expr:
    return values[0] if len(values) == 1 else Several(values[0].dtype, tuple(values))


def apart(value: Expr) -> tuple[Expr, ...]:
    return value.values if isinstance(value, Several) else (value,)


def cast(value: Expr, dtype: DType) -> Expr:
    return apply(Op.CAST, value, dtype=dtype)


def fresh_axis(extent: Index | int, taken: Iterable[Axis]) -> Axis:
    """A loop's axis is named by what is free around it, so equal loops are the same node."""
    names = {axis.name for axis in taken}
    return Axis.of(next(f"k{n}" for n in itertools.count() if f"k{n}" not in names), extent)


def reduce(op: Op, axis: Axis, body: Expr, origin: int) -> Expr:
    if axis.extent.bounds[1] == 0:
        return const(identity(op, body.dtype), body.dtype)
    if axis.extent.bounds == (1, 1):
        return substitute(body, {axis: 0})
    own = fresh_axis(axis.extent, body.free - {axis})
    return Fold(body.dtype, own, substitute(body, {axis: own.index}), origin, op)


def rank(axis: Axis, body: Expr, origin: int, count: int, largest: bool) -> Ranking:
    own = fresh_axis(axis.extent, body.free - {axis})
    return Ranking(DType.I64, own, substitute(body, {axis: own.index}), origin, count, largest)


def rebuilt(expr: Expr, change: Change) -> Expr:
    """The same kind of node with each of its parts changed, simplified again."""
    match expr:
        case IndexValue(dtype, index):
            return index_value(change(index), dtype)
        case Negative(_, index):
            return negative(change(index))
        case Element(dtype, tensor, offset):
            return Element(dtype, tensor, change(offset))
        case ZeroDivisor(dtype, found):
            return ZeroDivisor(dtype, change(found))
        case Several(_, values):
            return together([*map(change, values)])
        case Weighted(_, _, operands):
            return weighted(*map(change, operands))
        case Apply(dtype, op, operands):
            return apply(op, *map(change, operands), dtype=dtype)
        case Loop(_, axis, body, origin):
            return expr.over(axis, change(body), origin)
        case Pick(dtype, ranking, place):
            return Pick(dtype, change(ranking), change(place))
    return expr


def substitute(expr: Expr, mapping: Mapping[Axis, Index | int]) -> Expr:
    """The expression at other indices. This is every view and every gather."""
    return _substitute(expr, Substitution(_changes(mapping)))


def _changes(mapping: Mapping[Axis, Index | int]) -> dict[Axis, Index]:
    pairs = ((axis, Index.of(to)) for axis, to in mapping.items())
    return {axis: to for axis, to in pairs if to is not axis.index or not to.terms}


def _substitute(expr: Expr, substitution: Substitution) -> Expr:
    if substitution.axes.isdisjoint(expr.free):
        return expr
    result: Expr | None = substitution.done.get(expr)
    if result is None:
        if isinstance(expr, Loop):
            result = _substitute_in_loop(expr, substitution)
        else:
            result = rebuilt(
                expr,
                lambda part: (
                    substitution.index(part)
                    if isinstance(part, Index)
                    else _substitute(part, substitution)
                ),
            )
        substitution.done[expr] = result
    return result


def _substitute_in_loop(loop: Loop, substitution: Substitution) -> Expr:
    mapping = {axis: substitution.mapping.get(axis, axis.index) for axis in loop.free}
    own = fresh_axis(loop.axis.extent, (a for index in mapping.values() for a in index.free))
    inside = substitution.nested(_changes({**mapping, loop.axis: own.index}))
    return loop.over(own, _substitute(loop.body, inside), loop.origin)


def walk(*roots: Expr, enter: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """Each node once, children first. It stays outside the nodes that `enter` refuses."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if enter(node):
                stack.extend((child, False) for child in reversed(node.children))


def indices(*roots: Expr) -> Iterator[Index]:
    return (part for node in walk(*roots) for part in node.parts if isinstance(part, Index))


def lookups(*roots: Expr) -> list[Lookup]:
    atoms = (atom for index in indices(*roots) for atom in index.atoms())
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Lookup)))


def tensors(*roots: Expr) -> list[Source]:
    return list(dict.fromkeys(node.tensor for node in walk(*roots) if isinstance(node, Element)))


def show(root: Expr) -> str:
    """Readable text, in which a large part with several uses is named once."""
    nodes = list(
        walk(root, enter=lambda node: not isinstance(node, Element | IndexValue | Negative))
    )
    uses = [part for node in nodes for part in node.parts]
    texts: dict[Expr, str] = {}
    named: list[str] = []
    for node in nodes:
        texts[node] = _text(node, texts)
        if uses.count(node) > 1 and len(texts[node]) > 24:
            named.append(f"t{len(named)} = {texts[node]}")
            texts[node] = f"t{len(named) - 1}"
    return f"{texts[root]} where {'; '.join(named)}" if named else texts[root]


def _text(node: Expr, texts: Mapping[Expr, str]) -> str:
    match node:
        case Const():
            return f"{node.number:g}"
        case IndexValue(_, index):
            return f"({index})"
        case Negative(_, index):
            return f"({index} < 0)"
        case Element(_, tensor, offset):
            return f"{tensor}[{offset}]"
        case Apply(dtype, op, operands):
            name = dtype if op is Op.CAST else op.value
            return f"{name}({', '.join(texts[operand] for operand in operands)})"
        case Several(_, values):
            return ", ".join(texts[value] for value in values)
        case ZeroDivisor(_, found):
            return f"fail_if({texts[found]})"
        case Fold(_, axis, body, _, op):
            return f"{op.value}[{axis} < {axis.extent}]({texts[body]})"
        case OnlineSum(_, axis, body, _, rate):
            return f"online{rate:+g}[{axis} < {axis.extent}]({texts[body]})"
        case Ranking(_, axis, body, _, count, largest):
            name = "top" if largest else "bottom"
            return f"{name}{count}[{axis} < {axis.extent}]({texts[body]})"
        case Pick(_, ranking, place):
            return f"{texts[ranking]}[{place}]"
    raise TypeError(node)
