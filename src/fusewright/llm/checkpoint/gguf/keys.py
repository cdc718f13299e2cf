"""The keys of a GGUF file's metadata that all architectures share."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.gguf.header import GgufHeader

Config = dict[str, Any]  # in the words of config.json

TRAINED = "original_max_position_embeddings"

_YARN = {"attn_factor": "attention_factor"} | {k: k for k in ("beta_fast", "beta_slow", "truncate")}
_NEEDED = object()


class GgufKeys:
    """The metadata under the architecture's name."""

    def __init__(self, header: GgufHeader) -> None:
        self._header, self.tensors = header, header.tensors
        self.layers: int = (count := self("block_count")) - self("nextn_predict_layers", 0)
        if not 0 < self.layers <= count <= len(self.tensors):
            raise ValueError(f"{len(self.tensors)} tensors cannot make {count} layers")
        self.width, self.context = self("embedding_length"), self("context_length")
        self.heads = self.common("attention.head_count")
        self.head = self("attention.key_length", self.width // self.heads)

    def __call__(self, key: str, default: Any = _NEEDED) -> Any:
        name = f"{self._header.architecture}.{key}"
        if (value := self._header.metadata.get(name, default)) is _NEEDED:
            raise ModelError(f"{self._header.path} does not give {name}")
        return value

    def each(self, key: str, default: Any = _NEEDED) -> list[Any]:
        """A key has one value for all layers, or one for each."""
        value = self(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def common(self, key: str, default: Any = _NEEDED) -> Any:
        first, *others = values = self.each(key, default)
        if any(other != first for other in others):
            self.refuse(key, values)
        return first

    def require(self, key: str, value: object) -> None:
        if (given := self(key, value)) != value:
            self.refuse(key, given)

    def refuse(self, key: str, value: object) -> None:
        raise UnsupportedError(f"{self._header.architecture}.{key} = {value!r} is not supported")

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def factors(self, name: str) -> list[float] | None:
        if (found := self.tensors.get(f"{name}.weight")) is None:
            return None
        return [*map(float, np.asarray(found.data).view(found.floats().numpy))]


def read_rope(keys: GgufKeys) -> Config:
    """Llama 3's scaling comes as a factor for each frequency, which LongRoPE can say."""
    rope = {"rope_theta": float(keys("rope.freq_base", 10_000))}
    kind = keys("rope.scaling.type", "linear")
    given = keys("rope.scaling.factor", keys("rope.scale_linear", 0))
    factor = float(given) if given and kind != "none" else 1.0
    gain = float(keys("rope.scaling.attn_factor", 1))
    trained = keys("rope.scaling.original_context_length", keys.context)
    short = keys.factors("rope_freqs") or keys.factors("rope_factors_short")
    long = keys.factors("rope_freqs") or keys.factors("rope_factors_long")
    if short and long and kind != "yarn":
        return rope | {
            "rope_type": "longrope",
            "short_factor": [each * factor for each in short],
            "long_factor": [each * factor for each in long],
            "attention_factor": gain,
            "factor": keys.context / trained,
            TRAINED: trained,
        }
    keys.require("rope.scaling.attn_factor", 1)
    if kind not in ("none", "linear", "yarn") or short or long:
        keys.refuse("rope.scaling.type", kind)
    if factor == 1:
        return rope | {"rope_type": "default"}
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        yarn = {name: keys(f"rope.scaling.yarn_{key}", None) for key, name in _YARN.items()}
        rope |= {TRAINED: trained} | {name: x for name, x in yarn.items() if x is not None}
    return rope
