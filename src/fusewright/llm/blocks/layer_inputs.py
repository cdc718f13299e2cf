"""Per-layer embeddings: a second, narrow input for each layer, which gates a branch of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusewright.graph import builder as b
from fusewright.llm.blocks.feed_forward import Gating
from fusewright.llm.blocks.linear import Linear
from fusewright.llm.blocks.norms import RmsNorm
from fusewright.llm.blocks.records import WeightRecord
from fusewright.llm.blocks.step import DecoderBlock, LayerStep

LAYER_INPUT = "input"  # among a layer's tensors


@dataclass(frozen=True, eq=False)
class LayerInputs(WeightRecord):
    table: Linear
    projection: Linear  # of the ordinary embedding
    norm: RmsNorm
    width: int

    def __call__(self, tokens: b.Proxy, x: b.Proxy) -> b.Proxy:
        """[tokens, layers, width]."""
        shape = x.shape[0], -1, self.width
        looked_up = b.reshape(self.table.embed(tokens, x.dtype), shape).widened()
        projected = b.reshape(self.projection(x), shape).widened() * x.shape[1] ** -0.5
        both = self.norm(projected) + looked_up * math.sqrt(self.width)
        return (both * math.sqrt(0.5)).cast(x.dtype)


@dataclass(frozen=True, eq=False)
class LayerInputGate(DecoderBlock):
    gate: Linear
    gating: Gating
    down: Linear

    @property
    def is_partial(self) -> bool:
        return False

    def __call__(self, x: b.Proxy, step: LayerStep) -> b.Proxy:
        return self.down(self.gating(self.gate(x), step.tensors[LAYER_INPUT]))
