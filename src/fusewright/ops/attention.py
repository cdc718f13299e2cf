"""What attention is made of. Tensors are [batch, heads, tokens, width]."""

import math
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_LARGEST_EXPONENT = 80.0  # its power is finite in float32, and leaves the keys no weight


def split_heads(x: Proxy, heads: int) -> Proxy:
    """From [batch, tokens, heads * width]."""
    if x.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise ModelError(f"{x} does not split into {heads} heads")
    split = b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    return b.transpose(split, _SWAP_HEADS_AND_TOKENS)


def merge_heads(x: Proxy) -> Proxy:
    """To [batch, tokens, heads * width]."""
    batch, heads, tokens, width = x.shape
    return b.reshape(b.transpose(x, _SWAP_HEADS_AND_TOKENS), (batch, tokens, heads * width))


def rotary(x: Proxy, cos: Proxy, sin: Proxy, interleaved: bool = False) -> Proxy:
    """Turns pairs along the last axis, one for each angle; what is left over stays as it is.

    `cos` and `sin` broadcast to [..., pairs]. A pair is neighbours if interleaved, and else the
    same place in two halves.
    """
    pairs = cos.shape[-1]
    if not b.same_shape(sin.shape, cos.shape) or 2 * pairs > x.shape[-1]:
        raise ModelError(f"the cosines {cos} and sines {sin} do not fit {x}")
    starts, step = ((0, 1), 2) if interleaved else ((0, pairs), 1)
    real, imaginary = (b.slice_axis(x, -1, at, at + pairs * step, step).widened() for at in starts)
    cos, sin = (b.broadcast_to(each.cast(real.dtype), real.shape) for each in (cos, sin))
    # Both results read the same two elements, so a sum that makes those is computed once.
    results = real * cos - imaginary * sin, real * sin + imaginary * cos
    member = -1 if interleaved else -2
    joined = b.concat([b.unsqueeze(each, member) for each in results], member)
    turned = b.reshape(joined, (*x.shape[:-1], 2 * pairs)).cast(x.dtype)
    return b.concat([turned, b.slice_axis(x, -1, 2 * pairs)], -1)


def into_slots(cache: Proxy, fresh: Proxy, slots: Proxy) -> Proxy:
    """A [heads, slots, width] cache with each token of `fresh` at its own of the flat `slots`."""
    rows = b.reshape(b.move_axis(fresh, 1, 0), (cache.shape[0], -1, cache.shape[2]))
    return b.scatter(cache, rows, 1, b.arrange(slots, rows.shape, [1]))


def from_pages(cache: Proxy, table: Proxy, page: int) -> Proxy:
    """Each sequence's tokens, from a [heads, slots, width] cache and a [batch, pages] table."""
    firsts = b.unsqueeze(b.position(table, cache.shape[1] // page), -1) * page
    slots = b.reshape(firsts + b.positions([page], 0), (table.shape[0], -1))
    return b.move_axis(b.gather(cache, slots, 1), 0, 1)


def _for_each_query_head(x: Proxy, heads: int) -> Proxy:
    if not x.shape[1] or heads % x.shape[1]:
        raise ModelError(f"{heads} query heads cannot share the heads of {x}")
    return b.repeat(x, 1, heads // x.shape[1], heads)


def attention_scores(q: Proxy, k: Proxy, scale: float | None = None) -> Proxy:
    """[batch, heads, queries, keys], in a wide type. The usual scale is `width ** -0.5`."""
    if q.rank != 4 or k.rank != 4 or not b.same_shape(k.shape[:1], q.shape[:1]):
        raise ModelError(f"the queries {q} and keys {k} do not fit each other")
    # The scale would be rounded as a 16-bit constant, and it multiplies an exponent.
    dots = b.matmul(q, b.move_axis(_for_each_query_head(k, q.shape[1]), -1, -2)).widened()
    if scale is None and is_dynamic(q.shape[3]):
        return dots * (1 / b.sqrt(b.constant(q.shape[3], dots.dtype)))
    return dots * (1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale)


def softcapped(scores: Proxy, cap: float | None) -> Proxy:
    return b.tanh(scores / cap) * cap if cap else scores


def masked(scores: Proxy, mask: Proxy | None, fill: float = -math.inf) -> Proxy:
    """A mask of bool keeps the scores where it is true, and one of numbers is added."""
    if mask is None:
        return scores
    if mask.dtype is DType.BOOL:
        return b.where(b.broadcast_to(mask, scores.shape), scores, fill)
    return scores + b.broadcast_to(mask.cast(scores.dtype), scores.shape)


def window_masks(
    scores: Proxy, position: Proxy | int, left: int | None = None, right: int | None = 0
) -> list[Proxy]:
    """Query `i` is at key `position + i`, and sees so many keys on each side, or all for None."""
    query, key = (b.positions(scores.shape[2:], axis) for axis in range(2))
    query = query + position if isinstance(position, Proxy) or position != 0 else query
    masks = [] if right is None else [key <= (query + right if right else query)]
    return masks if left is None else [*masks, key >= query - left]


def causal(
    scores: Proxy, position: Proxy | int, window: int | None = None, fill: float = -math.inf
) -> Proxy:
    """Leaves query `i` the keys up to `position + i`, or only the last `window` of those."""
    if isinstance(position, Proxy):
        position = b.arrange(
            b.position(position, scores.shape[3]), scores.shape, range(position.rank)
        )
    for mask in window_masks(scores, position, None if window is None else window - 1):
        scores = masked(scores, mask, fill)
    return scores


def hidden_rows(scores: Proxy, axis: int = -1) -> Proxy:
    """Those that a mask hides whole, so that their softmax is NaN."""
    return b.reduce(Op.MAX, scores, axis, keep=True).equals(-math.inf)


def weighted_values(weights: Proxy, v: Proxy) -> Proxy:
    """In the type of the weights, which are [batch, heads, queries, keys]."""
    if v.rank != 4 or not b.same_shape(v.shape[::2], (weights.shape[0], weights.shape[3])):
        raise ModelError(f"the values {v} do not fit the keys, whose scores are {weights}")
    return b.matmul(weights, _for_each_query_head(v, weights.shape[1]).cast(weights.dtype))


def attend(scores: Proxy, v: Proxy, sinks: Proxy | None = None) -> Proxy:
    """Values weighted by a softmax. `sinks` is one more score for each head, with no value."""
    if sinks is None:
        return weighted_values(b.softmax(scores, -1), v).cast(v.dtype)
    row_max = b.reduce(Op.MAX, scores, -1, keep=True)
    powers = b.exp(scores - row_max)
    row_sum = b.reduce(Op.ADD, powers, -1, keep=True)
    sink = b.arrange(sinks.cast(scores.dtype), row_max.shape, [1])
    drained = b.exp(b.minimum(sink - row_max, _LARGEST_EXPONENT))
    return weighted_values(powers / (row_sum + drained), v).cast(v.dtype)


@dataclass(frozen=True)
class CausalAttention:
    scale: float | None
    window: int | None = None
    sinks: Proxy | None = None
    softcap: float | None = None
    bias: Proxy | None = None  # with a column for each position in the text

    def scores(self, q: Proxy, k: Proxy) -> Proxy:
        """Before the bias and any mask."""
        return softcapped(attention_scores(q, k, self.scale), self.softcap)

    def over_caches(self, q: Proxy, k: Proxy, v: Proxy, position: Proxy) -> Proxy:
        """The KV caches are whole, and hold the queries' own keys and values already.

        `position` is the first query's row in the caches: a scalar, or one for each batch entry.
        Rows that no query sees must be finite, as they may be read and given no weight.
        """
        if not b.same_shape(k.shape[:3], v.shape[:3]):
            raise ModelError(f"the keys {k} and values {v} do not fit each other")
        bias = self.bias
        if bias is not None:
            bias = b.pad(bias, 3, 0, k.shape[2] - bias.shape[3])
        return attend(causal(masked(self.scores(q, k), bias), position, self.window), v, self.sinks)
