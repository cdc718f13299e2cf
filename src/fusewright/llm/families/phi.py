"""Phi-3 and Phi-4, whose projections are stored fused."""

from __future__ import annotations

from fusewright.llm.blocks.attention import read_attention
from fusewright.llm.blocks.feed_forward import (
    read_feed_forward,
)
from fusewright.llm.blocks.layer import DecoderLayer, pre_norm_layer
from fusewright.llm.blocks.model import LanguageModel, read_model
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader


def phi3(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    rotary = c.rotary(partial=True)

    def layer(place: int, w: WeightReader) -> DecoderLayer:
        attention = read_attention(c, w / "self_attn", rotary, c.window(place), stored="fused")
        return pre_norm_layer(c, w, attention, read_feed_forward(c, w / "mlp", fused=True))

    return read_model(c, w, layer)
