"""Mistral and Mixtral."""

from __future__ import annotations

from fusewright.llm.blocks.attention import read_attention
from fusewright.llm.blocks.experts import MixtureOfExperts, Router, read_experts
from fusewright.llm.blocks.feed_forward import read_feed_forward, read_gating
from fusewright.llm.blocks.layer import DecoderLayer, pre_norm_layer
from fusewright.llm.blocks.model import LanguageModel, read_model
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader


def mistral(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    def layer(place: int, w: WeightReader) -> DecoderLayer:
        attention = read_attention(c, w / "self_attn", c.rotary(), c.window(place))
        return pre_norm_layer(c, w, attention, read_feed_forward(c, w / "mlp"))

    return read_model(c, w, layer)


def mixtral(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    count, inner = c.size("num_local_experts"), c.size("intermediate_size")

    def layer(place: int, w: WeightReader) -> DecoderLayer:
        attention = read_attention(c, w / "self_attn", c.rotary(), c.window(place))
        moe = w / ("mlp" if w.has("mlp.gate.weight") else "block_sparse_moe")
        router = Router(moe.linear("gate", count, c.width, "exact"), c.size("num_experts_per_tok"))
        names = ("w1", "w3", "w2") if moe.has("experts.0.w1.weight") else None
        experts = read_experts(c, moe / "experts", read_gating(c), count, inner, names)
        return pre_norm_layer(c, w, attention, MixtureOfExperts(router, experts))

    return read_model(c, w, layer)
