"""Finds a decoder's weights among a checkpoint's tensors, and checks their shapes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusewright.dtypes import Array, DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.checkpoint_config import GPT_OSS, GRANITE_MOE, Architecture
from fusewright.frontend.checkpoint_matrices import (
    GROUP,
    Dense,
    Matrix,
    Mxfp4,
    Quantized,
    Quantizer,
)

_RECOMPUTED = "rotary_emb.inv_freq"  # old checkpoints store it


@dataclass(frozen=True, eq=False)
class Linear:
    matrix: Matrix
    bias: Array | None = None


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Array
    query: Linear
    key_value: Linear
    sinks: Array | None
    output: Linear
    feed_forward_norm: Array
    router: Linear | None
    gate_up: tuple[Linear, ...]  # apart, or as one
    down: Linear


class Weights:
    """A tensor that the decoder has no use for is refused, since it would change the result."""

    def __init__(
        self, architecture: Architecture, tensors: Mapping[str, Array], quantizer: Quantizer | None
    ) -> None:
        a = self._architecture = architecture
        self._left, self._quantizer = dict(tensors), quantizer
        self.matrices: list[Matrix] = []
        self.embedding = self._linear(a.width, a.vocabulary, "model.embed_tokens")
        self.layers = [self._layer(f"model.layers.{place}") for place in range(len(a.windows))]
        self.norm = self._take("model.norm.weight", a.width)
        self.head = self.embedding if a.tied else self._linear(a.width, a.vocabulary, "lm_head")
        self._left.pop("lm_head.weight", None)
        if unused := sorted(name for name in self._left if not name.endswith(_RECOMPUTED)):
            raise UnsupportedError(f"{a.family} with the tensor {unused[0]!r} is not supported")

    def _layer(self, layer: str) -> Layer:
        a, attention = self._architecture, f"{layer}.self_attn"
        queries, keys = a.heads * a.head, a.cache_heads * a.head
        router, gate_up, down = self._feed_forward(layer)
        return Layer(
            attention_norm=self._take(f"{layer}.input_layernorm.weight", a.width),
            query=self._linear(a.width, queries, f"{attention}.q_proj"),
            key_value=self._linear(a.width, keys, f"{attention}.k_proj", f"{attention}.v_proj"),
            sinks=self._take(f"{attention}.sinks", a.heads) if a.family == GPT_OSS else None,
            output=self._linear(queries, a.width, f"{attention}.o_proj"),
            feed_forward_norm=self._take(f"{layer}.post_attention_layernorm.weight", a.width),
            router=router,
            gate_up=gate_up,
            down=down,
        )

    def _feed_forward(self, layer: str) -> tuple[Linear | None, tuple[Linear, ...], Linear]:
        a, mlp = self._architecture, f"{layer}.mlp"
        if a.family == GPT_OSS:
            return (
                self._linear(a.width, a.experts, f"{mlp}.router", exact=True),
                (self._gpt_oss_experts(a.width, 2 * a.inner, f"{mlp}.experts.gate_up_proj"),),
                self._gpt_oss_experts(a.inner, a.width, f"{mlp}.experts.down_proj"),
            )
        if a.family == GRANITE_MOE:
            moe = f"{layer}.block_sparse_moe"
            gate_up = self._take(f"{moe}.input_linear.weight", a.experts, 2 * a.inner, a.width)
            down = self._take(f"{moe}.output_linear.weight", a.experts, a.width, a.inner)
            router = self._linear(a.width, a.experts, f"{moe}.router.layer", exact=True)
            return router, (Linear(self._matrix(gate_up)),), Linear(self._matrix(down))
        gate, up = (self._linear(a.width, a.inner, f"{mlp}.{n}_proj") for n in ("gate", "up"))
        return None, (gate, up), self._linear(a.inner, a.width, f"{mlp}.down_proj")

    def _gpt_oss_experts(self, columns: int, rows: int, name: str) -> Linear:
        experts = self._architecture.experts
        bias = self._take(f"{name}_bias", experts, rows)
        if name in self._left:
            matrices = self._take(name, experts, columns, rows).swapaxes(1, 2)
            return Linear(self._matrix(matrices), bias)
        groups = experts, rows, -(-columns // GROUP)
        blocks = self._take(f"{name}_blocks", *groups, GROUP // 2, packed=True)
        self.matrices.append(Mxfp4(blocks, self._take(f"{name}_scales", *groups, packed=True)))
        return Linear(self.matrices[-1], bias)

    def _linear(self, columns: int, rows: int, *names: str, exact: bool = False) -> Linear:
        """Several projections of one input become one. An `exact` one is never quantised."""
        parts = (self._take(f"{name}.weight", rows, columns) for name in names)
        matrix = self._matrix(*parts, exact=exact)
        if not any(f"{name}.bias" in self._left for name in names):
            return Linear(matrix)
        return Linear(matrix, np.concatenate([self._take(f"{n}.bias", rows) for n in names]))

    def _matrix(self, *parts: Array, exact: bool = False) -> Matrix:
        if self._quantizer is None or exact or parts[0].shape[-1] % GROUP:
            self.matrices.append(Dense(parts))
        else:
            self.matrices.append(Quantized(parts, self._quantizer))
        return self.matrices[-1]

    def _take(self, name: str, *shape: int, packed: bool = False) -> Array:
        if (array := self._left.pop(name, None)) is None:
            raise ModelError(f"the checkpoint has no tensor {name!r}")
        if array.shape != shape:
            raise ModelError(
                f"{name} is {list(array.shape)}, but its config makes it {list(shape)}"
            )
        if (dtype := DType.of(array.dtype)).is_float == packed:
            raise UnsupportedError(f"{name} is stored as {dtype}, which is not supported")
        return array
