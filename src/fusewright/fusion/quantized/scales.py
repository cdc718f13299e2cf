"""Makes requantising cheap: one multiply-add for each term, and no division."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.scalar import Op
from fusewright.fusion.quantized.forms import Quantizer, dequantized, is_code, quantizer, unclipped
from fusewright.fusion.quantized.parameters import number_in, value_of
from fusewright.fusion.quantized.rewriting import Uses, rewritten
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.known import is_fed
from fusewright.ops.quantized import CODES

_DEEPEST = 24
_SMALLEST, _LARGEST = 2.0**-60, 2.0**60  # factors that are far from float32's limits
_MOST_STEPS = 2.0**14  # of an offset, which may cancel against a term and leave its rounding


class _Line(NamedTuple):
    """The sum of each term times its factor, and an offset. The numbers are float64."""

    terms: list[tuple[Proxy, Array]]
    offset: Array
    origin: str | None = None  # of the model's node that adds terms

    @property
    def is_of_codes(self) -> bool:
        """Whether each term is made of codes or of a sum."""
        nodes = (term.node for term, _ in self.terms)
        return all(is_code(x, *CODES, DType.I32) or isinstance(x, g.Reduce) for x in nodes)

    def made(self) -> Proxy:
        total = b.constant(self.offset, DType.F32) if self.offset.any() else None
        for term, factor in reversed(self.terms):
            term = term if (factor == 1).all() else term * b.constant(factor, DType.F32)
            with b.originating_in(self.origin or term.node.origin):
                total = term if total is None else term + total
        assert total is not None
        return total


def fold_scales(graph: g.Graph) -> g.Graph:
    """Only after a sum, whose last bits are free already. Before one, a tie rounds as ONNX says."""
    summed: set[g.Node] = set()

    def rule(node: g.Node, uses: Uses) -> g.Node:
        is_sum = isinstance(node, g.Reduce) and node.op is Op.ADD and is_fed(node)
        if is_sum or not summed.isdisjoint(node.operands):
            if (found := quantizer(node)) and found.steps.dtype.wide is DType.F32:
                steps = _line(found.steps.node, np.ones(()), uses, _DEEPEST).made()
                node = _with_steps(found, b.broadcast_to(steps, node.shape)).codes().node
            summed.add(node)
        return node

    return rewritten(graph, rule)


def _with_steps(found: Quantizer, steps: Proxy) -> Quantizer:
    """A ReLU before rounding is only a higher bound after it."""
    if (zero := 0 if found.zero is None else number_in(found.zero.node)) is None:
        return found._replace(steps=steps)
    value, *edges = unclipped(steps.node)
    codes = np.array(edges) if found.dtype.is_float else np.rint(edges) + zero
    low, high = np.clip(codes, found.low, found.high).tolist()
    return found._replace(steps=Proxy(value), low=low, high=high)


def _line(node: g.Node, factor: Array, uses: Uses, depth: int) -> _Line:
    """`node * factor`. It looks into nothing that others need too, unless that only dequantises."""
    plain = _Line([(Proxy(node).widened(), factor)], np.zeros(()))
    if not (depth and isinstance(node, g.Map) and (uses[node] <= 1 or dequantized(node))):
        return plain

    def inner(operand: g.Node, by: Array = factor) -> _Line:
        return _line(operand, by, uses, depth - 1)

    first, *rest = sorted(node.arguments, key=is_fed, reverse=True)
    known = value_of(Proxy(rest[0])) if len(rest) == 1 and is_fed(first) else None
    known = known.astype(np.float64) if known is not None and node.dtype.is_float else None
    signs = [-1 if node.op is Op.SUB and place else 1 for place in (0, 1)]
    signs = signs if first is node.arguments[0] else signs[::-1]
    match node.op:
        case Op.CAST if first.dtype in (DType.F16, DType.BF16, DType.F32):
            return inner(first)
        case Op.ADD | Op.SUB if known is not None and (abs(known * factor) < _MOST_STEPS).all():
            terms, offset, origin = inner(first, factor * signs[0])
            return _Line(terms, offset + known * factor * signs[1], origin or node.origin)
        case Op.ADD | Op.SUB if known is None and is_fed(first):
            one, other = inner(first, factor * signs[0]), inner(rest[0], factor * signs[1])
            if one.is_of_codes or other.is_of_codes:  # two floats may be large, and cancel
                return _Line(one.terms + other.terms, one.offset + other.offset, node.origin)
        case Op.MUL if known is not None and _is_moderate(factor * known, 0):
            return inner(first, factor * known)
        case Op.DIV if known is not None and first is node.arguments[0] and _is_moderate(known):
            return inner(first, factor / known)
        case Op.MAX | Op.MIN if known is not None and (factor > 0).all():
            with np.errstate(over="ignore"):
                edge = np.asarray(known * factor if known.any() else 0, np.float32)
            clipped = b.apply(node.op, inner(first).made(), b.constant(edge))
            return _Line([(clipped, np.ones(()))], np.zeros(()))
    return plain


def _is_moderate(values: Array, least: float = _SMALLEST) -> bool:
    return bool(((least <= abs(values)) & (abs(values) <= _LARGEST)).all())
