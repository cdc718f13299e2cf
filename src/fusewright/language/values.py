"""Run-time values and their arithmetic."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.scalar import TRANSCENDENTALS, Op, result_type
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.language.ranges import are_natural, range_of
from fusewright.language.tracer import current, error, source_line

Operand: TypeAlias = "Value | float"

_NUMBERS = int | float | np.number | np.bool_
_OF_FLOATS = TRANSCENDENTALS | {Op.FMA, Op.EXP2, Op.SQRT, Op.FLOOR, Op.CEIL, Op.ROUND}
_OF_INTEGERS = {Op.SHL, Op.SHR}
_OF_BITS = {Op.AND, Op.OR, Op.XOR, Op.NOT}
_OF_NUMBERS = {Op.SUB, Op.NEG, Op.DIV, Op.REM}
_type = functools.cache(ir.Type)


class RunTimeValueError(KernelError):
    """Python asked for what only the device will know."""


def _is_operand(thing: object) -> TypeGuard[Operand]:
    return isinstance(thing, Value | _NUMBERS)


def _operator(op: Op, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: compute(op, *((other, self) if swapped else (self, other)))


def _arithmetic(
    function: Op | Callable[[Value, Value], Value], *, swapped: bool = False
) -> Callable[[Value, Operand], Value]:
    """An operator for which bools are integers, as they are in Python."""

    def method(self: Value, other: Operand) -> Value:
        self, other = _counted(self), _counted(other) if isinstance(other, Value) else other
        operands = (other, self) if swapped else (self, other)
        if isinstance(function, Op):
            return compute(function, *operands)
        width = max(each.width for each in operands if isinstance(each, Value))
        return function(*(spread(each, self.dtype, width) for each in operands))

    return method


def _counted(value: Value) -> Value:
    return value.to(DType.I32) if value.dtype is DType.BOOL else value


def _ratio(a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        raise error(f"`/` divides floats, and this is {a.dtype}: use `//`, or convert with `to`")
    return compute(Op.DIV, a, b)


def _quotient(a: Value, b: Value) -> Value:
    """Rounds down. The kernel IR's division truncates."""
    if a.dtype.is_float:
        return _float_quotient(a.to(a.dtype.wide), b.to(a.dtype.wide)).to(a.dtype)
    if (shift := _shift_for(a, b)) is not None:
        return a >> shift
    truncated = compute(Op.DIV, a, b)
    if are_natural(a.ir, b.ir):
        return truncated
    return select(_is_opposed(compute(Op.REM, a, b), b), truncated - 1, truncated)


def _remainder(a: Value, b: Value) -> Value:
    """Takes the divisor's sign."""
    if a.dtype.is_integer and (shift := _shift_for(a, b)) is not None:
        return a & (1 << shift) - 1
    rest = compute(Op.REM, a, b)
    if a.dtype.is_integer and are_natural(a.ir, b.ir):
        return rest
    rest = select(_is_opposed(rest, b), rest + b, rest)
    if a.dtype.is_float:
        return _signed_if_zero(rest, b)
    low, high = range_of(b.ir)
    current().ranges[rest.ir] = min(low + 1, 0), max(high - 1, 0)
    return rest


def _shift_for(a: Value, b: Value) -> int | None:
    """The logarithm of `b`, if it is a constant power of two and `a` may be negative."""
    if not a.dtype.is_signed:
        return None
    low, high = range_of(b.ir)
    is_power = low == high > 0 and low & low - 1 == 0
    return low.bit_length() - 1 if is_power and range_of(a.ir)[0] < 0 else None


def _is_opposed(rest: Value, divisor: Value) -> Value:
    """Whether a remainder is not 0, and lacks the divisor's sign."""
    return rest < 0 if range_of(divisor.ir)[0] >= 0 else select(divisor < 0, rest > 0, rest < 0)


def _float_quotient(a: Value, b: Value) -> Value:
    """From the remainder, because the rounded quotient may reach a whole number too soon."""
    rest = compute(Op.REM, a, b)
    near = (a - rest) / b
    near = select(_is_opposed(rest, b), near - 1, near)
    whole = compute(Op.FLOOR, near)
    whole = select(near - whole > 0.5, whole + 1, whole)
    return select(b == 0, a / b, _signed_if_zero(whole, a / b))


def _signed_if_zero(x: Value, like: Value) -> Value:
    if x.dtype.is_fnuz:  # which has only one zero
        return x
    sign = like.view(DType(f"uint{x.dtype.bits}")) & 1 << x.dtype.bits - 1
    return select(x == 0, sign.view(x.dtype), x)


@dataclass(frozen=True, eq=False)
class Value:
    """One thread's scalar or short vector. Scalars and Python numbers spread over vectors."""

    ir: ir.Ssa

    @property
    def dtype(self) -> DType:
        return self.ir.type.dtype

    @property
    def width(self) -> int:
        return self.ir.type.width

    __add__ = __radd__ = _arithmetic(Op.ADD)
    __sub__ = _arithmetic(Op.SUB)
    __rsub__ = _arithmetic(Op.SUB, swapped=True)
    __truediv__ = _arithmetic(_ratio)
    __rtruediv__ = _arithmetic(_ratio, swapped=True)
    __floordiv__ = _arithmetic(_quotient)
    __rfloordiv__ = _arithmetic(_quotient, swapped=True)
    __mod__ = _arithmetic(_remainder)
    __rmod__ = _arithmetic(_remainder, swapped=True)
    __pow__ = _operator(Op.POW)
    __rpow__ = _operator(Op.POW, swapped=True)
    __and__ = __rand__ = _operator(Op.AND)
    __or__ = __ror__ = _operator(Op.OR)
    __xor__ = __rxor__ = _operator(Op.XOR)
    __lshift__ = _operator(Op.SHL)
    __rlshift__ = _operator(Op.SHL, swapped=True)
    __rshift__ = _operator(Op.SHR)
    __rrshift__ = _operator(Op.SHR, swapped=True)
    __lt__ = _operator(Op.LT)
    __le__ = _operator(Op.LE)
    __gt__ = _operator(Op.LT, swapped=True)
    __ge__ = _operator(Op.LE, swapped=True)
    eq = _operator(Op.EQ)

    def __mul__(self, other: Operand) -> Value:
        are_bools = isinstance(other, Value) and self.dtype is other.dtype is DType.BOOL
        return (_operator if are_bools else _arithmetic)(Op.MUL)(self, other)

    __rmul__ = __mul__

    def __divmod__(self, other: Operand) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: float) -> tuple[Value, Value]:
        return other // self, other % self

    def __neg__(self) -> Value:
        return compute(Op.NEG, _counted(self))

    def __invert__(self) -> Value:
        return compute(Op.NOT, self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return compute(Op.ABS, self)

    def __bool__(self) -> bool:
        raise RunTimeValueError(
            f"{source_line()}: this value is known only at run time, so Python cannot test it: "
            "mark this function with `@fl.function`, or use `when` or `select`"
        )

    def __index__(self) -> int:
        raise RunTimeValueError(
            f"{source_line()}: this value is known only at run time, and Python needs a number "
            "here; a loop over `fl.unrolled` counts in Python's integers"
        )

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return compute(Op.EQ, self, other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return compute(Op.NE, self, other) if _is_operand(other) else NotImplemented

    def __iter__(self) -> Iterator[Value]:
        return (self[place] for place in range(self.width))

    __hash__ = object.__hash__
    __array_ufunc__ = None  # so NumPy's scalars defer to these operators

    def __getitem__(self, picks: int | slice | Sequence[int]) -> Value:
        if isinstance(picks, Value):
            picks = picks.__index__()
        if isinstance(picks, slice):
            picks = range(self.width)[picks]
        elif isinstance(picks, int):
            picks = [picks + self.width if picks < 0 else picks]
        return permute([self], picks)

    def to(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self._convert(Op.CAST, dtype, self.width)

    def view(self, dtype: DType) -> Value:
        """The same bits as another type, whose width follows from its size."""
        width, spare = divmod(self.width * self.dtype.bits, dtype.bits)
        if spare:
            raise error(f"{self.ir.type} is not a whole number of {dtype}")
        return self if dtype is self.dtype else self._convert(Op.BITCAST, dtype, width)

    def _convert(self, op: Op, dtype: DType, width: int) -> Value:
        return Value(current().define_pure(ir.Compute, _type(dtype, width), op, (self.ir,)))


def literal(elements: float | Iterable[float], dtype: DType) -> Value:
    least, most = dtype.limits
    if type(elements) is int and dtype.is_integer and least <= elements <= most:
        return Value(current().define_pure(ir.Literal, _type(dtype), (elements,)))
    listed = list(elements) if isinstance(elements, Iterable) else [elements]
    for number in () if dtype.is_float else listed:
        if not least <= number <= most or number != int(number):
            raise error(f"expected {dtype}, got {number}")
    with np.errstate(over="ignore"):
        exact = np.array(listed, dtype.numpy)
    numbers = tuple((exact.astype(np.float64) if dtype.is_float else exact).tolist())
    for number, held in zip(listed, numbers, strict=True) if dtype.wide is not dtype else ():
        if math.isfinite(number) and not math.isfinite(held):
            raise error(f"{number} overflows {dtype}: convert with `to`, or write an infinity")
    return Value(current().define_pure(ir.Literal, _type(dtype, len(numbers)), numbers))


def spread(value: Operand, dtype: DType, width: int = 1) -> Value:
    """A number or a scalar repeated to a width, or a vector of that width as it is."""
    if not isinstance(value, Value):
        if not isinstance(value, _NUMBERS):
            raise error(f"expected {ir.Type(dtype, width)}, got a {type(value).__name__}")
        return literal(value if width == 1 else [value] * width, dtype)
    own = value.ir.type
    if own.dtype is not dtype or own.width not in (1, width):
        raise error(f"expected {ir.Type(dtype, width)}, got {own}")
    return value if own.width == width else value[[0] * width]


def permute(sources: Sequence[Value], picks: Iterable[int]) -> Value:
    """Picks elements from the concatenation of `sources`."""
    chosen, total = tuple(picks), sum([source.width for source in sources])
    if not chosen:
        raise error("a vector has at least one element")
    if len({source.dtype for source in sources}) != 1:
        raise error("a vector is made from values of one type")
    if min(chosen) < 0 or max(chosen) >= total:
        raise error(f"picks {chosen} do not lie within {total} elements")
    if len(sources) == 1 and chosen == tuple(range(total)):
        return sources[0]
    type_ = _type(sources[0].dtype, len(chosen))
    return Value(current().define_pure(ir.Permute, type_, tuple(s.ir for s in sources), chosen))


def join(parts: Sequence[Value]) -> Value:
    return permute(parts, range(sum(part.width for part in parts)))


def compute(op: Op, *operands: Operand) -> Value:
    """Any elementwise operation but a cast, for which there are `to` and `view`."""
    conditions = 1 if op is Op.SELECT else 0
    dtype, width = None, 1
    for place, each in enumerate(operands):
        if isinstance(each, Value):
            width = max(width, each.ir.type.width)
            if dtype is None and place >= conditions:
                dtype = each.ir.type.dtype
    if dtype is None:
        raise error(f"{op.value} needs a run-time operand to take its type from")
    if not _is_defined(op, dtype):
        raise error(f"{op.value} is not defined on {dtype}; convert with `to`")
    if op in _OF_INTEGERS and not isinstance(count := operands[1], Value) and count < 0:
        raise error(f"a shift's count is not negative, unlike {count}")
    dtypes = [DType.BOOL] * conditions + [dtype] * (len(operands) - conditions)
    values = [each.ir for each in map(spread, operands, dtypes, itertools.repeat(width))]
    if conditions and isinstance(operands[0], bool):
        return Value(values[1 if operands[0] else 2])
    trace, type_ = current(), _type(result_type(op, dtypes), width)
    fast = trace.fast_math and type_.dtype.is_float
    return Value(trace.define_pure(ir.Compute, type_, op, tuple(values), fast))


@functools.cache
def _is_defined(op: Op, dtype: DType) -> bool:
    if dtype.is_float:
        return op not in _OF_INTEGERS and op not in _OF_BITS
    return op not in _OF_FLOATS and (dtype.is_integer or op not in _OF_INTEGERS | _OF_NUMBERS)


def select(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    return compute(Op.SELECT, condition, if_true, if_false)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, with one rounding for floats."""
    if any(isinstance(each, Value) and each.dtype.is_float for each in (a, b, c)):
        return compute(Op.FMA, a, b, c)
    return compute(Op.ADD, a * b, c)


def minimum(a: Operand, b: Operand) -> Value:
    return compute(Op.MIN, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return compute(Op.MAX, a, b)


def merge_bits(word: Value, mask: int, fill: int) -> Value:
    """`(word & mask) ^ fill` on a uint32."""
    source = spread(word, DType.U32).ir
    return Value(current().define_pure(ir.MergeBits, source.type, source, mask, fill))


def fold(op: Op, value: Value) -> Value:
    """Combines a vector's elements, pairwise."""
    while value.width > 1:
        half = value.width // 2
        folded = compute(op, value[:half], value[half : 2 * half])
        value = join([folded, value[2 * half]]) if value.width % 2 else folded
    return value
