"""Chooses whether the codes between kernels are signed. Adding 128 to a zero point turns them over.

Those whose zero point is 0 need no correction, and some chips multiply only one kind.
"""

from __future__ import annotations

from collections.abc import Set

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion.quantized.forms import Quantizer, is_code, is_whole, quantizer
from fusewright.fusion.quantized.moves import moved, with_moved
from fusewright.fusion.quantized.parameters import (
    compact,
    is_single,
    number_in,
    precomputed,
    unless_zero,
)
from fusewright.fusion.quantized.rewriting import Uses, rewritten
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.known import is_fed
from fusewright.ops.quantized import BYTES

OTHER = {DType.I8: DType.U8, DType.U8: DType.I8}
SHIFT = {DType.I8: 128, DType.U8: -128}  # what a code gains as the other type

Pairs = Set[tuple[DType, ...]]  # the types of activations and weights that a chip multiplies


def turned(codes: Proxy) -> Proxy:
    return (codes.bitcast(DType.U8) ^ 0x80).bitcast(OTHER[codes.dtype])


def choose_signs(graph: g.Graph, pairs: Pairs) -> g.Graph:
    allowed = {left for left, _ in pairs}
    twins: dict[g.Node, Proxy] = {}  # the same codes as the other type, which is the one to store
    shifted: dict[g.Node, tuple[Proxy, DType]] = {}  # a twin's numbers, and the codes' own type

    def twin_of(node: g.Node) -> Proxy | None:
        if (found := quantizer(node)) and is_fed(node) and not is_single(node.size):
            return _turned_over(found) if _is_better_turned(found, allowed) else None
        sources = moved(node)
        if any(map(twins.__contains__, sources)) and all(
            x in twins or not is_fed(x) for x in sources
        ):
            parts = (twins[x] if x in twins else _turned_constant(x) for x in sources)
            return Proxy(with_moved(node, [each.node for each in parts]))
        return None

    def rule(node: g.Node, _: Uses) -> g.Node:
        if node.dtype in BYTES:
            if (twin := twin_of(node)) is not None:
                node = turned(twin).node
                twins[node] = twin
        elif isinstance(node, g.Map):
            first, dtype = node.arguments[0], node.dtype
            if (
                node.op is Op.CAST
                and first in twins
                and (dtype.is_float or dtype.is_signed)
                and dtype.bits > 8
            ):
                numbers = twins[first].cast(dtype)
                node = (numbers - SHIFT[first.dtype]).node
                shifted[node] = numbers, first.dtype
            elif node.op is Op.SUB and first in shifted and is_whole(node.arguments[1]):
                numbers, codes = shifted[first]
                zero = _shifted_zero(Proxy(node.arguments[1]), codes)
                node = (numbers if zero is None else numbers - zero).node
        return node

    return rewritten(graph, rule)


def _is_better_turned(found: Quantizer, allowed: set[DType]) -> bool:
    if found.dtype not in allowed:
        return True
    zero = None if found.zero is None else number_in(found.zero.node)
    return OTHER[found.dtype] in allowed and zero == -SHIFT[found.dtype]


def _turned_over(found: Quantizer) -> Proxy:
    shift, dtype = SHIFT[found.dtype], OTHER[found.dtype]
    zero = (
        b.constant(shift, DType.F32)
        if found.zero is None
        else _shifted_zero(found.zero, found.dtype)
    )
    return Quantizer(found.steps, zero, found.low + shift, found.high + shift, dtype).codes()


def _shifted_zero(zero: Proxy, codes: DType) -> Proxy | None:
    """A zero point that is one of the codes stays one, which is how products know it."""
    if number_in(zero.node) is not None or not is_code(zero.node, codes):
        return unless_zero(zero + SHIFT[codes])
    other = unless_zero(turned(compact(zero.node).cast(codes)))
    return None if other is None else other.cast(zero.dtype)


def _turned_constant(node: g.Node) -> Proxy:
    return b.broadcast_to(precomputed(turned(Proxy(node))), node.shape)
