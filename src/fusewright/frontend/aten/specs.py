"""What PyTorch's tracer knows about each value, as plain data over its symbolic sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from fusewright.core.dtypes import ARITHMETIC_TYPES, DType
from fusewright.core.extents import is_dynamic, larger, smaller
from fusewright.core.formulas import computed, is_open
from fusewright.core.scalar import Op
from fusewright.errors import UnsupportedError
from fusewright.graph.nodes import Shape

Expression = Any  # a number, or a SymPy expression of PyTorch's symbols
Sizes = Mapping[sympy.Symbol, int]  # an int may be a run-time extent


SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
TORCH_TYPES = {dtype: getattr(torch, dtype.value) for dtype in ARITHMETIC_TYPES}
_DTYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
_UNKNOWN_SIZE = 16  # stands for one that depends on data, where any example will do
_MEASURES: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": smaller,
    "Max": larger,
}
# Python's floats. What gives an int ends in a cast.
_IN_FLOATS = {"Add": Op.ADD, "Mul": Op.MUL, "Min": Op.MIN, "Max": Op.MAX, "FloatPow": Op.POW}
_IN_FLOATS |= {"IntTrueDiv": Op.DIV, "FloatTrueDiv": Op.DIV, "OpaqueUnaryFn_sqrt": Op.SQRT}
_IN_FLOATS |= {"ToFloat": Op.CAST, "TruncToInt": Op.CAST}
_IN_FLOATS |= {"FloorToInt": Op.FLOOR, "CeilToInt": Op.CEIL, "RoundToInt": Op.ROUND}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"the element type {dtype} is not supported")
    return _DTYPES[dtype]


def expression_of(value: Any) -> Expression:
    return value.node.expr if isinstance(value, SYMBOLIC) else value


def symbols_in(*expressions: Expression) -> set[sympy.Symbol]:
    return {symbol for each in expressions for symbol in getattr(each, "free_symbols", ())}


def measure(expression: Expression, sizes: Sizes) -> Any:
    """Keeps run-time extents where they can do the arithmetic, and otherwise asks for numbers."""
    if not isinstance(expression, sympy.Basic):
        return expression
    if expression.is_Symbol:
        return sizes[expression]
    if expression.is_Integer:
        return int(expression)
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return math.prod([measure(expression.base, sizes)] * int(expression.exp))
    if (name := type(expression).__name__) in _MEASURES or name in _IN_FLOATS:
        parts = [measure(each, sizes) for each in expression.args]
        if name in _MEASURES and all(isinstance(x, int) or is_dynamic(x) for x in parts):
            return functools.reduce(_MEASURES[name], parts)
        if name in _IN_FLOATS and is_open(*parts):
            step = functools.partial(computed, _IN_FLOATS[name], DType.F64)
            real = functools.reduce(step, parts) if parts[1:] else step(*parts)
            return computed(Op.CAST, DType.I64, real) if name.endswith("ToInt") else real
    known = expression.xreplace({s: sympy.Integer(int(sizes[s])) for s in symbols_in(expression)})
    if known in (sympy.true, sympy.false):
        return bool(known)
    return int(known) if known.is_Integer else float(known)


def examples_in(value: Any) -> dict[sympy.Symbol, int]:
    """The sizes that a traced value's symbols had."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        value = [*value.shape, *value.stride()]
    if isinstance(value, list | tuple):
        return {symbol: size for each in value for symbol, size in examples_in(each).items()}
    if not isinstance(value, SYMBOLIC):
        return {}
    environment = value.node.shape_env
    is_recent = hasattr(environment, "backed_var_to_val")
    known = environment.backed_var_to_val if is_recent else environment.var_to_val
    symbols = [each for each in symbols_in(value.node.expr) if each.is_integer]
    return {symbol: int(known.get(symbol, _UNKNOWN_SIZE)) for symbol in symbols}


@dataclass(frozen=True)
class TensorSpec:
    dtype: DType
    extents: tuple[Expression, ...]
    steps: tuple[Expression, ...]
    order: tuple[int, ...]  # its axes in memory, the outermost first

    @staticmethod
    def of(value: torch.Tensor) -> TensorSpec:
        if value.layout is not torch.strided or value.is_nested or value.is_neg():
            raise UnsupportedError("only tensors that are plain and strided are supported")
        extents, steps = (tuple(map(expression_of, each)) for each in (value.shape, value.stride()))
        sizes = examples_in(value)
        order = sorted(range(value.ndim), key=lambda axis: -measure(steps[axis], sizes))
        return TensorSpec(dtype_of(value.dtype), extents, steps, tuple(order))

    def shape(self, sizes: Sizes) -> Shape:
        return tuple(measure(each, sizes) for each in self.extents)

    def strides(self, sizes: Sizes) -> Shape:
        return tuple(measure(each, sizes) for each in self.steps)

    def dense_strides(self, sizes: Sizes) -> Shape:
        """Those of its elements in the same order, with neither gaps nor overlaps."""
        shape, strides, stride = self.shape(sizes), {}, 1
        for axis in reversed(self.order):
            strides[axis], stride = stride, stride * shape[axis]
        return tuple(strides[axis] for axis in range(len(shape)))


def traced(node: fx.Node) -> Any:
    """The fake tensor, the symbolic number, or the sequence of them that a node gave."""
    return node.meta.get("val")


def is_number(node: fx.Node) -> bool:
    return isinstance(traced(node), (*SYMBOLIC, int, float))
