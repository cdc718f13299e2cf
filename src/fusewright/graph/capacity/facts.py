"""What is known about a tensor along each axis: whether it varies, and what its dead end holds.

A softmax is masked once, with minus infinity in its scores. Its weights are then zero by
themselves, so its sums keep the form in which attention is recognised.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.graph.nodes import Constant, Iota, Map, Node, Read, Reduce, underlying


class Facts:
    def __init__(self, order: Sequence[Node]) -> None:
        self.varying: dict[Node, set[int]] = {}
        self.dead: dict[Node, dict[int, float]] = {}  # zero or minus infinity, by axis
        self.scores = {
            node.source
            for node in order
            if isinstance(node, Reduce)
            and node.op is Op.MAX
            and node.source.extents[-1].terms
            and _has_infinity(node)
        }
        for node in order:
            self.varying[node] = self._varying(node)
            self.dead[node] = {
                axis: value
                for axis, extent in enumerate(node.extents)
                if extent.terms and (value := self._dead(node, axis)) is not None
            }
            if node in self.scores:
                self.varying[node].add(node.rank - 1)
                self.dead[node] = {node.rank - 1: -math.inf}

    def _varying(self, node: Node) -> set[int]:
        def used(index: Index | Node) -> set[int]:
            if isinstance(index, Node):
                return self.varying[index]
            return {place for place, axis in enumerate(node.axes) if axis in index.free}

        match node:
            case Iota():
                return used(node.index)
            case Map():
                return set().union(*map(used, node.arguments))
            case Read():
                return set().union(*(used(node.coordinates[a]) for a in self.varying[node.source]))
        return set(range(node.rank))

    def _dead(self, node: Node, axis: int) -> float | None:
        if isinstance(node, Read):
            if isinstance(node.source, Constant) and not node.source.rank:
                return None if node.source.value else 0
            for place, held in self.dead[node.source].items():
                whole = node.source.extents[place] is node.extents[axis]
                if whole and node.coordinates[place] is node.axes[axis].index:
                    return held
        if not (isinstance(node, Map) and _has_infinity(node)):
            return None
        arguments = node.arguments
        if node.op in (Op.ADD, Op.MUL) and axis not in self.varying[arguments[0]]:
            arguments = arguments[::-1]
        values = [self.dead[each].get(axis) for each in arguments]
        is_uniform = axis not in self.varying[arguments[-1]]
        match node.op, values:
            case Op.CAST, [value]:
                return value
            case Op.ADD | Op.SUB, [value, _] if value == -math.inf and is_uniform:
                return value
            case Op.MUL | Op.DIV, [value, _] if value == -math.inf and _is_positive(arguments[1]):
                return value
            case Op.EXP, [value] if value == -math.inf:
                return 0
            case Op.MUL | Op.DIV, [0, _] if is_uniform and axis in self.varying[node]:
                return 0
            case Op.SELECT, [_, 0, 0]:
                return 0
        return None


def _is_positive(node: Node) -> bool:
    number = underlying(node)
    return isinstance(number, Constant) and number.size == 1 and 0 < number.value.item() < math.inf


def _has_infinity(node: Node) -> bool:
    return node.dtype.is_float and node.dtype.bits >= 16
