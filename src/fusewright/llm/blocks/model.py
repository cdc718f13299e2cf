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
from fusewright.llm.share import Share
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
    vocabulary: int
    share: Share  # whose tokens the embedding and the head have
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_inputs: LayerInputs | None = None
    renewal: int = 0  # the length at which a growing text is read again

    def embed(self, tokens: b.Proxy, dtype: DType) -> b.Proxy:
        if self.share.count == 1:
            return scaled(self.embedding.embed(tokens, dtype), self.embedding_scale)
        own = self.share.tokens(self.vocabulary)
        is_own = (tokens >= own.start) & (tokens < own.stop)
        rows = self.embedding.embed(b.where(is_own, tokens - own.start, 0), dtype)
        rows = self.share.summed(b.where(b.unsqueeze(is_own, 1), rows, 0))
        return scaled(rows, self.embedding_scale)

    def logits(self, x: b.Proxy) -> b.Proxy:
        logits = scaled(self.head(self.norm(x)).widened(), self.logit_scale)
        return self.share.gathered(softcapped(logits, self.logit_cap), self.vocabulary)


def read_model(
    c: DecoderConfig,
    w: WeightReader,
    layer: Callable[[int, WeightReader], DecoderLayer],
    norm: NormReader | None = None,
) -> LanguageModel:
    """`layer` reads the layer at a place."""
    vocabulary = c.size("vocab_size")
    embedding, head = _own_rows(_ends(c, w), w.share.tokens(vocabulary))
    layers = tuple(layer(place, w / f"model.layers.{place}") for place in range(c.depth))
    last = (norm or NormReader(c.rms_norm_eps))(w, "model.norm", c.width)
    context = c.size("max_position_embeddings")
    return LanguageModel(embedding, layers, last, head, context, vocabulary, w.share)


def _own_rows(ends: tuple[Linear, Linear], own: range) -> list[Linear]:
    """Tied weights stay one matrix, even if an adapter tells them apart."""
    cut = {each: each.rows(own) for each in ends}
    if ends[0].matrix is ends[1].matrix:
        cut[ends[1]] = replace(cut[ends[1]], matrix=cut[ends[0]].matrix)
    return [cut[each] for each in ends]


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
