"""A checkpoint's tensors as vectors and matrices, by transformers' names and in any format."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import UnsupportedError
from fusewright.llm.checkpoint.files import Stored
from fusewright.llm.checkpoint.formats import format_of
from fusewright.llm.checkpoint.formats.floats import Mxfp4
from fusewright.llm.checkpoint.formats.tensors import FLOATS, NamedTensors
from fusewright.llm.checkpoint.matrices import Dense, Source, WeightMatrix

# Of a multimodal model's text, and of a model that was saved with or without its head.
_PREFIXES = re.compile(r"^(model\.|language_model\.)*")
# Biases that the config turns off, and the tables and masks that old versions saved.
_LEFT_OVER = re.compile(r"\.rotary_emb\.|[._]bias$")
# What quantises activations and the KV cache, which stay in floats here.
_FOR_ACTIVATIONS = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob)_(scale(_ub)?|global_scale|zero_point)$"
    r"|(input|output|bmm)_quantizer\._amax$"
)


def usual_name(name: str) -> str:
    bare = _PREFIXES.sub("", name)
    return bare if bare.startswith("lm_head.") else f"model.{bare}"


class TensorStore:
    """Vectors are read now, and matrices when their `arrays` are first asked for."""

    def __init__(self, tensors: Mapping[str, Source], options: Mapping[str, Any]) -> None:
        """`options` are those of config.json."""
        self._format = format_of(options)
        self._tensors = {usual_name(name): tensor for name, tensor in tensors.items()}
        self._unread = set(self._tensors)

    def has(self, name: str) -> bool:
        packed = f"{name}_blocks", f"{name}_packed", name.removesuffix("weight") + "qweight"
        return any(each in self._tensors for each in (name, *packed))

    def vector(self, name: str, *shape: int) -> Array:
        return np.asarray(self._named(name).take("", FLOATS, shape))

    def matrix(self, name: str, *shape: int, transposed: bool = False) -> WeightMatrix:
        """`name` is that of its floats, which lie as [..., columns, rows] if `transposed`."""
        own, (*batch, rows, columns) = self._named(name), shape
        if matrix := self._format.matrix(own, shape):
            if transposed and not isinstance(self._format, Mxfp4):
                raise UnsupportedError(f"{name} in {self._format.name} is not supported")
            return matrix
        signs = f"{name}_packed", f"{name}_scale", f"{name}_scale_inv"
        for each in *signs, name.removesuffix("weight") + "qweight":
            if each in self._tensors:
                raise UnsupportedError(
                    f"{each} is not supported: it is of no format that config.json names"
                )
        stored = (*batch, columns, rows) if transposed else shape
        return Dense(own.take("", FLOATS, stored), transposed)

    def are_copies(self, *names: str) -> bool:
        first, second = map(self._tensors.get, names)
        if any(f"{name}_scale" in self._tensors for name in names):  # equal codes say too little
            return False
        return isinstance(first, Stored) and isinstance(second, Stored) and first.is_copy_of(second)

    def skip(self, module: str) -> None:
        """For weights that are saved, but that the model does not use."""
        self._unread -= {name for name in self._unread if f"{name}.".startswith(f"{module}.")}

    def unread(self) -> Iterator[str]:
        """Those that would have mattered to the model that was saved."""
        names = sorted(self._unread)
        return (x for x in names if not (_LEFT_OVER.search(x) or _FOR_ACTIVATIONS.search(x)))

    def _named(self, stem: str) -> NamedTensors:
        return NamedTensors(self._tensors, self._unread, stem)
