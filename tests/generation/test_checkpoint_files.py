"""Configs and files: what is read from them, and what is refused."""

import json
import shutil

import numpy as np
import pytest
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from fusewright.dtypes import DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.checkpoint import Checkpoint
from fusewright.frontend.checkpoint_config import read_architecture
from fusewright.frontend.checkpoint_files import read_json, read_tensors
from fusewright.frontend.checkpoint_matrices import GROUP, Quantized
from fusewright.generation.quantizing import quantizer_for

LLAMA = {"model_type": "llama", "vocab_size": 9, "hidden_size": 256, "intermediate_size": 8}
LLAMA |= {"num_attention_heads": 4, "num_hidden_layers": 1, "max_position_embeddings": 8192}
TRAINED = {"original_max_position_embeddings": 1024, "factor": 8.0}


@pytest.mark.parametrize(
    "rope",
    [
        None,
        {"type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
        {"rope_type": "yarn", **TRAINED},
        {"rope_type": "yarn", "truncate": False, "beta_fast": 16.0, **TRAINED},
        {"rope_type": "yarn", "attention_factor": 1.5, **TRAINED},
    ],
)
def test_rotary_scalings_match_transformers(rope):
    config = LLAMA | {"rope_theta": 5e4, "rope_scaling": rope}
    ours = read_architecture(config).rotary
    theirs = LlamaRotaryEmbedding(transformers.LlamaConfig.from_dict(config))
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq.numpy(), rtol=1e-5)
    assert ours.magnitude == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model_type": "qwen3"}, UnsupportedError, "model_type 'qwen3'"),
        ({"hidden_act": "gelu"}, UnsupportedError, "hidden_act = 'gelu'"),
        ({"sliding_window": 4}, UnsupportedError, "llama with sliding_window = 4"),
        ({"rope_scaling": {"rope_type": "longrope"}}, UnsupportedError, "rope_type 'longrope'"),
        ({"rope_scaling": {"type": "yarn", "mscale": 2}}, UnsupportedError, "option 'mscale'"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedError, "method 'awq'"),
        ({"layer_types": ["mamba"]}, UnsupportedError, "layer type 'mamba'"),
        ({"hidden_size": None}, ModelError, "does not give 'hidden_size'"),
        ({"hidden_size": "wide"}, ModelError, "hidden_size is 'wide'"),
        ({"num_key_value_heads": 3}, ModelError, "cannot share 3"),
    ],
)
def test_a_config_is_refused_by_name(change, error, words):
    with pytest.raises(error, match=words):
        read_architecture(LLAMA | change)


def test_tensors_must_be_those_that_the_config_implies(checkpoint):
    folder, _ = checkpoint("llama")
    config, tensors = read_json(folder / "config.json"), read_tensors(folder)
    norm = tensors.pop("model.norm.weight")
    for more, error, words in [
        ({}, ModelError, "no tensor 'model.norm.weight'"),
        ({"model.norm.weight": norm[1:]}, ModelError, r"\[127\], but its config makes it \[128\]"),
        ({"model.norm.weight": norm.astype(np.uint8)}, UnsupportedError, "stored as u8"),
        ({"model.norm.weight": norm, "q_norm": norm}, UnsupportedError, "the tensor 'q_norm'"),
    ]:
        with pytest.raises(error, match=words):
            Checkpoint(config, tensors | more, DType.F32)


def test_damaged_files_are_refused(checkpoint, tmp_path):
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        read_tensors(tmp_path)
    path = shutil.copy(checkpoint("gpt_oss")[0] / "model.safetensors", tmp_path)
    with open(path, "r+b") as file:
        for size in (file.seek(-1, 2), 100, 3, 0):
            file.truncate(size)
            with pytest.raises(ModelError, match="not a whole safetensors file"):
                read_tensors(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "../model.safetensors"}}))
    with pytest.raises(ModelError, match="outside its folder"):
        read_tensors(tmp_path)
    index.write_text("{")
    with pytest.raises(ModelError, match="is not JSON"):
        read_tensors(tmp_path)


def test_int4_beats_plain_rounding_over_several_slabs():
    values = np.random.default_rng(0).standard_normal((9000, GROUP)).astype(DType.BF16.numpy)
    values[5] = 0
    packed, scales = Quantized([values], quantizer_for("int4")).arrays
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(values.shape)
    exact, restored = values.astype(np.float32), (codes - 8.0) * scales.astype(np.float32)
    steps = np.abs(exact).max(-1, keepdims=True) / 7 + 1e-30
    plain = np.rint(exact / steps) * steps
    assert not restored[5].any()
    for rows in (slice(None), slice(-100, None)):
        assert np.linalg.norm((restored - exact)[rows]) < 0.9 * np.linalg.norm(
            (plain - exact)[rows]
        )
