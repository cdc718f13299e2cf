"""A LoRA adapter as PEFT saves it. It stays beside the weights, so they may have any format."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.files import Stored, list_file, read_json
from fusewright.llm.checkpoint.matrices import Dense, WeightMatrix
from fusewright.llm.checkpoint.store import TensorStore, usual_name

FILES = _CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# Each changes what the adapter computes.
_VARIANTS = (
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora", "alora_invocation_tokens"),
    *("layer_replication", "trainable_token_indices", "arrow_config", "kasa_config"),
)
# Any other start also changed the model's own weights.
_PLAIN_STARTS = True, False, "gaussian", "orthogonal", "eva"
_FACTOR = re.compile(r"(.*)\.lora_(A\.weight|embedding_A)")
_PEFT = "base_model.model."


class Adapter:
    def __init__(self, folder: Path) -> None:
        options = self._options = _read_options(folder)
        if not (folder / _WEIGHTS).is_file():
            raise ModelError(f"{folder} has no {_WEIGHTS}; only safetensors weights are read")
        tensors = {n.removeprefix(_PEFT): each for n, each in list_file(folder / _WEIGHTS).items()}
        # By module, the pairs that are yet to be read. Experts' stacked matrices share a module.
        self._pairs: dict[str, list[tuple[str, Stored, Stored]]] = {}
        for found in [*filter(None, map(_FACTOR.fullmatch, tensors))]:
            module, other = found[1], f"{found[1]}.lora_{found[2].replace('A', 'B')}"
            if other not in tensors:
                raise ModelError(f"the adapter has no tensor {other!r}")
            if _is_of_the_text(module):
                pair = _bare(module), tensors[found[0]], tensors[other]
                self._pairs.setdefault(_key(module), []).append(pair)
            del tensors[found[0]], tensors[other]
        if not self._pairs and not tensors:
            raise ModelError(f"{folder / _WEIGHTS} has no weights for a language model")
        self._read = set[str]()
        # The modules that were trained whole.
        whole = {_bare(n): each for n, each in tensors.items() if _is_of_the_text(n)}
        self.whole, self.has_whole = TensorStore(whole, {}), bool(whole)
        try:
            self._scale("", int(options.get("r", 8)))
        except (TypeError, ValueError, AttributeError, ArithmeticError, re.error) as error:
            raise ModelError(f"{folder / _CONFIG} has a malformed option: {error}") from None

    def low_rank(
        self, name: str, shape: tuple[int, ...]
    ) -> tuple[WeightMatrix, WeightMatrix] | None:
        """The factors of what it adds to the matrix with this name: the second times the first."""
        (module, _, parameter), (*batch, rows, columns) = name.rpartition("."), shape
        for path, *stored in self._pairs.get(_key(module), ()):
            first, second = (np.asarray(each).astype(np.float32) for each in stored)
            if stored[0].name.endswith("embedding_A"):
                first, second = second.T, first.T
            if first.shape[1:] != (columns,) or second.shape != (rows, len(first)):
                if batch:  # it may be that of the module's other matrix
                    continue
                raise ModelError(
                    f"the adapter's {path} has factors of {[*first.shape]} and {[*second.shape]}, "
                    f"which do not fit the model's {[rows, columns]}"
                )
            if batch:
                first, second = self._by_expert(path, first, second, *batch)
            self._read.add(stored[0].name)
            scale = self._scale(f"{path}.{parameter}" if batch else path, first.shape[-2])
            return Dense(np.ascontiguousarray(first)), Dense(np.ascontiguousarray(second * scale))
        return None

    def skip(self, module: str) -> None:
        """For a module that older versions of transformers had, and never ran."""
        self._pairs.pop(_key(module), None)

    def require_all_read(self) -> None:
        factors = (first.name for pairs in self._pairs.values() for _, first, _ in pairs)
        if left := sorted({*factors, *self.whole.unread()} - self._read):
            raise ModelError(f"the adapter's tensor {left[0]!r} fits no matrix of this model")

    def _by_expert(
        self, path: str, first: Array, second: Array, experts: int
    ) -> tuple[Array, Array]:
        version = [*map(int, re.findall(r"\d+", str(self._options.get("peft_version")))[:2])]
        if len(second) == first.shape[1] and version < [0, 20]:
            raise UnsupportedError(
                f"the adapter's {path} is square, and an old PEFT may have saved it transposed"
            )
        by_expert = second.reshape(len(second), -1, experts).transpose(2, 0, 1)
        return first.reshape(experts, -1, first.shape[1]), by_expert

    def _scale(self, path: str, rank: int) -> float:
        patterns = [(k, float(x)) for k, x in (self._options.get("alpha_pattern") or {}).items()]
        matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", path))
        alpha = float(next(matching, self._options.get("lora_alpha", 8)))
        return alpha / (math.sqrt(rank) if self._options.get("use_rslora") else rank)


def _read_options(folder: Path) -> Mapping[str, Any]:
    if not (options := read_json(folder / _CONFIG)):
        raise ModelError(f"{folder} has no {_CONFIG}")
    plain = {"peft_type": ("LORA",), "init_lora_weights": _PLAIN_STARTS}
    for name, value in options.items():
        if (name in _VARIANTS and value) or value not in plain.get(name, (value,)):
            raise UnsupportedError(f"an adapter with {name} = {value!r} is not supported")
    return options


def _bare(name: str) -> str:
    return name.replace(".base_layer", "")


def _key(module: str) -> str:
    """Mixtral's experts have one name in memory, and another in its files."""
    return usual_name(f"{_bare(module)}.").replace(".block_sparse_moe.", ".mlp.")


def _is_of_the_text(name: str) -> bool:
    return not re.search(r"vision|visual|audio|multi_modal", name)
