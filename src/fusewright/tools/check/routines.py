"""Each routine: the kernels that are written in the kernel language, and not scheduled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.graph import builder as b
from fusewright.ops.routines import (
    causal_convolution,
    counting_sort,
    delta_rule,
    draw,
    logprobs,
    merge_sort,
    penalties,
    scan,
    suppression,
)
from fusewright.ops.routines.delta_rule import DeltaHeads
from fusewright.target.chip import Chip
from fusewright.tools.check import workloads
from fusewright.tools.check.case import Case
from fusewright.tools.check.graphs import Draws, Launches, Workload, built, graph_case, written

_VOCABULARY = 4101
_RUNS = np.array([(-1, 0, 8), (0, 1, 8), (2, 2, 8)], np.int32)  # a source, a target and a length


def routine_cases(chip: Chip) -> Iterator[Case]:
    def case(name: str, make: Callable[[], Workload], *routines: Callable[..., None]) -> Case:
        return graph_case(f"routine/{name}", chip, make, Launches(routines))

    if chip.lanes > 1:
        yield case("scan", partial(_running_total, 40, 700), scan.scan_lines)
        yield case("scan-in-parts", partial(_running_total, 1, 100_000), scan.scan_parts)
    yield case("merge-sort", partial(workloads.top_k, 1100, 1, 5000), merge_sort.merge_runs)
    yield case("short-sort", partial(_short_sort, chip), merge_sort.sort_runs)
    yield case("counting-sort", _counting_sort, counting_sort.sort_by_group)
    yield case("ranking-sort", _ranking_sort, counting_sort.rank_and_sort)
    yield case("suppression", _suppression, suppression.suppress_boxes)
    yield case("draw", _draws, draw.draw_tokens, draw.likeliest_tokens)
    yield case("logprobs", _logprobs, logprobs.top_logprobs)
    yield case("penalties", _penalties, penalties.penalised_logits)
    yield case("causal-convolution", _convolution, causal_convolution.causal_convolution)
    yield case("delta-rule", _delta_rule, delta_rule.gated_delta_rule)


def _running_total(*shape: int) -> Workload:
    return written("y = CumSum(x, axis)", {"x": Draws()(*shape)}, axis=np.array(1))


def _short_sort(chip: Chip) -> Workload:
    x = Draws()(3, 100)
    graph, feeds, _ = built(lambda x: merge_sort.merge_sorted(x, x.shape, False, chip), x)
    return Workload(graph, feeds, {"y0": np.argsort(x, kind="stable")})


def _counting_sort() -> Workload:
    chosen = np.random.default_rng(0).integers(0, 12, 300)
    return built(lambda x: counting_sort.tiles_by_group(x, 12, 16), chosen)


def _ranking_sort() -> Workload:
    def sort(scores: b.Proxy) -> Sequence[b.Proxy]:
        return counting_sort.tiles_by_group(b.reshape(b.top_k(scores, 2)[1], [80]), 12, 16)

    return built(sort, Draws()(40, 12))


def _suppression() -> Workload:
    rng, boxes = np.random.default_rng(0), 150
    least = rng.integers(0, 40, (1, boxes, 2))
    corners = np.concatenate([least, least + rng.integers(4, 20, least.shape)], -1)
    order = rng.permuted(np.tile(np.arange(boxes, dtype=np.int32), (1, 2, 1)), axis=-1)
    limits = np.array([[(boxes, 40), (90, 7)]], np.int32)
    given = order, limits, corners.astype(np.float32), np.array([0.3137], np.float32)
    return built(partial(suppression.suppress, most=40), *given)


def _words(reals: Sequence[float], wholes: Sequence[int]) -> Array:
    return np.concatenate([np.array(reals, np.float32).view(np.int32), np.array(wholes, np.int32)])


def _draws() -> Workload:
    """Three logits tie for the lead, and each row's options shut out the others in another way."""
    logits = Draws()(4, _VOCABULARY)
    logits[:, [7, 2000, 4100]] = 6
    rules = (0, 1, np.inf, 0), (1, 1, np.inf, 3), (1, 0.01, np.inf, 0), (1, 1, 0.5, 0)
    options = np.stack([_words(each[:3], [int(each[3]), 1, 2, 3]) for each in rules])

    def tokens(logits: b.Proxy, options: b.Proxy) -> Sequence[b.Proxy]:
        drawn = b.unsqueeze(draw.draw(logits, options), 1)
        return b.gather_elements(logits, drawn, 1), draw.draw(logits)

    graph, feeds, _ = built(tokens, logits, options)
    return Workload(graph, feeds, {"y0": logits[:, 7:8], "y1": np.full(4, 7, np.int32)})


def _logprobs() -> Workload:
    logits, count = Draws()(2, _VOCABULARY, scale=3), 1 + logprobs.MOST_LOGPROBS
    options = np.array([(5, count), (4100, count)], np.int32)
    tokens = np.hstack([options[:, :1], np.argsort(-logits, kind="stable")[:, : count - 1]])
    exact = logits - np.log(np.exp(logits.astype(np.float64)).sum(1, keepdims=True))

    def pairs(logits: b.Proxy, options: b.Proxy) -> Sequence[b.Proxy]:
        found, bits = b.split(logprobs.logprobs(logits, options), -1, 2)
        return found, bits.bitcast(DType.F32)

    graph, feeds, _ = built(pairs, logits, options)
    wanted = tokens.astype(np.int32), np.take_along_axis(exact, tokens, 1).astype(np.float32)
    return Workload(graph, feeds, {f"y{n}": each[..., None] for n, each in enumerate(wanted)})


def _penalties() -> Workload:
    values, prompt, length = Draws(), 100, 300
    logits, text = values(1, _VOCABULARY), values.rng.integers(0, _VOCABULARY, length)
    masks = values(1, -(-_VOCABULARY // penalties.MASK_BITS), dtype=DType.I32)
    options = _words([1.5, 0.5, 0.25], [0, 1, prompt, length])[None]
    history = np.concatenate([np.zeros(penalties.TEXT), text]).astype(np.int32)[None]
    wanted, counts = logits[0].copy(), np.bincount(text[prompt:], minlength=_VOCABULARY)
    wanted[text] = np.where(wanted[text] > 0, wanted[text] / 1.5, wanted[text] * 1.5)
    wanted -= 0.25 * counts + 0.5 * (counts > 0)
    wanted[np.unpackbits(masks.view(np.uint8), bitorder="little")[:_VOCABULARY] == 0] = -np.inf
    graph, feeds, _ = built(penalties.penalise, logits, options, history, masks)
    return Workload(graph, feeds, {"y0": wanted[None]})


def convolution_step(state: Array, x: Array, taps: Array) -> tuple[Array, Array]:
    inputs = np.concatenate([state, x[None]])
    total = (inputs * taps).sum(0)
    return inputs[1:], total / (1 + np.exp(-total))


def delta_step(
    state: Array, mixed: Array, decay: Array, rate: Array, heads: DeltaHeads
) -> tuple[Array, Array]:
    q, k, v = np.split(mixed, [heads.keys, 2 * heads.keys])
    q, k = (
        np.repeat(x.reshape(heads.key_heads, -1), heads.value_heads // heads.key_heads, 0)
        for x in (q, k)
    )
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    state = state * decay[:, None, None]
    error = v.reshape(heads.value_heads, -1) - np.einsum("hvk,hk->hv", state, k)
    state = state + np.einsum("h,hv,hk->hvk", rate, error, k)
    return state, np.einsum("hvk,hk->hv", state, q).ravel() / heads.key_width**0.5


def stepped(
    step: Callable[..., tuple[Array, Array]], tokens: Sequence[Array], states: Array, runs: Array
) -> tuple[Array, Array]:
    """A recurrent routine in float64: a result for each row that is taken in, and the states."""
    states, results = states.astype(np.float64), []
    for block, (source, target, length) in enumerate(runs):
        held = states[source] if source >= 0 else np.zeros(states.shape[1:])
        for row in range(length):
            held, result = step(held, *(each[block, row].astype(np.float64) for each in tokens))
            states[target] = held
            results.append(result)
    return np.array(results), states


def _recurrent(
    build: Callable[..., tuple[b.Proxy, b.Proxy]],
    step: Callable[..., tuple[Array, Array]],
    tokens: Sequence[Array],
    states: Array,
) -> Workload:
    feeds = {f"x{n}": each for n, each in enumerate([*tokens, _RUNS])}
    inputs = [b.placeholder(name, DType.of(x.dtype), x.shape) for name, x in feeds.items()]
    held = b.state("states", DType.F32, states.shape)
    y, updated = build(*inputs[:-1], held, inputs[-1])
    results, after = (each.astype(np.float32) for each in stepped(step, tokens, states, _RUNS))
    graph = b.finish([*inputs, held], {"y": y}, [updated])
    wanted = {"y": results.reshape(y.shape), "states": after}
    return Workload(graph, feeds | {"states": states}, wanted)


def _convolution() -> Workload:
    values = Draws()
    taps = values(4, 200)

    def build(x: b.Proxy, states: b.Proxy, runs: b.Proxy) -> tuple[b.Proxy, b.Proxy]:
        return causal_convolution.convolved(x, b.constant(taps), states, runs)

    step = partial(convolution_step, taps=taps)
    return _recurrent(build, step, [values(3, 8, 200)], values(3, 3, 200))


def _delta_rule() -> Workload:
    values, heads = Draws(), DeltaHeads(1, 2, 64, 16)
    tokens = [values(3, 8, heads.channels), *values.rng.random((2, 3, 8, 2), np.float32)]
    build, step = partial(delta_rule.delta_rule, heads=heads), partial(delta_step, heads=heads)
    return _recurrent(build, step, tokens, values(3, *heads.state))
