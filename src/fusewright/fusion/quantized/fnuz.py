"""Lets a chip whose fp8 is FNUZ multiply OCP's E4M3, half of each of which is an FNUZ number."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion.quantized.forms import Quantizer, dequantized, factors_of, quantizer
from fusewright.fusion.quantized.moves import with_moved
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.codes import multiplied_codes

_WIDER = (DType.F16, DType.BF16, DType.F32)


def halve_into_fnuz(graph: g.Graph) -> g.Graph:
    """Codes that are inputs stay, since converting them in each run would cost what it gains."""
    order = g.in_order(graph.roots)
    pairs = map(_codes_of, order)
    sides = ([each for each in pair if each.dtype is DType.F8E4M3] for pair in pairs)
    wanted = {x for each in sides if not any(isinstance(x, g.Input) for x in each) for x in each}
    made: dict[g.Node, g.Node] = {}
    halves: dict[g.Node, g.Node] = {}
    for node in order if wanted else ():
        plain = made[node] = g.with_operands(node, [made[each] for each in node.operands])
        half = halves.get(node.operands[0]) if node.operands else None
        with b.originating_in(node.origin):
            if node in wanted:
                halves[node] = _halved(plain).node
            elif half and isinstance(node, g.Read):
                halves[node] = with_moved(plain, [half])
            elif half and isinstance(node, g.Map) and node.op is Op.CAST and node.dtype in _WIDER:
                made[node] = (Proxy(half).cast(node.dtype) * 2).node
    return graph.rebuilt(made) if wanted else graph


def _codes_of(total: g.Node) -> list[g.Node]:
    """Those of both operands of a product, be they padded, or scaled by blocks."""
    found = [form.codes for each in factors_of(total) if (form := dequantized(each))]
    return found if len(found) == 2 else multiplied_codes(total)


def _halved(codes: g.Node) -> Proxy:
    if not (found := quantizer(codes)):
        return (Proxy(codes).widened() * 0.5).cast(DType.F8E4M3FNUZ)
    halved = found.steps.widened() * 0.5, None, found.low / 2, found.high / 2
    return Quantizer(*halved, DType.F8E4M3FNUZ).codes()
