"""A handle on a node, with arithmetic; and leaves, reads and elementwise operations.

A result with no elements is always an empty constant, so later passes never compute one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from fusewright.core.dtypes import DType
from fusewright.core.extents import ORIGIN, identical, is_dynamic, likely, same
from fusewright.core.index import Index
from fusewright.core.scalar import TRANSCENDENTALS, Op, result_type
from fusewright.errors import ModelError
from fusewright.graph.builder.shapes import common_shape, extents_of
from fusewright.graph.nodes import (
    Constant,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Read,
    Refined,
    Shape,
    axes_of,
)

_FOR_FLOATS = TRANSCENDENTALS | {Op.FMA, Op.SQRT, Op.FLOOR, Op.CEIL, Op.ROUND}
_FOR_BITS = frozenset({Op.AND, Op.OR, Op.XOR, Op.NOT, Op.SHL, Op.SHR})
_FOR_BOOL = frozenset({Op.AND, Op.OR, Op.XOR, Op.NOT, Op.EQ, Op.NE})


@contextmanager
def originating_in(origin: str) -> Iterator[None]:
    """Gives this origin to the nodes that are built inside."""
    token = ORIGIN.set(origin)
    try:
        yield
    finally:
        ORIGIN.reset(token)


def _binary(op: Op, swapped: bool = False) -> Callable[[Proxy, Operand], Proxy]:
    return lambda own, other: apply(op, other, own) if swapped else apply(op, own, other)


@dataclass(frozen=True, eq=False)
class Proxy:
    """Operators broadcast and never promote; a Python number takes the tensor's type."""

    node: Node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def size(self) -> int:
        return self.node.size

    def cast(self, dtype: DType) -> Proxy:
        if dtype is not self.dtype and (dtype.is_coded or self.dtype.is_coded):
            raise ModelError(f"{self.dtype} cannot become {dtype} here; it needs a Cast")
        return self if dtype is self.dtype else _map(Op.CAST, dtype, [self])

    def bitcast(self, dtype: DType) -> Proxy:
        if dtype.bits != self.dtype.bits:
            raise ModelError(f"{self.dtype} and {dtype} differ in width")
        return self if dtype is self.dtype else _map(Op.BITCAST, dtype, [self])

    def widened(self) -> Proxy:
        return self.cast(self.dtype.wide)

    equals = _binary(Op.EQ)
    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, swapped=True)
    __sub__, __rsub__ = _binary(Op.SUB), _binary(Op.SUB, swapped=True)
    __mul__, __rmul__ = _binary(Op.MUL), _binary(Op.MUL, swapped=True)
    __truediv__, __rtruediv__ = _binary(Op.DIV), _binary(Op.DIV, swapped=True)
    __lt__, __gt__ = _binary(Op.LT), _binary(Op.LT, swapped=True)
    __le__, __ge__ = _binary(Op.LE), _binary(Op.LE, swapped=True)
    __and__ = _binary(Op.AND)
    __or__ = _binary(Op.OR)
    __xor__ = _binary(Op.XOR)
    __rshift__ = _binary(Op.SHR)

    def __neg__(self) -> Proxy:
        return apply(Op.NEG, self)

    def __abs__(self) -> Proxy:
        return apply(Op.ABS, self)

    def __invert__(self) -> Proxy:
        return apply(Op.NOT, self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while the graph is built; use where()")

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Operand = Proxy | float


def placeholder(name: str, dtype: DType, shape: Sequence[int]) -> Proxy:
    return Proxy(Input(dtype, extents_of(shape), name, name))


def constant(value: ArrayLike, dtype: DType | None = None) -> Proxy:
    """An array that has the right type already is shared, not copied."""
    if is_dynamic(value):
        return iota((), Index.of(cast(int, value))).cast(dtype or DType.I64)
    with np.errstate(over="ignore"):
        array = np.asarray(value, dtype.numpy if dtype else None)
    return Proxy(Constant(DType.of(array.dtype), extents_of(array.shape), ORIGIN.get(), array))


def empty(shape: Sequence[int], dtype: DType) -> Proxy:
    zeros = np.zeros([likely(extent) for extent in shape], dtype.numpy)
    return Proxy(Constant(dtype, extents_of(shape), ORIGIN.get(), zeros))


def full(shape: Sequence[int], value: float, dtype: DType) -> Proxy:
    return broadcast_to(constant(value, dtype), shape)


def indices_of(shape: Sequence[int]) -> list[Index]:
    """The coordinate of an element in a tensor of this shape."""
    return [axis.index for axis in axes_of(shape)]


def iota(shape: Sequence[int], index: Index) -> Proxy:
    """An expression in `indices_of(shape)`, as int64 data."""
    if 0 in shape:
        return empty(shape, DType.I64)
    return Proxy(Iota(DType.I64, extents_of(shape), ORIGIN.get(), index))


def positions(shape: Sequence[int], axis: int) -> Proxy:
    """Each element's position along one axis."""
    return iota(shape, indices_of(shape)[axis])


def arange(count: int, dtype: DType, start: float = 0, step: float = 1) -> Proxy:
    """Each element is rounded once, if at all. Whole numbers stay index arithmetic."""
    if any(isinstance(x, float) and (x % 1 or abs(x) > 2**31) for x in (start, step)):
        return (positions([count], 0).cast(DType.F64) * step + start).cast(dtype)
    first, stride = (int(x) if isinstance(x, float) else x for x in (start, step))
    return iota([count], indices_of([count])[0] * stride + first).cast(dtype)


def read(x: Proxy, shape: Sequence[int], coordinates: Sequence[Index | Proxy]) -> Proxy:
    """`x` at expressions in `indices_of(shape)`, or at integer tensors of that shape."""
    if 0 in shape:
        return empty(shape, x.dtype)
    if not x.size:
        raise ModelError(f"cannot read elements of the empty tensor {x}")
    if has_shape(x, shape) and list(coordinates) == indices_of(shape):
        return x
    places = tuple(each.node if isinstance(each, Proxy) else each for each in coordinates)
    return Proxy(Read(x.dtype, extents_of(shape), ORIGIN.get(), x.node, places))


def arrange(x: Proxy, shape: Sequence[int], places: Sequence[int]) -> Proxy:
    """Lays axis `i` of `x` along axis `places[i]` of `shape`, and broadcasts over the rest."""
    pairs = list(zip(x.shape, places, strict=True))
    found = [(not identical(n, 1) and same(n, shape[at]), n, at) for n, at in pairs]
    if not all(is_along or same(n, 1) for is_along, n, _ in found):
        raise ModelError(f"the shape {list(x.shape)} does not broadcast to {list(shape)}")
    indices = indices_of(shape)
    return read(x, shape, [indices[at] if is_along else Index.of(0) for is_along, _, at in found])


def has_shape(x: Proxy, shape: Sequence[int]) -> bool:
    """For all sizes."""
    return x.node.extents == tuple(map(Index.of, shape))


def broadcast_to(x: Proxy, shape: Sequence[int]) -> Proxy:
    if has_shape(x, shape):
        return x
    if x.rank > len(shape):
        raise ModelError(f"the shape {list(x.shape)} does not broadcast to {list(shape)}")
    return arrange(x, shape, range(len(shape) - x.rank, len(shape)))


def _map(op: Op, dtype: DType, arguments: Sequence[Proxy]) -> Proxy:
    shape = common_shape(*(each.shape for each in arguments))
    if 0 in shape:
        return empty(shape, dtype)
    nodes = tuple(broadcast_to(each, shape).node for each in arguments)
    return Proxy(Map(dtype, extents_of(shape), ORIGIN.get(), op, nodes))


def of_one_type(*operands: Operand) -> list[Proxy]:
    dtypes = list(dict.fromkeys(each.dtype for each in operands if isinstance(each, Proxy)))
    if len(dtypes) != 1:
        raise ModelError(f"operands must have one type, not {' and '.join(map(str, dtypes))}")
    return [each if isinstance(each, Proxy) else constant(each, dtypes[0]) for each in operands]


def apply(op: Op, *operands: Operand) -> Proxy:
    """Any scalar operation but a select or a cast, elementwise."""
    tensors = of_one_type(*operands)
    dtype = tensors[0].dtype
    refused = _FOR_BITS if dtype.is_float else _FOR_FLOATS
    if op in refused or dtype.is_coded or (dtype is DType.BOOL and op not in _FOR_BOOL):
        raise ModelError(f"{op.value} is not defined for {dtype}")
    return _map(op, result_type(op, [dtype]), tensors)


def where(condition: Proxy, if_true: Operand, if_false: Operand) -> Proxy:
    if condition.dtype is not DType.BOOL:
        raise ModelError(f"a condition must be bool, not {condition.dtype}")
    choices = of_one_type(if_true, if_false)
    return _map(Op.SELECT, choices[0].dtype, [condition, *choices])


def refined(precise: Proxy, plain: Proxy) -> Proxy:
    """`precise`, with a plainer formula for the same value."""
    node = where(constant(True), precise, plain).node
    if not precise.size:
        return precise
    return Proxy(Refined(node.dtype, node.extents, node.origin, Op.SELECT, node.operands))


def maximum(a: Operand, b: Operand) -> Proxy:
    return apply(Op.MAX, a, b)


def minimum(a: Operand, b: Operand) -> Proxy:
    return apply(Op.MIN, a, b)


def finish(
    inputs: Sequence[Proxy], outputs: Mapping[str, Proxy], effects: Sequence[Proxy] = ()
) -> Graph:
    """The graph from these placeholders to these outputs."""
    nodes = tuple(each.node for each in inputs if isinstance(each.node, Input))
    if len(nodes) < len(inputs):
        raise ModelError("the inputs of a graph must be placeholders")
    results = {name: tensor.node for name, tensor in outputs.items()}
    return Graph(nodes, results, tuple(each.node for each in effects))
