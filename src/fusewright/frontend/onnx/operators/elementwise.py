"""Arithmetic, comparisons and logic."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.frontend.onnx.call import Call, operator
from fusewright.frontend.onnx.folding import extents_in
from fusewright.frontend.onnx.measures import as_tensor
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import Constant
from fusewright.ops import elementary

_UNARY_OPS = {
    "Abs": Op.ABS, "Neg": Op.NEG, "Exp": Op.EXP, "Log": Op.LOG, "Sqrt": Op.SQRT,
    "Erf": Op.ERF, "Sin": Op.SIN, "Cos": Op.COS, "Floor": Op.FLOOR, "Ceil": Op.CEIL,
    "Round": Op.ROUND, "Not": Op.NOT, "BitwiseNot": Op.NOT,
}  # fmt: skip
_BINARY_OPS = {
    "Add": Op.ADD, "Sub": Op.SUB, "Mul": Op.MUL, "Div": Op.DIV, "And": Op.AND, "Or": Op.OR,
    "Xor": Op.XOR, "BitwiseAnd": Op.AND, "BitwiseOr": Op.OR, "BitwiseXor": Op.XOR,
    "Equal": Op.EQ, "Less": Op.LT, "LessOrEqual": Op.LE,
}  # fmt: skip
_UNARY: dict[str, Callable[..., Proxy]] = {
    **{name: partial(b.apply, op) for name, op in _UNARY_OPS.items()},
    "Acos": elementary.acos,
    "Acosh": elementary.acosh,
    "Asin": elementary.asin,
    "Asinh": elementary.asinh,
    "Atan": elementary.atan,
    "Atanh": elementary.atanh,
    "Cosh": elementary.cosh,
    "Expm1": elementary.expm1,
    "IsNaN": lambda x: b.apply(Op.NE, x, x),
    "Log1p": b.log1p,
    "Reciprocal": lambda x: 1 / x,
    "Sign": elementary.sign,
    "Sinh": elementary.sinh,
    "Tan": elementary.tan,
}
_BINARY: dict[str, Callable[..., Proxy]] = {
    **{name: partial(b.apply, op) for name, op in _BINARY_OPS.items()},
    "Greater": Proxy.__gt__,
    "GreaterOrEqual": Proxy.__ge__,
    "Pow": elementary.power,
}


def _positional(function: Callable[..., Proxy], arity: int, call: Call) -> Proxy:
    return function(*map(call.input, range(arity)))


def _variadic(op: Op, call: Call) -> Proxy:
    return reduce(partial(b.apply, op), call.inputs())


for _arity, _table in enumerate((_UNARY, _BINARY, {"Where": b.where}), 1):
    for _name, _function in _table.items():
        operator(_name)(partial(_positional, _function, _arity))
for _name, _op in {"Sum": Op.ADD, "Max": Op.MAX, "Min": Op.MIN}.items():
    operator(_name)(partial(_variadic, _op))


@operator("Mean")
def _mean(call: Call) -> Proxy:
    terms = call.inputs()
    total = reduce(partial(b.apply, Op.ADD), (term.widened() for term in terms))
    return (total / len(terms)).cast(terms[0].dtype)


@operator("Mod")
def _mod(call: Call) -> Proxy:
    x, divisor = call.input(0), call.input(1)
    if call.flag("fmod"):
        return b.apply(Op.REM, x, divisor)
    rest = b.modulo(x, divisor)
    if (extents := extents_in(x)) and isinstance(divisor.node, Constant) and rest.size == x.size:
        # The formula tests for a remainder of 0, which would give those sizes a plan of their own.
        by = np.broadcast_to(divisor.node.value, rest.shape).ravel().tolist()
        if min(by) > 0:
            remainders = as_tensor([n % each for n, each in zip(extents, by, strict=True)])
            return b.reshape(remainders, rest.shape).cast(x.dtype)
    return elementary.copysign(rest, divisor) if x.dtype.is_float else rest  # for a zero's sign


@operator("BitShift")
def _bit_shift(call: Call) -> Proxy:
    x, count = call.input(0), call.input(1)
    if count.dtype.is_signed:
        count = b.where(count < 0, count.dtype.bits, count)
    return b.apply(call.choice("direction", {"LEFT": Op.SHL, "RIGHT": Op.SHR}), x, count)


@operator("IsInf")
def _is_inf(call: Call) -> Proxy:
    x = call.floats()
    negative, positive = call.flag("detect_negative", True), call.flag("detect_positive", True)
    if negative and positive:
        return abs(x).equals(math.inf)
    if negative or positive:
        return x.equals(math.inf if positive else -math.inf)
    return b.full(x.shape, False, DType.BOOL)
