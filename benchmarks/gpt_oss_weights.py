"""gpt-oss-20b's config and tensors, in its checkpoint's sizes and formats, with random values."""

import math

import numpy as np
from weights import WeightFolder, WindowBuilder

from fusewright.core.dtypes import DType

CONFIG = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
}
SMALL = CONFIG | {
    "vocab_size": 1500,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "num_local_experts": 8,
    "sliding_window": 8,
}

_E2M1_RMS, _BIAS, _SHIFT = 2.93, 0.02, 1088


def random_tensors(config):
    """Each product keeps its input's size, and a token's embedding outweighs any one layer."""
    bf16, rng = DType.BF16.numpy, np.random.default_rng(0)
    draw, layers = WindowBuilder(bf16, WeightFolder()), config["num_hidden_layers"]
    width, inner = config["hidden_size"], config["intermediate_size"]
    heads, experts = config["num_attention_heads"], config["num_local_experts"]
    queries, keys = (n * config["head_dim"] for n in (heads, config["num_key_value_heads"]))

    def gains(size=1.0):
        return (size * rng.uniform(0.8, 1.2, width)).astype(bf16)

    def exponents(rows, columns):
        shape = experts, rows, columns // 32
        lower = 127 + math.floor(-math.log2(_E2M1_RMS * columns**0.5))
        values = rng.integers(lower, lower + 2, math.prod(shape) + layers * _SHIFT, np.uint8)
        return (values[at * _SHIFT :][: math.prod(shape)].reshape(shape) for at in range(layers))

    tensors = {
        "model.embed_tokens.weight": draw.normal(config["vocab_size"], width),
        "model.norm.weight": gains(width**-0.5),
        "lm_head.weight": draw.normal(config["vocab_size"], width),
    }
    dense = {
        "self_attn.q_proj": (queries, width, 1),
        "self_attn.k_proj": (keys, width, 1),
        "self_attn.v_proj": (keys, width, 1),
        "self_attn.o_proj": (width, queries, 0.25),
        "mlp.router": (experts, width, 1),
    }
    sparse = {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}
    scales = {name: exponents(*shape) for name, shape in sparse.items()}
    for place in range(layers):
        layer = {
            "input_layernorm.weight": gains(),
            "post_attention_layernorm.weight": gains(),
            "self_attn.sinks": draw.normal(heads),
        }
        for name, (rows, columns, gain) in dense.items():
            layer[f"{name}.weight"] = draw.normal(rows, columns, scale=gain * columns**-0.5)
            layer[f"{name}.bias"] = rng.normal(0, _BIAS, rows).astype(bf16)
        for name, (rows, columns) in sparse.items():
            layer[f"mlp.experts.{name}_blocks"] = draw.octets(experts, rows, columns // 32, 16)
            layer[f"mlp.experts.{name}_scales"] = next(scales[name])
            layer[f"mlp.experts.{name}_bias"] = draw.normal(experts, rows, scale=_BIAS)
        tensors |= {f"model.layers.{place}.{name}": array for name, array in layer.items()}
    return tensors
