"""A config means what transformers takes it to mean, or is refused by name."""

import copy

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.graph import builder as b
from fusewright.llm.blocks.records import contents, replaced
from fusewright.llm.checkpoint.config import DecoderConfig
from fusewright.llm.checkpoint.rotary import Rotary
from fusewright.llm.families import outline
from fusewright.runtime.targets import find_target
from fusewright.session.executable import Executable

LLAMA = {"model_type": "llama", "vocab_size": 9, "hidden_size": 256, "intermediate_size": 8}
LLAMA |= {"num_attention_heads": 4, "num_hidden_layers": 1, "max_position_embeddings": 64}
TRAINED = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 8.0, TRAINED: 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"type": "longrope", "short_factor": [1.5] * 32, "long_factor": list(range(1, 33))}


def turns_of(rotary, places, prompt, target="cpu", simulate=False):
    given = b.placeholder("places", DType.I32, places.shape)
    cos, sin = rotary.turns(given, b.constant([prompt]), places.max() + 1)
    graph, found = (
        b.finish([given], {"cos": cos, "sin": sin}),
        find_target(target, simulate=simulate),
    )
    made = Executable.from_graph(graph, found).loaded.run({"places": places.astype(np.int32)})
    return made["cos"], made["sin"]


@pytest.mark.parametrize(
    ("rope", "top_level"),
    [
        (None, {}),
        (None, {"partial_rotary_factor": 0.5, "rope_interleaved": True}),
        (None, {"rope_parameters": {"rope_theta": 50.0}}),
        ({"type": "linear", "factor": 2.0}, {}),
        ({"type": "proportional", "factor": 2.0}, {"partial_rotary_factor": 0.25}),
        ({"rope_type": "dynamic", "factor": 2.0}, {}),
        (LONG, {TRAINED: 32}),
        (LLAMA3, {}),
        (LLAMA3, {TRAINED: 32}),
        (LLAMA3 | {"high_freq_factor": 1.0}, {}),
        (YARN, {}),
        (YARN, {TRAINED: 32}),
        (YARN | {"truncate": False, "beta_fast": 2.0}, {}),
        (YARN | {"factor": None, "truncate": None, "beta_slow": None, "finetuned": True}, {}),
        (YARN | {"attention_factor": 1.5}, {}),
        (YARN | {"mscale": 2.0}, {}),
        (YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, {}),
    ],
)
def test_rotary_tables_match_transformers(rope, top_level):
    config = LLAMA | {"rope_theta": 5e4, "rope_scaling": rope} | top_level
    for prompt in (20, 70):
        theirs = LlamaRotaryEmbedding(transformers.LlamaConfig.from_dict(copy.deepcopy(config)))
        steps = [torch.arange(prompt), *torch.arange(prompt, 80)[:, None]]
        waves = zip(*(theirs(torch.ones(1), places[None]) for places in steps), strict=True)
        turns = turns_of(DecoderConfig(config).rotary(), np.arange(80), prompt)
        for got, want in zip(turns, waves, strict=True):
            np.testing.assert_allclose(got, torch.cat(want, 1)[0, :, :32], atol=3e-5)


def test_angles_are_accurate_at_the_end_of_a_long_context(target):
    rotary, places = DecoderConfig(LLAMA).rotary(), np.arange(131072 - 8, 131072)
    cos, sin = turns_of(rotary, places, 1, **target)
    angles = places[:, None] * rotary.frequencies
    np.testing.assert_allclose([cos, sin], [np.cos(angles), np.sin(angles)], atol=1e-6)


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gpt_oss"])
def test_what_is_left_out_takes_the_family_s_default(family):
    ours, theirs = outline({"model_type": family}), transformers.AutoConfig.for_model(family)
    first, second = (layer.attention.block for layer in ours.layers[:2])
    assert ours.head.matrix.shape == (theirs.vocab_size, theirs.hidden_size)
    assert len(first.cache_heads) == theirs.num_key_value_heads
    assert (ours.context, ours.norm.epsilon) == (
        theirs.max_position_embeddings,
        theirs.rms_norm_eps,
    )
    assert (first.window, second.window) == (128 if family == "gpt_oss" else None, None)
    assert first.scale == (1 if family == "granitemoe" else first.head**-0.5)


def test_options_that_the_family_does_not_read_change_nothing():
    foreign = {"embedding_multiplier": 3.0, "use_qk_norm": True, "sliding_window": 64}
    models = (outline(LLAMA | each) for each in ({}, foreign))
    plain, other = (contents(replaced(each, Rotary, lambda _: None))[0] for each in models)
    assert plain == other


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model_type": "mamba"}, UnsupportedError, "model_type 'mamba'.*ONNX.*torch.compile"),
        ({"hidden_act": "mish"}, UnsupportedError, "hidden_act = 'mish'"),
        ({"is_causal": False}, UnsupportedError, "is_causal = False"),
        ({"sliding_window": 4}, UnsupportedError, "llama with sliding_window = 4"),
        ({"rope_scaling": {"rope_type": "spiral"}}, UnsupportedError, "rope_type 'spiral'"),
        ({"rope_scaling": YARN, "partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary"),
        ({"rope_scaling": {"type": "yarn"}}, ModelError, "factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, UnsupportedError, "method 'hqq'"),
        ({"layer_types": ["linear_attention"]}, UnsupportedError, "type 'linear_attention'"),
        ({"hidden_size": "wide"}, ModelError, "hidden_size"),
        ({"vocab_size": 0}, ModelError, "vocab_size is 0"),
        ({"num_key_value_heads": 3}, ModelError, "cannot share 3"),
    ],
)
def test_a_config_is_refused_by_name(change, error, words):
    with pytest.raises(error, match=words):
        outline(LLAMA | change)
