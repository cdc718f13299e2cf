"""Gives a GGUF file's tensors transformers' names, and undoes what llama.cpp's converter did."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.gguf.header import GgufHeader, GgufTensor

_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_ONE_EXPERT = re.compile(r"ffn_(gate|up|down)\.(\d+)")  # as Mixtral's first files have them
# The config has taken in the first. Some converters add the weights for images and sound.
_ELSEWHERE = re.compile(r"rope_(freqs|factors_)|(v|a|mm)\.")
_WHOLE = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
}
# Within a layer: a tensor's name, or that of the module whose weight or bias it is.
_USUAL = {
    "attn_norm": "input_layernorm",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    **{f"attn_{n}": f"self_attn.{n}_proj" for n in "qkv"},
    **{f"attn_{n}_norm": f"self_attn.{n}_norm" for n in "qk"},
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{n}": f"mlp.{n}_proj" for n in ("gate", "up", "down")},
}


def _experts(router: str, experts: str) -> dict[str, str]:
    return {"ffn_gate_inp": router} | {
        f"ffn_{n}_exps.{kind}": f"{experts}.{n}_proj{ending}"
        for n in ("gate", "up", "gate_up", "down")
        for kind, ending in (("weight", ""), ("bias", "_bias"))
    }


_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_GEMMA4 = {
    **_GEMMA,
    **_experts("router.proj", "experts"),
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_EXPERTS = _experts("mlp.gate", "mlp.experts")
_GRANITE = _experts("block_sparse_moe.router", "block_sparse_moe.experts")
_QWEN3_5 = {
    **_EXPERTS,
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{n}_shexp": f"mlp.shared_expert.{n}_proj" for n in ("gate", "up", "down")},
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_OWN = {
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "gemma4": _GEMMA4,
    "gpt-oss": _experts("mlp.router", "mlp.experts"),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "llama": _EXPERTS,
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
    "qwen3moe": _EXPERTS,
}
_PAIRED = "llama", "granite", "granitemoe", "smollm3"  # they turn neighbours, and not halves
_ZERO_CENTRED = "gemma2", "gemma3", "qwen35", "qwen35moe"  # their norms' gains have 1 added

Config = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Restored:
    """A tensor as transformers has it. A bias's entries count as rows."""

    parts: tuple[GgufTensor, ...]  # whose rows follow one another
    rows: Array | None = None  # which of those it has, in order
    columns: Array | None = None  # the order of its columns, in equal runs
    change: Callable[[Array], Array] | None = None  # of a vector's values

    @property
    def count(self) -> int:
        return sum(part.rows for part in self.parts) if self.rows is None else len(self.rows)

    def taking(self, rows: Array) -> Restored:
        if len(rows) > self.count:
            raise ModelError(f"{self.parts[0].name} has {self.count} rows, and not {len(rows)}")
        return replace(self, rows=rows if self.rows is None else self.rows[rows])


def restored_tensors(header: GgufHeader, config: Config) -> dict[str, Restored]:
    """Further layers, which predict several tokens, are left alone."""
    architecture, tensors = header.architecture, dict[str, Restored]()
    count = header.metadata[f"{architecture}.block_count"]
    layers = [dict[str, Restored]() for _ in range(count)]
    for name, tensor in header.tensors.items():
        if (found := _LAYER.fullmatch(name)) and int(found[1]) < len(layers):
            layers[int(found[1])][found[2]] = Restored((tensor,))
        elif name in _WHOLE:
            tensors[_WHOLE[name]] = Restored((tensor,))
        elif not _ELSEWHERE.match(name):
            raise UnsupportedError(f"{architecture} with the tensor {name!r} is not supported")
    names = _USUAL | _OWN.get(architecture, {})
    for place, layer in enumerate(layers[: config["num_hidden_layers"]]):
        _undo(layer, architecture, config, place)
        for name, each in layer.items():
            if (usual := _renamed(name, names)) is None:
                raise UnsupportedError(
                    f"{architecture} with the tensor {each.parts[0].name!r} is not supported"
                )
            tensors[f"model.layers.{place}.{usual}"] = each
    if architecture in _ZERO_CENTRED:
        for name, each in tensors.items():
            if name.endswith("norm.weight") and ".linear_attn." not in name:
                tensors[name] = replace(each, change=lambda gains: gains.astype(np.float32) - 1)
    return tensors


def _renamed(name: str, names: Mapping[str, str]) -> str | None:
    module, _, kind = name.rpartition(".")
    if expert := _ONE_EXPERT.fullmatch(module):
        return f"mlp.experts.{expert[2]}.{expert[1]}_proj.{kind}"
    return names.get(name) or (f"{names[module]}.{kind}" if module in names else None)


def _undo(layer: dict[str, Restored], architecture: str, config: Config, place: int) -> None:
    kind = config["layer_types"][place] if "layer_types" in config else None
    if kind == "linear_attention":
        _group_value_heads(layer, config)
    elif architecture != "phi3":
        is_global = kind == "full_attention" and "global_head_dim" in config
        heads = config["num_global_key_value_heads" if is_global else "num_key_value_heads"]
        keys = heads * config["global_head_dim" if is_global else "head_dim"]
        _split(layer, "attn_qkv", "attn_q", attn_k=keys, attn_v=keys)
    if architecture in _PAIRED:
        for name in {f"attn_{n}.{kind}" for n in "qk" for kind in ("weight", "bias")} & {*layer}:
            if layer[name].count % config["head_dim"] == 0:  # or its shape will be refused
                pairs = np.arange(layer[name].count).reshape(-1, config["head_dim"] // 2, 2)
                layer[name] = layer[name].taking(pairs.swapaxes(1, 2).ravel())
    if architecture == "gpt-oss":
        for ending in ("weight", "bias"):
            _interleave(layer, *(f"ffn_{n}_exps.{ending}" for n in ("gate", "up", "gate_up")))


def _split(layer: dict[str, Restored], fused: str, first: str, **others: int) -> None:
    """The first part has the rows that the others leave."""
    for ending in ("weight", "bias"):
        if whole := layer.pop(f"{fused}.{ending}", None):
            cuts = whole.count - np.cumsum([*others.values()][::-1])[::-1]
            spans = np.split(np.arange(whole.count), cuts)
            for name, rows in zip([first, *others], spans, strict=True):
                layer[f"{name}.{ending}"] = whole.taking(rows)


def _interleave(layer: dict[str, Restored], gate: str, up: str, both: str) -> None:
    if gate in layer and up in layer:
        (first,), (second,) = layer.pop(gate).parts, layer.pop(up).parts
        if (first.format, first.shape) != (second.format, second.shape):
            raise UnsupportedError(f"{first.name} and {second.name} must have one type and shape")
        layer[both] = Restored((first, second))
    if both in layer:
        layer[both] = layer[both].taking(np.arange(layer[both].count).reshape(2, -1).T.ravel())


def _group_value_heads(layer: dict[str, Restored], config: Config) -> None:
    """A file deals them out to the key heads in turns. transformers has each one's together."""
    heads, width = int(config["linear_num_value_heads"]), int(config["linear_value_head_dim"])
    order = np.arange(heads).reshape(-1, config["linear_num_key_heads"]).T.ravel()
    _split(layer, "attn_qkv_gate", "attn_qkv", attn_gate=heads * width)
    _split(layer, "ssm_beta_alpha", "ssm_beta", ssm_alpha=heads)
    sizes = dict.fromkeys(("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight"), width)
    sizes |= dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"), 1)
    for name in sizes.keys() & layer.keys():
        values = (order[:, None] * sizes[name] + np.arange(sizes[name])).ravel()
        before = max(layer[name].count - values.size, 0)  # queries and keys
        layer[name] = layer[name].taking(np.append(np.arange(before), before + values))
    if output := layer.get("ssm_out.weight"):
        layer["ssm_out.weight"] = replace(output, columns=order)
    if decay := layer.get("ssm_a"):
        layer["ssm_a"] = replace(decay, change=lambda rates: np.log(-rates))
