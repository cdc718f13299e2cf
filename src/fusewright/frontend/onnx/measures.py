"""Shape arithmetic on run-time extents: small tensors of numbers, `Extent`s and `Formula`s."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from fusewright.core import scalar
from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import NeedsSizes, is_dynamic, larger, smaller
from fusewright.core.formulas import computed, is_open
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.graph import builder
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import (
    Constant,
    Input,
    Iota,
    Map,
    Node,
    Read,
    Reduce,
    Scan,
    dimensions_of,
    in_order,
)
from fusewright.ops.progressions import element_of

_MOST_ELEMENTS = 256


def _truncated(a: int, b: int) -> int:
    return (a // b if a >= 0 else -(-a // b)) if b > 0 else -_truncated(a, -b)


_OPERATIONS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.DIV: _truncated,
    Op.REM: lambda a, b: a - _truncated(a, b) * b,
    Op.MIN: smaller,
    Op.MAX: larger,
    Op.ABS: abs,
    Op.CAST: lambda a: a,
}


def as_tensor(extents: Sequence[int]) -> Proxy:
    if not is_dynamic(*extents):
        return builder.constant(extents, DType.I64)
    return builder.concat([builder.iota([1], Index.of(extent)) for extent in extents], 0)


def varying(order: Sequence[Node]) -> set[Node]:
    """Those that an input or a run-time extent leads to, of nodes whose operands come first."""
    found: set[Node] = set()
    for node in order:
        if isinstance(node, Input) or dimensions_of(node) or found.intersection(node.operands):
            found.add(node)
    return found


def evaluate(root: Node, known: Mapping[Node, Array] = MappingProxyType({})) -> Array:
    """An array of objects, for a node that no input leads to. It may add assumptions."""
    order = in_order([root], without=known)
    values = {each: known[each] for node in order for each in node.operands if each in known}
    for node in order:
        if (elements := _elements(node, values)) is not None:
            values[node] = np.fromiter(elements, object, len(elements)).reshape(node.shape)
    if root not in values:
        raise NeedsSizes(set().union(*map(dimensions_of, in_order([root]))))
    return values[root]


def _elements(node: Node, values: dict[Node, Array]) -> list[Any] | None:
    if is_dynamic(*node.shape) or node.size > _MOST_ELEMENTS:
        return None
    points = list(np.ndindex(node.shape))
    if not all(each in values for each in node.operands):  # such as the last of a Range
        found = [element_of(node, [*map(Index.of, point)]).value for point in points]
        return None if None in found else [each.number for each in found if each is not None]

    def at(index: Index | Node, point: tuple[int, ...]) -> Any:
        if isinstance(index, Node):
            return values[index][point]
        return index.substitute(dict(zip(node.axes, point, strict=True))).number

    match node:
        case Constant():
            return list(node.value.reshape(-1).tolist())
        case Iota():
            return [at(node.index, point) for point in points]
        case Read():
            places = ([int(at(each, point)) for each in node.coordinates] for point in points)
            return [values[node.source][tuple(place)] for place in places]
        case Map():
            types = [each.dtype for each in node.arguments]
            rows = ([values[each][point] for each in node.arguments] for point in points)
            results = [_applied(node.op, row, types, node.dtype) for row in rows]
            return None if None in results else results
        case Reduce() if node.dtype.is_integer:
            results = [scalar.identity(node.op, node.dtype)] * len(points)
            for place, point in enumerate(points):
                for each in values[node.source][point]:
                    results[place] = _OPERATIONS[node.op](results[place], each)
            return results
        case Scan() if node.dtype.is_integer:
            return [_running(node, values[node.source], point) for point in points]
    return None


def _running(node: Scan, terms: Array, point: tuple[int, ...]) -> Any:
    own = point[node.axis]
    line = np.moveaxis(terms, node.axis, -1)[point[: node.axis] + point[node.axis + 1 :]]
    counted = line[own + node.exclusive :] if node.reverse else line[: own + 1 - node.exclusive]
    return functools.reduce(_OPERATIONS[node.op], counted, scalar.identity(node.op, node.dtype))


def _applied(op: Op, operands: list[Any], types: list[DType], dtype: DType) -> Any:
    if scalar.divides_integers(op, dtype) and not operands[1]:
        return None  # an error, once the sizes are numbers
    if not is_open(*operands):
        arrays = [np.asarray(x, each.numpy) for x, each in zip(operands, types, strict=True)]
        return scalar.evaluate(op, arrays, dtype).item()
    if op not in (Op.SELECT, Op.BITCAST) and any(each.is_float for each in (dtype, *types)):
        return computed(op, dtype, *operands)
    if op is Op.SELECT:
        return operands[1 if operands[0] else 2]
    if op is Op.CAST and dtype is DType.BOOL:
        return bool(operands[0])
    if op not in _OPERATIONS or not (dtype.is_integer or op in scalar.COMPARISONS):
        return None
    result = _OPERATIONS[op](*operands)
    least, most = dtype.limits
    return result if least <= result <= most else None  # it would wrap
