"""Dequantises after a pool, a ReLU or a join that leads straight to a product, and not before it.

Some tools write no second QuantizeLinear there, since the values are still those of codes.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion.quantized.forms import dequantized, factors_of
from fusewright.fusion.quantized.moves import moved, with_moved
from fusewright.fusion.quantized.parameters import number_in, precomputed
from fusewright.fusion.quantized.rewriting import remade
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.known import is_fed
from fusewright.ops.quantized import dequantize, from_steps

_DEEPEST = 16  # moves


class _Grid(NamedTuple):
    dtype: DType
    zero: float
    scale: float

    def code_of(self, number: float) -> Proxy:
        steps = b.constant(number / self.scale + self.zero, DType.F32)
        return precomputed(from_steps(steps, None, self.dtype))


def delay_dequantizing(graph: g.Graph) -> g.Graph:
    wanted = set[g.Node]()
    for pair in filter(None, map(factors_of, g.in_order(graph.roots))):
        floats = [each for each in pair if not dequantized(each)]
        wanted.update(map(_under_padding, floats) if len(floats) == 1 else ())

    @cache
    def coded(node: g.Node, depth: int, in_pool: bool) -> tuple[g.Node, _Grid] | None:
        """A pool's padding may be the least code, since some element of each window is no less."""
        if (found := _own_codes(node)) or not depth:
            return found
        match node:
            case g.Map(op=Op.MAX, arguments=(value, edge)) if number_in(edge) == 0:
                if (found := coded(value, depth - 1, False)) and found[1].dtype.is_integer:
                    return b.maximum(Proxy(found[0]), found[1].code_of(0)).node, found[1]
                return None
            case g.Reduce():
                in_pool = node.op is Op.MAX
        fills = (0, -math.inf) if in_pool else (0,)
        parts = {x: coded(x, depth - 1, in_pool) for x in moved(node) if number_in(x) not in fills}
        grids = {each and each[1] for each in parts.values()}
        if len(grids) != 1 or not (grid := grids.pop()):
            return None
        sources = (
            part[0]
            if (part := parts.get(x))
            else b.broadcast_to(grid.code_of(number_in(x) or 0), x.shape).node
            for x in moved(node)
        )
        return with_moved(node, [*sources]), grid

    def rule(old: g.Node, node: g.Node) -> g.Node:
        if not (old in wanted and is_fed(old) and (found := coded(node, _DEEPEST, False))):
            return node
        codes, (_, zero, scale) = found
        values = dequantize(Proxy(codes), b.constant(scale, DType.F32), int(zero) or None)
        return values.cast(node.dtype).node

    return remade(graph, rule) if wanted else graph


def _under_padding(node: g.Node) -> g.Node:
    while True:
        node = g.underlying(node)
        kept = [each for each in moved(node) if g.number_of(each) != 0]
        if isinstance(node, g.Reduce) or len(kept) != 1:
            return node
        (node,) = kept


def _own_codes(node: g.Node) -> tuple[g.Node, _Grid] | None:
    """If it is dequantised, by one zero point and one scale that keeps the codes' order."""
    if not (form := dequantized(node)) or form.paddings or not form.scale:
        return None
    zero, scale = number_in(form.zero) if form.zero else 0, number_in(form.scale)
    if zero is None or scale is None or not 0 < scale < math.inf or node.dtype is DType.F64:
        return None
    dtype = form.codes.dtype
    if zero and not dtype.limits[0] <= zero <= dtype.limits[1]:
        return None
    return form.laid_out(Proxy(form.codes)).node, _Grid(dtype, zero, scale)
