"""Granite, which is Llama with four multipliers, and its mixture of experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fusewright.llm.blocks.attention import read_attention
from fusewright.llm.blocks.experts import MixtureOfExperts, Router, read_experts
from fusewright.llm.blocks.feed_forward import feed_forward_of, read_feed_forward, read_gating
from fusewright.llm.blocks.layer import DecoderLayer, pre_norm_layer
from fusewright.llm.blocks.model import LanguageModel, read_model
from fusewright.llm.blocks.step import DecoderBlock
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader


def granite(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    return _model(c, w, lambda w: read_feed_forward(c, w / "mlp", biased=c.mlp_bias))


def granite_moe(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    return _model(c, w, lambda w: _experts(c, w / "block_sparse_moe"))


def _model(
    c: DecoderConfig, w: WeightReader, feed_forward: Callable[[WeightReader], DecoderBlock]
) -> LanguageModel:
    c.require_no_window()

    def layer(place: int, w: WeightReader) -> DecoderLayer:
        attention = read_attention(c, w / "self_attn", c.rotary(), biased=c.biased)
        attention = replace(attention, scale=float(c.attention_multiplier))
        plain = pre_norm_layer(c, w, attention, feed_forward(w))
        return replace(plain, branch_scale=float(c.residual_multiplier))

    return replace(
        read_model(c, w, layer),
        embedding_scale=float(c.embedding_multiplier),
        logit_scale=1 / c.logits_scaling,
    )


def _experts(c: DecoderConfig, w: WeightReader) -> MixtureOfExperts:
    """A checkpoint has the names of the hub, or those that transformers uses in memory."""
    count, inner, gating = c.size("num_local_experts"), c.size("intermediate_size"), read_gating(c)
    name = "router" if w.has("router.weight") else "router.layer"
    router = Router(w.linear(name, count, c.width, "exact"), c.size("num_experts_per_tok"))
    if not w.has("input_linear.weight"):
        return MixtureOfExperts(router, read_experts(c, w / "experts", gating, count, inner))
    both = w.matrix("input_linear.weight", (count, 2 * inner, c.width), "up")
    gate, up = both.split(gate=inner, up=inner)
    down = w.matrix("output_linear.weight", (count, c.width, inner), "down")
    return MixtureOfExperts(router, feed_forward_of(w, gate, up, down, gating))
