"""Finds a decoder's weights among a checkpoint's tensors, and checks their shapes."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.config import GPT_OSS, GRANITE_MOE, DecoderConfig
from fusewright.llm.checkpoint.files import Stored
from fusewright.llm.checkpoint.matrices import Dense, Mxfp4, Quantized, Source, WeightMatrix
from fusewright.llm.quantizing import GROUP

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
# Biases that the config turns off, and the tables and masks that old versions saved.
_LEFT_OVER = re.compile(r"\.rotary_emb\.|[._]bias$")
# A checkpoint may also have the names that transformers uses in memory.
_RENAMED = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}


@dataclass(frozen=True, eq=False)
class Linear:
    matrix: WeightMatrix
    bias: Array | None = None


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Array
    query: Linear
    key: Linear
    value: Linear
    sinks: Array | None
    output: Linear
    feed_forward_norm: Array
    router: Linear | None
    gate_up: tuple[Linear, ...]  # apart, or as one
    down: Linear


def contents(*parts: object) -> tuple[Hashable, list[Array]]:
    """All about layers, linear maps and vectors but their weights' values, and those."""
    arrays: list[Array] = []
    places: dict[int, int] = {}

    def form(part: Any) -> Hashable:
        if isinstance(part, np.ndarray):
            arrays.append(part)
            return DType.of(part.dtype), part.shape, places.setdefault(id(part), len(places))
        if isinstance(part, Layer | Linear):
            return form([*vars(part).values()])
        if isinstance(part, WeightMatrix):
            options = (each for each in vars(part).values() if isinstance(each, int))
            return type(part).__name__, *options, form(part.arrays)
        return None if part is None else tuple(map(form, part))

    return form(parts), arrays


class DecoderWeights:
    """Vectors are read now, and matrices when their `arrays` are first asked for.

    Tensors of other heads and of further layers are left alone. An unknown one within a layer is
    refused, since the model that was saved is then not the one that its config names.
    """

    def __init__(
        self, architecture: DecoderConfig, tensors: Mapping[str, Source], bits: int | None
    ) -> None:
        a = self._architecture = architecture
        self._left = {_usual(name): tensor for name, tensor in tensors.items()}
        self._bits = bits  # that matrices are quantised to
        self.matrices: list[WeightMatrix] = []
        self.embedding, self.head = self._ends()
        layers = [f"model.layers.{place}" for place in range(len(a.windows))]
        self.layers = list(map(self._layer, layers))
        self.norm = self._vector("model.norm.weight", a.width)
        within = tuple(f"{layer}." for layer in layers)
        for name in sorted(self._left):
            if name.startswith(within) and not _LEFT_OVER.search(name):
                raise UnsupportedError(f"{a.family} with the tensor {name!r} is not supported")

    def _ends(self) -> tuple[Linear, Linear]:
        """Tied weights may be stored under either name. If both are, and differ, both are used."""
        a = self._architecture
        first, last = (self._left.get(f"{name}.weight") for name in (_EMBEDDING, _HEAD))
        if a.tied and (first is None or last is None or _are_copies(first, last)):
            name = _HEAD if first is None and last is not None else _EMBEDDING
            both = self._linear(a.width, a.vocabulary, name)
            return both, both
        embedding, head = (self._linear(a.width, a.vocabulary, n) for n in (_EMBEDDING, _HEAD))
        return embedding, head

    def _layer(self, layer: str) -> Layer:
        a, attention = self._architecture, f"{layer}.self_attn"
        queries, keys = a.heads * a.head, a.cache_heads * a.head
        router, gate_up, down = self._feed_forward(layer)
        project = partial(self._linear, biased=a.attention_bias)
        return Layer(
            attention_norm=self._vector(f"{layer}.input_layernorm.weight", a.width),
            query=project(a.width, queries, f"{attention}.q_proj"),
            key=project(a.width, keys, f"{attention}.k_proj"),
            value=project(a.width, keys, f"{attention}.v_proj"),
            sinks=self._vector(f"{attention}.sinks", a.heads) if a.family == GPT_OSS else None,
            output=project(queries, a.width, f"{attention}.o_proj"),
            feed_forward_norm=self._vector(f"{layer}.post_attention_layernorm.weight", a.width),
            router=router,
            gate_up=gate_up,
            down=down,
        )

    def _feed_forward(self, layer: str) -> tuple[Linear | None, tuple[Linear, ...], Linear]:
        a, mlp = self._architecture, f"{layer}.mlp"
        if a.family == GPT_OSS:
            return (
                self._linear(a.width, a.experts, f"{mlp}.router", biased=True, exact=True),
                (self._gpt_oss_experts(a.width, 2 * a.inner, f"{mlp}.experts.gate_up_proj"),),
                self._gpt_oss_experts(a.inner, a.width, f"{mlp}.experts.down_proj"),
            )
        if a.family == GRANITE_MOE:
            moe = f"{layer}.block_sparse_moe"
            gate_up = self._take(f"{moe}.input_linear.weight", a.experts, 2 * a.inner, a.width)
            down = self._take(f"{moe}.output_linear.weight", a.experts, a.width, a.inner)
            router = self._linear(a.width, a.experts, f"{moe}.router.layer", exact=True)
            return router, (Linear(self._matrix(gate_up)),), Linear(self._matrix(down))
        project = partial(self._linear, biased=a.feed_forward_bias)
        gate, up = (project(a.width, a.inner, f"{mlp}.{n}_proj") for n in ("gate", "up"))
        return None, (gate, up), project(a.inner, a.width, f"{mlp}.down_proj")

    def _gpt_oss_experts(self, columns: int, rows: int, name: str) -> Linear:
        experts = self._architecture.experts
        bias = self._vector(f"{name}_bias", experts, rows)
        if name in self._left:
            matrices = self._take(name, experts, columns, rows)
            return Linear(self._matrix(matrices, transposed=True), bias)
        groups = experts, rows, -(-columns // GROUP)
        blocks = self._take(f"{name}_blocks", *groups, GROUP // 2, packed=True)
        self.matrices.append(Mxfp4(blocks, self._take(f"{name}_scales", *groups, packed=True)))
        return Linear(self.matrices[-1], bias)

    def _linear(
        self, columns: int, rows: int, name: str, *, biased: bool = False, exact: bool = False
    ) -> Linear:
        """An `exact` one is never quantised."""
        matrix = self._matrix(self._take(f"{name}.weight", rows, columns), exact=exact)
        has_bias = biased and f"{name}.bias" in self._left
        return Linear(matrix, self._vector(f"{name}.bias", rows) if has_bias else None)

    def _matrix(
        self, source: Source, *, exact: bool = False, transposed: bool = False
    ) -> WeightMatrix:
        if self._bits is None or exact or source.shape[-2 if transposed else -1] % GROUP:
            self.matrices.append(Dense(source, transposed))
        else:
            self.matrices.append(Quantized(source, self._bits, transposed))
        return self.matrices[-1]

    def _vector(self, name: str, *shape: int) -> Array:
        return np.asarray(self._take(name, *shape))

    def _take(self, name: str, *shape: int, packed: bool = False) -> Source:
        if (tensor := self._left.pop(name, None)) is None:
            raise ModelError(f"the checkpoint has no tensor {name!r}")
        if tensor.shape != shape:
            raise ModelError(
                f"{name} is {list(tensor.shape)}, but its config makes it {list(shape)}"
            )
        if (dtype := DType.of(tensor.dtype)).is_float == packed:
            raise UnsupportedError(f"{name} is stored as {dtype}, which is not supported")
        return tensor


def _are_copies(first: Source, second: Source) -> bool:
    return isinstance(first, Stored) and isinstance(second, Stored) and first.is_copy_of(second)


def _usual(name: str) -> str:
    """Any name may have the prefix or lack it, as when a model is saved without its head."""
    bare = name.removeprefix("model.")
    for other, usual in _RENAMED.items():
        bare = bare.replace(other, usual)
    return bare if bare.startswith(_HEAD) else f"model.{bare}"
