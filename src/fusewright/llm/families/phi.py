"""Phi-3 and Phi-4, whose projections are stored fused."""

from __future__ import annotations

from dataclasses import replace

from fusewright.llm.blocks.attention import read_attention
from fusewright.llm.blocks.feed_forward import read_feed_forward
from fusewright.llm.blocks.layer import DecoderLayer, pre_norm_layer
from fusewright.llm.blocks.model import LanguageModel, read_model
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader


def phi3(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    rotary = c.rotary(partial=True)

    def layer(place: int, w: WeightReader) -> DecoderLayer:
        attention = read_attention(c, w / "self_attn", rotary, c.window(place), stored="fused")
        return pre_norm_layer(c, w, attention, read_feed_forward(c, w / "mlp", fused=True))

    # Once its angles change, the keys that it has made are of no use to it.
    renewal = 0 if rotary.longer is None else int(rotary.steady) + 1
    return replace(read_model(c, w, layer), renewal=renewal)
