"""Scales and zero points: small tensors that are broadcast over large ones."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from fusewright.core.dtypes import Array
from fusewright.core.extents import greatest
from fusewright.core.index import ZERO, Index
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.known import is_fed, known_value

_DEEPEST = 24  # nodes that are looked into
_MOST_FOLDED = 1 << 18  # elements, of which each plan keeps a copy


def compact(root: g.Node) -> Proxy:
    """The same values, with an extent of 1 along each axis that they are only repeated along."""

    @cache
    def visit(node: g.Node, depth: int) -> Proxy:
        if not depth or not isinstance(node, g.Read | g.Map):
            return Proxy(node)
        parts = [visit(each, depth - 1) for each in node.operands]
        return _of_map(node, parts) if isinstance(node, g.Map) else _of_read(node, *parts)

    return visit(root, _DEEPEST)


def _of_map(node: g.Map, parts: list[Proxy]) -> Proxy:
    if b.has_shape(Proxy(node), shape := _joint_shape(node, parts)):
        return Proxy(node)
    arguments = tuple(b.broadcast_to(each, shape).node for each in parts)
    return Proxy(replace(node, extents=arguments[0].extents, arguments=arguments))


def _of_read(node: g.Read, source: Proxy, *indices: Proxy) -> Proxy:
    looked_up = iter(indices)
    given = [each if isinstance(each, Index) else next(looked_up) for each in node.coordinates]
    at = [ZERO if is_single(n) else each for each, n in zip(given, source.shape, strict=True)]
    moved = {axis for each in at if isinstance(each, Index) for axis in each.free}
    others = _joint_shape(node, [each for each in at if isinstance(each, Proxy)])
    shape = [a.size if a in moved else n for a, n in zip(node.axes, others, strict=True)]
    if b.has_shape(Proxy(node), shape):
        return Proxy(node)
    return b.read(
        source, shape, [x if isinstance(x, Index) else b.broadcast_to(x, shape) for x in at]
    )


def _joint_shape(node: g.Node, parts: list[Proxy]) -> list[int]:
    return [
        1 if all(is_single(part.shape[place]) for part in parts) else extent
        for place, extent in enumerate(node.shape)
    ]


def is_single(extent: int) -> bool:
    return greatest(extent) == 1


def value_of(x: Proxy) -> Array | None:
    """Its values in compact form, if they are few, and known at compile time."""
    if is_fed(x.node):
        return None
    if isinstance(source := (small := compact(x.node)).node, g.Constant):
        return source.value
    return known_value(small) if greatest(small.size) <= _MOST_FOLDED else None


def number_in(node: g.Node) -> float | None:
    """The one number that it is everywhere."""
    if (number := g.number_of(node)) is not None:
        return number
    if is_fed(node) or not is_single((small := compact(node)).size):
        return None
    value = known_value(small)
    return None if value is None else float(value.flat[0])


def precomputed(x: Proxy) -> Proxy:
    """In compact form, and as one constant if it can be."""
    value = value_of(x)
    return compact(x.node) if value is None else b.constant(value)


def unless_zero(x: Proxy) -> Proxy | None:
    small = precomputed(x)
    return None if isinstance(small.node, g.Constant) and not small.node.value.any() else small
