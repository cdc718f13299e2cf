"""Writes tiny GGUF files as llama.cpp's converter does, and compares the models that are read."""

import dataclasses
import json

import gguf
import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

from fusewright.llm.blocks.records import parts_of
from fusewright.llm.checkpoint.matrices import WeightMatrix
from fusewright.llm.checkpoint.rotary import Rotary
from fusewright.llm.folders import open_decoder
from fusewright.runtime.targets import find_target
from tests.llm.tiny_checkpoints import END, TEMPLATE, write_tokenizer

TYPES = gguf.GGMLQuantizationType
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"],
    "tokenizer.ggml.token_type": [1] * END + [3],
    "tokenizer.ggml.eos_token_id": END,
    "tokenizer.chat_template": TEMPLATE,
}
_SIZES = {
    "vocab_size": END + 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
# The converter's own names, where the gguf package's table does not lead to them.
_RENAMED = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
}


def checkpoint(folder, family, **options):
    """transformers' model, once it is saved."""
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(_SIZES | options)))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.eval().requires_grad_(False).state_dict().items():
        weight.copy_((0.06 * torch.randn_like(weight) + ("norm" in name)).bfloat16())
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def converted(model, architecture, **keys):
    """A file's metadata and tensors. `keys` have two underscores for each dot."""
    options = model.config.to_dict()
    ropes = options["rope_parameters"]
    rope = ropes.get("full_attention", ropes)
    options |= rope if rope["rope_type"] != "llama3" else {"rope_theta": rope["rope_theta"]}
    own = {key: options[name] for name, key in _KEYS.items() if options.get(name) is not None}
    if rope["rope_type"] in ("linear", "yarn"):
        own["rope.scaling.type"] = rope["rope_type"]
    own |= {key.replace("__", "."): value for key, value in keys.items()}
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    (kind,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, options["num_hidden_layers"]), {}
    for name, weight in model.state_dict().items():
        if name != "lm_head.weight" or not options["tie_word_embeddings"]:
            weight = _changed(name, weight.numpy(), architecture, options)
            tensors |= _named(name, weight, architecture, names)
    return {"general.architecture": architecture} | metadata | TOKENIZER, tensors


def _changed(name, weight, architecture, options):
    if architecture in ("llama", "granite", "granitemoe", "smollm3"):
        for module, heads in ("q_proj", "num_attention_heads"), ("k_proj", "num_key_value_heads"):
            if module in name:
                halves = weight.reshape(options[heads], 2, -1, *weight.shape[1:])
                return halves.swapaxes(1, 2).reshape(weight.shape)
    if "linear_attn" in name and not name.endswith("norm.weight"):
        heads, axis = options["linear_num_value_heads"], int("out_proj" in name)
        weight = np.moveaxis(
            -np.exp(weight) if "A_log" in name else weight.squeeze(), axis, 0
        ).copy()
        values = weight[-heads * options["linear_value_head_dim"] :]
        groups = options["linear_num_key_heads"]
        values[:] = values.reshape(groups, heads // groups, -1).swapaxes(0, 1).reshape(values.shape)
        return np.moveaxis(weight, 0, axis)
    adds_one = architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe")
    if adds_one and name.endswith("norm.weight") and "linear_attn" not in name:
        return weight + 1
    return weight[0] if "shared_expert_gate" in name else weight


def _named(name, weight, architecture, names):
    _, place, within = name.removeprefix("model.").split(".", 2) if "layers" in name else [""] * 3
    if within in _RENAMED:
        return {f"blk.{place}.{_RENAMED[within]}": weight}
    if "experts." not in name:
        name = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
        return {names.get_name(name, (".weight", ".bias")): weight}
    kind, is_oss = "bias" if name.endswith("bias") else "weight", architecture == "gpt-oss"
    weight = weight.swapaxes(1, 2) if is_oss and kind == "weight" else weight
    if "down" in name or architecture == "gemma4":
        parts = {"down" if "down" in name else "gate_up": weight}
    else:
        gate, up = (weight[:, ::2], weight[:, 1::2]) if is_oss else np.split(weight, 2, 1)
        parts = {"gate": gate, "up": up}
    return {f"blk.{place}.ffn_{part}_exps.{kind}": each for part, each in parts.items()}


def random_blocks(kind, shape, seed=0):
    """Any bytes will do, once the scales are small. Gives them and their values."""
    weights, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(256, size=(np.prod(shape) // weights, size), dtype=np.uint8)
    scales = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "MXFP4": []}
    offsets = kind in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")
    for at in scales.get(kind, [0, 2] if offsets else [0]):
        blocks[:, at : at + 2] = generator.uniform(1, 2, (len(blocks), 1)).astype("<f2").view("u1")
        blocks[:, at + 1] -= 4 * (14 if weights > 32 else 10 if size > 24 or "IQ" in kind else 8)
    if kind == "MXFP4":
        blocks[:, 0] = blocks[:, 0] % 3 + 120
    data = blocks.reshape(*shape[:-1], -1)
    return (data, TYPES[kind]), gguf.dequantize(data, TYPES[kind])


def write(path, metadata, tensors, **options):
    """A tensor is an array, or bytes with their type. `options` are the writer's."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not ...:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def model_of(path, **options):
    return open_decoder(path, find_target("cpu").chip, **options).model


def matrices_of(model):
    return list(dict.fromkeys(parts_of(model, WeightMatrix)))


def differences(ours, theirs, where="model"):
    """Between two trees of blocks, which have the same graph if there are none."""
    if isinstance(ours, WeightMatrix):
        yield from differences(*ours.arrays, *theirs.arrays, where)
    elif isinstance(ours, Rotary) and theirs is not None:
        sides = [
            (
                x.context,
                x.magnitude,
                x.frequencies,
                *([x.steady, x.longer] * (x.steady < x.context)),
            )
            for x in (ours, theirs)
        ]
        yield from differences(*sides, where)
    elif dataclasses.is_dataclass(ours) and type(ours) is type(theirs):
        for name in (each.name for each in dataclasses.fields(ours) if each.compare):
            yield from differences(getattr(ours, name), getattr(theirs, name), f"{where}.{name}")
    elif isinstance(ours, tuple) and len(ours) == len(theirs):
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from differences(*pair, f"{where}[{place}]")
    elif isinstance(ours, np.ndarray | float) and theirs is not None:
        if np.shape(ours) != np.shape(theirs) or not np.allclose(ours, theirs, 1e-6, 1e-12):
            yield where
    elif np.any(ours != theirs):
        yield where
