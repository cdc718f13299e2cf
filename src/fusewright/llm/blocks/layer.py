"""Joins blocks into a layer."""

from __future__ import annotations

from dataclasses import dataclass, field

from fusewright.core.dtypes import Array
from fusewright.graph import builder as b
from fusewright.llm.blocks.linear import Linear
from fusewright.llm.blocks.norms import NormReader, RmsNorm
from fusewright.llm.blocks.records import WeightRecord, parts_of
from fusewright.llm.blocks.step import DecoderBlock, LayerCache, LayerStep
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader
from fusewright.ops.activations import sigmoid
from fusewright.ops.elementary import scaled


@dataclass(frozen=True, eq=False)
class Normed(DecoderBlock):
    """A block between its norms. Its result is summed over the ranks."""

    before: RmsNorm | None
    block: DecoderBlock
    after: RmsNorm | None = None

    @property
    def is_partial(self) -> bool:
        return False

    def __call__(self, x: b.Proxy, step: LayerStep) -> b.Proxy:
        y = self.block(self.before(x) if self.before else x, step)
        y = step.share.summed(y) if self.block.is_partial else y
        return self.after(y) if self.after else y


@dataclass(frozen=True, eq=False)
class Both(DecoderBlock):
    """The sum of two blocks. If there is a `gate`, its sigmoid weighs the second."""

    first: DecoderBlock
    second: DecoderBlock
    gate: Linear | None = None

    @property
    def is_partial(self) -> bool:
        assert self.first.is_partial == self.second.is_partial
        return self.first.is_partial

    def __call__(self, x: b.Proxy, step: LayerStep) -> b.Proxy:
        first, second = self.first(x, step), self.second(x, step)
        return first + (second * sigmoid(self.gate(x)) if self.gate else second)


@dataclass(frozen=True, eq=False)
class DecoderLayer(WeightRecord):
    attention: Normed
    feed_forward: Normed
    last: Normed | None = None  # a third branch
    branch_scale: float = 1.0
    scale: Array | None = None  # of its result
    lender: int | None = field(default=None, compare=False)  # the layer whose caches it reads

    def __call__(self, x: b.Proxy, step: LayerStep) -> b.Proxy:
        for name in ("attention", "feed_forward", "last"):
            if branch := getattr(self, name):
                with b.originating_in(name):
                    x += scaled(branch(x, step), self.branch_scale)
        return x if self.scale is None else x * b.constant(self.scale).cast(x.dtype)

    def caches(self) -> dict[str, LayerCache]:
        blocks = parts_of(self, DecoderBlock)  # type: ignore[type-abstract]
        return {name: cache for block in blocks for name, cache in block.caches().items()}


def pre_norm_layer(
    c: DecoderConfig,
    w: WeightReader,
    attention: DecoderBlock,
    feed_forward: DecoderBlock,
    norm: NormReader | None = None,
) -> DecoderLayer:
    norm = norm or NormReader(c.rms_norm_eps)
    return DecoderLayer(
        Normed(norm(w, "input_layernorm", c.width), attention),
        Normed(norm(w, "post_attention_layernorm", c.width), feed_forward),
    )
