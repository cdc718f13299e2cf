"""Rotary position embeddings, as ONNX and as ONNX Runtime define them."""

from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import MICROSOFT, Call, operator
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.attention import merge_heads, rotary, split_heads


def angles_at(table: Proxy, places: Proxy) -> Proxy:
    """The rows of a table of sines or cosines, for [batch, tokens] and for all heads."""
    if table.rank != 2 or places.rank != 2:
        raise ModelError(f"the table {table} and the positions {places} must have rank 2")
    return b.unsqueeze(b.gather(table, places), 1)


def _rotated(call: Call, heads: int, cos: Proxy, sin: Proxy) -> Proxy:
    x = call.input(0)
    by_head = x if x.rank == 4 else split_heads(x, heads)
    width = call.integer("rotary_embedding_dim", 0) or by_head.shape[3]
    if width != 2 * cos.shape[-1]:
        raise ModelError(f"turning {width} elements of a head needs half as many angles, not {cos}")
    turned = rotary(by_head, cos, sin, call.flag("interleaved"))
    return turned if x.rank == 4 else merge_heads(turned)


@operator("RotaryEmbedding")
def _rotary_embedding(call: Call) -> Proxy:
    tables, places = (call.input(1), call.input(2)), call.optional(3)
    cos, sin = (b.unsqueeze(t, 1) if places is None else angles_at(t, places) for t in tables)
    return _rotated(call, call.integer("num_heads", 0), cos, sin)


@operator("RotaryEmbedding", MICROSOFT)
def _microsoft_rotary_embedding(call: Call) -> Proxy:
    call.require("scale", 1.0)
    call.require("is_packed_batching", 0)
    x, places = call.input(0), call.input(1)
    if places.rank < 2:  # only the first token's
        places = b.reshape(places, (1, 1)) + b.positions((1, x.shape[-2]), 1)
    cos, sin = angles_at(call.input(2), places), angles_at(call.input(3), places)
    heads = call.integer("num_heads", 0) or x.shape[-1] // (2 * cos.shape[-1])
    return _rotated(call, heads, cos, sin)
