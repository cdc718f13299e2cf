"""The decoder of gpt-oss, Llama and Granite MoE checkpoints, on the graph builder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from fusewright.core.dtypes import Array, DType
from fusewright.graph import builder as b
from fusewright.graph.builder.templates import Template, input_like
from fusewright.llm.checkpoint.config import GPT_OSS, read_architecture
from fusewright.llm.checkpoint.matrices import Source, WeightMatrix
from fusewright.llm.checkpoint.weights import DecoderWeights, Layer, Linear, contents
from fusewright.llm.sizes import Sizes
from fusewright.llm.step import Pass, TokenBlocks
from fusewright.ops import attention, experts
from fusewright.ops.elementary import scaled
from fusewright.ops.norms import rms_norm


class _Places(NamedTuple):
    """Where a step's rows are, for the layers that have one window."""

    starts: b.Proxy  # [blocks]
    cos: b.Proxy  # [blocks, rows, pairs]
    sin: b.Proxy
    table: b.Proxy  # [blocks, pages]
    slots: b.Proxy  # [blocks * rows]


class Checkpoint:
    """Activations and caches are `dtype`: bfloat16 or float32. Weights stay as they are stored."""

    is_paged = True

    def __init__(
        self,
        config: Mapping[str, Any],
        tensors: Mapping[str, Source],
        dtype: DType,
        bits: int | None = None,
    ) -> None:
        a = self.architecture = read_architecture(config)
        self.weights, self._dtype = DecoderWeights(a, tensors, bits), dtype
        self.context, self.vocabulary = a.context, a.vocabulary
        self.weight_bytes = sum(matrix.bytes for matrix in self.weights.matrices)
        layer_bytes = 2 * a.cache_heads * a.head * dtype.bytes
        self.token_bytes: Mapping[int | None, int] = {
            window: layers * layer_bytes for window, layers in Counter(a.windows).items()
        }

    def loads(self) -> Sequence[Callable[[], int]]:
        return [partial(_load, matrix) for matrix in self.weights.matrices]

    def description(self) -> tuple[object, Sequence[Array]] | None:
        w = self.weights
        form, arrays = contents(w.embedding, w.layers, w.norm, w.head)
        return (type(self), self.architecture, self._dtype, form), arrays

    def variant(self, prompt: int) -> int:
        return self.architecture.rotary.variant(prompt)

    def forward(self, blocks: TokenBlocks, sizes: Sizes) -> Pass:
        a, weights, (count, rows) = self.architecture, self.weights, blocks.tokens.shape
        places, shared = self._places(blocks, sizes)
        slots = {pool.window: pool.pages * sizes.page for pool in sizes.pools}
        state, updates, routes = list[b.Proxy](), list[b.Proxy](), list[b.Proxy]()
        x = b.gather(weights.embedding.matrix.tensor(self._dtype), b.reshape(blocks.tokens, [-1]))
        x = scaled(x, a.embedding_scale)
        templates: dict[Hashable, Template] = {}
        for place, (layer, window) in enumerate(zip(weights.layers, a.windows, strict=True)):
            shape = a.cache_heads, slots[window], a.head
            caches = [b.state(f"cache.{place}.{n}", self._dtype, shape) for n in ("keys", "values")]
            given, (form, arrays) = [x, *caches], contents(layer)
            if (kind := (form, window)) not in templates:
                stand_ins = [input_like(each.node) for each in given]
                at = places[window]
                made = self._layer(layer, window, at, sizes.page, *map(b.Proxy, stand_ins))
                templates[kind] = Template(stand_ins, made, at, arrays)
            x, keys, values, *chosen = templates[kind].copy(f"layers.{place}.", given, arrays)
            state += caches
            updates += keys, values
            routes += chosen
        with b.originating_in("head"):
            last = b.slice_axis(x, 0, rows - 1, count * rows, rows)
            logits = _linear(self._norm(last, weights.norm), weights.head)
            return Pass(scaled(logits.widened(), a.logit_scale), state, updates, shared, routes)

    def _places(
        self, blocks: TokenBlocks, sizes: Sizes
    ) -> tuple[dict[int | None, _Places], dict[str, b.Proxy]]:
        """For each window, and by name those that take work."""
        shape, keys = blocks.tokens.shape, sizes.table * sizes.page
        with b.originating_in("places"):
            starts = b.position(blocks.starts, keys - shape[1] + 1)
            positions = b.unsqueeze(starts, 1) + b.positions(shape, 1)
            prompts = b.unsqueeze(blocks.prompts, 1)
            cos, sin = self.architecture.rotary.turns(positions, prompts, sizes.context)
            places = {
                pool.window: _Places(starts, cos, sin, table, blocks.slots(table, sizes.page))
                for pool, table in zip(sizes.pools, blocks.tables, strict=True)
            }
        slots = {f"slots.{n}": each.slots for n, each in enumerate(places.values())}
        return places, {"cos": cos, "sin": sin, **slots}

    def _layer(
        self, layer: Layer, window: int | None, at: _Places, page: int, x: b.Proxy, *caches: b.Proxy
    ) -> list[b.Proxy]:
        """Its result, its updated keys and values, and the experts that it chose, if it has any."""
        a = self.architecture
        with b.originating_in("attention"):
            q, k, v = self._project(self._norm(x, layer.attention_norm), layer, at)
            keys = attention.into_slots(caches[0], k, at.slots)
            values = attention.into_slots(caches[1], _finite(v), at.slots)
            k, v = (attention.from_pages(each, at.table, page) for each in (keys, values))
            sinks = None if layer.sinks is None else b.constant(layer.sinks)
            causal = attention.CausalAttention(a.attention_scale, window, sinks)
            mixed = attention.merge_heads(causal.over_caches(q, k, v, at.starts))
            x += scaled(_linear(b.reshape(mixed, [x.shape[0], -1]), layer.output), a.residual_scale)
        with b.originating_in("feed_forward"):
            result, chosen = self._feed_forward(self._norm(x, layer.feed_forward_norm), layer)
            return [x + scaled(result, a.residual_scale), keys, values, *chosen]

    def _project(self, x: b.Proxy, layer: Layer, at: _Places) -> list[b.Proxy]:
        """Q, K and V, as [blocks, heads, rows, head]."""
        a, cos, sin = self.architecture, b.unsqueeze(at.cos, 1), b.unsqueeze(at.sin, 1)

        def by_heads(linear: Linear, heads: int) -> b.Proxy:
            return attention.split_heads(
                b.reshape(_linear(x, linear), [*at.cos.shape[:2], -1]), heads
            )

        q, k = by_heads(layer.query, a.heads), by_heads(layer.key, a.cache_heads)
        turned = [attention.rotary(each, cos, sin) for each in (q, k)]
        return [*turned, by_heads(layer.value, a.cache_heads)]

    def _feed_forward(self, x: b.Proxy, layer: Layer) -> tuple[b.Proxy, list[b.Proxy]]:
        """Its result, and the experts that it chose, if it has any."""
        if layer.router is None:
            gate, up = (_linear(x, each) for each in layer.gate_up)
            return _linear(experts.swiglu(gate, up), layer.down), []
        scores, chosen = b.top_k(_linear(x, layer.router), self.architecture.top)
        *first, down = (
            experts.Projection(each.matrix.tensor(self._dtype), _bias(each, self._dtype))
            for each in (*layer.gate_up, layer.down)
        )
        shares = b.softmax(scores, -1)
        return experts.through_experts(x, chosen, shares, first, self._activate, down), [chosen]

    def _norm(self, x: b.Proxy, gains: Array) -> b.Proxy:
        return rms_norm(x, b.constant(gains), self.architecture.epsilon)

    def _activate(self, both: b.Proxy) -> b.Proxy:
        a = self.architecture
        if a.family != GPT_OSS:
            gate, up = b.split(both, -1, 2)
            return experts.swiglu(gate, up)
        gate, up = (b.slice_axis(both, -1, first, None, 2) for first in (0, 1))
        return experts.swiglu(gate, up, a.swiglu_alpha, 1, a.swiglu_limit)


def _load(matrix: WeightMatrix) -> int:
    return sum(array.nbytes for array in matrix.arrays)


def _finite(values: b.Proxy) -> b.Proxy:
    """Whoever has the page next gives its old rows no weight, which would not undo a NaN."""
    largest = values.dtype.largest_finite
    return b.where(values <= largest, b.maximum(values, -largest), largest)


def _linear(x: b.Proxy, linear: Linear) -> b.Proxy:
    product = b.matmul(x, b.transpose(linear.matrix.tensor(x.dtype), (1, 0)))
    bias = _bias(linear, x.dtype)
    return product if bias is None else product + bias


def _bias(linear: Linear, dtype: DType) -> b.Proxy | None:
    return None if linear.bias is None else b.constant(linear.bias).cast(dtype)
