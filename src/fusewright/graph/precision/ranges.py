"""Which float32 values might not fit in 16 bits, judged by how they are made.

The model's inputs, and the results of its matmuls, are taken to fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.scalar import Op
from fusewright.graph.nodes import Constant, Input, Map, Node, Opaque, Read, Reduce, Scan
from fusewright.graph.precision.products import factors_of, unviewed

_HEADROOM = 16
_SURELY_A_MASK = -1e9


class Magnitude(IntEnum):
    """A later one is more of a danger."""

    ORDINARY = 0
    RECIPROCAL = 1  # a factor that brings what it multiplies back to an ordinary range
    UNBOUNDED = 2  # squares, exponentials, sums and counts
    TINY = 3  # these two are scaled by, or made of, a constant near or past the type's limits
    HUGE = 4


def _extremes(values: Array) -> tuple[float, float]:
    """The least and the greatest finite value, with zero among them."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    return (low, high) if np.isfinite(high - low) else _extremes(values[np.isfinite(values)])


def is_exact_cast(node: Node) -> bool:
    """Whether a node converts values that both 16-bit types hold exactly."""
    return isinstance(node, Map) and node.op is Op.CAST and node.arguments[0].dtype.bits == 8


class Ranges:
    def __init__(self, order: Sequence[Node], dtype: DType) -> None:
        self._largest = dtype.largest_finite
        self._ranges: dict[Node, Magnitude] = {}
        self.known: set[Node] = set()  # these depend on no input
        self.convertible: set[Node] = set()  # constants that fit, and masks, which are clamped
        for node in order:
            if not isinstance(node, Input | Opaque) and self.known.issuperset(node.operands):
                self.known.add(node)
            if node.dtype is DType.F32:
                self._ranges[node] = self._judge(node)

    def __getitem__(self, node: Node) -> Magnitude:
        return self._ranges[node]

    def can_narrow_product(self, node: Node) -> bool:
        """Whether a node is a matmul or a convolution whose operands can be rounded."""
        factors = factors_of(node)
        return bool(factors) and all(map(self._can_be_operand, factors))

    def _can_be_operand(self, factor: Node) -> bool:
        match unviewed(factor):
            case Map(op=Op.EXP, arguments=(exponent,)):  # safe only with a maximum taken off
                return isinstance(exponent, Map) and exponent.op is Op.SUB
            case Map(op=Op.CAST, arguments=(source,)) if source.dtype.is_integer:
                return source.dtype.bits == 8
        # What is multiplied elementwise, with no view between, may be a weighted variance.
        return self[factor] <= (
            Magnitude.UNBOUNDED if isinstance(factor, Read) else Magnitude.ORDINARY
        )

    def _judge(self, node: Node) -> Magnitude:
        match node:
            case Constant():
                return self._of_constant(node)
            case Read() | Reduce(op=Op.MAX | Op.MIN) | Scan(op=Op.MAX | Op.MIN):
                return self[node.source]
            case Reduce() | Scan() if not self.can_narrow_product(node):
                return max(self[node.source], Magnitude.UNBOUNDED)
            case Map():
                return self._of_map(node)
        return Magnitude.ORDINARY

    def _of_constant(self, node: Constant) -> Magnitude:
        low, high = _extremes(node.value)
        peak = max(-low, high)
        if 0 < peak < _HEADROOM / self._largest:
            return Magnitude.TINY
        if high <= self._largest and (-low <= self._largest or low <= _SURELY_A_MASK):
            self.convertible.add(node)
        return Magnitude.HUGE if peak > self._largest / _HEADROOM else Magnitude.ORDINARY

    def _of_map(self, node: Map) -> Magnitude:
        floats = [each for each in node.arguments if each.dtype is DType.F32]
        match node.op:
            case Op.CAST if is_exact_cast(node) or node.arguments[0].dtype.wide is DType.F32:
                return Magnitude.ORDINARY
            case Op.TANH | Op.ERF | Op.SIN | Op.COS | Op.LOG:
                return Magnitude.ORDINARY
            case Op.CAST | Op.BITCAST | Op.EXP | Op.EXP2 | Op.POW:
                return Magnitude.UNBOUNDED
            case Op.SQRT:
                return min(self[floats[0]], Magnitude.UNBOUNDED)
            case Op.MUL:
                return self._of_product(*floats)
            case Op.DIV:
                return self._of_quotient(*floats)
        ranges = [self[each] for each in floats]
        if node.op in (Op.MAX, Op.MIN):  # a far bound changes nothing, but must not be rounded
            ranges = [
                min(self[each], Magnitude.UNBOUNDED) if each in self.known else self[each]
                for each in floats
            ]
        if max(ranges) is Magnitude.TINY and min(ranges) is not Magnitude.TINY:
            return Magnitude.UNBOUNDED  # an epsilon
        return max(ranges)

    def _of_product(self, a: Node, b: Node) -> Magnitude:
        worst = max(self[a], self[b])
        if a is b:
            return max(worst, Magnitude.UNBOUNDED)
        normalises = any(
            self[factor] is Magnitude.RECIPROCAL and other not in self.known
            for factor, other in ((a, b), (b, a))
        )
        return Magnitude.ORDINARY if normalises and worst <= Magnitude.UNBOUNDED else worst

    def _of_quotient(self, a: Node, b: Node) -> Magnitude:
        if self[b] >= Magnitude.TINY:
            return max(self[a], Magnitude.HUGE if self[b] is Magnitude.TINY else Magnitude.TINY)
        if b in self.known and self[b] is Magnitude.ORDINARY:
            return self[a]
        if a in self.known:
            return max(self[a], Magnitude.RECIPROCAL)
        return self[a] if self[b] is Magnitude.ORDINARY else Magnitude.ORDINARY
