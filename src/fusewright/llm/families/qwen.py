"""Qwen2 and Qwen3."""

from __future__ import annotations

from fusewright.llm.blocks.attention import SelfAttention, read_attention
from fusewright.llm.blocks.experts import MixtureOfExperts, Router, read_experts
from fusewright.llm.blocks.feed_forward import read_feed_forward, read_gating
from fusewright.llm.blocks.layer import DecoderLayer, pre_norm_layer
from fusewright.llm.blocks.model import LanguageModel, read_model
from fusewright.llm.blocks.norms import NormReader
from fusewright.llm.blocks.step import DecoderBlock
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader


def qwen2(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    def layer(place: int, w: WeightReader) -> DecoderLayer:
        attention = read_attention(c, w / "self_attn", c.rotary(), c.window(place), biased="qkv")
        return pre_norm_layer(c, w, attention, read_feed_forward(c, w / "mlp"))

    return read_model(c, w, layer)


def qwen3(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    def layer(place: int, w: WeightReader) -> DecoderLayer:
        attention = _attention(c, w / "self_attn", place)
        return pre_norm_layer(c, w, attention, read_feed_forward(c, w / "mlp"))

    return read_model(c, w, layer)


def qwen3_moe(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    def layer(place: int, w: WeightReader) -> DecoderLayer:
        is_dense = place in c.mlp_only_layers or (place + 1) % c.decoder_sparse_step
        if is_dense or not c.num_experts:
            feed_forward: DecoderBlock = read_feed_forward(c, w / "mlp")
        else:
            feed_forward = qwen_experts(c, w / "mlp", bool(c.norm_topk_prob))
        return pre_norm_layer(c, w, _attention(c, w / "self_attn", place), feed_forward)

    return read_model(c, w, layer)


def qwen_experts(c: DecoderConfig, w: WeightReader, renormalises: bool) -> MixtureOfExperts:
    count, top, inner = map(c.size, ("num_experts", "num_experts_per_tok", "moe_intermediate_size"))
    router = Router(w.linear("gate", count, c.width, "exact"), top, renormalises)
    return MixtureOfExperts(router, read_experts(c, w / "experts", read_gating(c), count, inner))


def _attention(c: DecoderConfig, w: WeightReader, place: int) -> SelfAttention:
    attention = read_attention(c, w, c.rotary(), c.window(place), biased=c.biased)
    return attention.with_head_norms(w, NormReader(c.rms_norm_eps))
