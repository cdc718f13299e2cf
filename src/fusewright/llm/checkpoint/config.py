"""A checkpoint's config.json, as transformers understands it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from fusewright.errors import UnsupportedError
from fusewright.llm.checkpoint.libraries import transformers_reading
from fusewright.llm.checkpoint.rotary import Rotary, read_rotary

FULL, SLIDING = "full_attention", "sliding_attention"


class DecoderConfig:
    """An attribute that it lacks is that of transformers' config of the text, with its default.

    An option that a family does not read has no effect, here as in transformers.
    """

    def __init__(self, options: Mapping[str, Any], source: str = "config.json") -> None:
        with transformers_reading(source) as transformers:
            self._whole = transformers.AutoConfig.for_model(**copy.deepcopy(dict(options)))
            self._text = getattr(self._whole, "text_config", None) or self._whole
            self._text.standardize_rope_params()  # as a model does, to take in the top level's
        self.family: str = options["model_type"]
        self.is_multimodal = self._text is not self._whole
        self.is_tied = any(getattr(x, "tie_word_embeddings", 0) for x in (self._whole, self._text))
        self._given = options.get("text_config") or {} if self.is_multimodal else options
        self._rotaries: dict[tuple[str | None, int], Rotary] = {}
        self.require("is_causal", True)
        if not self.family.startswith("gemma4"):
            self.require("per_layer_config", None, {})
        self.require("use_bidirectional_attention", None, False, "vision")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._text, name)

    def require(self, name: str, *values: object) -> None:
        if (value := self._given.get(name, values[0])) not in values:
            raise UnsupportedError(f"{self.family} with {name} = {value!r} is not supported")

    def size(self, name: str, default: int | None = None) -> int:
        value = getattr(self._text, name, None)
        value = default if value is None else value
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} is {value!r}")
        return value

    @property
    def width(self) -> int:
        return self.size("hidden_size")

    @property
    def head(self) -> int:
        return self.size("head_dim", self.width // self.size("num_attention_heads"))

    @property
    def depth(self) -> int:
        return self.size("num_hidden_layers")

    @property
    def biased(self) -> str:
        """Attention's projections that have a bias, by their letters."""
        return "qkvo" if self.attention_bias else ""

    def of_layer(self, place: int) -> DecoderConfig:
        """With that layer's own sizes, in a family whose layers differ."""
        layer = object.__new__(DecoderConfig)
        vars(layer).update(vars(self), _text=self._text.per_layer_config[place])
        return layer

    def layer_type(self, place: int, *others: str) -> str:
        if (kind := self.layer_types[place]) not in (FULL, SLIDING, *others):
            raise UnsupportedError(f"the layer type {kind!r} is not supported")
        return str(kind)

    def window(self, place: int) -> int | None:
        """By `layer_types`, or else the same for all layers."""
        if getattr(self, "layer_types", None):
            return self.size("sliding_window") if self.layer_type(place) == SLIDING else None
        return None if self.sliding_window is None else self.size("sliding_window")

    def require_no_window(self) -> None:
        """For a family with none: transformers' cache would drop keys once a prompt is read."""
        kinds = {*map(self.layer_type, range(len(getattr(self, "layer_types", None) or ())))}
        context = self.rotary().context
        for name in ("sliding_window", "attention_chunk_size"):
            if kinds != {FULL} and (window := self.size(name, context)) < context:
                raise UnsupportedError(
                    f"{self.family} with {name} = {window} is not supported; remove that from "
                    "config.json to attend to every token"
                )

    def rotary(self, layer_type: str | None = None, *, partial: bool = False) -> Rotary:
        """`partial` is for a family that can leave the end of each head as it is."""
        if (key := (layer_type, self.head)) not in self._rotaries:
            options = self.rope_parameters[layer_type] if layer_type else self.rope_parameters
            context = self.size("max_position_embeddings")
            self._rotaries[key] = read_rotary(options, self.head, context, partial)
        return self._rotaries[key]
