"""The text of Qwen3.5. Most layers have Gated DeltaNet, and the others attention with a gate."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.llm.blocks.attention import read_attention
from fusewright.llm.blocks.delta import read_delta_net
from fusewright.llm.blocks.feed_forward import read_feed_forward
from fusewright.llm.blocks.layer import Both, DecoderLayer, pre_norm_layer
from fusewright.llm.blocks.model import LanguageModel, read_model
from fusewright.llm.blocks.norms import NormReader
from fusewright.llm.blocks.step import DecoderBlock
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader
from fusewright.llm.families.qwen import qwen_experts

_LINEAR = "linear_attention"


def qwen3_5(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    return _model(c, w, lambda w: read_feed_forward(c, w))


def qwen3_5_moe(c: DecoderConfig, w: WeightReader) -> LanguageModel:
    def feed_forward(w: WeightReader) -> Both:
        inner = c.size("shared_expert_intermediate_size")
        shared = read_feed_forward(c, w / "shared_expert", inner=inner)
        gate = w.linear("shared_expert_gate", 1, c.width, "exact")
        return Both(qwen_experts(c, w, renormalises=True), shared, gate)

    return _model(c, w, feed_forward)


def _model(
    c: DecoderConfig, w: WeightReader, feed_forward: Callable[[WeightReader], DecoderBlock]
) -> LanguageModel:
    norm = NormReader(c.rms_norm_eps, zero_centred=True)

    def mixer(place: int, w: WeightReader) -> DecoderBlock:
        if c.layer_type(place, _LINEAR) == _LINEAR:
            return read_delta_net(c, w / "linear_attn")
        # For text, the three axes of its rotary embedding all have the token's position.
        own, rotary = w / "self_attn", c.rotary(partial=True)
        attention = read_attention(c, own, rotary, c.window(place), biased=c.biased, is_gated=True)
        return attention.with_head_norms(own, norm)

    def layer(place: int, w: WeightReader) -> DecoderLayer:
        return pre_norm_layer(c, w, mixer(place, w), feed_forward(w / "mlp"), norm)

    return read_model(c, w, layer, norm)
