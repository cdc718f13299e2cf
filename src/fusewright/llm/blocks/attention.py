"""Causal self-attention over a paged KV cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusewright.core.dtypes import Array
from fusewright.errors import UnsupportedError
from fusewright.graph import builder as b
from fusewright.llm.blocks.linear import Linear
from fusewright.llm.blocks.norms import NormReader, RmsNorm
from fusewright.llm.blocks.step import DecoderBlock, LayerStep, PagedCache
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.rotary import Rotary
from fusewright.llm.checkpoint.weights import WeightReader
from fusewright.llm.share import Share
from fusewright.ops import activations, attention


@dataclass(frozen=True, eq=False)
class SelfAttention(DecoderBlock):
    query: Linear  # if `is_gated`, each head's rows are followed by its gate's
    key: Linear | None  # None if it reads the caches of an earlier layer
    value: Linear | None  # None if the keys serve, before their norm
    output: Linear
    head: int  # its width
    heads: range  # this rank's
    cache_heads: range
    copies: int  # the ranks that have these keys
    rotary: Rotary | None
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Array | None = None
    is_gated: bool = False
    # A norm is over each head, or over all if it is wider than one.
    query_norm: RmsNorm | None = None
    key_norm: RmsNorm | None = None
    value_norm: RmsNorm | None = None

    def caches(self) -> Mapping[str, PagedCache]:
        cache = PagedCache(self.window, len(self.cache_heads), self.head)
        return {"keys": cache, "values": cache} if self.key else {}

    def __call__(self, x: b.Proxy, step: LayerStep) -> b.Proxy:
        at, q, gates = step.places, self.query(x), None
        if self.is_gated:
            both = b.split(b.reshape(q, [x.shape[0], -1, 2 * self.head]), -1, 2)
            q, gates = (b.reshape(each, [x.shape[0], -1]) for each in both)
        q = self._turned(self._by_heads(q, self.query_norm, self.heads, 1, step), step)
        if self.key:
            self._remember(self.key(x), self.value(x) if self.value else None, step)
        k, v = (
            attention.from_pages(step.tensors[name], at.tables[self.window], at.sizes.page)
            for name in ("keys", "values")
        )
        sinks = None if self.sinks is None else b.constant(self.sinks)
        causal = attention.CausalAttention(self.scale, self.window, sinks, self.softcap)
        mixed = attention.merge_heads(causal.over_caches(q, k, v, at.starts))
        mixed = b.reshape(mixed, [x.shape[0], -1])
        return self.output(mixed if gates is None else mixed * activations.sigmoid(gates))

    def with_head_norms(self, w: WeightReader, norm: NormReader) -> SelfAttention:
        key_norm = norm(w, "k_norm", self.head) if self.key else None
        return replace(self, query_norm=norm(w, "q_norm", self.head), key_norm=key_norm)

    def _remember(self, k: b.Proxy, v: b.Proxy | None, step: LayerStep) -> None:
        k, v = (
            self._by_heads(each, norm, self.cache_heads, self.copies, step)
            for each, norm in ((k, self.key_norm), (k if v is None else v, self.value_norm))
        )
        caches, slots = step.tensors, step.places.slots[self.window]
        caches["keys"] = attention.into_slots(caches["keys"], self._turned(k, step), slots)
        caches["values"] = attention.into_slots(caches["values"], _finite(v), slots)

    def _by_heads(
        self, x: b.Proxy, norm: RmsNorm | None, heads: range, copies: int, step: LayerStep
    ) -> b.Proxy:
        """[blocks, heads, rows, head], after its norm."""
        if norm and norm.gains is not None and norm.gains.size > self.head:
            span = range(heads.start * self.head, heads.stop * self.head)
            is_cut = step.share.count > 1
            x, norm = norm.over_ranks(x, span, step.share, 1 / copies) if is_cut else norm(x), None
        x = attention.split_heads(b.reshape(x, [*step.places.blocks.tokens.shape, -1]), len(heads))
        return norm(x) if norm else x

    def _turned(self, x: b.Proxy, step: LayerStep) -> b.Proxy:
        if self.rotary is None:
            return x
        cos, sin = (b.unsqueeze(each, 1) for each in step.places.turns[self.rotary])
        return attention.rotary(x, cos, sin)


def read_attention(
    c: DecoderConfig,
    w: WeightReader,
    rotary: Rotary | None,
    window: int | None = None,
    *,
    biased: str = "",
    stored: str = "qkv",
    is_gated: bool = False,
) -> SelfAttention:
    """`biased` and `stored` name projections by their letters, and `stored` may be "fused"."""
    heads, cache_heads, head = c.size("num_attention_heads"), c.size("num_key_value_heads"), c.head
    if heads % cache_heads or head % 2:
        raise ValueError(f"{heads} heads of {head} cannot share {cache_heads} rotated keys")
    query_rows, key_rows = head * (1 + is_gated), cache_heads * head
    key: Linear | None = None
    value: Linear | None = None
    if stored == "fused":
        fused = w.linear("qkv_proj", heads * head + 2 * key_rows, c.width, "other")
        query, key, value = fused.split(query=heads * head, key=key_rows, value=key_rows)
    else:
        query = w.linear("q_proj", heads * query_rows, c.width, "query", "q" in biased)
        if "k" in stored:
            key = w.linear("k_proj", key_rows, c.width, "key", "k" in biased)
        if "v" in stored:
            value = w.linear("v_proj", key_rows, c.width, "value", "v" in biased)
    output = w.linear("o_proj", c.width, heads * head, "output", "o" in biased)
    own, own_keys, copies = own_heads(w, output, heads, cache_heads)
    return SelfAttention(
        query.rows(own, query_rows),
        key and key.rows(own_keys, head),
        value and value.rows(own_keys, head),
        output.columns(own, head),
        *(head, own, own_keys, copies, rotary, head**-0.5, window),
        is_gated=is_gated,
    )


def own_heads(
    w: WeightReader, output: Linear, heads: int, cache_heads: int
) -> tuple[range, range, int]:
    """A rank has whole groups of queries. With more ranks than groups, several share each."""
    group, (rank, count, _) = heads // cache_heads, w.share
    if count <= cache_heads:
        own = w.own(output, heads, "heads", group)
        return own, range(own.start // group, own.stop // group), 1
    teams = (Share(n, cache_heads).of(count, 1, "ranks") for n in range(cache_heads))
    number, team = next(each for each in enumerate(teams) if rank in each[1])
    if count > heads:
        raise UnsupportedError(f"{count} ranks cannot share {heads} heads")
    within = Share(team.index(rank), len(team)).of(group, 1, "heads")
    own = range(number * group + within.start, number * group + within.stop)
    return own, range(number, number + 1), len(team)


def _finite(values: b.Proxy) -> b.Proxy:
    """Whoever has the page next gives its old rows no weight, which would not undo a NaN."""
    largest = values.dtype.largest_finite
    return b.where(values <= largest, b.maximum(values, -largest), largest)
