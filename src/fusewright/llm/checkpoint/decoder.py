"""The decoder of gpt-oss, Llama and Granite MoE checkpoints, on the graph builder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fusewright.core.dtypes import Array, DType
from fusewright.graph import builder as b
from fusewright.graph.builder.tensor import positions
from fusewright.llm.checkpoint.config import GPT_OSS, read_architecture
from fusewright.llm.checkpoint.matrices import Quantizer, Source
from fusewright.llm.checkpoint.weights import DecoderWeights, Layer, Linear
from fusewright.ops import decoding, experts
from fusewright.ops.norms import rms_norm

_TABLES = "rotary.cos", "rotary.sin"


@dataclass(frozen=True)
class Pass:
    """What a decoder makes of a run of tokens."""

    logits: b.Proxy  # float32 [vocabulary], after the last token
    caches: list[b.Proxy]  # the state that it reads
    updates: list[b.Proxy]  # the caches, with the tokens' keys and values written
    routes: list[b.Proxy] = field(default_factory=list)  # each layer's chosen experts


class Checkpoint:
    """Activations and caches are `dtype`: bfloat16 or float32. Weights stay as they are stored."""

    def __init__(
        self,
        config: Mapping[str, Any],
        tensors: Mapping[str, Source],
        dtype: DType,
        quantizer: Quantizer | None = None,
    ) -> None:
        a = self.architecture = read_architecture(config)
        self.weights, self._dtype = DecoderWeights(a, tensors, quantizer), dtype
        self.context, self.vocabulary = a.context, a.vocabulary
        self.weight_bytes = sum(matrix.bytes for matrix in self.weights.matrices)
        self._tables: dict[int, tuple[Array, Array]] = {}

    def cache_bytes(self, capacity: int) -> int:
        a = self.architecture
        return len(a.windows) * 2 * a.cache_heads * capacity * a.head * self._dtype.bytes

    def load(self) -> Iterator[float]:
        done = 0
        for matrix in self.weights.matrices:
            done += sum(array.nbytes for array in matrix.arrays)
            yield done / self.weight_bytes

    def state_for(self, prompt: int, capacity: int) -> dict[str, Array]:
        rotary = self.architecture.rotary
        if capacity <= rotary.steady:
            return {}
        return dict(zip(_TABLES, rotary.tables(capacity, prompt), strict=True))

    def forward(self, tokens: b.Proxy, start: b.Proxy, capacity: int) -> Pass:
        """`tokens` are the rows of the caches from the scalar `start` on."""
        a, weights = self.architecture, self.weights
        shape = 1, 2 * a.cache_heads, capacity, a.head  # the keys' heads, then the values'
        caches = [b.state(f"cache.{place}", self._dtype, shape) for place in range(len(a.windows))]
        tables = self._rotary_tables(capacity)
        first = b.position(start, capacity - tokens.size + 1)
        rows = first + positions(tokens.shape, 0)
        cos, sin = (b.gather(table, rows) for table in tables)
        is_key = positions((1, shape[1], *cos.shape), 1) < a.cache_heads
        updates, routes = [], []
        x = _scaled(
            b.gather(weights.embedding.matrix.tensor(self._dtype), tokens), a.embedding_scale
        )
        for place, (layer, cache) in enumerate(zip(weights.layers, caches, strict=True)):
            with b.originating_in(f"layers.{place}.attention"):
                normed = b.unsqueeze(self._norm(x, layer.attention_norm), 0)
                q = decoding.split_heads(_linear(normed, layer.query), a.heads)
                kv = decoding.split_heads(_linear(normed, layer.key_value), shape[1])
                # Values turn by no angle, so that one expression fills the whole cache.
                kv = decoding.rotary(kv, b.where(is_key, cos, 1), b.where(is_key, sin, 0))
                updates.append(b.update(cache, kv, 2, start))
                mixed = decoding.cached_attention(
                    decoding.rotary(q, cos, sin),
                    *_halves(updates[-1], 1),
                    first,
                    a.attention_scale,
                    a.windows[place],
                    None if layer.sinks is None else b.constant(layer.sinks),
                )
                attended = _linear(b.squeeze(decoding.merge_heads(mixed), 0), layer.output)
                x += _scaled(attended, a.residual_scale)
            with b.originating_in(f"layers.{place}.feed_forward"):
                normed = self._norm(x, layer.feed_forward_norm)
                if layer.router is None:
                    gate, up = (_linear(normed, each) for each in layer.gate_up)
                    result = _linear(experts.swiglu(gate, up), layer.down)
                else:
                    scores, chosen = b.top_k(_linear(normed, layer.router), a.top)
                    result = self._experts(layer)(normed, chosen, b.softmax(scores, -1))
                    routes.append(chosen)
                x += _scaled(result, a.residual_scale)
        with b.originating_in("head"):
            logits = _linear(self._norm(b.slice_axis(x, 0, -1), weights.norm), weights.head)
            logits = _scaled(b.squeeze(logits, 0).widened(), a.logit_scale)
        state = [*caches, *tables] if capacity > a.rotary.steady else caches
        return Pass(logits, state, updates, routes)

    def _rotary_tables(self, capacity: int) -> list[b.Proxy]:
        a = self.architecture
        if capacity > a.rotary.steady:  # the angles depend on the prompt's length
            return [b.state(name, DType.F32, (capacity, a.head // 2)) for name in _TABLES]
        if capacity not in self._tables:
            self._tables[capacity] = a.rotary.tables(capacity)
        return list(map(b.constant, self._tables[capacity]))

    def _norm(self, x: b.Proxy, gains: Array) -> b.Proxy:
        return rms_norm(x, b.constant(gains), self.architecture.epsilon)

    def _experts(self, layer: Layer) -> experts.Experts:
        *first, down = (
            experts.Projection(each.matrix.tensor(self._dtype), _bias(each, self._dtype))
            for each in (*layer.gate_up, layer.down)
        )
        return experts.Experts(first, self._activate, down)

    def _activate(self, both: b.Proxy) -> b.Proxy:
        a = self.architecture
        if a.family != GPT_OSS:
            return experts.swiglu(*_halves(both, -1))
        gate, up = (b.slice_axis(both, -1, first, None, 2) for first in (0, 1))
        return experts.swiglu(gate, up, a.swiglu_alpha, 1, a.swiglu_limit)


def _linear(x: b.Proxy, linear: Linear) -> b.Proxy:
    product = b.matmul(x, b.transpose(linear.matrix.tensor(x.dtype), (1, 0)))
    bias = _bias(linear, x.dtype)
    return product if bias is None else product + bias


def _bias(linear: Linear, dtype: DType) -> b.Proxy | None:
    return None if linear.bias is None else b.constant(linear.bias).cast(dtype)


def _halves(x: b.Proxy, axis: int) -> tuple[b.Proxy, b.Proxy]:
    half = x.shape[axis] // 2
    return b.slice_axis(x, axis, 0, half), b.slice_axis(x, axis, half)


def _scaled(x: b.Proxy, factor: float) -> b.Proxy:
    """The factor would be rounded as a 16-bit constant."""
    return x if factor == 1 else (x.widened() * factor).cast(x.dtype)
