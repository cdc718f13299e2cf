"""Integer tensors that are index arithmetic in disguise, as what Range and Expand give is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.core.strides import span
from fusewright.graph import builder as b
from fusewright.graph.nodes import Constant, Iota, Map, Node, Read

_DEEPEST = 4  # steps of arithmetic, each of which may fork


class IntegerAt(NamedTuple):
    value: Index | None  # unless it is data
    axes: frozenset[Axis]  # that it may vary along


def element_of(node: Node, at: Sequence[Index], depth: int = 0) -> IntegerAt:
    """A node at a coordinate. It may assume that a test gives the same all over."""
    while True:
        own = dict(zip(node.axes, at, strict=True))
        if isinstance(node, Read) and len(node.operands) == 1:
            at = [each.substitute(own) for each in node.coordinates if isinstance(each, Index)]
            node = node.source
        elif (
            isinstance(node, Map)
            and node.op is Op.SELECT
            and (outcome := _outcome(node.arguments[0], at, depth + 1)) is not None
        ):
            node = node.arguments[1 if outcome else 2]
        else:
            break
    index = node.index.substitute(own) if isinstance(node, Iota) else _computed(node, at, depth)
    used = at if index is None else [index]
    return IntegerAt(index, frozenset().union(*(each.free for each in used)))


def _operands(node: Map, at: Sequence[Index], depth: int) -> list[Index] | None:
    if depth > _DEEPEST:
        return None
    found = [element_of(each, at, depth + 1).value for each in node.arguments]
    indices = [each for each in found if each is not None]
    return indices if len(indices) == len(found) else None


def _computed(node: Node, at: Sequence[Index], depth: int) -> Index | None:
    if node.dtype not in (DType.I32, DType.I64) or not node.size:
        return None
    if isinstance(node, Constant):
        if all(not each.terms for each in at):
            return Index.of(int(node.value[tuple(each.constant for each in at)]))
        return b.as_progression(node.value, at)
    if not isinstance(node, Map):
        return None
    match node.op, _operands(node, at, depth):
        case Op.CAST, [x]:
            index = x
        case Op.ADD, [x, y]:
            index = x + y
        case Op.SUB, [x, y]:
            index = x - y
        case Op.MUL, [x, y] if not (x.free and y.free):
            index = y * x.number if y.free else x * y.number
        case _:
            return None
    least, most = map(int, node.dtype.limits)
    return index if stays_within(index, least, most + 1) else None


def _outcome(test: Node, at: Sequence[Index], depth: int) -> bool | None:
    if not (isinstance(test, Map) and test.op in (Op.LT, Op.LE)):
        return None
    if (sides := _operands(test, at, depth)) is None:
        return None
    least, most = (end.number for end in span(sides[1] - sides[0] - (test.op is Op.LT)))
    return True if keeps_below(-1, least) else False if keeps_below(most, 0) else None


def keeps_below(a: int, b: int) -> bool:
    """Whether `a < b` now, which is then assumed. If not, nothing is: that side suits any size."""
    return likely(a) < likely(b) and a < b


def stays_within(index: Index, start: int, stop: int) -> bool:
    least, most = (end.number for end in span(index))
    return likely(most) < likely(stop) and keeps_below(start - 1, least) and most < stop
