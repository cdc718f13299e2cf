"""Run-time values and their arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

import numpy as np

from fusewright.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.lang.tracer import current, error, source_line
from fusewright.scalar import TRANSCENDENTALS, Op, result_type

Operand: TypeAlias = "Value | float"

_NUMBERS = int | float | np.number | np.bool_
_OF_FLOATS = TRANSCENDENTALS | {Op.FMA, Op.EXP2, Op.SQRT, Op.FLOOR, Op.CEIL, Op.ROUND}
_OF_INTEGERS = {Op.SHL, Op.SHR}
_OF_BITS = {Op.AND, Op.OR, Op.XOR, Op.NOT}
_OF_NUMBERS = {Op.SUB, Op.NEG, Op.DIV, Op.REM}


class RunTimeValueError(KernelError):
    """Python asked for what only the device will know."""


def _is_operand(thing: object) -> TypeGuard[Operand]:
    return isinstance(thing, Value | _NUMBERS)


def _operator(op: Op, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: compute(op, *((other, self) if swapped else (self, other)))


def _division(*, of_floats: bool, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def divide(self: Value, other: Operand) -> Value:
        if self.dtype.is_float != of_floats:
            raise error(f"`/` divides floats and `//` integers, and this is {self.dtype}")
        return _operator(Op.DIV, swapped=swapped)(self, other)

    return divide


@dataclass(frozen=True, eq=False)
class Value:
    """One thread's scalar or short vector. Scalars and Python numbers spread over vectors.

    `//` and `%` truncate, as the hardware does.
    """

    ir: ir.Value

    @property
    def dtype(self) -> DType:
        return self.ir.type.dtype

    @property
    def width(self) -> int:
        return self.ir.type.width

    __add__ = __radd__ = _operator(Op.ADD)
    __mul__ = __rmul__ = _operator(Op.MUL)
    __sub__ = _operator(Op.SUB)
    __rsub__ = _operator(Op.SUB, swapped=True)
    __truediv__ = _division(of_floats=True)
    __rtruediv__ = _division(of_floats=True, swapped=True)
    __floordiv__ = _division(of_floats=False)
    __rfloordiv__ = _division(of_floats=False, swapped=True)
    __pow__ = _operator(Op.POW)
    __rpow__ = _operator(Op.POW, swapped=True)
    __mod__ = _operator(Op.REM)
    __rmod__ = _operator(Op.REM, swapped=True)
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

    def __neg__(self) -> Value:
        return compute(Op.NEG, self)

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
        return Value(current().define_pure(ir.Compute, ir.Type(dtype, width), op, (self.ir,)))


def literal(elements: float | Iterable[float], dtype: DType) -> Value:
    listed = list(elements) if isinstance(elements, Iterable) else [elements]
    least, most = dtype.limits
    for number in () if dtype.is_float else listed:
        if not least <= number <= most or number != int(number):
            raise error(f"expected {dtype}, got {number}")
    exact = np.array(listed, dtype.numpy)
    numbers = tuple((exact.astype(np.float64) if dtype.is_float else exact).tolist())
    return Value(current().define_pure(ir.Literal, ir.Type(dtype, len(numbers)), numbers))


def spread(value: Operand, dtype: DType, width: int = 1) -> Value:
    """A number or a scalar repeated to a width, or a vector of that width as it is."""
    if not isinstance(value, Value):
        if not isinstance(value, _NUMBERS):
            raise error(f"expected {ir.Type(dtype, width)}, got a {type(value).__name__}")
        return literal([value] * width, dtype)
    if value.dtype is not dtype or value.width not in (1, width):
        raise error(f"expected {ir.Type(dtype, width)}, got {value.ir.type}")
    return value if value.width == width else value[[0] * width]


def permute(sources: Sequence[Value], picks: Iterable[int]) -> Value:
    """Picks elements from the concatenation of `sources`."""
    chosen, total = tuple(picks), sum(source.width for source in sources)
    if not chosen:
        raise error("a vector has at least one element")
    if len({source.dtype for source in sources}) != 1:
        raise error("a vector is made from values of one type")
    if not all(0 <= pick < total for pick in chosen):
        raise error(f"picks {chosen} do not lie within {total} elements")
    if len(sources) == 1 and chosen == tuple(range(total)):
        return sources[0]
    type_ = ir.Type(sources[0].dtype, len(chosen))
    return Value(current().define_pure(ir.Permute, type_, tuple(s.ir for s in sources), chosen))


def join(parts: Sequence[Value]) -> Value:
    return permute(parts, range(sum(part.width for part in parts)))


def compute(op: Op, *operands: Operand) -> Value:
    """Any elementwise operation but a cast, for which there are `to` and `view`."""
    conditions = 1 if op is Op.SELECT else 0
    typed = [each for each in operands[conditions:] if isinstance(each, Value)]
    if not typed:
        raise error(f"{op.value} needs a run-time operand to take its type from")
    width = max(each.width for each in operands if isinstance(each, Value))
    dtypes = [DType.BOOL] * conditions + [typed[0].dtype] * (len(operands) - conditions)
    if not _is_defined(op, dtypes[-1]):
        raise error(f"{op.value} is not defined on {dtypes[-1]}; convert with `to`")
    values = tuple(spread(*pair, width).ir for pair in zip(operands, dtypes, strict=True))
    type_ = ir.Type(result_type(op, dtypes), width)
    fast = current().fast_math and type_.dtype.is_float
    return Value(current().define_pure(ir.Compute, type_, op, values, fast))


def _is_defined(op: Op, dtype: DType) -> bool:
    if dtype.is_float:
        return op not in _OF_INTEGERS and op not in _OF_BITS
    return op not in _OF_FLOATS and (dtype.is_integer or op not in _OF_INTEGERS | _OF_NUMBERS)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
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
