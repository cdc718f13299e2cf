"""Checkpoint folders in real models' sizes and formats, with random weights, made in seconds.

Every tensor is a stretch of one random block, over and over. Its length is a prime, so no two rows
of a matrix are alike.
"""

import functools
import json
import math
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import checkout  # noqa: F401
import numpy as np

from fusewright.core.dtypes import DType
from fusewright.llm.checkpoint.matrices import Dense
from fusewright.llm.checkpoint.store import TensorStore
from fusewright.llm.families import read_family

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
QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
}
QWEN3_MOE = QWEN3 | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
GEMMA3 = {
    "model_type": "gemma3_text",
    "vocab_size": 262208,
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "sliding_window": 1024,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
GEMMA4 = GEMMA3 | {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 42,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "global_head_dim": 512,
    "sliding_window": 512,
    "num_kv_shared_layers": 18,
    "final_logit_softcapping": 30.0,
}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}}

_E2M1_RMS, _INT4_RMS, _BIAS, _PERIOD = 2.93, 4.7, 0.02, 4_194_301
_BF16 = DType.BF16.numpy
_KINDS = {"bfloat16": "BF16", "float16": "F16", "int32": "I32", "uint8": "U8"}


def small(config):
    sizes = {"vocab_size": 1500, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 1}
    sizes |= {"num_local_experts": 8, "sliding_window": 8, "moe_intermediate_size": 128}
    sizes |= {"num_kv_shared_layers": 0, "global_head_dim": 64}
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


@functools.cache
def _words(value=None):
    random = np.random.default_rng(2).integers(-(2**31), 2**31, _PERIOD, np.int32)
    return random if value is None else np.full_like(random, value)


@functools.cache
def _scales(size):
    """Of both signs, since random codes are not centred on their zero points."""
    return (size * np.sign(_standard()) * (1 + 0.1 * np.roll(_standard(), 1))).astype(np.float16)


class _Listing(TensorStore):
    """Makes up each tensor that a family asks for, as the hub's checkpoints store it."""

    def __init__(self, config):
        super().__init__({}, {})
        self.config, self.tensors = config, {}

    def has(self, name):
        is_tied_away = name == "lm_head.weight" and self.config.get("tie_word_embeddings")
        return not is_tied_away and not name.endswith("_proj")

    def vector(self, name, *shape):
        """Gemma 3 adds 1 to its gains."""
        mean = 0 if self.config["model_type"] == "gemma3_text" else 1
        block = _normal(_BIAS) if "bias" in name else _normal(0.1, mean)
        self.tensors[name] = Tensor(shape, _normal(1) if "sinks" in name else block)
        return np.zeros(shape, _BF16)

    def matrix(self, name, *shape, transposed=False):
        """Each product keeps its input's size, and a token's embedding outweighs any one layer."""
        size = shape[-1] ** -0.5 * (0.25 if "o_proj" in name else 1)
        if "embed" in name and self.has("lm_head.weight"):
            size = 1
        if transposed:
            self.tensors |= _mxfp4(name, shape, size)
        elif name.endswith("_proj.weight") and (packing := self.config.get("quantization_config")):
            self.tensors |= _int4(name.removesuffix("weight"), *shape, size, packing)
        else:
            self.tensors[name] = Tensor(shape, _normal(size))
        return Dense(np.broadcast_to(np.float32(0), shape))


def _mxfp4(name, shape, size):
    groups, exponent = (*shape[:-1], shape[-1] // 32), 127 + math.floor(math.log2(size / _E2M1_RMS))
    return {
        f"{name}_blocks": Tensor((*groups, 16), _octets(0, 256)),
        f"{name}_scales": Tensor(groups, _octets(exponent, 2)),
    }


def _int4(module, rows, columns, size, packing):
    groups, is_awq = columns // packing["group_size"], packing["quant_method"] == "awq"
    codes = (columns, rows // 8) if is_awq else (columns // 8, rows)
    return {
        f"{module}qweight": Tensor(codes, _words()),
        f"{module}qzeros": Tensor((groups, rows // 8), _words(None if is_awq else 0x77777777)),
        f"{module}scales": Tensor((groups, rows), _scales(size / _INT4_RMS)),
    }


def shards(config):
    """One for each layer, and one for each other module."""
    read_family(config, listing := _Listing(config))
    by_module = defaultdict(dict)
    for name, tensor in listing.tensors.items():
        by_module[tuple(name.split(".")[:3])][name] = tensor
    return [*by_module.values()]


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
        kind, span = _KINDS[tensor.block.dtype.name], [end, end + tensor.nbytes]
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
