"""Prompt steps and decode steps, against transformers and ONNX Runtime."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from fusewright.llm.folders import activation_type, open_decoder
from fusewright.llm.graphs import StepJob, graph_of
from fusewright.runtime.targets import find_target
from fusewright.target.chips import named_chip
from fusewright.tools.tolerance import mismatch
from tests.llm.stepping import check, decoded, engine_of, request_for, untied
from tests.llm.tiny_checkpoints import END, WINDOW, edit, spoil
from tests.support.exported_oracle import Oracle
from tests.support.sweeps import simulator_is_slow

pytestmark = pytest.mark.usefixtures("reused_plans")

EXPORTED = Path(__file__).parent.parent / "exports" / "gpt_oss_int4"
PROMPT = np.random.default_rng(0).integers(END, size=60).tolist()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def type_on(target):
    return activation_type(find_target(target).chip).numpy


@simulator_is_slow
def test_gpt_oss_with_mxfp4_experts_matches_transformers_past_its_window(checkpoint, target):
    folder, model = checkpoint("gpt_oss")
    dtype = type_on(target["target"])
    prompts = [untied(model, PROMPT, length) for length in (WINDOW + 6, 3)]
    check(engine_of(folder, **target, sequences=2, prompts=(2,)), model, prompts, 3, dtype)


@pytest.mark.parametrize("name", ["llama", "granite_moe", "gpt_oss_dense"])
def test_sharded_checkpoints_match_transformers(checkpoint, name):
    folder, model = checkpoint(name)
    assert len(list(folder.glob("*.safetensors"))) > 1
    check(engine_of(folder), model, [PROMPT[:1]], WINDOW + 4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_of_different_lengths_matches_transformers_across_pages(checkpoint, device):
    folder, model = checkpoint("llama")
    engine = engine_of(folder, device, tokens=512, sequences=4, prompts=(8,), page=16)
    check(engine, model, [PROMPT[:50], PROMPT[9:26], PROMPT[-1:]], 12, type_on(device))
    assert {job.blocks for job in engine.plans.made if job.kind == "decode"} == {4}


@pytest.mark.gpu
def test_a_gpu_s_own_pages_match_transformers_with_padding_and_a_shared_prefix(copied, checkpoint):
    edit(copied / "config.json", max_position_embeddings=1024)
    text = np.random.default_rng(1).integers(END, size=700).tolist()
    engine = engine_of(copied, "cuda", tokens=4096, sequences=4, prompts=(1, 4, 16))
    prompts = [text, text[:130], text[5:65]]
    check(engine, checkpoint("llama")[1], prompts, 8, type_on("cuda"))


def test_a_prefix_is_reused_past_the_window_and_not_without_its_window(checkpoint):
    folder, model = checkpoint("gpt_oss")
    engine, blocks = engine_of(folder, page=4, tokens=256), []
    read = engine.runner.read
    engine.runner.read = lambda given: blocks.extend(start for _, start in given) or read(given)

    def first_read(prompt):
        blocks.clear()
        check(engine, model, [prompt], 3)
        return blocks[0]

    assert first_read(PROMPT[:43]) == 0
    assert first_read([*PROMPT[:41], 1, 2, 3]) == 40
    # The window's pool is too small to have kept the start, although the other pool has.
    assert first_read([*PROMPT[:13], 1]) == 0


def test_one_sequence_s_nan_does_not_reach_the_next_that_has_its_pages(checkpoint):
    folder, model = checkpoint("llama")
    engine = engine_of(folder, tokens=32)
    spoil(engine, {PROMPT[0]: np.nan, PROMPT[1]: np.inf})
    engine.wait_for([request_for(engine, PROMPT[:29], 3)])
    assert np.isnan(engine.runner.state["cache.1.keys"]).any()
    check(engine, model, [PROMPT[2:20]], 3)


def test_layers_of_one_kind_are_built_once(checkpoint, monkeypatch):
    folder, built = checkpoint("llama")[0], []
    decoder = open_decoder(folder, named_chip("sm_90"))
    layer = decoder._layer
    monkeypatch.setattr(decoder, "_layer", lambda *given: built.append(given) or layer(*given))
    graph = graph_of(decoder, engine_of(folder).plans.sizes, StepJob("decode", 1))
    origins = {each.origin for each in graph.effects}
    assert len(built) == 1 and {"layers.0.attention", "layers.1.attention"} <= origins


@pytest.mark.parametrize(
    ("rope", "trained"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, {"max_position_embeddings": 8}),
        (
            {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [3.0] * 16},
            {"max_position_embeddings": 32, "original_max_position_embeddings": 8},
        ),
    ],
    ids=["dynamic", "longrope"],
)
def test_angles_follow_each_text_past_the_trained_length(copied, rope, trained):
    """The prompts share tokens and pages run out, but no key is shared or made otherwise."""
    edit(copied / "config.json", **trained, rope_parameters=rope | {"rope_theta": 100.0})
    engine = engine_of(copied, page=4, tokens=48, sequences=2)
    assert engine.plans.decoder.context == 32
    prompts = [PROMPT[:20], PROMPT[:17], PROMPT[:6]]
    for prompt, (_, got) in zip(prompts, decoded(engine, prompts, 10), strict=True):
        model = transformers.AutoModelForCausalLM.from_pretrained(copied, dtype=torch.float32)
        tokens, cache, want = torch.tensor([prompt]), None, []
        for _ in got:
            made = model(tokens, past_key_values=cache, use_cache=True)
            want.append(made.logits[0, -1].detach().numpy())
            tokens, cache = made.logits[:, -1:].argmax(-1), made.past_key_values
        assert mismatch({"logits": got}, {"logits": np.stack(want)}) is None


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_gpu_streams_the_tokens_that_it_makes_step_by_step(checkpoint, weights):
    engine = engine_of(checkpoint("llama")[0], "cuda", weights=weights)
    engine.wait_for([request := request_for(engine, PROMPT[:20], 12)])
    assert request.tokens[20:] == decoded(engine, [PROMPT[:20]], 12)[0][0]


@pytest.mark.parametrize("name", DEVICES)
def test_an_exported_decoder_matches_onnx_runtime_past_its_window(name):
    prompt, oracle = PROMPT[:11], Oracle(EXPORTED)
    ((tokens, got),) = decoded(engine_of(EXPORTED, name, tokens=32), [prompt], 5)
    want = [oracle.begin(prompt, 32), *(oracle.step([token]) for token in tokens[:-1])]
    assert mismatch({"logits": got}, {"logits": np.stack(want)}) is None


def test_an_exported_decoder_s_nan_does_not_reach_its_next_reply():
    engine = engine_of(EXPORTED, tokens=32)
    for prompt in (PROMPT[:1], PROMPT[:11]):
        ((_, want),) = decoded(engine, [prompt], 3)
        for array in engine.runner.state.values():
            if array.dtype.kind == "f":
                array.fill(np.nan)
        np.testing.assert_array_equal(decoded(engine, [prompt], 3)[0][1], want)
