"""Gated DeltaNet, which takes attention's place, and keeps one state for a whole sequence."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import UnsupportedError
from fusewright.graph import builder as b
from fusewright.llm.blocks.attention import own_heads
from fusewright.llm.blocks.linear import Linear
from fusewright.llm.blocks.norms import NormReader, RmsNorm
from fusewright.llm.blocks.step import DecoderBlock, LayerStep, RecurrentState
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.weights import WeightReader
from fusewright.llm.sizes import RECURRENT
from fusewright.ops.activations import sigmoid, softplus, swish
from fusewright.ops.routines.causal_convolution import convolved
from fusewright.ops.routines.delta_rule import DeltaHeads, delta_rule


@dataclass(frozen=True, eq=False)
class GatedDeltaNet(DecoderBlock):
    heads: DeltaHeads  # this rank's
    mixed: tuple[Linear, ...]  # their results, joined, are the queries, keys and values
    taps: Array  # [count, channels]
    rate: Linear
    interval: Linear  # the time that a token takes, in which a state decays
    interval_bias: Array
    slopes: Array  # of the logarithm of each head's decay, over time
    gate: Linear
    norm: RmsNorm  # of each head's result
    output: Linear

    def caches(self) -> Mapping[str, RecurrentState]:
        return {
            "inputs": RecurrentState((len(self.taps) - 1, self.heads.channels)),
            "state": RecurrentState(self.heads.state, DType.F32),
        }

    def __call__(self, x: b.Proxy, step: LayerStep) -> b.Proxy:
        held, runs = step.tensors, step.places.slots[RECURRENT]
        by_blocks = [*step.places.blocks.tokens.shape, -1]
        mixed = b.reshape(b.concat([each(x) for each in self.mixed], -1), by_blocks)
        intervals = softplus(self.interval(x).widened() + b.constant(self.interval_bias))
        decays = b.reshape(b.exp(intervals * b.constant(self.slopes)), by_blocks)
        rates = b.reshape(sigmoid(self.rate(x).widened()), by_blocks)
        mixed, held["inputs"] = convolved(mixed, b.constant(self.taps), held["inputs"], runs)
        y, held["state"] = delta_rule(mixed, decays, rates, held["state"], runs, self.heads)
        y = self.norm(b.reshape(y, [-1, self.heads.value_width]))
        # As the first factor, the gate is made before the routines, beside the other projections.
        return self.output(swish(self.gate(x)) * b.reshape(y, [x.shape[0], -1]))


def read_delta_net(c: DecoderConfig, w: WeightReader) -> GatedDeltaNet:
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
    whole = DeltaHeads(*(c.size(f"linear_{name}") for name in names))
    count, taps = whole.value_heads, c.size("linear_conv_kernel_dim")
    if count % whole.key_heads:
        raise ValueError(f"{count} value heads cannot share {whole.key_heads} key heads")
    if c.hidden_act not in ("silu", "swish"):
        raise UnsupportedError(f"{c.family} with hidden_act = {c.hidden_act!r} is not supported")
    output = w.linear("out_proj", c.width, whole.values, "output")
    own, own_keys, _ = own_heads(w, output, count, whole.key_heads)
    heads = DeltaHeads(len(own_keys), len(own), whole.key_width, whole.value_width)
    spans = [range(whole.channels)] if heads == whole else _channels(whole, own_keys, own)
    mixed = w.linear("in_proj_qkv", whole.channels, c.width, "other")
    filters = w.vector("conv1d.weight", whole.channels, 1, taps)[np.concatenate(spans), 0]
    return GatedDeltaNet(
        heads,
        tuple(map(mixed.rows, spans)),
        # A tap of zero gives even the shortest convolution a past, so that its state is not empty.
        np.ascontiguousarray(np.pad(filters.T, [(int(taps == 1), 0), (0, 0)])),
        w.linear("in_proj_b", count, c.width, "exact").rows(own),
        w.linear("in_proj_a", count, c.width, "exact").rows(own),
        w.vector("dt_bias", count)[own].astype(np.float32),
        -np.exp(w.vector("A_log", count)[own].astype(np.float32)),
        w.linear("in_proj_z", whole.values, c.width, "other").rows(own, whole.value_width),
        NormReader(c.rms_norm_eps)(w, "norm", whole.value_width),
        output.columns(own, whole.value_width),
    )


def _channels(whole: DeltaHeads, key_heads: range, value_heads: range) -> list[range]:
    """Those of some heads' queries, keys and values."""
    keys, values = (key_heads, whole.key_width), (value_heads, whole.value_width)
    return [
        range(n * whole.keys + heads.start * width, n * whole.keys + heads.stop * width)
        for n, (heads, width) in enumerate((keys, keys, values))
    ]
