"""The config.json that a GGUF file was converted from, as far as its metadata tells.

What a file leaves out is as llama.cpp takes it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.llm.checkpoint.gguf.header import GgufHeader, trusting_metadata
from fusewright.llm.checkpoint.gguf.keys import TRAINED, Config, GgufKeys, read_rope

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_STILL = 1e29  # a frequency that is divided by more stands for a pair that does not turn
# Keys whose other values would change the model in ways that no family here follows.
_ONLY = {
    "attention.causal": True,
    "pooling_type": 0,
    "expert_gating_func": 1,
    "rope.scaling.alpha": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


def read_config(header: GgufHeader) -> Config:
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise UnsupportedError(f"{header.path} holds no model: its general.type is {kind!r}")
    if (architecture := _ARCHITECTURES.get(header.architecture)) is None:
        raise UnsupportedError(
            f"the GGUF architecture {header.architecture!r} is not supported, only "
            f"{', '.join(_ARCHITECTURES)}; an ONNX export or torch.compile may run the model"
        )
    if rotated := [key for key in header.metadata if ".hadamard." in key]:
        raise UnsupportedError(f"a GGUF file with {rotated[0]} is not supported")
    with trusting_metadata(header):
        keys = GgufKeys(header)
        for key, value in _ONLY.items():
            keys.require(key, value)
        keys.require("attention.value_length", keys.head)
        return _shared(keys) | architecture(keys)


def _shared(keys: GgufKeys) -> Config:
    if (embedding := keys.tensors.get("token_embd.weight")) is None:
        raise ValueError("there is no tensor token_embd.weight")
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": keys.width,
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys.heads,
        "head_dim": keys.head,
        "max_position_embeddings": keys.context,
        "rms_norm_eps": float(keys("attention.layer_norm_rms_epsilon")),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        "attention_bias": any(keys.has(f"attn_{n}.bias") for n in ("q", "qkv", "output")),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _plain(keys: GgufKeys, family: str, *, partly_rotated: bool = False, **options: Any) -> Config:
    rope, rotated = read_rope(keys), keys("rope.dimension_count", keys.head)
    if partly_rotated:
        rope["partial_rotary_factor"] = _share(rotated, keys.head)
    else:
        keys.require("rope.dimension_count", keys.head)
    inner = keys.common("feed_forward_length", None)
    return {
        "model_type": family,
        "num_key_value_heads": keys.common("attention.head_count_kv", keys.heads),
        "rope_parameters": rope,
        **({"intermediate_size": inner} if inner else {}),
        **options,
    }


def _share(part: int, whole: int) -> float:
    """transformers rounds the product down."""
    return part / whole if int(part / whole * whole) == part else (part + 0.5) / whole


def _pattern(keys: GgufKeys, key: str, period: int) -> list[bool]:
    """A flag for each layer, or a period whose last layer lacks it."""
    if isinstance(given := keys(key, period), list):
        return [bool(flag) for flag in given[: keys.layers]]
    return [not given or (place + 1) % given != 0 for place in range(keys.layers)]


def _windows(keys: GgufKeys, period: int, default: int = 0) -> Config:
    window = keys("attention.sliding_window", default)
    flags = _pattern(keys, "attention.sliding_window_pattern", period)
    kinds = [_SLIDING if window and flag else _FULL for flag in flags]
    return {"sliding_window": window or keys.context, "layer_types": kinds}


def _experts(keys: GgufKeys, count: str = "num_local_experts") -> Config:
    return {count: keys("expert_count"), "num_experts_per_tok": keys.common("expert_used_count")}


def _llama(keys: GgufKeys) -> Config:
    """Mistral's files are Llama's, and give no window."""
    if keys("expert_count", 0):
        return _plain(keys, "mixtral", **_experts(keys))
    return _plain(keys, "llama", mlp_bias=keys.has("ffn_up.bias") or keys.has("ffn_down.bias"))


def _granite(keys: GgufKeys) -> Config:
    keys.require("rope.scaling.finetuned", True)  # its switch for rotary embeddings
    config = _llama(keys)
    return config | {
        "model_type": "granitemoe" if "num_local_experts" in config else "granite",
        "attention_multiplier": keys("attention.scale", 0) or keys.head**-0.5,
        "embedding_multiplier": keys("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys("residual_scale", 0) or 1.0,
        "logits_scaling": keys("logit_scale", 0) or 1.0,
    }


def _smollm3(keys: GgufKeys) -> Config:
    turned = [int(flag) for flag in _pattern(keys, "attention.rope_pattern", 4)]
    return _llama(keys) | {"model_type": "smollm3", "no_rope_layers": turned}


def _olmo2(keys: GgufKeys) -> Config:
    keys.require("attention.sliding_window", 0)  # or it is Olmo 3
    return _plain(keys, "olmo2")


def _phi3(keys: GgufKeys) -> Config:
    config = _plain(keys, "phi3", partly_rotated=True)
    return config | {
        "sliding_window": keys("attention.sliding_window", 0) or None,
        TRAINED: config["rope_parameters"].get(TRAINED, keys.context),
    }


def _gpt_oss(keys: GgufKeys) -> Config:
    config = _plain(keys, "gpt_oss", **_experts(keys), **_windows(keys, 2))
    if config["rope_parameters"]["rope_type"] == "yarn":  # older files lack the key
        config["rope_parameters"].setdefault("truncate", False)
    return config | {"intermediate_size": keys.common("expert_feed_forward_length")}


def _qwen_experts(keys: GgufKeys) -> Config:
    config, inner = _experts(keys, "num_experts"), keys.common("expert_feed_forward_length", 0)
    inner = inner or keys.common("feed_forward_length") // config["num_experts_per_tok"]
    return config | {"moe_intermediate_size": inner}


def _qwen3_5(keys: GgufKeys, family: str, **options: Any) -> Config:
    recurrent = _pattern(keys, "attention.recurrent_layers", keys("full_attention_interval", 4))
    values = keys("ssm.time_step_rank")
    return _plain(keys, family, partly_rotated=True, **options) | {
        "layer_types": [_LINEAR if flag else _FULL for flag in recurrent],
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_num_value_heads": values,
        "linear_value_head_dim": keys("ssm.inner_size") // values,
    }


def _qwen3_5_moe(keys: GgufKeys) -> Config:
    inner = keys("expert_shared_feed_forward_length", 0) or keys.common("feed_forward_length")
    experts = _qwen_experts(keys) | {"shared_expert_intermediate_size": inner}
    return _qwen3_5(keys, "qwen3_5_moe_text", **experts)


def _gemma(keys: GgufKeys, family: str, largest: int) -> Config:
    """No key has the scale of attention, which differs in the model with `largest` layers."""
    scalar = keys.width // keys.heads if keys.layers == largest else keys.head
    return _plain(keys, family, query_pre_attn_scalar=scalar)


def _gemma2(keys: GgufKeys) -> Config:
    caps = {
        "attn_logit_softcapping": keys("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys("final_logit_softcapping", 30.0),
    }
    return _gemma(keys, "gemma2", 46) | _windows(keys, 2, 4096) | caps


def _two_ropes(keys: GgufKeys, full: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": float(keys("rope.freq_base_swa", 10_000))}
    full = full | {"rope_theta": float(keys("rope.freq_base"))}
    return _windows(keys, 6) | {
        "rope_parameters": {_FULL: full, _SLIDING: local},
        "final_logit_softcapping": keys("final_logit_softcapping", 0) or None,
    }


def _gemma3(keys: GgufKeys) -> Config:
    return _gemma(keys, "gemma3_text", 62) | _two_ropes(keys, read_rope(keys))


def _gemma4(keys: GgufKeys) -> Config:
    factors, head = np.array(keys.factors("rope_freqs") or [1.0]), keys("attention.key_length_swa")
    if (factors[: (turning := int((factors < _STILL).sum()))] != 1).any():
        raise UnsupportedError("gemma4 with scaled frequencies in rope_freqs is not supported")
    keys.require("rope.dimension_count", keys.head)
    keys.require("rope.dimension_count_swa", head)
    rope = {"rope_type": "proportional", "partial_rotary_factor": _share(turning, factors.size)}
    config = _two_ropes(keys, rope)
    kinds, inner = config["layer_types"], keys.each("feed_forward_length")
    heads = dict(zip(kinds, keys.each("attention.head_count_kv"), strict=True))
    if keys("expert_count", 0):
        config |= {
            "enable_moe_block": True,
            "num_experts": keys("expert_count"),
            "top_k_experts": keys.common("expert_used_count"),
            "moe_intermediate_size": keys.common("expert_feed_forward_length"),
        }
    full = f"blk.{kinds.index(_FULL)}"
    table = keys.tensors.get("per_layer_token_embd.weight", keys.tensors["token_embd.weight"])
    return config | {
        "model_type": "gemma4_text",
        "head_dim": head,
        "global_head_dim": keys.head,
        "num_key_value_heads": heads.get(_SLIDING, heads[_FULL]),
        "num_global_key_value_heads": heads[_FULL],
        "attention_k_eq_v": keys.has(f"{full}.attn_k.weight")
        and not keys.has(f"{full}.attn_v.weight"),
        "num_kv_shared_layers": keys("attention.shared_kv_layers", 0),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0],
    }


_ARCHITECTURES: dict[str, Callable[[GgufKeys], Config]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite,
    "llama": _llama,
    "olmo2": _olmo2,
    "phi3": _phi3,
    "qwen2": lambda keys: _plain(keys, "qwen2"),
    "qwen3": lambda keys: _plain(keys, "qwen3"),
    "qwen35": lambda keys: _qwen3_5(keys, "qwen3_5_text"),
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": lambda keys: _plain(keys, "qwen3_moe", norm_topk_prob=True, **_qwen_experts(keys)),
    "smollm3": _smollm3,
}
