"""Chooses which float32 nodes become 16-bit.

A node is 16-bit if its range is ordinary and its operands are 16-bit already. Any other stays
float32, and is rounded only where it has to be stored: on the way into a matmul, or around one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.scalar import COMPARISONS, Op
from fusewright.graph.nodes import Constant, Input, Map, Node, Opaque, Read, Reduce
from fusewright.graph.precision.products import factors_of
from fusewright.graph.precision.ranges import Magnitude, Ranges, is_exact_cast

_FEW_ELEMENTS = 16  # a constant this small saves nothing by being rounded
_FEW_COORDINATES = 4  # a sum this short may transform positions

# These turn a small error in their operand into a large one.
_STEPWISE = frozenset({Op.FLOOR, Op.CEIL, Op.ROUND, Op.REM, Op.SIN, Op.COS, Op.BITCAST})
# These need each element of a constant to be right, where a weight need only be right as a whole.
_ELEMENTWISE_EXACT = COMPARISONS | {Op.SQRT, Op.LOG, Op.POW, Op.DIV}


def _floats(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.dtype is DType.F32]


class Choice:
    def __init__(self, order: Sequence[Node], dtype: DType) -> None:
        self._dtype, self._ranges = dtype, Ranges(order, dtype)
        self._exact = self._find_exact(order)
        sums = {n for n in order if n not in self._exact and self._ranges.can_narrow_product(n)}
        self._products = sums | {node.operands[0] for node in sums}
        self.wanted = self._find_wanted(order, sums)  # someone reads these in 16 bits
        self.lossless: set[Node] = set()  # these are the same in either type
        self.narrow: set[Node] = set()  # everyone reads these in 16 bits
        self.rounded: set[Node] = set()  # those of them that are computed in float32 first
        for node in _floats(order):
            if self._is_lossless(node):
                self.lossless.add(node)
            elif self._is_narrow(node):
                self.narrow.add(node)
            elif node in self.wanted and self._is_activation(node) and not self.only_moves(node):
                self.narrow.add(node)
                self.rounded.add(node)

    def only_moves(self, node: Node) -> bool:
        """Whether a node is a view, a gather, a pad or a concatenation."""
        if isinstance(node, Map):
            return node.op is Op.SELECT and node.arguments[0] in self._ranges.known
        return isinstance(node, Read)

    def has_narrow_operands(self, node: Node) -> bool:
        return all(each in self.narrow or each in self.lossless for each in _floats(node.operands))

    def _find_exact(self, order: Sequence[Node]) -> set[Node]:
        """Index arithmetic, phases and the like, back as far as a matmul."""
        exact: set[Node] = set()
        for node in reversed(order):
            operands = _floats(node.operands)
            if (
                node in exact
                and factors_of(node)
                and likely(operands[0].shape[-1]) > _FEW_COORDINATES
            ):
                exact.remove(node)
            elif node in exact:
                exact.update(operands)
            elif isinstance(node, Opaque):  # it would only widen its weights again
                exact.update(self._ranges.known.intersection(operands))
            elif isinstance(node, Map):
                if node.op in _STEPWISE or (node.op is Op.CAST and node.dtype.is_integer):
                    exact.update(operands)
                elif node.op in _ELEMENTWISE_EXACT:
                    exact.update(self._ranges.known.intersection(operands))
        return exact

    def _find_wanted(self, order: Sequence[Node], sums: set[Node]) -> set[Node]:
        stage: dict[Node, int] = {}  # how many matmuls lie on the longest way to a node
        for node in order:
            stage[node] = max(map(stage.__getitem__, node.operands), default=0) + (node in sums)
        wanted = {factor for node in sums for factor in factors_of(node)}
        for node in reversed(order):
            for operand in _floats(node.operands):
                outlasts_a_matmul = stage[operand] < stage[node] and self._is_activation(operand)
                if outlasts_a_matmul or (node in wanted and self.only_moves(node)):
                    wanted.add(operand)
        return wanted

    def _is_activation(self, node: Node) -> bool:
        is_given = isinstance(node, Input) or node in self._ranges.known
        return not is_given and node not in self._exact and self._ranges[node] is Magnitude.ORDINARY

    def _is_lossless(self, node: Node) -> bool:
        if isinstance(node, Constant) and node.size <= _FEW_ELEMENTS:
            with np.errstate(over="ignore"):
                kept = node.value.astype(self._dtype.numpy).astype(np.float32)
            return np.array_equal(kept, node.value, equal_nan=True)
        return is_exact_cast(node) or (isinstance(node, Read) and node.source in self.lossless)

    def _is_narrow(self, node: Node) -> bool:
        if isinstance(node, Read):
            return node.source in self.narrow
        if node in self._products or node in self._exact:
            return node in self._products
        if isinstance(node, Constant):
            return node.size > _FEW_ELEMENTS and node in self._ranges.convertible
        computes = isinstance(node, Map | Reduce) and bool(_floats(node.operands))
        return (
            computes and self._ranges[node] is Magnitude.ORDINARY and self.has_narrow_operands(node)
        )
