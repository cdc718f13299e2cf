"""Elementwise operators, with PyTorch's promotion of types."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.formulas import is_open
from fusewright.core.scalar import Op
from fusewright.frontend.aten.registry import Result, Value, converted, lowers, require
from fusewright.frontend.aten.specs import TORCH_TYPES, dtype_of
from fusewright.graph.builder import (
    Proxy,
    apply,
    ceil,
    clip,
    constant,
    exp,
    floor,
    full,
    log,
    log1p,
    maximum,
    minimum,
    modulo,
    sqrt,
    tanh,
    where,
)
from fusewright.graph.nodes import Constant
from fusewright.ops import activations
from fusewright.ops import elementary as f


def operands(dtype: DType, *values: Value) -> list[Proxy]:
    """In `dtype`, or in its wide type if a scalar needs that: PyTorch does not round those."""

    def is_exact(value: Value) -> bool:
        if isinstance(value, Proxy):
            return value.dtype is dtype or not (value.dtype.is_float or value.rank == 0)
        if is_open(value):
            return False
        rounded = converted(value, dtype).node
        return isinstance(rounded, Constant) and float(rounded.value) == value

    if dtype is DType.BOOL:  # which has no arithmetic
        return [converted(each, dtype).cast(DType.U8) for each in values]
    common = dtype if all(map(is_exact, values)) else dtype.wide
    return [converted(each, common) for each in values]


def _promoted(a: Value, b: Value) -> list[Proxy]:
    def stand_in(value: Value) -> Any:
        if not isinstance(value, Proxy):
            return 0 if is_dynamic(value) else 0.0 if is_open(value) else value
        return torch.empty([1] * value.rank, dtype=TORCH_TYPES[value.dtype], device="meta")

    dtype = dtype_of(torch.result_type(stand_in(a), stand_in(b)))
    pair = [converted(each, dtype) for each in (a, b)]
    return [each.cast(DType.U8) for each in pair] if dtype is DType.BOOL else pair


_IN_RESULT_TYPE: dict[str, Callable[..., Proxy]] = {
    "abs": abs,
    "neg": operator.neg,
    "relu": activations.relu,
    "sign": lambda x: where((x > 0) | (x < 0), f.sign(x), 0),
    "mul": operator.mul,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: where(a.equals(a) & ~(b > a), a, b),
    "fmin": lambda a, b: where(a.equals(a) & ~(b < a), a, b),
    "bitwise_left_shift __lshift__": partial(apply, Op.SHL),
    "bitwise_right_shift __rshift__": partial(apply, Op.SHR),
}
_IN_WIDE_TYPE: dict[str, Callable[..., Proxy]] = {
    **{op.value: partial(apply, op) for op in (Op.ERF, Op.SIN, Op.COS)},
    **{each.__name__: each for each in (exp, log, log1p, sqrt, tanh, activations.sigmoid)},
    **{each.__name__: each for each in (f.asin, f.acos, f.atan, f.sinh, f.cosh, f.tan)},
    **{each.__name__: each for each in (f.asinh, f.acosh, f.atanh, f.log2, f.log10)},
    **{each.__name__: each for each in (f.expm1, f.atan2, f.hypot, f.copysign)},
    "exp2": lambda x: f.power(constant(2, x.dtype), x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "silu": activations.swish,
}
_ROUNDINGS: dict[str, Callable[..., Proxy]] = {
    "floor": floor,
    "ceil": ceil,
    "round.default": partial(apply, Op.ROUND),
    "trunc": f.trunc,
}
_COMPARISONS: dict[str, Callable[..., Proxy]] = {
    "eq": Proxy.equals,
    "ne": partial(apply, Op.NE),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}
_OF_ROUNDED_SCALARS: dict[str, Callable[..., Proxy]] = {
    "fmod": partial(apply, Op.REM),
    "remainder": modulo,
    "bitwise_and logical_and": operator.and_,
    "bitwise_or logical_or": operator.or_,
    "bitwise_xor logical_xor": operator.xor,
    "bitwise_not logical_not": operator.invert,
}


def _in_result_type(function: Callable[..., Proxy], result: Result, *values: Value) -> Proxy:
    return function(*operands(result.dtype, *values))


def _in_wide_type(function: Callable[..., Proxy], result: Result, *values: Value) -> Proxy:
    return function(*operands(result.dtype.wide, *values))


def _rounding(function: Callable[..., Proxy], result: Result, x: Proxy) -> Proxy:
    return function(x) if x.dtype.is_float else x


def _comparison(function: Callable[..., Proxy], result: Result, a: Value, b: Value) -> Proxy:
    return function(*_promoted(a, b))


def _of_rounded_scalars(function: Callable[..., Proxy], result: Result, *values: Value) -> Proxy:
    return function(*(converted(each, result.dtype) for each in values))


for _kind, _table in (
    (_in_result_type, _IN_RESULT_TYPE),
    (_in_wide_type, _IN_WIDE_TYPE),
    (_rounding, _ROUNDINGS),
    (_comparison, _COMPARISONS),
    (_of_rounded_scalars, _OF_ROUNDED_SCALARS),
):
    for _names, _function in _table.items():
        lowers(_names)(partial(_kind, _function))


def _is_one(number: float) -> bool:
    return not is_open(number) and number == 1


@lowers("add")
def _add(result: Result, a: Value, b: Value, alpha: float = 1) -> Proxy:
    a, b, factor = operands(result.dtype, a, b, alpha)
    return a + (b if _is_one(alpha) else b * factor)


@lowers("sub")
def _sub(result: Result, a: Value, b: Value, alpha: float = 1) -> Proxy:
    a, b, factor = operands(result.dtype, a, b, alpha)
    return a - (b if _is_one(alpha) else b * factor)


@lowers("div true_divide")
def _div(result: Result, a: Value, b: Value, rounding_mode: str | None = None) -> Proxy:
    a, b = operands(result.dtype, a, b)
    if rounding_mode == "floor":
        return f.floor_divide(a.widened(), b.widened())
    return f.trunc(a / b) if rounding_mode and a.dtype.is_float else a / b


@lowers("floor_divide")
def _floor_divide(result: Result, a: Value, b: Value) -> Proxy:
    return _div(result, a, b, "floor")


@lowers("pow")
def _pow(result: Result, base: Value, exponent: Value) -> Proxy:
    x, power = operands(result.dtype.wide, base, exponent)
    is_known = not (isinstance(exponent, Proxy) or is_open(exponent))
    if is_known and exponent in (0.5, -0.5):
        return sqrt(x) if exponent == 0.5 else 1 / sqrt(x)
    if is_known and exponent == -2 and x.dtype.is_float:
        return 1 / (x * x)
    return f.power(x, power)


@lowers("round.decimals")
def _round(result: Result, x: Proxy, decimals: int) -> Proxy:
    x, scale = x.widened(), 10.0 ** abs(decimals)
    if decimals < 0:
        return apply(Op.ROUND, x / scale) * scale
    return apply(Op.ROUND, x * scale) / scale


@lowers("isnan")
def _isnan(result: Result, x: Proxy) -> Proxy:
    return apply(Op.NE, x, x)


@lowers("isinf")
def _isinf(result: Result, x: Proxy) -> Proxy:
    return abs(x.widened()).equals(math.inf) if x.dtype.is_float else apply(Op.NE, x, x)


@lowers("signbit")
def _signbit(result: Result, x: Proxy) -> Proxy:
    return f.is_negative(x) if x.dtype.is_float or x.dtype.is_signed else apply(Op.NE, x, x)


@lowers("where.self")
def _where(result: Result, condition: Proxy, a: Value, b: Value) -> Proxy:
    return where(condition.cast(DType.BOOL), *(converted(x, result.dtype) for x in (a, b)))


@lowers("clamp")
def _clamp(result: Result, x: Proxy, min: Value | None = None, max: Value | None = None) -> Proxy:
    low, high = (None if each is None else converted(each, result.dtype) for each in (min, max))
    return clip(x.cast(result.dtype), low, high)


@lowers("hardtanh")
def _hardtanh(result: Result, x: Proxy, min_val: float = -1, max_val: float = 1) -> Proxy:
    return _clamp(result, x, min_val, max_val)


@lowers("gelu")
def _gelu(result: Result, x: Proxy, approximate: str = "none") -> Proxy:
    return (activations.gelu_tanh if approximate == "tanh" else activations.gelu)(x)


@lowers("leaky_relu")
def _leaky_relu(result: Result, x: Proxy, negative_slope: float = 0.01) -> Proxy:
    return activations.leaky_relu(x, negative_slope)


@lowers("elu")
def _elu(
    result: Result, x: Proxy, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> Proxy:
    return activations.elu(x, alpha, scale, input_scale)


@lowers("_to_copy prims::convert_element_type")
def _to_copy(result: Result, x: Proxy, *_: object, **__: object) -> Proxy:
    return converted(x, result.dtype)


@lowers("native_dropout")
def _dropout(result: Result, x: Proxy, p: float, train: bool | None) -> list[Proxy]:
    require(train is False, "dropout in training mode")
    return [x, full(x.shape, True, DType.BOOL)]
