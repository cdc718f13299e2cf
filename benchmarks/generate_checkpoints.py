"""Checkpoint folders in real models' sizes and formats, with random weights, made in seconds.

Every tensor is a stretch of one random block, over and over. Its length is a prime, so no two rows
of a matrix are alike.
"""

import functools
import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import checkout  # noqa: F401
import numpy as np

from fusewright.core.dtypes import DType

GPT_OSS = {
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
LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}

_E2M1_RMS, _BIAS, _PERIOD = 2.93, 0.02, 4_194_301
_BF16 = DType.BF16.numpy


def small(config):
    sizes = {"vocab_size": 1500, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 1}
    sizes |= {"num_local_experts": 8, "sliding_window": 8}
    return config | {name: size for name, size in sizes.items() if name in config}


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    block: np.ndarray

    @property
    def nbytes(self):
        return math.prod(self.shape) * self.block.itemsize

    def pieces(self, name):
        left, start = math.prod(self.shape), zlib.crc32(name.encode()) % _PERIOD
        while left:
            yield (piece := self.block[start : start + left])
            left, start = left - piece.size, 0


@functools.cache
def _standard():
    return np.random.default_rng(0).standard_normal(_PERIOD, np.float32)


@functools.cache
def _normal(scale, mean=0):
    return (mean + scale * _standard()).astype(_BF16)


@functools.cache
def _octets(least, count):
    return np.random.default_rng(1).integers(least, least + count, _PERIOD, np.uint8)


def shards(config):
    """Each product keeps its input's size, and a token's embedding outweighs any one layer."""
    width, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
    head, is_tied = Tensor(table, _normal(width**-0.5)), config.get("tie_word_embeddings")
    yield {"model.embed_tokens.weight": head if is_tied else Tensor(table, _normal(1))}
    last = {"model.norm.weight": Tensor((width,), _normal(0.1, 1))}
    yield last if is_tied else last | {"lm_head.weight": head}
    layer = _layer(config)
    for place in range(config["num_hidden_layers"]):
        yield {f"model.layers.{place}.{name}": tensor for name, tensor in layer.items()}


def _layer(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    heads, experts = config["num_attention_heads"], config.get("num_local_experts")
    queries, keys = (n * config["head_dim"] for n in (heads, config["num_key_value_heads"]))
    gains = Tensor((width,), _normal(0.1, 1))
    layer = {"input_layernorm.weight": gains, "post_attention_layernorm.weight": gains}
    dense = {
        "self_attn.q_proj": (queries, width, 1),
        "self_attn.k_proj": (keys, width, 1),
        "self_attn.v_proj": (keys, width, 1),
        "self_attn.o_proj": (width, queries, 0.25),
    }
    if experts:
        dense["mlp.router"] = experts, width, 1
    else:
        dense |= {f"mlp.{name}_proj": (inner, width, 1) for name in ("gate", "up")}
        dense["mlp.down_proj"] = width, inner, 1
    for name, (rows, columns, gain) in dense.items():
        layer[f"{name}.weight"] = Tensor((rows, columns), _normal(gain * columns**-0.5))
    if not experts:
        return layer
    layer |= {f"{name}.bias": Tensor(size[:1], _normal(_BIAS)) for name, size in dense.items()}
    layer["self_attn.sinks"] = Tensor((heads,), _normal(1))
    for name, (rows, columns) in {"gate_up": (2 * inner, width), "down": (width, inner)}.items():
        groups, name = (experts, rows, columns // 32), f"mlp.experts.{name}_proj"
        exponent = 127 + math.floor(-math.log2(_E2M1_RMS * columns**0.5))
        layer[f"{name}_blocks"] = Tensor((*groups, 16), _octets(0, 256))
        layer[f"{name}_scales"] = Tensor(groups, _octets(exponent, 2))
        layer[f"{name}_bias"] = Tensor((experts, rows), _normal(_BIAS))
    return layer


def size_of(config):
    return sum(tensor.nbytes for shard in shards(config) for tensor in shard.values())


def text_of(tokens):
    return " ".join(f"w{token}" for token in tokens)


def write(config, folder):
    """Unless it is there already. Its tokenizer has a word for each token, and none that stops."""
    text, last = json.dumps(config | {"eos_token_id": None}), folder / "config.json"
    if last.exists() and last.read_text() == text:
        return
    folder.mkdir(parents=True, exist_ok=True)
    last.unlink(missing_ok=True)
    files = {f"{place}.safetensors": shard for place, shard in enumerate(shards(config))}
    with ThreadPoolExecutor() as threads:
        written = threads.map(_write_shard, map(folder.joinpath, files), files.values())
        _write_tokenizer(folder, config["vocab_size"])
        list(written)
    places = {name: file for file, shard in files.items() for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    last.write_text(text)


def _write_shard(path, tensors):
    header, end = {}, 0
    for name, tensor in tensors.items():
        kind, span = "BF16" if tensor.block.dtype == _BF16 else "U8", [end, end + tensor.nbytes]
        header[name], end = {"dtype": kind, "shape": tensor.shape, "data_offsets": span}, span[1]
    front = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(front).to_bytes(8, "little") + front)
        for name, tensor in tensors.items():
            file.writelines(piece.view(np.uint8) for piece in tensor.pieces(name))


def _write_tokenizer(folder, size):
    words = {text_of([token]): token for token in range(size)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"tokenizer_class": "TokenizersBackend"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
