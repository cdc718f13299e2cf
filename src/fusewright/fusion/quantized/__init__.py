"""Graph passes for models that quantise their activations, however they spell it."""

from __future__ import annotations

from fusewright.core.scalar import Op
from fusewright.fusion.quantized.delays import delay_dequantizing
from fusewright.fusion.quantized.moves import move_codes
from fusewright.fusion.quantized.products import has_coded_products, multiply_codes
from fusewright.fusion.quantized.scales import fold_scales
from fusewright.fusion.quantized.sealing import seal_scales
from fusewright.fusion.quantized.signs import Pairs, choose_signs
from fusewright.graph.nodes import Graph, Map, in_order
from fusewright.ops.known import is_fed
from fusewright.ops.quantized import CODES


def compute_in_codes(graph: Graph, pairs: Pairs) -> Graph:
    if not _widens_codes(graph) or not has_coded_products(graph := delay_dequantizing(graph)):
        return graph
    graph = multiply_codes(choose_signs(move_codes(graph), pairs), pairs)
    return seal_scales(fold_scales(graph))


def _widens_codes(graph: Graph) -> bool:
    casts = (x for x in in_order(graph.roots) if isinstance(x, Map) and x.op is Op.CAST)
    return any(x.arguments[0].dtype in CODES and is_fed(x) for x in casts)
