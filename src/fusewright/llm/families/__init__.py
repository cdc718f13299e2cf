"""The model families. Each is a function that puts blocks together, as its config says."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.blocks.model import LanguageModel
from fusewright.llm.checkpoint.adapters import Adapter
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.matrices import Dense, WeightMatrix
from fusewright.llm.checkpoint.store import TensorStore
from fusewright.llm.checkpoint.weights import WeightReader
from fusewright.llm.families import (
    gemma,
    gpt_oss,
    granite,
    llama,
    mistral,
    olmo,
    phi,
    qwen,
    qwen3_5,
)
from fusewright.llm.share import Share

# By `model_type`.
FAMILIES: dict[str, Callable[[DecoderConfig, WeightReader], LanguageModel]] = {
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gemma4_text": gemma.gemma4,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "llama": llama.llama,
    "ministral": mistral.mistral,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "olmo2": olmo.olmo2,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_moe": qwen3_5.qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "smollm3": llama.smollm3,
}


def read_family(
    options: Mapping[str, Any],
    store: TensorStore,
    share: Share | None = None,
    adapter: Adapter | None = None,
    source: str = "config.json",
) -> LanguageModel:
    """The model that a config describes, whose faults are blamed on `source`.

    Tensors of other heads and of further layers are left alone. An unknown one within a layer is
    refused, since the model that was saved is then not the one that its config names.
    """
    family = options.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise UnsupportedError(
            f"the model_type {family!r} is not supported, only {', '.join(FAMILIES)}. Export it "
            "to ONNX with ONNX Runtime's model builder and give that folder, or run it in "
            'transformers under torch.compile(model, backend="fusewright")'
        )
    config = DecoderConfig(options, source)
    try:
        model = FAMILIES[family](config, WeightReader(store, share or Share(), adapter))
    except KeyError as error:
        raise ModelError(f"{source} does not give {error}") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError, IndexError) as error:
        raise ModelError(f"{source} has a malformed option: {error}") from None
    within = tuple(f"model.layers.{place}." for place in range(len(model.layers)))
    if name := next((each for each in store.unread() if each.startswith(within)), None):
        raise UnsupportedError(f"{family} with the tensor {name!r} is not supported")
    if adapter:
        adapter.require_all_read()
    return model


def outline(options: Mapping[str, Any]) -> LanguageModel:
    """With zeros for weights, which take no memory. It refuses a config as `read_family` does."""
    return read_family(options, _Zeros({}, options))


class _Zeros(TensorStore):
    def has(self, name: str) -> bool:
        return True

    def are_copies(self, *names: str) -> bool:
        return True

    def vector(self, name: str, *shape: int) -> Array:
        return np.broadcast_to(np.float32(0), shape)

    def matrix(self, name: str, *shape: int, transposed: bool = False) -> WeightMatrix:
        return Dense(self.vector(name, *shape))
