"""A tiny config for each family and its main variants. No size is another's, to tell them apart."""

import copy

import torch
import transformers

from tests.llm.tiny_checkpoints import END, WINDOW, write_tokenizer

_SIZES = {
    "vocab_size": END + 1,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": END,
    "bos_token_id": END,
    "eos_token_id": END,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_MIXED = {"sliding_window": WINDOW, "layer_types": [_SLIDING, _FULL]}
_GEMMA = _MIXED | {"head_dim": 64, "attention_bias": True, "final_logit_softcapping": 3.0}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 24}
_GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_local_base_freq": 50.0}
_GEMMA4 = _GEMMA | {"head_dim": 32, "global_head_dim": 64, "vocab_size_per_layer_input": END + 1}
_GEMMA4_EDGE = _GEMMA4 | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}
_GEMMA4_EDGE |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_GEMMA4_EDGE |= {"layer_types": [_SLIDING, _FULL] * 2}
_GEMMA4_MOE = _GEMMA4 | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
_GEMMA4_MOE |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_QWEN = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 12, "long_factor": [*range(1, 13)]}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2}

CONFIGS = {
    "qwen2": ("qwen2", _QWEN | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _QWEN | {"head_dim": 64, "attention_bias": True}),
    "qwen3_moe": ("qwen3_moe", _QWEN_MOE | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3_moe, not renormalised": ("qwen3_moe", _QWEN_MOE | _QWEN),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 16, "hidden_act": "gelu"}),
    "mixtral": ("mixtral", {"sliding_window": WINDOW, "num_local_experts": 4}),
    "gemma2": ("gemma2", _GEMMA | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 1.5}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3, multimodal": ("gemma3", _GEMMA3),
    "gemma4, with shared keys and layers' inputs": ("gemma4_text", _GEMMA4_EDGE),
    "gemma4, multimodal, with experts": ("gemma4", _GEMMA4_MOE),
    "phi3": (
        "phi3",
        {"sliding_window": WINDOW, "partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE}
        | {"original_max_position_embeddings": 128},
    ),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 6.0}
        | {"attention_multiplier": 0.4, "attention_bias": True, "mlp_bias": True},
    ),
    "smollm3": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "olmo2": ("olmo2", {"attention_bias": True}),
}


def saved(name, folder, **changes):
    """transformers' model, in float32, of what it has saved in bfloat16."""
    family, options = CONFIGS[name]
    options, loader = copy.deepcopy(_SIZES | options | changes), transformers.AutoModelForCausalLM
    if family in ("gemma3", "gemma4"):
        loader = transformers.AutoModelForImageTextToText
        options = {"text_config": options, "vision_config": dict(_VISION)}
    torch.manual_seed(0)
    model = loader.from_config(transformers.AutoConfig.for_model(family, **options))
    for key, weight in model.requires_grad_(False).state_dict().items():
        is_gain = "norm" in key or key.endswith(("scale", "scalar"))
        size = 0.2 if is_gain else 0.06 if "gemma" in family or "embed" not in key else 0.3
        if weight.is_floating_point():
            weight.copy_(size * torch.randn_like(weight) + (weight.mean() if is_gain else 0))
        if "gemma4" in family and "k_norm" in key:  # these gains are its attention's only scale
            weight *= 0.2
    model.bfloat16().save_pretrained(folder)
    write_tokenizer(folder)
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
