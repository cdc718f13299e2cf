"""ONNX Runtime's MultiHeadAttention, and Attention and QAttention, which project their input."""

import math

from fusewright.core.extents import same
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx.call import MICROSOFT, Call, operator, shaped
from fusewright.frontend.onnx.operators.quantization import (
    beside_product,
    eight_bit_operand,
    integer_matmul,
    zero_point,
)
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.attention import (
    attend,
    attention_scores,
    causal,
    masked,
    merge_heads,
    split_heads,
)


def _members(packed: Proxy, heads: int, count: int) -> list[Proxy]:
    if packed.rank != 5 or packed.shape[2:4] != (heads, count):
        raise ModelError(f"{packed} must be [batch, tokens, {heads}, {count}, width]")
    by_member = b.transpose(packed, (3, 0, 2, 1, 4))
    return [b.gather(by_member, b.constant(member)) for member in range(count)]


def _projections(call: Call, heads: int) -> list[Proxy]:
    """Q, K and V by head, from any of their layouts."""
    if not call.has_input(1):
        return _members(call.input(0), heads, 3)
    q = split_heads(call.input(0), heads)
    if not call.has_input(2):
        return [q, *_members(call.input(1), heads, 2)]
    return [q, *(x if x.rank == 4 else split_heads(x, heads) for x in map(call.input, (1, 2)))]


def _biased(call: Call, projections: list[Proxy]) -> list[Proxy]:
    bias = call.optional(3)
    if bias is None:
        return projections
    sizes = [x.shape[1] * x.shape[3] for x in projections]
    parts = zip(projections, b.split(shaped(bias, "the bias", [sum(sizes)]), 0, sizes), strict=True)
    results = [x + b.reshape(part, (x.shape[1], 1, -1)) for x, part in parts]
    # Keys and values that come by head are from a cache, and had their bias when they entered it.
    is_cached = call.has_input(1) and call.input(1).rank == 4
    return [results[0], *projections[1:]] if is_cached else results


def _is_open(mask: Proxy, scores: Proxy) -> Proxy:
    batch, _, queries, keys = scores.shape
    if b.same_shape(mask.shape, (batch,)):
        return b.positions(scores.shape, 3).cast(mask.dtype) < b.arrange(mask, scores.shape, [0])
    if b.same_shape(mask.shape, (2 * batch,)):  # the ends, and then the starts
        key = b.positions(scores.shape, 3).cast(mask.dtype)
        end, start = b.split(mask, 0, (batch, batch))
        return (key < b.arrange(end, scores.shape, [0])) & (
            key >= b.arrange(start, scores.shape, [0])
        )
    if b.same_shape(mask.shape, (batch, keys)):
        return b.arrange(mask, scores.shape, [0, 3]) > 0
    if b.same_shape(mask.shape, (batch, queries, keys)):
        return b.arrange(mask, scores.shape, [0, 2, 3]) > 0
    raise UnsupportedError(f"a key_padding_mask of {mask} is not supported for scores of {scores}")


def _attended(
    call: Call, q: Proxy, k: Proxy, v: Proxy, past: int, mask: Proxy | None, bias: Proxy | None
) -> Proxy:
    scores = attention_scores(q, k, call.real("scale", 0.0) or None)
    penalty = b.constant(call.real("mask_filter_value", -10000.0), scores.dtype)
    if mask is not None:
        scores += b.where(_is_open(mask, scores), 0, penalty)
    if call.flag("unidirectional"):
        if not same(k.shape[2], past + q.shape[2]):
            raise UnsupportedError("unidirectional attention needs one new key for each query")
        # Later keys get the lowest number, so they tie with others that are masked as low.
        is_alone = mask is None and bias is None
        scores = causal(scores, past, fill=-math.inf if is_alone else -scores.dtype.largest_finite)
    return merge_heads(attend(masked(scores, bias), v))


@operator("MultiHeadAttention", MICROSOFT)
def _multi_head_attention(call: Call) -> list[Proxy]:
    q, k, v = b.of_one_type(*_biased(call, _projections(call, call.integer("num_heads"))))
    if not q.shape[1] == k.shape[1] == v.shape[1]:
        raise ModelError(f"the queries {q}, keys {k} and values {v} do not fit each other")
    past = 0
    if call.has_input(6) or call.has_input(7):
        past = call.input(6).shape[2]
        k, v = b.concat([call.input(6), k], 2), b.concat([call.input(7), v], 2)
    return [_attended(call, q, k, v, past, call.optional(4), call.optional(5)), k, v]


def _hidden_sizes(call: Call, weights: Proxy) -> list[int]:
    total = weights.shape[-1] if weights.rank == 2 else 0
    sizes = call.ints("qkv_hidden_sizes") if call.has("qkv_hidden_sizes") else [total // 3] * 3
    if len(sizes) != 3 or min(sizes) < 1 or sum(sizes) != total:
        raise ModelError(f"the weights {weights} do not hold Q, K and V of sizes {sizes}")
    return sizes


def _self_attention(
    call: Call, projected: Proxy, mask: Proxy | None, cache: Proxy | None, bias: Proxy | None
) -> list[Proxy]:
    call.require("do_rotary", 0)
    call.require("past_present_share_buffer", 0)
    call.without_effect("rotary_embedding_dim")
    heads, sizes = call.integer("num_heads"), _hidden_sizes(call, call.input(1))
    q, k, v = (split_heads(each, heads) for each in b.split(projected, -1, sizes))
    past = 0
    if cache is not None:
        if cache.rank != 5 or cache.shape[0] != 2:
            raise ModelError(f"the past must be [2, batch, heads, tokens, width], not {cache}")
        keys, values = (b.gather(cache, b.constant(member)) for member in range(2))
        past, k, v = cache.shape[3], b.concat([keys, k], 2), b.concat([values, v], 2)
    y = _attended(call, q, k, v, past, mask, bias)
    if call.output_count < 2:
        return [y]
    return [y, b.concat([b.unsqueeze(each, 0) for each in (k, v)], 0)]


@operator("Attention", MICROSOFT)
def _attention(call: Call) -> list[Proxy]:
    projected = call.plus(b.matmul(call.input(0), call.input(1)), 2)
    return _self_attention(call, projected, *map(call.optional, (3, 4, 5)))


@operator("QAttention", MICROSOFT)
def _quantized_attention(call: Call) -> list[Proxy]:
    x, weights, bias = eight_bit_operand(call, 0), eight_bit_operand(call, 1), call.floats(2)
    total = integer_matmul(x, weights, zero_point(call, 6, x), zero_point(call, 7, weights))
    scale = beside_product(call.floats(3).widened(), x, weights, summed=-1)
    scale *= beside_product(call.floats(4).widened(), weights, x, summed=-2)
    projected = total.cast(scale.dtype) * scale + b.broadcast_to(bias.widened(), total.shape)
    projected = projected.cast(bias.dtype)
    return _self_attention(call, projected, call.optional(5), call.optional(8), None)
