"""A mixture of experts, and its router."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusewright.core.dtypes import Array
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.llm.blocks.feed_forward import FeedForward, Gating, feed_forward_of
from fusewright.llm.blocks.linear import Linear, WeightRole, as_experts
from fusewright.llm.blocks.norms import RmsNorm
from fusewright.llm.blocks.records import WeightRecord
from fusewright.llm.blocks.step import DecoderBlock, LayerStep
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader
from fusewright.ops.experts import through_experts


@dataclass(frozen=True, eq=False)
class Router(WeightRecord):
    scores: Linear
    top: int
    renormalises: bool = True  # the chosen experts' shares add up to 1, and not all experts'
    norm: RmsNorm | None = None  # of its input
    factors: Array | None = None  # of each expert's share

    def __post_init__(self) -> None:
        if self.top > (experts := self.scores.matrix.shape[0]):
            raise ValueError(f"a token chooses {self.top} of {experts} experts")

    def __call__(self, x: b.Proxy) -> tuple[b.Proxy, b.Proxy]:
        """The chosen experts and their shares, as [tokens, top]."""
        scores = self.scores(self.norm(x) if self.norm else x)
        best, chosen = b.top_k(scores, self.top)
        if self.renormalises:
            shares = b.softmax(best, -1)
        else:
            most = b.reduce(Op.MAX, scores.widened(), -1, keep=True)
            total = b.reduce(Op.ADD, b.exp(scores.widened() - most), -1, keep=True)
            shares = (b.exp(best.widened() - most) / total).cast(x.dtype)
        if self.factors is not None:
            shares *= b.gather(b.constant(self.factors), chosen).cast(x.dtype)
        return chosen, shares


@dataclass(frozen=True, eq=False)
class MixtureOfExperts(DecoderBlock):
    """Each rank has some of the inner columns of every expert, so any routing loads all alike."""

    router: Router
    experts: FeedForward  # of stacked matrices
    norm: RmsNorm | None = None  # of the experts' input, and not the router's

    def __call__(self, x: b.Proxy, step: LayerStep) -> b.Proxy:
        (chosen, shares), each = self.router(x), self.experts
        step.routes.append(chosen)
        x = self.norm(x) if self.norm else x
        return through_experts(x, chosen, shares, each.first, each.gating, each.down)


def read_experts(
    c: DecoderConfig,
    w: WeightReader,
    gating: Gating,
    count: int,
    inner: int,
    names: tuple[str, str, str] | None = None,
) -> FeedForward:
    """They may be stacked, with gate and up as one or apart, or be modules with these `names`."""
    names = names or ("gate_proj", "up_proj", "down_proj")

    def read(role: WeightRole, name: str, *shape: int) -> Linear:
        if w.has(f"{role}_proj"):
            return w.matrix(f"{role}_proj", (count, *shape), role)
        return as_experts([w.matrix(f"{n}.{name}.weight", shape, role) for n in range(count)])

    if w.has("gate_up_proj"):
        both = w.matrix("gate_up_proj", (count, 2 * inner, c.width), "up")
        gate, up = both.split(gate=inner, up=inner)
    else:
        gate, up = read("gate", names[0], inner, c.width), read("up", names[1], inner, c.width)
        # PEFT adapts experts as transformers stacks them, however they are stored.
        if pair := w.low_rank("gate_up_proj", count, 2 * inner, c.width):
            gate = replace(gate, adapter=(pair[0], pair[1].part(-2, 0, inner)))
            up = replace(up, adapter=(pair[0], pair[1].part(-2, inner, 2 * inner)))
    down = w.adapted(read("down", names[2], c.width, inner), "down_proj")
    return feed_forward_of(w, gate, up, down, gating)
