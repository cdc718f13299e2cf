"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusewright.graph import builder as b
from fusewright.llm.blocks.attention import read_attention
from fusewright.llm.blocks.experts import MixtureOfExperts, Router
from fusewright.llm.blocks.feed_forward import FeedForward
from fusewright.llm.blocks.layer import DecoderLayer, pre_norm_layer
from fusewright.llm.blocks.linear import Linear, WeightRole
from fusewright.llm.blocks.model import LanguageModel, read_model
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader
from fusewright.ops.experts import swiglu


@dataclass(frozen=True)
class _InterleavedSwiglu:
    alpha: float
    limit: float

    def __call__(self, both: b.Proxy) -> b.Proxy:
        gate, up = (b.slice_axis(both, -1, first, None, 2) for first in (0, 1))
        return swiglu(gate, up, self.alpha, 1, self.limit)


def gpt_oss(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    def layer(place: int, w: WeightReader) -> DecoderLayer:
        attention = read_attention(c, w / "self_attn", c.rotary(), c.window(place), biased=c.biased)
        sinks = w.vector("self_attn.sinks", c.num_attention_heads)[attention.heads]
        return pre_norm_layer(c, w, replace(attention, sinks=sinks), _experts(c, w / "mlp"))

    return read_model(c, w, layer)


def _experts(c: DecoderConfig, w: WeightReader) -> MixtureOfExperts:
    count, inner = c.size("num_local_experts"), c.size("intermediate_size")

    def read(name: str, rows: int, columns: int, role: WeightRole) -> Linear:
        matrix = w.matrix(f"experts.{name}", (count, rows, columns), role, transposed=True)
        return replace(matrix, bias=w.vector(f"experts.{name}_bias", count, rows))

    scores = w.linear("router", count, c.width, "exact", biased=True)
    both = read("gate_up_proj", 2 * inner, c.width, "up")
    down = read("down_proj", c.width, inner, "down")
    # Older versions of transformers have no fields for these two.
    alpha, limit = getattr(c, "swiglu_alpha", 1.702), getattr(c, "swiglu_limit", 7)
    own = w.own(down, inner, "inner columns")
    gating = _InterleavedSwiglu(float(alpha), float(limit))
    experts = FeedForward((both.rows(own, 2),), gating, down.columns(own))
    return MixtureOfExperts(Router(scores, c.size("num_experts_per_tok")), experts)
