"""Values that are known while the graph is built, as index arithmetic where they are regular."""

from weakref import WeakKeyDictionary

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.formulas import Formula
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.errors import InputError, ModelError
from fusewright.graph import builder as b
from fusewright.graph import reference
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import Input, Node, Opaque, dimensions_of, in_order

_FED: WeakKeyDictionary[Node, bool] = WeakKeyDictionary()


def is_fed(root: Node) -> bool:
    """Whether an input or a kernel leads to it. Every layer may ask, so answers are kept."""
    for node in () if root in _FED else in_order([root], without=_FED):
        _FED[node] = isinstance(node, Input | Opaque) or any(_FED[each] for each in node.operands)
    return _FED[root]


def folded(node: Node) -> Array:
    """The value of a node that no input leads to."""
    try:
        return reference.fold(node)
    except InputError as error:  # so the model is at fault
        raise ModelError(str(error)) from None


def known_value(x: Proxy) -> Array | None:
    """The value of a tensor that needs no input and no run-time extent."""
    if is_fed(x.node) or any(map(dimensions_of, in_order([x.node]))):
        return None
    return folded(x.node)


def tensor_of(formula: Formula) -> Proxy:
    """The scalar that a kernel computes for it."""

    def operand(x: Formula | Index | float) -> Proxy:
        if isinstance(x, Formula):
            return tensor_of(x)
        return b.iota((), x) if isinstance(x, Index) else b.constant(x, DType.F64)

    operands = [operand(each).cast(formula.dtype) for each in formula.operands]
    return operands[0] if formula.op is Op.CAST else b.apply(formula.op, *operands)


def sparse_table(table: Array) -> tuple[Proxy, Proxy]:
    """Which entries are not negative, and the entries, with any other one in place of the rest.

    Where they fill a strided box in order, as a slice does, neither result is loaded.
    """
    is_set, axes = table >= 0, range(table.ndim)
    lines = [np.flatnonzero(is_set.any(tuple(set(axes) - {axis}))) for axis in axes]
    box, inside, digits = table[np.ix_(*lines)], b.full(table.shape, True, DType.BOOL), []
    for at, line in zip(b.indices_of(table.shape), lines, strict=True):
        first, last = int(line[0]), int(line[-1])
        step = int(line[1]) - first if len(line) > 1 else 1
        if (np.diff(line) != step).any():
            break
        place, phase = b.iota(table.shape, at), b.iota(table.shape, (at - first) % step)
        inside &= (place >= first) & (place <= last) & (phase < 1)
        digits.append((at - first) // step % len(line))
    else:
        if box.min() >= 0 and (entry := b.as_progression(box, digits)) is not None:
            return inside, b.iota(table.shape, entry)
    entries = b.constant(table, DType.I32 if table.max() < 2**31 else DType.I64)
    return entries >= 0, entries
