"""What a decoder's attention layer is made of. Tensors are [batch, heads, tokens, width]."""

import math

from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.graph.builder.functions import exp, tanh
from fusewright.graph.builder.reductions import matmul, reduce, softmax
from fusewright.graph.builder.shapes import same_shape
from fusewright.graph.builder.tensor import Proxy, arrange, broadcast_to, minimum, positions, where
from fusewright.graph.builder.updates import position as as_index
from fusewright.graph.builder.views import (
    concat,
    move_axis,
    repeat,
    reshape,
    slice_axis,
    transpose,
    unsqueeze,
)

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_LARGEST_EXPONENT = 80.0  # its power is finite in float32, and leaves the keys no weight


def split_heads(x: Proxy, heads: int) -> Proxy:
    """From [batch, tokens, heads * width]."""
    if x.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise ModelError(f"{x} does not split into {heads} heads")
    split = reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    return transpose(split, _SWAP_HEADS_AND_TOKENS)


def merge_heads(x: Proxy) -> Proxy:
    """To [batch, tokens, heads * width]."""
    batch, heads, tokens, width = x.shape
    return reshape(transpose(x, _SWAP_HEADS_AND_TOKENS), (batch, tokens, heads * width))


def rotary(x: Proxy, cos: Proxy, sin: Proxy, interleaved: bool = False) -> Proxy:
    """Turns pairs along the last axis, one for each angle; what is left over stays as it is.

    `cos` and `sin` broadcast to [..., pairs]. A pair is neighbours if interleaved, and else the
    same place in two halves.
    """
    pairs = cos.shape[-1]
    if not same_shape(sin.shape, cos.shape) or 2 * pairs > x.shape[-1]:
        raise ModelError(f"the cosines {cos} and sines {sin} do not fit {x}")
    starts, step = ((0, 1), 2) if interleaved else ((0, pairs), 1)
    real, imaginary = (slice_axis(x, -1, at, at + pairs * step, step).widened() for at in starts)
    cos, sin = (broadcast_to(each.cast(real.dtype), real.shape) for each in (cos, sin))
    # Both results read the same two elements, so a sum that makes those is computed once.
    results = real * cos - imaginary * sin, real * sin + imaginary * cos
    member = -1 if interleaved else -2
    joined = concat([unsqueeze(each, member) for each in results], member)
    turned = reshape(joined, (*x.shape[:-1], 2 * pairs)).cast(x.dtype)
    return concat([turned, slice_axis(x, -1, 2 * pairs)], -1)


def _for_each_query_head(x: Proxy, heads: int) -> Proxy:
    if not x.shape[1] or heads % x.shape[1]:
        raise ModelError(f"{heads} query heads cannot share the heads of {x}")
    return repeat(x, 1, heads // x.shape[1], heads)


def attention_scores(
    q: Proxy, k: Proxy, scale: float, softcap: float | None = None, bias: Proxy | None = None
) -> Proxy:
    """[batch, heads, queries, keys], in a wide type."""
    if q.rank != 4 or k.rank != 4 or not same_shape(k.shape[:1], q.shape[:1]):
        raise ModelError(f"the queries {q} and keys {k} do not fit each other")
    # The scale would be rounded as a 16-bit constant, and it multiplies an exponent.
    scores = matmul(q, move_axis(_for_each_query_head(k, q.shape[1]), -1, -2)).widened() * scale
    if softcap:
        scores = tanh(scores / softcap) * softcap
    return scores if bias is None else scores + broadcast_to(bias.cast(scores.dtype), scores.shape)


def attend(scores: Proxy, v: Proxy, sinks: Proxy | None = None) -> Proxy:
    """Values weighted by a softmax. `sinks` is one more score for each head, with no value."""
    if sinks is None:
        shares = softmax(scores, -1)
    else:
        peak = reduce(Op.MAX, scores, -1, keep=True)
        weights = exp(scores - peak)
        sink = arrange(sinks.cast(scores.dtype), peak.shape, [1])
        drained = exp(minimum(sink - peak, _LARGEST_EXPONENT))
        shares = weights / (reduce(Op.ADD, weights, -1, keep=True) + drained)
    values = _for_each_query_head(v, scores.shape[1])
    return matmul(shares, values.cast(shares.dtype)).cast(v.dtype)


def causal(
    scores: Proxy, position: Proxy | int, window: int | None = None, fill: float = -math.inf
) -> Proxy:
    """Leaves query `i` the keys up to `position + i`, or only the last `window` of those."""
    query, key = positions(scores.shape, 2), positions(scores.shape, 3)
    if isinstance(position, Proxy):
        position = arrange(as_index(position, scores.shape[3]), scores.shape, range(position.rank))
    scores = where(key <= query + position, scores, fill)
    return scores if window is None else where(key > query + position - window, scores, fill)


def cached_attention(
    q: Proxy,
    k: Proxy,
    v: Proxy,
    position: Proxy | int,
    scale: float,
    window: int | None = None,
    sinks: Proxy | None = None,
    softcap: float | None = None,
    bias: Proxy | None = None,
) -> Proxy:
    """Causal attention over whole caches, which hold the queries' own keys and values already.

    `position` is the first query's row in the caches: a scalar, or one for each batch entry.
    Rows that no query sees must be finite, as they may be read and given no weight.
    """
    if not same_shape(k.shape[:3], v.shape[:3]):
        raise ModelError(f"the keys {k} and values {v} do not fit each other")
    scores = attention_scores(q, k, scale, softcap, bias)
    return attend(causal(scores, position, window), v, sinks)
