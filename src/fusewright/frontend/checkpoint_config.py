"""What a checkpoint's config.json says about the decoder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.checkpoint_rotary import TRAINED, Rotary, read_rotary

GPT_OSS, LLAMA, GRANITE_MOE = "gpt_oss", "llama", "granitemoe"

# What transformers assumes for an option that a file leaves out.
_PLAIN = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}
_DEFAULTS: dict[str, dict[str, Any]] = {
    LLAMA: _PLAIN,
    GRANITE_MOE: _PLAIN | {"attention_multiplier": 1.0},
    GPT_OSS: {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, TRAINED: 4096, "truncate": False},
        "head_dim": 64,
        "sliding_window": 128,
    },
}
# Options that change the computation, and the one value of each that is implemented.
_FIXED = {
    "hidden_act": "silu",
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "use_qk_norm": False,
    "shared_intermediate_size": 0,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "clip_qkv": None,
    "per_layer_config": None,
    "auto_map": None,
}
_MULTIPLIERS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier")
_ONLY_IN = {GPT_OSS: ("sliding_window",), GRANITE_MOE: (*_MULTIPLIERS, "logits_scaling")}


@dataclass(frozen=True)
class Architecture:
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
    epsilon: float
    rotary: Rotary
    swiglu_alpha: float
    swiglu_limit: float
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    family = str(config.get("model_type"))
    if family not in _DEFAULTS:
        raise UnsupportedError(
            f"the model_type {family!r} is not supported, only {', '.join(_DEFAULTS)}"
        )
    options = _DEFAULTS[family] | _given(config)
    try:
        _refuse_what_is_not_implemented(family, options)
        return _architecture(family, options)
    except KeyError as error:
        raise ModelError(f"config.json does not give {error}") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ModelError(f"config.json has a malformed option: {error}") from None


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _refuse_what_is_not_implemented(family: str, options: Mapping[str, Any]) -> None:
    foreign = (name for other, names in _ONLY_IN.items() if other != family for name in names)
    for name, implemented in (_FIXED | dict.fromkeys(foreign)).items():
        if options.get(name, implemented) != implemented:
            raise UnsupportedError(f"{family} with {name} = {options[name]!r} is not supported")
    method = options.get("quantization_config", {}).get("quant_method")
    if method and (family, method) != (GPT_OSS, "mxfp4"):
        raise UnsupportedError(f"{family} with the quant_method {method!r} is not supported")


def _architecture(family: str, options: Mapping[str, Any]) -> Architecture:
    def size(name: str, default: int | None = None) -> int:
        value = options[name] if default is None else options.get(name, default)
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} is {value!r}")
        return value

    width, heads = size("hidden_size"), size("num_attention_heads")
    head, cache_heads = size("head_dim", width // heads), size("num_key_value_heads", heads)
    if heads % cache_heads or head % 2:
        raise ValueError(f"{heads} heads of {head} cannot share {cache_heads} rotated keys")
    context = size("max_position_embeddings")
    rope = {"rope_theta": options["rope_theta"], TRAINED: context}
    rope |= _given(options.get("rope_scaling") or options.get("rope_parameters", {}))
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    return Architecture(
        family=family,
        vocabulary=size("vocab_size"),
        width=width,
        inner=size("intermediate_size"),
        heads=heads,
        cache_heads=cache_heads,
        head=head,
        windows=tuple(
            size("sliding_window") if slides else None
            for slides in _sliding(family, options, size("num_hidden_layers"))
        ),
        experts=0 if family == LLAMA else size("num_local_experts"),
        top=0 if family == LLAMA else size("num_experts_per_tok"),
        context=context,
        tied=bool(options.get("tie_word_embeddings")),
        epsilon=float(options["rms_norm_eps"]),
        rotary=read_rotary(rope, head),
        swiglu_alpha=float(options.get("swiglu_alpha", 1.702)),
        swiglu_limit=float(options.get("swiglu_limit", 7)),
        attention_scale=float(options.get("attention_multiplier", head**-0.5)),
        embedding_scale=float(options.get("embedding_multiplier", 1)),
        residual_scale=float(options.get("residual_multiplier", 1)),
        logit_scale=1 / float(options.get("logits_scaling", 1)),
    )


def _sliding(family: str, options: Mapping[str, Any], layers: int) -> list[bool]:
    if "layer_types" not in options:
        return [family == GPT_OSS and layer % 2 == 0 for layer in range(layers)]
    kinds = options["layer_types"]
    if unknown := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise UnsupportedError(f"the layer type {unknown[0]!r} is not supported")
    if len(kinds) != layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {layers} layers")
    return [kind == "sliding_attention" for kind in kinds]
