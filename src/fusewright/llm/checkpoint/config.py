"""The decoder that a checkpoint's config.json describes, as transformers understands it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.libraries import transformers_reading
from fusewright.llm.checkpoint.rotary import Rotary, read_rotary

FAMILIES = GPT_OSS, LLAMA, GRANITE_MOE = "gpt_oss", "llama", "granitemoe"

_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class DecoderConfig:
    family: str
    vocabulary: int
    width: int
    inner: int
    heads: int
    cache_heads: int
    head: int
    windows: tuple[int | None, ...]  # of each layer's attention
    experts: int  # 0 for a plain feed-forward layer
    top: int
    context: int
    tied: bool
    attention_bias: bool
    feed_forward_bias: bool
    epsilon: float
    rotary: Rotary
    swiglu_alpha: float
    swiglu_limit: float
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float


def read_architecture(options: Mapping[str, Any]) -> DecoderConfig:
    """An option that the family's model does not read has no effect, here as in transformers."""
    if (family := options.get("model_type")) not in FAMILIES:
        raise UnsupportedError(
            f"the model_type {family!r} is not supported, only {', '.join(FAMILIES)}"
        )
    with transformers_reading("config.json") as transformers:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(dict(options)))
        config.standardize_rope_params()  # as a model does, to take in the top level's options
    try:
        _refuse_what_is_not_implemented(family, options)
        return _architecture(family, config)
    except KeyError as error:
        raise ModelError(f"config.json does not give {error}") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"config.json has a malformed option: {error}") from None


def _refuse_what_is_not_implemented(family: str, options: Mapping[str, Any]) -> None:
    implemented: dict[str, tuple[object, ...]] = {
        "is_causal": (True,),
        "per_layer_config": (None, {}),
    }
    if family != GPT_OSS:
        implemented["hidden_act"] = "silu", "swish"
    for name, values in implemented.items():
        if name in options and options[name] not in values:
            raise UnsupportedError(f"{family} with {name} = {options[name]!r} is not supported")
    method = (options.get("quantization_config") or {}).get("quant_method")
    if method and (family, method) != (GPT_OSS, "mxfp4"):
        raise UnsupportedError(f"{family} with the quant_method {method!r} is not supported")


def _architecture(family: str, config: Any) -> DecoderConfig:
    def multiplier(name: str, otherwise: float = 1.0) -> float:
        return float(getattr(config, name)) if family == GRANITE_MOE else otherwise

    width, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    head, cache_heads = (
        _size(config, "head_dim", width // heads),
        _size(config, "num_key_value_heads"),
    )
    if heads % cache_heads or head % 2:
        raise ValueError(f"{heads} heads of {head} cannot share {cache_heads} rotated keys")
    experts, top = (
        0 if family == LLAMA else _size(config, name)
        for name in ("num_local_experts", "num_experts_per_tok")
    )
    if top > experts:
        raise ValueError(f"num_experts_per_tok is {top}, of {experts} experts")
    rotary = read_rotary(config.rope_parameters, head, _size(config, "max_position_embeddings"))
    return DecoderConfig(
        family=family,
        vocabulary=_size(config, "vocab_size"),
        width=width,
        inner=_size(config, "intermediate_size"),
        heads=heads,
        cache_heads=cache_heads,
        head=head,
        windows=_windows(family, config, rotary.context),
        experts=experts,
        top=top,
        context=rotary.context,
        tied=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        feed_forward_bias=family == LLAMA and config.mlp_bias,
        epsilon=config.rms_norm_eps,
        rotary=rotary,
        # Older versions of transformers have no fields for these two.
        swiglu_alpha=float(getattr(config, "swiglu_alpha", 1.702)),
        swiglu_limit=float(getattr(config, "swiglu_limit", 7)),
        attention_scale=multiplier("attention_multiplier", head**-0.5),
        embedding_scale=multiplier("embedding_multiplier"),
        residual_scale=multiplier("residual_multiplier"),
        logit_scale=1 / multiplier("logits_scaling"),
    )


def _size(config: Any, name: str, default: int | None = None) -> int:
    value = getattr(config, name, None)
    value = default if value is None else value
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}")
    return value


def _windows(family: str, config: Any, context: int) -> tuple[int | None, ...]:
    kinds = getattr(config, "layer_types", None) or []
    if unknown := sorted(set(kinds) - {_FULL, _SLIDING}):
        raise UnsupportedError(f"the layer type {unknown[0]!r} is not supported")
    layers = _size(config, "num_hidden_layers")
    if family == GPT_OSS:
        return tuple(_size(config, "sliding_window") if k == _SLIDING else None for k in kinds)
    # These families have no window, but transformers' cache would drop keys once a prompt is read.
    for name in ("sliding_window", "attention_chunk_size"):
        if set(kinds) != {_FULL} and (window := _size(config, name, context)) < context:
            raise UnsupportedError(
                f"{family} with {name} = {window} is not supported; remove that from config.json "
                "to attend to every token"
            )
    return (None,) * layers
