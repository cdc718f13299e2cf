"""Llama, and SmolLM3, which leaves some layers' heads unturned."""

from __future__ import annotations

from fusewright.llm.blocks.attention import read_attention
from fusewright.llm.blocks.feed_forward import read_feed_forward
from fusewright.llm.blocks.layer import DecoderLayer, pre_norm_layer
from fusewright.llm.blocks.model import LanguageModel, read_model
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader


def llama(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    c.require_no_window()

    def layer(place: int, w: WeightReader) -> DecoderLayer:
        attention = read_attention(c, w / "self_attn", c.rotary(), biased=c.biased)
        return pre_norm_layer(c, w, attention, read_feed_forward(c, w / "mlp", biased=c.mlp_bias))

    return read_model(c, w, layer)


def smollm3(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    def layer(place: int, w: WeightReader) -> DecoderLayer:
        rotary = c.rotary() if c.no_rope_layers[place] else None
        attention = read_attention(c, w / "self_attn", rotary, c.window(place), biased=c.biased)
        return pre_norm_layer(c, w, attention, read_feed_forward(c, w / "mlp", biased=c.mlp_bias))

    return read_model(c, w, layer)
