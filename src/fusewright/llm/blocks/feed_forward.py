"""The gated feed-forward layer, alone or as a stack of experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusewright.errors import UnsupportedError
from fusewright.graph import builder as b
from fusewright.llm.blocks.linear import Linear
from fusewright.llm.blocks.step import DecoderBlock, LayerStep
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader
from fusewright.ops import activations

# By transformers' names.
_ACTIVATIONS: dict[str, Callable[[b.Proxy], b.Proxy]] = {
    **dict.fromkeys(("silu", "swish"), activations.swish),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), activations.gelu_tanh),
    "gelu": activations.gelu,
    "relu": activations.relu,
}


@dataclass(frozen=True)
class Gating:
    """Joins a gate to the values that it lets through."""

    activation: str

    def __call__(self, gate: b.Proxy, up: b.Proxy) -> b.Proxy:
        return _ACTIVATIONS[self.activation](gate) * up


def read_gating(c: DecoderConfig, option: str = "hidden_act") -> Gating:
    if (name := getattr(c, option)) not in _ACTIVATIONS:
        raise UnsupportedError(f"{c.family} with {option} = {name!r} is not supported")
    return Gating(name)


@dataclass(frozen=True, eq=False)
class FeedForward(DecoderBlock):
    first: tuple[Linear, ...]  # gate and up
    gating: Callable[..., b.Proxy]  # a frozen record, which takes their results
    down: Linear

    def __call__(self, x: b.Proxy, step: LayerStep) -> b.Proxy:
        return self.down(self.gating(*(each(x) for each in self.first)))


def feed_forward_of(
    w: WeightReader, gate: Linear, up: Linear, down: Linear, gating: Gating
) -> FeedForward:
    """This rank's part of it."""
    own = w.own(down, down.matrix.shape[-1], "inner columns")
    return FeedForward((gate.rows(own), up.rows(own)), gating, down.columns(own))


def read_feed_forward(
    c: DecoderConfig,
    w: WeightReader,
    gating: Gating | None = None,
    *,
    inner: int | None = None,
    biased: bool = False,
    fused: bool = False,
) -> FeedForward:
    inner = inner or c.size("intermediate_size")
    if fused:
        gate, up = w.linear("gate_up_proj", 2 * inner, c.width, "up").split(gate=inner, up=inner)
    else:
        gate = w.linear("gate_proj", inner, c.width, "gate", biased)
        up = w.linear("up_proj", inner, c.width, "up", biased)
    down = w.linear("down_proj", c.width, inner, "down", biased)
    return feed_forward_of(w, gate, up, down, gating or read_gating(c))
