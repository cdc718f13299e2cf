"""The text of Gemma 2, 3 and 4. Each block has a norm on both sides."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fusewright.llm.blocks.attention import SelfAttention, read_attention
from fusewright.llm.blocks.experts import MixtureOfExperts, Router, read_experts
from fusewright.llm.blocks.feed_forward import FeedForward, Gating, read_feed_forward, read_gating
from fusewright.llm.blocks.layer import Both, DecoderLayer, Normed
from fusewright.llm.blocks.layer_inputs import LayerInputGate, LayerInputs
from fusewright.llm.blocks.model import LanguageModel, read_model
from fusewright.llm.blocks.norms import NormReader
from fusewright.llm.checkpoint.config import FULL, DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader


def gemma2(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    norm, gating = NormReader(c.rms_norm_eps, zero_centred=True), _gating(c)

    def layer(place: int, w: WeightReader) -> DecoderLayer:
        attention = replace(
            read_attention(c, w / "self_attn", c.rotary(), c.window(place), biased=c.biased),
            scale=c.query_pre_attn_scalar**-0.5,
            softcap=c.attn_logit_softcapping,
        )
        return _layer(c, w, norm, attention, read_feed_forward(c, w / "mlp", gating))

    return _scaled(c, read_model(c, w, layer, norm))


def gemma3(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    norm, gating = NormReader(c.rms_norm_eps, zero_centred=True), _gating(c)

    def layer(place: int, w: WeightReader) -> DecoderLayer:
        rotary, own = c.rotary(c.layer_type(place)), w / "self_attn"
        attention = read_attention(c, own, rotary, c.window(place), biased=c.biased)
        attention = replace(
            attention.with_head_norms(own, norm), scale=c.query_pre_attn_scalar**-0.5
        )
        return _layer(c, w, norm, attention, read_feed_forward(c, w / "mlp", gating))

    model = _scaled(c, read_model(c, w, layer, norm))
    # transformers' multimodal model does not cap its logits.
    return replace(model, logit_cap=None) if c.is_multimodal else model


def gemma4(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    norm, gating = NormReader(c.rms_norm_eps), _gating(c)

    def layer(place: int, w: WeightReader) -> DecoderLayer:
        lender = _lender(c, place)
        attention = _attention(c.of_layer(place), w / "self_attn", norm, place, lender)
        doubles = c.use_double_wide_mlp and lender is not None
        inner = c.size("intermediate_size") * (2 if doubles else 1)
        made = _layer(c, w, norm, attention, read_feed_forward(c, w / "mlp", gating, inner=inner))
        if c.enable_moe_block:
            made = replace(made, feed_forward=_beside_experts(c, w, norm, made.feed_forward))
        if narrow := c.hidden_size_per_layer_input:
            gate = w.linear("per_layer_input_gate", narrow, c.width, "other")
            down = w.linear("per_layer_projection", c.width, narrow, "other")
            after = norm(w, "post_per_layer_input_norm", c.width)
            made = replace(made, last=Normed(None, LayerInputGate(gate, gating, down), after))
        scale = w.vector("layer_scalar", 1) if w.has("layer_scalar") else None
        return replace(made, scale=scale, lender=lender)

    model = _scaled(c, read_model(c, w, layer, norm))
    if not c.hidden_size_per_layer_input:
        return model
    return replace(model, layer_inputs=_layer_inputs(c, w / "model", norm))


def _gating(c: DecoderConfig) -> Gating:
    return read_gating(c, "hidden_activation")


def _scaled(c: DecoderConfig, model: LanguageModel) -> LanguageModel:
    return replace(model, embedding_scale=c.width**0.5, logit_cap=c.final_logit_softcapping)


def _layer(
    c: DecoderConfig,
    w: WeightReader,
    norm: NormReader,
    attention: SelfAttention,
    feed_forward: FeedForward,
) -> DecoderLayer:
    names = "input", "post_attention", "pre_feedforward", "post_feedforward"
    first, second, third, fourth = (norm(w, f"{name}_layernorm", c.width) for name in names)
    return DecoderLayer(Normed(first, attention, second), Normed(third, feed_forward, fourth))


def _lender(c: DecoderConfig, place: int) -> int | None:
    """The last layers have no keys of their own, and read those of the latest of their type."""
    if place < (owners := c.depth - c.num_kv_shared_layers):
        return None
    if not (alike := [n for n in range(owners) if c.layer_type(n) == c.layer_type(place)]):
        raise ValueError(f"num_kv_shared_layers leaves layer {place} no keys to share")
    return alike[-1]


def _attention(
    c: DecoderConfig, w: WeightReader, norm: NormReader, place: int, lender: int | None
) -> SelfAttention:
    kind = c.layer_type(place)
    stored = "qk" if c.attention_k_eq_v and kind == FULL else "qkv"
    if lender is not None:
        stored = "q"
        w.skip("k_proj", "v_proj", "k_norm", "v_norm")
    made = read_attention(c, w, c.rotary(kind), c.window(place), biased=c.biased, stored=stored)
    return replace(made.with_head_norms(w, norm), scale=1.0, value_norm=norm.plain)


def _beside_experts(c: DecoderConfig, w: WeightReader, norm: NormReader, dense: Normed) -> Normed:
    count, inner = c.size("num_experts"), c.size("moe_intermediate_size")
    gains = w.vector("router.scale", c.width).astype(np.float32) * c.width**-0.5
    router = Router(
        w.linear("router.proj", count, c.width, "exact"),
        c.size("top_k_experts"),
        norm=replace(norm.plain, gains=gains),
        factors=w.vector("router.per_expert_scale", count),
    )
    experts = read_experts(c, w / "experts", _gating(c), count, inner)
    mixture = MixtureOfExperts(router, experts, norm(w, "pre_feedforward_layernorm_2", c.width))
    first, second = (norm(w, f"post_feedforward_layernorm_{n}", c.width) for n in (1, 2))
    return Normed(
        None, Both(replace(dense, after=first), Normed(None, mixture, second)), dense.after
    )


def _layer_inputs(c: DecoderConfig, w: WeightReader, norm: NormReader) -> LayerInputs:
    narrow, tokens = c.size("hidden_size_per_layer_input"), c.size("vocab_size_per_layer_input")
    if tokens < c.vocab_size:
        raise ValueError(f"vocab_size_per_layer_input is {tokens}, of {c.vocab_size} tokens")
    return LayerInputs(
        w.linear("embed_tokens_per_layer", tokens, c.depth * narrow, "embedding"),
        w.linear("per_layer_model_projection", c.depth * narrow, c.width, "other"),
        norm(w, "per_layer_projection_norm", narrow),
        narrow,
    )
