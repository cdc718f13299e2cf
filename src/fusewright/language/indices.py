"""Run-time integers as `Index` expressions, whose ranges and alignments can be proved, and back."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from fusewright.core.dtypes import DType
from fusewright.core.index import Atom, Axis, Division, Index, Remainder, Size, coarsen
from fusewright.core.scalar import Op
from fusewright.core.strides import (
    Clamped,
    Inside,
    Reciprocal,
    Stride,
    StridedProduct,
    is_nonnegative,
    is_symbolic,
)
from fusewright.core.swizzle import Xor
from fusewright.core.widths import fits_int32
from fusewright.kernel import ir
from fusewright.language import control
from fusewright.language.memory import Array
from fusewright.language.ranges import range_of
from fusewright.language.threads import thread
from fusewright.language.tracer import Scopes, current, error
from fusewright.language.values import Value, compute, literal

_DEEPEST = 64  # operations to look through; a longer chain is taken as it is


class _Known:
    """One trace's integers. What cannot be looked into is an atom, times a known factor."""

    def __init__(self) -> None:
        self.indices: dict[ir.Ssa, Index] = {}
        self.atoms: dict[Atom, tuple[Value, int]] = {}

    def opaque(self, value: ir.Ssa, factor: int = 1) -> Index:
        factor, (low, high) = factor & -factor or 1, range_of(value)  # only 2**n survives wrapping
        atom = Size(f"v{len(self.atoms)}", low // factor, high // factor)
        self.atoms[atom] = Value(value), factor
        return atom.index * factor

    def index(self, value: ir.Ssa, depth: int = 0) -> Index:
        if value not in self.indices:
            found = self._definition(value, depth + 1) if depth < _DEEPEST else None
            self.indices[value] = found or self.opaque(value)
        return self.indices[value]

    def _definition(self, value: ir.Ssa, depth: int) -> Index | None:
        match current().definitions.get(value):
            case ir.Literal(elements=(number,)):
                return Index.of(int(number))
            case ir.Position(place=ir.Coordinate.THREAD):
                return thread_index()
            case ir.For(start=start, step=step):
                return self.opaque(value, math.gcd(self.index(start, depth).alignment, step))
            case ir.Compute(op=Op.SELECT, operands=(_, *choices)):
                return self.opaque(
                    value, math.gcd(*(self.index(c, depth).alignment for c in choices))
                )
            case ir.Compute(op=op, operands=operands):
                if all(each.type.width == 1 and each.type.dtype.is_integer for each in operands):
                    return self._operation(value, op, [self.index(o, depth) for o in operands])
        return None

    def _operation(self, value: ir.Ssa, op: Op, operands: list[Index]) -> Index | None:
        a, b = operands[0], operands[-1]
        least, most = value.type.dtype.limits
        fits = all(least <= each.bounds[0] and each.bounds[1] <= most for each in operands)
        if op is Op.CAST:
            return a if fits and _within_int32(a) else None
        if op in (Op.MUL, Op.AND) and not a.terms:
            a, b = b, a
        constant = None if b.terms else b.constant
        if op in (Op.SHL, Op.SHR) and constant is not None and 0 <= constant < 31:
            op, constant = Op.MUL if op is Op.SHL else Op.DIV, 1 << constant
        # Addresses are taken not to overflow, unless their type is one that is meant to wrap.
        if value.type.dtype in (DType.I32, DType.I64):
            if op in (Op.ADD, Op.SUB):
                return a + b if op is Op.ADD else a - b
            if op is Op.MUL and constant is not None:
                return a * constant
        if fits and a.bounds[0] >= 0 and constant is not None and constant > 0:
            if op in (Op.DIV, Op.REM):
                return a // constant if op is Op.DIV else a % constant
            if op is Op.AND and constant & constant + 1 == 0:
                return a % (constant + 1)
        if op is Op.MUL and b.terms:
            return self.opaque(value, a.alignment * b.alignment)
        if op in (Op.MIN, Op.MAX) and fits:
            return self.opaque(value, math.gcd(a.alignment, b.alignment))
        return self.opaque(value, constant) if op is Op.AND and constant is not None else None


def _within_int32(index: Index) -> bool:
    return index.bounds[0] >= -(2**31) and index.bounds[1] < 2**31


def thread_index() -> Index:
    return IndexEmitter.current().thread


def to_index(number: Value | Index | int) -> Index:
    if isinstance(number, Index):
        return number
    if not isinstance(number, Value):
        try:
            return Index.of(operator.index(number))
        except TypeError:
            raise error(f"a coordinate is an integer, not {type(number).__name__}") from None
    if number.width > 1 or not number.dtype.is_integer:
        raise error(f"a coordinate is one integer, not {number.ir.type}")
    return IndexEmitter.current().integers.index(number.ir)


def assume_within(number: Value, low: int, high: int) -> Value:
    """A copy of an integer that is known, where the copy is used, to lie in `low..high`."""
    trace = current()
    copy = trace.define(ir.Permute, number.ir.type, (number.ir,), (0,))
    trace.ranges[copy] = low, high
    return Value(copy)


class IndexEmitter:
    """Turns indices into values. A trace has one, and a subclass that is made in it takes over.

    `known` has the value of each axis, and whatever else has been emitted in the bodies around.
    """

    def __init__(self) -> None:
        self._trace, self.integers = current(), _Known()
        self._opaque = self.integers.atoms
        self._trace.kept[IndexEmitter] = self
        self._numbers = itertools.count()
        self._thread: Axis | None = None

    @classmethod
    def current(cls) -> Self:
        found: Self = current().kept.get(IndexEmitter) or cls()
        return found

    @property
    def known(self) -> Scopes:
        return self._trace.known

    @property
    def thread(self) -> Index:
        self._thread = self._thread or self.axis("thread", self._trace.threads)
        return self._thread.index

    @contextmanager
    def other_threads(self) -> Iterator[None]:
        """Inside, `thread` is that of the role being traced."""
        self.integers.index(thread().ir)  # it must not come to mean the others' number
        outer, self._thread = self._thread, None
        try:
            yield
        finally:
            self._thread = outer

    def has_value(self, axis: Axis) -> bool:
        return axis is self._thread or axis in self.known

    def axis(self, name: str, extent: int) -> Axis:
        """A new axis, for `loop` or `known` to give a value."""
        return Axis.of(f"{name}_{next(self._numbers)}", extent)

    def bind(self, name: str, value: Value, extent: int) -> Index:
        """A run-time value below `extent`, as an index."""
        axis = self.axis(name, extent)
        self.known[axis] = value
        return axis.index

    def index_of(self, number: Value | Index | int) -> Index:
        return to_index(number)

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer, self._trace.known = self.known, self.known.new_child()
        try:
            yield
        finally:
            self._trace.known = outer

    @contextmanager
    def loop(self, axis: Axis, stop: Value | None = None, unroll: int = 1) -> Iterator[None]:
        if axis.extent.bounds == (1, 1):
            yield
            return
        end = stop if stop is not None else self.index(axis.extent)
        with control.loop(0, end, unroll=unroll) as counter:
            self.known[axis] = counter
            yield

    def below(self, index: Index, limit: Index | int) -> Value | bool:
        """`index < limit`, as a Python bool where the ranges decide it."""
        gap = index - limit
        low, high = gap.bounds
        if high < 0 or low >= 0:
            return high < 0
        if is_symbolic(gap) and is_nonnegative(-gap - 1):
            return True
        found = coarsen(gap)
        return self.below(found[0], 0) if found else self.index(gap) < 0

    def least(self, a: Index | int, b: Index | int) -> Value:
        """The smaller of two indices, in the type that its own range needs."""
        a, b = Index.of(a), Index.of(b)
        smaller = compute(Op.MIN, *self._alike(a, b))
        low, high = map(min, a.bounds, b.bounds)
        return smaller.to(DType.I32) if max(-low, high) < 2**31 else smaller

    def offset(self, index: Index) -> Value:
        """On a CPU, a run-time stride becomes a pointer's step only if no int32 wraps around it."""
        is_strided = self._trace.chip.lanes == 1 and any(a.is_strided for a, _ in index.terms)
        return self.index(index, DType.I64 if is_strided else DType.I32)

    def index(self, index: Index, dtype: DType = DType.I32) -> Value:
        """The value of an index, in `dtype` or in int64 if it needs that."""
        reach = sum(abs(factor) * self._reach(atom) for atom, factor in index.terms)
        is_narrow = reach + abs(index.constant) < 2**31
        if not is_narrow and dtype is DType.I32 and is_symbolic(index):
            is_narrow = fits_int32(index)  # its terms may wrap, as long as their sum does not
        dtype = dtype if is_narrow else DType.I64
        if not index.terms:
            return literal(index.constant, dtype)
        if index.is_extent:
            return Value(self._trace.extent_value(index)).to(dtype)
        # Outer axes come first, so that their sum can leave the loops.
        terms = sorted(index.terms, key=lambda term: self._depth(term[0]))
        parts = [self._term(atom, factor, dtype) for atom, factor in terms]
        total = sum(parts[1:], parts[0])
        return total + index.constant if index.constant else total

    def atom(self, atom: Atom) -> Value:
        value: Value | None = self.known.get(atom)
        if value is None:
            value = self.known[atom] = self._atom(atom)
        return value

    def load(self, array: Array, start: Index, count: int = 1, **options: Any) -> Value:
        return array.load(self.offset(start), count, alignment=self.alignment(start), **options)

    def alignment(self, offset: Index) -> int:
        most = self._trace.chip.vector_bytes
        return min(offset.alignment & -offset.alignment or most, most)

    def _atom(self, atom: Atom) -> Value:
        match atom:
            case _ if atom.is_extent:
                return Value(self._trace.extent_value(atom.index))
            case Inside(value):
                return self.index(value)
            case Clamped(value, extent):
                at, last = self._alike(value, extent - 1)
                return compute(Op.MIN, _unsigned(at), _unsigned(last)).view(at.dtype)
            case Division() if atom.is_strided:
                return self._strided_division(atom)
            case Division():
                return self._division(atom, DType.I32)
            case Xor(a, b):
                return self.index(a).to(DType.I32) ^ self.index(b).to(DType.I32)
            case Axis() if atom is self._thread:
                return thread()
        raise error(f"{atom} has no value here: it was made in another kernel")

    def _term(self, atom: Atom, factor: int, dtype: DType) -> Value:
        if atom in self._opaque:
            value, known = self._opaque[atom]
            if factor % known:
                value = value >> known.bit_length() - 1
            else:
                factor //= known
        elif isinstance(atom, StridedProduct) and not atom.is_extent:
            stride = Stride(factor, atom.factors).extent
            return self.index(atom.core, dtype).to(dtype) * self.index(stride, dtype).to(dtype)
        elif isinstance(atom, Division) and self._sources(atom):
            value = self._division(atom, DType.I32 if _within_int32(atom.dividend) else dtype)
        else:
            value = self.atom(atom)
        return value.to(dtype) if factor == 1 else value.to(dtype) * factor

    def _alike(self, a: Index, b: Index) -> tuple[Value, Value]:
        first, second = self.index(a), self.index(b)
        dtype = first.dtype if first.dtype is second.dtype else DType.I64
        return first.to(dtype), second.to(dtype)

    def _strided_division(self, atom: Division) -> Value:
        """The host works out a reciprocal, since no chip divides quickly."""
        dividend, divisor = self._alike(*atom.parts)
        if not is_nonnegative(atom.dividend):
            return dividend % divisor if isinstance(atom, Remainder) else dividend // divisor
        if dividend.dtype is DType.I64:
            quotient = _unsigned(dividend) // _unsigned(divisor)
        else:
            times, shift = (
                self.atom(Reciprocal(atom.parts[1], each)).to(DType.U32).to(DType.U64)
                for each in (False, True)
            )
            quotient = (_unsigned(dividend).to(DType.U64) * times >> shift).to(DType.U32)
        signed = quotient.view(dividend.dtype)
        return dividend - signed * divisor if isinstance(atom, Remainder) else signed

    def _division(self, atom: Division, dtype: DType) -> Value:
        """Unsigned division is the cheaper kind, so a dividend is lifted to 0 if it has a floor."""
        divisor, low = atom.divisor, atom.dividend.bounds[0]
        divide = operator.mod if isinstance(atom, Remainder) else operator.floordiv
        dtype = DType.I64 if divisor >= 2**31 else dtype
        low = 0 if low < 0 and is_nonnegative(atom.dividend) else low
        lift = 0 if self._sources(atom) else max(0, -(low // divisor))
        signed = self.index(atom.dividend + lift * divisor, dtype)
        dividend = signed if low + lift * divisor < 0 else _unsigned(signed)
        result: Value = divide(dividend, divisor).view(signed.dtype)
        return result - lift if lift and divide is operator.floordiv else result

    def _sources(self, atom: Atom) -> list[Value]:
        """The integers in an atom that could not be looked into."""
        inside = atom.index.atoms() if self._opaque else ()
        return [self._opaque[each][0] for each in inside if each in self._opaque]

    def _reach(self, atom: Atom) -> int:
        """Sums of a user's int32 are taken not to overflow."""
        if sources := self._sources(atom):
            return 2**31 if any(each.dtype.bits == 64 for each in sources) else 1
        return max(map(abs, atom.bounds))

    def _depth(self, atom: Atom) -> int:
        """How many bodies deep its axes all have values."""
        scopes = self.known.maps
        if self._sources(atom):
            return len(scopes)
        missing = atom.free - {self._thread}
        for depth, scope in enumerate(reversed(scopes)):
            if not (missing := frozenset([axis for axis in missing if axis not in scope])):
                return depth
        return len(scopes)


def to_value(index: Index, *, wide: bool = False) -> Value:
    """An int32, unless it must be `wide` or is made of 64-bit integers."""
    return IndexEmitter.current().index(index, DType.I64 if wide else DType.I32)


def handed_out(index: Index) -> Value:
    """An index as a value for a callback, from which `to_index` gives the same index back."""
    if not index.terms:
        return to_value(index)
    copy = assume_within(to_value(index), *index.bounds)
    IndexEmitter.current().integers.indices[copy.ir] = index
    return copy


def _unsigned(value: Value) -> Value:
    return value.view(DType.U64 if value.dtype is DType.I64 else DType.U32)


def is_within(index: Index, extent: Index) -> bool | None:
    """Whether `0 <= index < extent`, where their ranges decide it."""
    (low, high), (least, most) = index.bounds, (index - extent).bounds
    if high < 0 or least >= 0:
        return False
    return True if low >= 0 and most < 0 else None


def within(index: Index, extent: Index) -> Value | bool:
    """`0 <= index < extent`, as a Python bool where the ranges decide it."""
    if (verdict := is_within(index, extent)) is not None:
        return verdict
    value, end = to_value(index, wide=extent.constant >= 2**31), to_value(extent)
    if value.dtype is not end.dtype:
        value, end = value.to(DType.I64), end.to(DType.I64)
    if extent.bounds[0] >= 0:
        return _unsigned(value) < _unsigned(end)
    return (value >= 0) & (value < end)
