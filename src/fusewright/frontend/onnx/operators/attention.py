"""The Attention operator, as a matmul, a softmax and a matmul."""

import functools
import math

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import Shape
from fusewright.ops import attention


def _by_head(call: Call, place: int, attribute: str) -> Proxy:
    """An input as [batch, heads, tokens, width]."""
    x = call.input(place)
    if x.rank != call.input(0).rank or x.rank not in (3, 4) or not x.dtype.is_float:
        raise ModelError(f"Q, K and V must be floats, all of rank 3 or all of rank 4, not {x}")
    if x.rank == 4:
        if call.integer(attribute, x.shape[1]) != x.shape[1]:
            raise ModelError(f"{attribute} is {call.integer(attribute)}, but the input is {x}")
        return x
    return attention.split_heads(x, call.integer(attribute))


def _with_past(call: Call, place: int, new: Proxy) -> Proxy:
    past = call.optional(place)
    return new if past is None else b.concat([past, new], 2)


def _window_size(call: Call, name: str) -> int | None:
    size = call.integer(name, -1) if call.opset >= 25 else -1
    if size < -1:
        raise ModelError(f"{name} must be at least -1, not {size}")
    return None if size == -1 else size


def _position_masks(call: Call, scores: Proxy, past: int) -> tuple[list[Proxy], bool]:
    """What a key's position must pass, and whether that can leave a query with no key."""
    batch, _, queries, keys = scores.shape
    left, right = _window_size(call, "left_window_size"), _window_size(call, "right_window_size")
    if call.flag("is_causal"):
        right = 0
    if call.opset < 24 or not call.has_input(6):
        can_empty = left is not None and past + queries - left > keys
        return attention.window_masks(scores, past, left, right), can_empty
    if call.has_input(4):
        raise ModelError("nonpad_kv_seqlen cannot be used with past_key and past_value")
    lengths = b.reshape(call.input(6), (batch, 1, 1, 1))
    in_window = attention.window_masks(scores, lengths - queries, left, right)
    return [b.positions((1, keys), 1) < lengths, *in_window], True


def _mask(call: Call, shape: Shape) -> Proxy | None:
    """The mask with an entry for every key. Numbers are added, whatever their type."""
    mask = call.optional(3)
    if mask is None:
        return None
    if not mask.rank:
        mask = b.broadcast_to(mask, shape[-1:])
    if mask.dtype.is_integer:
        mask = mask.cast(DType.F32)
    if mask.shape[-1] < shape[-1]:
        fill = False if mask.dtype is DType.BOOL else -math.inf
        mask = b.pad(mask, -1, 0, shape[-1] - mask.shape[-1], fill=fill)
    return mask


def _masked(call: Call, scores: Proxy, past: int) -> tuple[Proxy, Proxy | None]:
    """The scores, and which queries have a key to attend to, unless all do."""
    masks, can_empty = _position_masks(call, scores, past)
    mask = _mask(call, scores.shape)
    scores = functools.reduce(attention.masked, [mask, *masks], scores)
    if mask is not None:
        masks.append(mask if mask.dtype is DType.BOOL else b.apply(Op.NE, mask, -math.inf))
    elif not can_empty:
        return scores, None
    return scores, b.reduce(Op.MAX, functools.reduce(Proxy.__and__, masks), -1, keep=True)


def _weights(call: Call, scores: Proxy, dtype: DType) -> Proxy:
    """The softmax, which is rounded only where the model asks for casts."""
    precision = call.dtype("softmax_precision", dtype)
    if not precision.is_float:
        raise ModelError(f"softmax_precision must be a float type, not {precision}")
    if precision is dtype:
        return b.softmax(scores, -1)
    return b.softmax(scores.cast(precision), -1).cast(dtype)


@operator("Attention")
def _attention(call: Call) -> list[Proxy]:
    q, new_k = b.of_one_type(_by_head(call, 0, "q_num_heads"), _by_head(call, 1, "kv_num_heads"))
    if call.has_input(4) != call.has_input(5):
        raise ModelError("past_key and past_value must be given together")
    k, v = _with_past(call, 4, new_k), _with_past(call, 5, _by_head(call, 2, "kv_num_heads"))
    if k.shape[1] != v.shape[1]:
        raise ModelError(f"the keys {k} and values {v} do not fit each other")
    scaled = attention.attention_scores(q, k, call.real("scale") if call.has("scale") else None)
    capped = attention.softcapped(scaled, call.real("softcap", 0.0))
    scores, has_keys = _masked(call, capped, k.shape[2] - new_k.shape[2])
    weights = _weights(call, scores, q.dtype)
    y = attention.weighted_values(weights, v).cast(q.dtype)
    if has_keys is not None:
        weights, y = b.where(has_keys, weights, 0), b.where(has_keys, y, 0)
    if call.input(0).rank == 3:
        y = attention.merge_heads(y)
    shown = call.choice(
        "qk_matmul_output_mode", dict(enumerate([scaled, capped, scores, weights])), 0
    )
    return [y, k, v, shown.cast(q.dtype)]
