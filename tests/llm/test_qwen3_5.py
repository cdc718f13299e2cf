"""Qwen3.5 against transformers, and its state under all that the scheduler does."""

import functools
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fusewright as fw
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.llm import sizes
from fusewright.llm.blocks.records import replaced
from fusewright.llm.checkpoint.decoder import Checkpoint
from fusewright.llm.checkpoint.matrices import Dense, WeightMatrix
from fusewright.llm.families import outline
from fusewright.llm.graphs import StepJob, graph_of
from fusewright.llm.scheduler import BatchScheduler
from tests.llm.stepping import check, engine_of, in_float32, request_for
from tests.llm.tiny_checkpoints import END, greedy, spoil, write_tokenizer
from tests.support.graph_runner import SM_90, Sketch

PROMPT = np.random.default_rng(0).integers(END, size=150).tolist()
LINEAR, FULL = "linear_attention", "full_attention"
CPU, GPU = "cpu", pytest.param("cuda", marks=pytest.mark.gpu)

_TEXT = {"vocab_size": END + 1, "eos_token_id": END, "max_position_embeddings": 256}
_TEXT |= {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
_TEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_TEXT |= {"linear_key_head_dim": 32, "linear_value_head_dim": 16}
_TEXT |= {"layer_types": [LINEAR, FULL, LINEAR], "attention_bias": True}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS |= {"shared_expert_intermediate_size": 64}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_VISION |= {"out_hidden_size": 128, "num_position_embeddings": 16}
_ODD = {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_conv_kernel_dim": 6}
_ODD |= {"linear_key_head_dim": 12, "linear_value_head_dim": 7, "layer_types": [LINEAR] * 2}
_ODD |= {"use_cache": False}  # transformers has none for a model with no attention

CONFIGS = {
    "dense": ("qwen3_5_text", {"intermediate_size": 96}),
    "multimodal, with experts": ("qwen3_5_moe", _EXPERTS),
    "odd, tied, with no attention": (
        "qwen3_5_text",
        _ODD | {"intermediate_size": 40, "tie_word_embeddings": True},
    ),
}


def saved(folder, family, options):
    """transformers' model, in float32, of what it has saved in bfloat16."""
    options, loader = _TEXT | options, transformers.AutoModelForCausalLM
    options["num_hidden_layers"] = len(options["layer_types"])
    if not family.endswith("_text"):
        loader = transformers.AutoModelForImageTextToText
        options = {"text_config": options, "vision_config": dict(_VISION)}
    torch.manual_seed(0)
    model = loader.from_config(transformers.AutoConfig.for_model(family, **options))
    for name, weight in model.requires_grad_(False).named_parameters():
        size = 0.3 if any(each in name for each in ("norm", "embed", "conv", "_bias")) else 0.06
        # Decays are slow, so that a state shows all of a text.
        mean = -3 if "A_log" in name else "linear_attn.norm" in name
        weight.copy_(size * torch.randn_like(weight) + mean)
    model.bfloat16().save_pretrained(folder)
    write_tokenizer(folder)
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    @functools.cache
    def made(name):
        folder = tmp_path_factory.mktemp("qwen3_5")
        return folder, saved(folder, *CONFIGS[name])

    return made


@pytest.mark.parametrize("name", [*CONFIGS][1:])
def test_logits_and_tokens_are_transformers_across_pages(qwen, name):
    folder, model = qwen(name)
    engine = engine_of(folder)
    for prompt in (PROMPT[:37], PROMPT[:2]):
        check(engine, model, [prompt], 14)
    engine.wait_for(
        [again := request_for(engine, PROMPT[:37], len(want := greedy(model, PROMPT[:37], 14)))]
    )
    assert again.tokens[37:] == want


def test_logits_are_transformers_in_the_simulator(qwen):
    folder, model = qwen("dense")
    engine = engine_of(folder, "sm_90", simulate=True, prompts=(2,), page=8)
    check(engine, model, [PROMPT[:12]], 2, DType.BF16.numpy)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_transformers_on_a_gpu(qwen, name, monkeypatch):
    """Rounding may rightly settle a near tie between experts either way, so they get float32."""
    folder, model = qwen(name)
    if has_experts := "experts" in name:
        in_float32(monkeypatch)
    engine = engine_of(folder, "cuda", tokens=512, sequences=2, prompts=(4,))
    for prompts in ([PROMPT[:126], PROMPT[5:8]], [PROMPT]):
        check(engine, model, prompts, 4, np.float32 if has_experts else DType.BF16.numpy)


@pytest.fixture(scope="module", params=[CPU, GPU])
def engine(qwen, request):
    """Its pages do not hold two of the longest texts, and `END` is a token of NaN."""
    with pytest.MonkeyPatch.context() as patch:
        in_float32(patch)
        small = {"page": 4, "sequences": 2, "prompts": (4,), "overhead": 1}
        patch.setattr(sizes, "USUAL_TOKENS", 32)
        made = engine_of(qwen("dense")[0], request.param, tokens=64, **small)
    spoil(made, {END: np.nan})
    made.runner.warm()
    return made


@pytest.fixture(scope="module")
def orders(qwen):
    """Prompts, most of which start as the text before does, and transformers' texts for them."""
    rng, text, made = random.Random(0), [], []
    for _ in range(14):
        start = text[: rng.choice([0, 9, 30, 30])]
        prompt = start + rng.choices(range(END), k=rng.randint(1, 12))
        text = prompt + greedy(qwen("dense")[1], prompt, rng.randint(1, 16))
        made.append((prompt, text))
    return made


@pytest.mark.parametrize("lookahead", [0, 2])
def test_no_arrival_drop_eviction_prefix_or_nan_changes_a_reply(
    engine, orders, lookahead, monkeypatch
):
    monkeypatch.setattr(engine.plans.compiler.device, "lookahead", lookahead)
    scheduler = engine.scheduler = BatchScheduler(engine.plans.sizes)
    rng, running, reused, reusable = random.Random(lookahead), set(), [], scheduler._reusable
    scheduler._reusable = lambda request: reused.append(reusable(request)) or reused[-1]
    asked, left = {}, [each for each in orders * 3 for _ in range(rng.choice([1, 2]))]
    while left or not all(each.is_over for each in asked):
        if left and rng.random() < 0.3:
            prompt, text = left.pop(0)
            scheduler.add(request := request_for(engine, prompt, len(text) - len(prompt)))
            asked[request] = text
        if rng.random() < 0.03:
            scheduler.add(request_for(engine, [END] * rng.randint(1, 9), 40))
        if scheduler.running and rng.random() < 0.03:
            rng.choice(scheduler.running).request.is_dropped = True
        engine.step()
        running.update(scheduler.running)
    for request, text in asked.items():
        assert request.tokens == text[: len(request.tokens) if request.is_dropped else None]
    assert any(each.is_dropped for each in asked) and max(reused) > 4
    assert len(running) > len({each.request for each in running}), "none lost its pages"


def test_a_multimodal_config_may_tie_its_head_only_in_its_text():
    model = outline({"model_type": "qwen3_5", "text_config": {"tie_word_embeddings": True}})
    assert model.head.matrix is model.embedding.matrix


def test_states_do_not_count_as_pages(engine):
    assert engine.load.pages == 64 // engine.plans.sizes.page


def test_tensors_for_further_tokens_are_left_alone(qwen, tmp_path):
    folder, model = qwen("odd, tied, with no attention")
    path = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    save_file(load_file(path) | {"mtp.layers.0.self_attn.q_proj.weight": torch.ones(3)}, path)
    generator = fw.Generator(path.parent, "cpu", max_sequences=1)
    (reply,) = generator.generate(["a"], chat=False, max_tokens=6)
    assert list(reply.tokens) == greedy(model, [ord("a") - ord("!")], 6)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"linear_num_value_heads": 24}, "24 value heads cannot share 16"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim is 0"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(change, error):
    with pytest.raises(fw.FusewrightError, match=error):
        outline({"model_type": "qwen3_5_text"} | change)


@pytest.mark.parametrize(("family", "launches"), [("qwen3_5_text", 7), ("qwen3_5_moe_text", 9)])
def test_a_real_layer_decodes_in_few_launches_and_streams_every_matrix(family, launches):
    sized = {"num_hidden_layers": 1, "vocab_size": 1024, "hidden_size": 2048, "num_experts": 16}
    model, block = outline({"model_type": family} | sized), Sketch(DType.BF16).normal(1009)
    model = replaced(model, WeightMatrix, lambda each: Dense(np.resize(block, each.shape)))
    decoder = Checkpoint(model, DType.BF16)
    chosen = sizes.holding(sizes.tuning_for(SM_90), decoder.token_bytes, 1024, 1024)
    plan = passes.plan(graph_of(decoder, chosen, StepJob("decode", 1)), SM_90)
    assert len(plan.launches) <= launches + 2  # with the states' slots, and the head
    large = (each for each in plan.launches if each.config and each.traffic > 1 << 20)
    assert all(each.kernel.name.startswith("matvec") for each in large)
