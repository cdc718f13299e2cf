"""A checkpoint's tensors as vectors and matrices, by transformers' names and in any format."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.files import Stored
from fusewright.llm.checkpoint.matrices import MXFP4_GROUP, Dense, Mxfp4, Source, WeightMatrix

# Of a multimodal model's text, and of a model that was saved with or without its head.
_PREFIXES = re.compile(r"^(model\.|language_model\.)*")
# Biases that the config turns off, and the tables and masks that old versions saved.
_LEFT_OVER = re.compile(r"\.rotary_emb\.|[._]bias$")


def usual_name(name: str) -> str:
    bare = _PREFIXES.sub("", name)
    return bare if bare.startswith("lm_head.") else f"model.{bare}"


class TensorStore:
    """Vectors are read now, and matrices when their `arrays` are first asked for."""

    def __init__(self, tensors: Mapping[str, Source], options: Mapping[str, Any]) -> None:
        """`options` are those of config.json."""
        method = (options.get("quantization_config") or {}).get("quant_method")
        if method not in (None, "mxfp4"):
            raise UnsupportedError(f"the quant_method {method!r} is not supported")
        self._tensors = {usual_name(name): tensor for name, tensor in tensors.items()}
        self._unread = set(self._tensors)

    def has(self, name: str) -> bool:
        return name in self._tensors or f"{name}_blocks" in self._tensors

    def vector(self, name: str, *shape: int) -> Array:
        return np.asarray(self._take(name, *shape))

    def matrix(self, name: str, *shape: int, transposed: bool = False) -> WeightMatrix:
        """`name` is that of its floats, which lie as [..., columns, rows] if `transposed`."""
        *batch, rows, columns = shape
        if f"{name}_blocks" in self._tensors:
            groups = *batch, rows, -(-columns // MXFP4_GROUP)
            blocks = self._take(f"{name}_blocks", *groups, MXFP4_GROUP // 2, packed=True)
            return Mxfp4(blocks, self._take(f"{name}_scales", *groups, packed=True))
        return Dense(
            self._take(name, *((*batch, columns, rows) if transposed else shape)), transposed
        )

    def are_copies(self, *names: str) -> bool:
        first, second = map(self._tensors.get, names)
        return isinstance(first, Stored) and isinstance(second, Stored) and first.is_copy_of(second)

    def skip(self, module: str) -> None:
        """For weights that are saved, but that the model does not use."""
        self._unread -= {name for name in self._unread if f"{name}.".startswith(f"{module}.")}

    def unread(self) -> Iterator[str]:
        """Those that would have mattered to the model that was saved."""
        return (name for name in sorted(self._unread) if not _LEFT_OVER.search(name))

    def _take(self, name: str, *shape: int, packed: bool = False) -> Source:
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"the checkpoint has no tensor {name!r}")
        if tensor.shape != shape:
            raise ModelError(
                f"{name} is {list(tensor.shape)}, but its config makes it {list(shape)}"
            )
        if (dtype := DType.of(tensor.dtype)).is_float == packed:
            raise UnsupportedError(f"{name} is stored as {dtype}, which is not supported")
        self._unread.discard(name)
        return tensor
