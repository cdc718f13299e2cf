"""The scalar operations that every IR shares, and what they mean in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType


class Op(Enum):
    """Operands share one type, which is the result's, unless a comment says otherwise."""

    ADD = "add"  # integers wrap
    SUB = "sub"
    MUL = "mul"
    DIV = "div"  # integers truncate, and give 0 for a zero divisor
    REM = "rem"  # takes the dividend's sign; integers give 0 for a zero divisor
    MAX = "max"  # NaN in either operand wins
    MIN = "min"
    FMA = "fma"  # floats only, as is everything down to ROUND
    POW = "pow"
    EXP = "exp"
    EXP2 = "exp2"  # of float32, and quick: a result below the normal range may be zero
    LOG = "log"
    SQRT = "sqrt"
    TANH = "tanh"
    ERF = "erf"
    SIN = "sin"
    COS = "cos"
    FLOOR = "floor"
    CEIL = "ceil"
    ROUND = "round"  # ties to even
    NEG = "neg"
    ABS = "abs"
    AND = "and"  # integers and bool, down to NOT
    OR = "or"
    XOR = "xor"
    NOT = "not"
    SHL = "shl"  # a count of the type's width or more shifts every bit out
    SHR = "shr"  # arithmetic if signed
    LT = "lt"  # gives bool, down to NE; only NE holds for NaN
    LE = "le"
    EQ = "eq"
    NE = "ne"
    SELECT = "select"  # (bool, if true, if false)
    CAST = "cast"  # rounds once, to nearest even; to an integer truncates and saturates, NaN is 0
    BITCAST = "bitcast"  # the same bits as another type, little-endian

    __hash__ = object.__hash__  # an Enum's own is slow


COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
TRANSCENDENTALS = frozenset({Op.POW, Op.EXP, Op.LOG, Op.TANH, Op.ERF, Op.SIN, Op.COS})


def result_type(op: Op, operands: Sequence[DType]) -> DType:
    """The type of any operation but a cast."""
    return DType.BOOL if op in COMPARISONS else operands[-1]


def divides_integers(op: Op, dtype: DType) -> bool:
    return op in (Op.DIV, Op.REM) and dtype.is_integer


def identity(op: Op, dtype: DType) -> float:
    """What a reduction by ADD, MUL, MAX or MIN gives for no elements."""
    lowest, highest = dtype.limits
    return {Op.ADD: 0, Op.MUL: 1, Op.MAX: lowest, Op.MIN: highest}[op]


def _is_integer(value: Array) -> bool:
    return value.dtype.kind in "iu"


def _remainder(a: Array, b: Array) -> Any:
    if a.dtype.kind != "i":
        return np.fmod(a, b)
    return np.fmod(a, np.where((b == 0) | (b == -1), 1, b).astype(b.dtype))


def _divide(a: Array, b: Array) -> Any:
    if not _is_integer(a):
        return a / b
    if a.dtype.kind == "u":
        return a // b  # NumPy too gives 0 for a zero divisor
    return np.where(b == 0, 0, (a - _remainder(a, b)) // np.where(b == 0, 1, b).astype(b.dtype))


def _to_odd_float32(value: Array) -> Array:
    """An inexact result gets an odd significand, so that rounding it again is not wrong."""
    if _is_integer(value) and value.itemsize == 8:
        low = value.dtype.type(0x7FF)  # what float64 may lose
        sticky = (value | ((value & low) + low)) & ~low
        value = np.where(np.abs(value.astype(np.float64)) < 2.0**53, value, sticky)
    exact = value.astype(np.float64, copy=False)
    nearest = exact.astype(np.float32)
    towards_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(exact))
    return np.asarray(towards_zero | (nearest != exact)).view(np.float32)


def _rounded(value: Array, dtype: DType) -> Array:
    """Some versions of ml_dtypes go through float32, and so round twice."""
    if value.dtype is dtype.numpy:
        return value
    is_from_ml_dtypes = dtype.wide is not dtype and dtype is not DType.F16
    if is_from_ml_dtypes and value.itemsize >= 4 and value.dtype != np.float32:
        value = _to_odd_float32(value)
    elif dtype.wide is not dtype and value.itemsize <= 2 and value.dtype != dtype.numpy:
        value = value.astype(np.float32)  # not every pair of narrow types has a conversion
    return value.astype(dtype.numpy, copy=False)


def _cast(value: Array, dtype: DType) -> Any:
    if dtype is DType.BOOL:
        return value != 0
    if not (dtype.is_integer and DType.of(value.dtype).is_float):
        return _rounded(value.copy() if value.dtype == dtype.numpy else value, dtype)
    lowest, highest = (dtype.numpy.type(limit) for limit in dtype.limits)
    exact = value.astype(np.float64)
    inside = np.where((exact > float(lowest)) & (exact < float(highest)), exact, 0)
    clipped = np.where(exact <= float(lowest), lowest, inside.astype(dtype.numpy))
    return np.where(exact >= float(highest), highest, clipped)


_MEANINGS: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: _divide,
    Op.REM: _remainder,
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
    Op.FMA: lambda a, b, c: a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64),
    Op.POW: np.power,
    Op.EXP: np.exp,
    Op.EXP2: np.exp2,
    Op.LOG: np.log,
    Op.SQRT: np.sqrt,
    Op.TANH: np.tanh,
    Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.ROUND: np.rint,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.SELECT: np.where,
}


_SILENT_ON_INTEGERS = {Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.OR, Op.SHL, Op.SHR, Op.XOR}


def evaluate(op: Op, operands: Sequence[Array], dtype: DType) -> Array:
    """Applies an operation elementwise, and rounds the result to `dtype`."""
    if op is Op.BITCAST:
        return np.asarray(operands[0], order="C").view(dtype.numpy)
    if op in _SILENT_ON_INTEGERS and dtype.is_integer:  # `errstate` takes longer than these do
        return _rounded(np.asarray(_MEANINGS[op](*operands)), dtype)
    with np.errstate(all="ignore"):
        result = _cast(operands[0], dtype) if op is Op.CAST else _MEANINGS[op](*operands)
        return _rounded(np.asarray(result), dtype)
