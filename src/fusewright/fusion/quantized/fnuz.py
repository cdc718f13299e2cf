"""Lets a chip whose fp8 is FNUZ multiply OCP's E4M3, half of each of which is an FNUZ number."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion.quantized.forms import Quantizer, dequantized, factors_of, quantizer
from fusewright.fusion.quantized.moves import with_moved
from fusewright.fusion.quantized.rewriting import remade
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.codes import multiplied_codes

_WIDER = (DType.F16, DType.BF16, DType.F32)


def halve_into_fnuz(graph: g.Graph) -> g.Graph:
    """Codes that are inputs stay, since converting them in each run would cost what it gains."""
    pairs = map(_codes_of, g.in_order(graph.roots))
    sides = ([each for each in pair if each.dtype is DType.F8E4M3] for pair in pairs)
    wanted = {x for each in sides if not any(isinstance(x, g.Input) for x in each) for x in each}
    halves: dict[g.Node, g.Node] = {}

    def rule(old: g.Node, node: g.Node) -> g.Node:
        half = halves.get(old.operands[0]) if old.operands else None
        if old in wanted:
            halves[old] = _halved(node).node
        elif half and isinstance(old, g.Read):
            halves[old] = with_moved(node, [half])
        elif half and isinstance(old, g.Map) and old.op is Op.CAST and old.dtype in _WIDER:
            return (Proxy(half).cast(old.dtype) * 2).node
        return node

    return remade(graph, rule) if wanted else graph


def _codes_of(total: g.Node) -> list[g.Node]:
    """Those of both operands of a product, be they padded, or scaled by blocks."""
    found = [form.codes for each in factors_of(total) if (form := dequantized(each))]
    return found if len(found) == 2 else multiplied_codes(total)


def _halved(codes: g.Node) -> Proxy:
    if not (found := quantizer(codes)):
        return (Proxy(codes).widened() * 0.5).cast(DType.F8E4M3FNUZ)
    halved = found.steps.widened() * 0.5, None, found.low / 2, found.high / 2
    return Quantizer(*halved, DType.F8E4M3FNUZ).codes()
