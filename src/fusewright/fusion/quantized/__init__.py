"""Graph passes for models that quantise their activations, however they spell it."""

from __future__ import annotations

from fusewright.fusion.quantized.moves import move_codes
from fusewright.fusion.quantized.products import has_coded_products, multiply_codes
from fusewright.fusion.quantized.scales import fold_scales
from fusewright.fusion.quantized.sealing import seal_scales
from fusewright.fusion.quantized.signs import Pairs, choose_signs
from fusewright.graph.nodes import Graph


def compute_in_codes(graph: Graph, pairs: Pairs) -> Graph:
    if not has_coded_products(graph):
        return graph
    graph = multiply_codes(choose_signs(move_codes(graph), pairs), pairs)
    return seal_scales(fold_scales(graph))
