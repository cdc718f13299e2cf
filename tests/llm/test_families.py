"""Each family, against transformers."""

import functools

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from tests.llm.family_checkpoints import CONFIGS, saved
from tests.llm.stepping import check, decoded, engine_of, in_float32
from tests.llm.tiny_checkpoints import END, WINDOW, greedy, logits_of
from tests.support.sweeps import sweep

PROMPT = np.random.default_rng(0).integers(END, size=100).tolist()


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def made(name):
        folder = tmp_path_factory.mktemp("family")
        return folder, saved(name, folder)

    return made


@pytest.mark.parametrize(
    "name",
    sweep(
        CONFIGS,
        quick=[
            "qwen3_moe",
            "mixtral",
            "gemma2",
            "gemma4, multimodal, with experts",
            "phi3",
            "olmo2",
        ],
    ),
)
def test_a_family_gives_transformers_tokens_past_its_window(family, name):
    folder, model = family(name)
    engine, prompt = engine_of(folder), PROMPT[: 2 * WINDOW + 5]
    check(engine, model, [prompt], WINDOW + 4)
    want = greedy(model, prompt, WINDOW + 4)
    assert decoded(engine, [prompt], len(want))[0][0] == want


def test_phi3_reads_a_text_again_when_it_outgrows_the_trained_length(tmp_path):
    """The prompts share their first pages, whose keys differ on the two sides of that length."""
    model = saved("phi3", tmp_path, original_max_position_embeddings=40, sliding_window=None)
    generator = fw.Generator(tmp_path, "cpu", max_sequences=2)

    def uncached(tokens):
        for _ in range(12):
            tokens = [*tokens, int(logits_of(model, tokens)[-1].argmax())]
        return tokens[-12:]

    prompts = [PROMPT[:35], PROMPT[:41], PROMPT[:40], PROMPT[:35]]
    replies = generator.generate(prompts, max_tokens=12, ignore_eos=True)
    assert [each.tokens for each in replies] == [*map(uncached, prompts)]


@pytest.mark.parametrize(
    ("name", "chip"),
    sweep(
        [("qwen3", "gfx942"), ("gemma4, with shared keys and layers' inputs", "sm_90")],
        quick=[("qwen3", "gfx942")],
    ),
)
def test_norms_of_heads_and_shared_keys_are_right_in_the_simulator(family, name, chip):
    folder, model = family(name)
    engine = engine_of(folder, chip, simulate=True, page=16)
    check(engine, model, [PROMPT[: WINDOW + 3]], 2, DType.BF16.numpy)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_gives_transformers_logits_on_a_gpu(family, name, monkeypatch):
    """Rounding may rightly settle a near tie between experts either way, so they get float32."""
    folder, model = family(name)
    has_experts = any("expert" in each for each in model.state_dict())
    if has_experts:
        in_float32(monkeypatch)
    engine = engine_of(folder, "cuda", tokens=512, sequences=2, prompts=(4,))
    check(engine, model, [PROMPT, PROMPT[5:8]], 4, np.float32 if has_experts else DType.BF16.numpy)
