"""Run-time integers as `Index` expressions, whose ranges and alignments can be proved, and back."""

from __future__ import annotations

import math
import operator
from weakref import WeakKeyDictionary

from fusewright.core.dtypes import DType
from fusewright.core.index import Atom, Axis, Index, Quotient, Remainder, Size
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.language.threads import thread
from fusewright.language.tracer import Trace, current, error
from fusewright.language.values import Value, literal

_DEEPEST = 64  # operations to look through; a longer chain is taken as it is


class _Known:
    """One trace's integers. What cannot be looked into is an atom, times a known factor."""

    def __init__(self) -> None:
        self.indices: dict[ir.Ssa, Index] = {}
        self.atoms: dict[Atom, tuple[Value, int]] = {}

    def opaque(self, value: ir.Ssa, low: float, high: float, factor: int = 1) -> Index:
        least, most = value.type.dtype.limits
        low, high = (low, high) if least <= low <= high <= most else (least, most)
        factor = factor & -factor or 1  # only powers of two survive wrapping
        atom = Size(f"v{len(self.atoms)}", int(low) // factor, int(high) // factor)
        self.atoms[atom] = Value(value), factor
        return atom.index * factor

    def index(self, value: ir.Ssa, depth: int = 0) -> Index:
        if value not in self.indices:
            found = self._definition(value, depth + 1) if depth < _DEEPEST else None
            self.indices[value] = found or self.opaque(value, *value.type.dtype.limits)
        return self.indices[value]

    def _definition(self, value: ir.Ssa, depth: int) -> Index | None:
        trace = current()
        match trace.definitions.get(value):
            case ir.Literal(elements=(number,)):
                return Index.of(int(number))
            case ir.Position(place=ir.Coordinate.THREAD):
                return thread_axis().index
            case ir.Position(place=ir.Coordinate.BLOCK):
                return self.opaque(value, 0, trace.blocks - 1)
            case ir.For(start=start, stop=stop, step=step):
                first, end = self.index(start, depth), self.index(stop, depth)
                factor = math.gcd(first.alignment, step)
                return self.opaque(value, _range(first)[0], _range(end)[1] - 1, factor)
            case ir.Compute(op=Op.SELECT, operands=(_, *choices)):
                a, b = (self.index(choice, depth) for choice in choices)
                ends = *a.bounds, *b.bounds
                return self.opaque(value, min(ends), max(ends), math.gcd(a.alignment, b.alignment))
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
            ends = [x * y for x in a.bounds for y in b.bounds]
            return self.opaque(value, min(ends), max(ends), a.alignment * b.alignment)
        if op in (Op.MIN, Op.MAX) and fits:
            low, high = map(min if op is Op.MIN else max, a.bounds, b.bounds)
            return self.opaque(value, low, high, math.gcd(a.alignment, b.alignment))
        if op is Op.AND and constant is not None:
            ends = [0, constant] if constant > 0 else [int(least), int(most)]
            return self.opaque(value, ends[0], ends[1], constant)
        if op is Op.REM and fits and a.bounds[0] >= 0:
            return self.opaque(value, 0, a.bounds[1])
        return None


_known: WeakKeyDictionary[Trace, _Known] = WeakKeyDictionary()


def _table() -> _Known:
    return _known.setdefault(current(), _Known())


def _within_int32(index: Index) -> bool:
    return index.bounds[0] >= -(2**31) and index.bounds[1] < 2**31


def _range(index: Index) -> tuple[int, int]:
    return index.bounds if _within_int32(index) else (-(2**63), 2**63)


def thread_axis() -> Axis:
    return Axis.of("thread", current().threads)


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
    return _table().index(number.ir)


def assume_within(number: Value, low: int, high: int) -> Value:
    """A copy of an int32 that is known, where the copy is used, to lie in `low..high`."""
    trace, table = current(), _table()
    copy = trace.define(ir.Permute, number.ir.type, (number.ir,), (0,))
    table.indices[copy] = table.opaque(copy, low, high)
    trace.ranges[copy] = low, high
    return Value(copy)


def to_value(index: Index, *, wide: bool = False) -> Value:
    """An int32, unless it must be `wide` or is made of 64-bit integers."""
    atoms = _table().atoms
    held = (atoms[atom][0].dtype for atom in index.atoms() if atom in atoms)
    numbers = (index.constant, *(factor for _, factor in index.terms))
    wide = wide or any(dtype.bits == 64 for dtype in held) or max(map(abs, numbers)) >= 2**31
    dtype = DType.I64 if wide else DType.I32
    # Terms of the thread come first, so that their sum can leave the loops.
    terms = sorted(index.terms, key=lambda term: not term[0].free)
    parts = [_term(atom, factor, dtype) for atom, factor in terms]
    if index.constant or not parts:
        parts.append(literal(index.constant, dtype))
    return sum(parts[1:], parts[0])


def _term(atom: Atom, factor: int, dtype: DType) -> Value:
    if isinstance(atom, Quotient | Remainder):
        value = _division(atom, wide=dtype is DType.I64)
    elif isinstance(atom, Axis):
        value = thread()
    elif atom not in _table().atoms:
        raise error("this tensor was made in another kernel")
    else:
        value, known = _table().atoms[atom]
        if factor % known:
            value = value >> known.bit_length() - 1
        else:
            factor //= known
    return value.to(dtype) if factor == 1 else value.to(dtype) * factor


def _division(atom: Quotient | Remainder, *, wide: bool) -> Value:
    divisor, is_quotient = atom.divisor, isinstance(atom, Quotient)
    dividend = to_value(atom.dividend, wide=wide and not _within_int32(atom.dividend))
    if divisor & divisor - 1 == 0:
        return dividend >> divisor.bit_length() - 1 if is_quotient else dividend & divisor - 1
    if atom.dividend.bounds[0] >= 0:
        unsigned = _unsigned(dividend)
        return (unsigned // divisor if is_quotient else unsigned % divisor).view(dividend.dtype)
    return dividend // divisor if is_quotient else dividend % divisor


def _unsigned(value: Value) -> Value:
    return value.view(DType.U64 if value.dtype is DType.I64 else DType.U32)


def is_within(index: Index, extent: Index) -> bool | None:
    """Whether `0 <= index < extent`, where their ranges decide it."""
    (low, high), (least, most) = index.bounds, (index - extent).bounds
    if high < 0 or least >= 0:
        return False
    return True if low >= 0 and most < 0 else None


def within(index: Index, extent: Index) -> Value:
    """`0 <= index < extent`, at run time."""
    value, end = to_value(index, wide=extent.constant >= 2**31), to_value(extent)
    if value.dtype is not end.dtype:
        value, end = value.to(DType.I64), end.to(DType.I64)
    if extent.bounds[0] >= 0:
        return _unsigned(value) < _unsigned(end)
    return (value >= 0) & (value < end)
