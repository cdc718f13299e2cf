"""ONNX Runtime's GroupQueryAttention: norms, rotary embeddings, a KV cache, causal attention."""

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.errors import ModelError
from fusewright.frontend.inputs import NeedsValues
from fusewright.frontend.onnx.call import MICROSOFT, Call, operator, shaped
from fusewright.frontend.onnx.operators.rotary import angles_at
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import Input, Update
from fusewright.ops import attention, short_cache
from fusewright.ops.attention import CausalAttention
from fusewright.ops.norms import rms_norm

_PASTS, _LAST_PLACES, _TOTAL, _TABLES = (3, 4), 5, 6, (7, 8)
_POSITION_IDS, _BIAS, _SINKS, _NORMS, _QUERY_COUNTS = 9, 10, 11, (14, 15), 16


def _options(call: Call, q: Proxy) -> CausalAttention:
    call.require("causal", 1)
    call.require("qk_output", 0)
    call.require("k_quant_type", "NONE")
    call.require("v_quant_type", "NONE")
    window, sinks = call.integer("local_window_size", -1), call.optional(_SINKS)
    if window != -1 and window < 1:
        raise ModelError(f"local_window_size must be positive or -1, not {window}")
    if call.integer("smooth_softmax", 0) == 1 and sinks is None:
        sinks = b.full(q.shape[1:2], 0, q.dtype)
    if (bias := call.optional(_BIAS)) is not None and bias.rank != 4:
        raise ModelError(f"attention_bias must have rank 4, not {bias}")
    scale, softcap = call.real("scale", 0.0) or None, call.real("softcap", 0.0)
    return CausalAttention(scale, None if window == -1 else window, sinks, softcap, bias)


def _projections(call: Call) -> list[Proxy]:
    heads, shared = call.integer("num_heads"), call.integer("kv_num_heads")
    if call.has_input(1) or call.has_input(2):
        counts = heads, shared, shared
        q, k, v = (attention.split_heads(call.input(place), n) for place, n in enumerate(counts))
        fitting = q.shape[0], shared, 0 if k.shape[2] == 0 else q.shape[2], q.shape[3]
        if not all(b.same_shape(fitting, x.shape) for x in (k, v)):
            raise ModelError(f"the queries {q}, keys {k} and values {v} do not fit each other")
        return b.of_one_type(q, k, v)
    packed = attention.split_heads(call.input(0), heads + 2 * shared)
    return b.split(packed, 1, (heads, shared, shared))


def _normalized(call: Call, q: Proxy, k: Proxy) -> list[Proxy]:
    """An RMS norm of each head, if there are weights for it."""
    common = call.real("qk_norm_epsilon", 1e-6)
    epsilons = [call.real(f"{name}_norm_epsilon", common) for name in "qk"]
    if not any(map(call.has_input, _NORMS)):
        return [q, k]
    gains = (shaped(call.input(place), "a norm's weights", q.shape[3:]) for place in _NORMS)
    return list(map(rms_norm, (q, k), gains, epsilons))


def _counts(call: Call, batch: int, tokens: int) -> tuple[Proxy, Proxy]:
    """The tokens that each batch entry has before and after this step, as [batch, 1]."""

    def column(place: int) -> Proxy:
        return b.reshape(call.input(place), (batch, 1)).cast(DType.I64)

    after = column(_LAST_PLACES) + 1
    if call.has_input(_QUERY_COUNTS):
        return after - column(_QUERY_COUNTS), after
    return b.maximum(after - tokens, 0), after  # only a first prompt has padding


def _rotated(call: Call, q: Proxy, k: Proxy, before: Proxy) -> tuple[Proxy, Proxy]:
    interleaved, given = call.flag("rotary_interleaved"), call.optional(_POSITION_IDS)
    if not call.flag("do_rotary"):
        for place in _TABLES:
            call.optional(place)
        return q, k
    batch, _, tokens, _ = q.shape
    steps = b.positions((batch, tokens), 1)
    places = before + steps
    if given is not None:
        places = b.reshape(given, (batch, tokens))
        if not call.has_input(_QUERY_COUNTS):  # a first prompt takes only the very first position
            first = b.slice_axis(b.slice_axis(places, 0, 0, 1), 1, 0, 1)
            is_first_prompt = b.reshape(call.input(_TOTAL), ()).equals(tokens)
            places = b.where(is_first_prompt, first + steps, places)
    cos, sin = (angles_at(call.input(place), places) for place in _TABLES)
    q = attention.rotary(q, cos, sin, interleaved)
    return q, k if k.shape[2] == 0 else attention.rotary(k, cos, sin, interleaved)


def _past(call: Call, place: int, new: Proxy) -> Proxy:
    nothing = b.with_extent(new.shape, 2, 0)
    if not any(map(call.has_input, _PASTS)):
        return b.empty(nothing, new.dtype)
    past, _ = b.of_one_type(call.input(place), new)
    if past.rank != 4 or not b.same_shape(b.with_extent(past.shape, 2, 0), nothing):
        raise ModelError(f"the cache {past} does not fit the new rows {new}")
    return past


def _is_state(x: Proxy) -> bool:
    return isinstance(x.node, Input) and x.node.mutable


def _by_entry(counts: Proxy) -> Proxy:
    return b.reshape(counts, (counts.shape[0], 1, 1, 1))


def _appended(call: Call, past: Proxy, new: Proxy, before: Proxy, after: Proxy) -> Proxy:
    start = _by_entry(before)
    if _is_state(past):
        return b.update(past, new, 2, start)
    past = b.pad(past, 2, 0, max(call.integers(_TOTAL)[0] - past.shape[2], 0))
    tokens, rows = new.shape[2], past.shape[2]
    if tokens > rows:
        raise ModelError(f"a cache of {rows} rows cannot take {tokens} more")
    steps = b.positions(past.shape, 2) - b.position(start, rows - tokens + 1)
    fresh = b.gather_elements(new, b.clip(steps, 0, tokens - 1), 2)
    # Padding and the past's unused rows may hold anything, and attention needs them finite.
    valid = tokens if tokens == 1 else _by_entry(after - before)
    return b.where(steps < 0, past, b.where(steps < valid, fresh, 0))


def _borrowed(past: Proxy, after: Proxy) -> Proxy:
    """Another layer's cache, which has this step's rows already."""
    if isinstance(past.node, Update) and _is_state(Proxy(past.node.target)):
        return past  # state starts as zeros
    return b.where(b.positions(past.shape, 2) < _by_entry(after), past, 0)


def _may_evict(call: Call, capacity: int) -> bool:
    try:
        total = call.integers(_TOTAL)[0]
    except NeedsValues:
        return True
    return is_dynamic(total) or total > capacity


def _over_short_cache(
    q: Proxy,
    pairs: list[tuple[Proxy, Proxy]],
    before: Proxy,
    after: Proxy,
    options: CausalAttention,
) -> list[Proxy]:
    """State is never an output, so it can be a ring, where the operator's own cache must shift."""
    (keys, _), window, tokens = pairs[0], options.window, q.shape[2]
    capacity = keys.shape[2]
    if window is None or window > capacity:
        raise ModelError(f"sliding_window_cache needs a window, and the cache {keys} to hold it")
    layout = (
        short_cache.RingCache(capacity) if _is_state(keys) else short_cache.Queue(capacity, window)
    )
    step = short_cache.CacheStep(layout, before, after)
    presents = [step.written(past, new) for past, new in pairs]
    if tokens == 1:
        (k, v), places = presents, layout.contents(after)
    else:
        k, v = (step.extended(past, new, window) for past, new in pairs)
        places = step.reach(window, tokens)
    bias = None if options.bias is None else short_cache.bias_at(options.bias, places)
    scores = attention.masked(options.scores(q, k), bias)
    if tokens == 1:
        scores = short_cache.from_position(scores, places, b.maximum(after - window, 0))
    else:
        scores = attention.causal(short_cache.from_position(scores, places, 0), window - 1, window)
    return [attention.attend(scores, v, options.sinks), *presents]


@operator("GroupQueryAttention", MICROSOFT)
def _group_query_attention(call: Call) -> list[Proxy]:
    q, k, v = _projections(call)
    options, (before, after) = _options(call, q), _counts(call, q.shape[0], q.shape[2])
    call.input(_TOTAL)  # it only sizes the results, which state has no need of
    q, k = _normalized(call, q, k)
    q, k = _rotated(call, q, k, before)
    pairs = [(_past(call, place, new), new) for place, new in zip(_PASTS, (k, v), strict=True)]
    (keys, _), (values, _) = pairs
    if not b.same_shape(keys.shape, values.shape) or _is_state(keys) != _is_state(values):
        raise ModelError("the caches must have one shape, and be both updated in place or neither")
    tokens, rows = q.shape[2], keys.shape[2]
    if k.shape[2] == 0 and tokens != 0:
        call.require("sliding_window_cache", 0)
        if tokens > rows:
            raise ModelError(f"with no new keys, the cache {keys} must hold the {tokens} tokens")
        k, v = (_borrowed(past, after) for past, _ in pairs)
        y = options.over_caches(q, k, v, b.squeeze(b.position(before, rows - tokens + 1), 1))
    elif call.flag("sliding_window_cache") and _may_evict(call, rows):
        y, k, v = _over_short_cache(q, pairs, before, after, options)
    else:
        k, v = (_appended(call, past, new, before, after) for past, new in pairs)
        y = options.over_caches(q, k, v, b.squeeze(before, 1))
    return [attention.merge_heads(y), k, v]
