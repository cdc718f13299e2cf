"""OLMo 2, whose norms follow their blocks, and span all heads of queries and keys."""

from __future__ import annotations

from dataclasses import replace

from fusewright.llm.blocks.attention import read_attention
from fusewright.llm.blocks.feed_forward import read_feed_forward
from fusewright.llm.blocks.layer import DecoderLayer, Normed
from fusewright.llm.blocks.model import LanguageModel, read_model
from fusewright.llm.blocks.norms import NormReader
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader


def olmo2(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    c.require_no_window()
    norm = NormReader(c.rms_norm_eps)

    def layer(place: int, w: WeightReader) -> DecoderLayer:
        attention = replace(
            read_attention(c, w / "self_attn", c.rotary(), biased=c.biased),
            query_norm=norm(w, "self_attn.q_norm", c.num_attention_heads * c.head),
            key_norm=norm(w, "self_attn.k_norm", c.num_key_value_heads * c.head),
        )
        feed_forward = read_feed_forward(c, w / "mlp")
        return DecoderLayer(
            Normed(None, attention, norm(w, "post_attention_layernorm", c.width)),
            Normed(None, feed_forward, norm(w, "post_feedforward_layernorm", c.width)),
        )

    return read_model(c, w, layer)
