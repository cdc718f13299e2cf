"""A whole model: its layers between an embedding and a head."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.llm.blocks.layer import DecoderLayer
from fusewright.llm.blocks.layer_inputs import LayerInputs
from fusewright.llm.blocks.linear import Linear
from fusewright.llm.blocks.norms import NormReader, RmsNorm
from fusewright.llm.blocks.records import WeightRecord
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader
from fusewright.ops.attention import softcapped
from fusewright.ops.elementary import scaled

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True, eq=False)
class LanguageModel(WeightRecord):
    embedding: Linear  # the very same as the head, if they are tied
    layers: tuple[DecoderLayer, ...]
    norm: RmsNorm
    head: Linear
    context: int  # unless its rotary embeddings reach further
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_inputs: LayerInputs | None = None

    def embed(self, tokens: b.Proxy, dtype: DType) -> b.Proxy:
        return scaled(self.embedding.embed(tokens, dtype), self.embedding_scale)

    def logits(self, x: b.Proxy) -> b.Proxy:
        logits = scaled(self.head(self.norm(x)).widened(), self.logit_scale)
        return softcapped(logits, self.logit_cap)


def read_model(
    c: DecoderConfig,
    w: WeightReader,
    layer: Callable[[int, WeightReader], DecoderLayer],
    norm: NormReader | None = None,
) -> LanguageModel:
    """`layer` reads the layer at a place."""
    embedding, head = _ends(c, w)
    layers = tuple(layer(place, w / f"model.layers.{place}") for place in range(c.depth))
    last = (norm or NormReader(c.rms_norm_eps))(w, "model.norm", c.width)
    return LanguageModel(embedding, layers, last, head, c.size("max_position_embeddings"))


def _ends(c: DecoderConfig, w: WeightReader) -> tuple[Linear, Linear]:
    """Tied weights may be stored under either name. If both are, and differ, both are used."""
    shape, names = (c.size("vocab_size"), c.width), (f"{_EMBEDDING}.weight", f"{_HEAD}.weight")
    has_first, has_last = map(w.store.has, names)
    if not c.is_tied or (has_first and has_last and not w.store.are_copies(*names)):
        return w.matrix(names[0], shape, "embedding"), w.matrix(names[1], shape, "head")
    both = replace(w, adapter=None).matrix(names[has_last and not has_first], shape, "head")
    first, last = (
        w.matrix(name, shape, "head") if w.is_replaced(name) else w.adapted(both, name)
        for name in names
    )
    return first, last
