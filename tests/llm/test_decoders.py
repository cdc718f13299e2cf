"""Prefill and decode, against transformers and ONNX Runtime."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from fusewright import passes
from fusewright.errors import InputError
from fusewright.fusion.buffer import Role
from fusewright.llm.folders import activation_type, open_decoder
from fusewright.llm.loop import DecodeLoop, decode_graph
from fusewright.llm.sampling import Sampling
from fusewright.runtime.cpu.device import CpuDevice
from fusewright.runtime.targets import find_target
from fusewright.target.chips import named_chip
from fusewright.tools.tolerance import mismatch
from tests.llm.tiny_checkpoints import END, WINDOW, edit, greedy, logits_of, router_margins
from tests.support.exported_oracle import Oracle

EXPORTED = Path(__file__).parent.parent / "exports" / "gpt_oss_int4"
PROMPT = np.random.default_rng(0).integers(END, size=30).tolist()


def loop_of(folder, target="cpu", simulate=False, weights=None, capacity=32):
    found = find_target(target, simulate=simulate)
    return DecodeLoop(open_decoder(folder, found.chip, weights), found, found.open(), capacity)


def decoded(loop, prompt, count):
    """Greedy tokens, and the logits that each was chosen from."""
    step, tokens, logits = loop.begin(prompt, Sampling()), [], []
    for _ in range(count):
        logits.append(np.asarray(step()))
        tokens.append(int(np.asarray(step.feeds["token"])[0]))
    assert tokens == np.argmax(logits, -1).tolist()
    return tokens, np.stack(logits)


def check(loop, model, prompt, count, dtype=np.float32):
    tokens, got = decoded(loop, prompt, count)
    want = logits_of(model, prompt + tokens[:-1])[-count:]
    for ours, theirs in zip(got.astype(dtype), want.astype(dtype), strict=True):
        assert mismatch({"logits": ours}, {"logits": theirs}) is None


def test_gpt_oss_with_mxfp4_experts_matches_transformers_past_its_window(checkpoint, target):
    folder, model = checkpoint("gpt_oss")
    dtype = activation_type(find_target(target["target"]).chip).numpy

    def has_no_near_tie(prompt):
        """Rounding to 16 bits may settle one either way, and either expert is right."""
        return router_margins(model, prompt + greedy(model, prompt, 2))[-3:].min() > 0.05

    prompt = next(filter(has_no_near_tie, (PROMPT[at:][: WINDOW + 6] for at in range(10))))
    check(loop_of(folder, **target), model, prompt, 3, dtype)


@pytest.mark.parametrize("name", ["llama", "granite_moe", "gpt_oss_dense"])
def test_sharded_checkpoints_match_transformers(checkpoint, name):
    folder, model = checkpoint(name)
    assert len(list(folder.glob("*.safetensors"))) > 1
    check(loop_of(folder), model, PROMPT[:1], WINDOW + 4)


def test_layers_of_one_kind_are_built_once(checkpoint, monkeypatch):
    decoder, built = open_decoder(checkpoint("llama")[0], named_chip("sm_90")), []
    layer = decoder._layer
    monkeypatch.setattr(decoder, "_layer", lambda *given: built.append(given) or layer(*given))
    origins = {each.origin for each in decode_graph(decoder, 32, {}).effects}
    assert len(built) == 1 and {"layers.0.attention", "layers.1.attention"} <= origins


def test_dynamic_angles_follow_the_text_past_the_trained_length(copied):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    edit(copied / "config.json", max_position_embeddings=8, rope_parameters=rope)
    loop = loop_of(copied)
    assert loop.decoder.context == 32
    for prompt in (PROMPT[:20], PROMPT[:5]):
        model = transformers.AutoModelForCausalLM.from_pretrained(copied, dtype=torch.float32)
        wanted = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        want = model.generate(torch.tensor([prompt]), max_new_tokens=8, **wanted).logits
        _, got = decoded(loop, prompt, len(want))
        assert mismatch({"logits": got}, {"logits": torch.cat(want).numpy()}) is None


def test_any_prompt_may_follow_another_and_compiles_nothing_more(checkpoint, monkeypatch):
    folder, model = checkpoint("llama")
    loop = loop_of(folder, capacity=27)
    check(loop, model, PROMPT[:26], 2)  # its second chunk has to overlap the first
    monkeypatch.delattr(passes, "plan")
    for length in (2, 17, 1, 18):
        check(loop, model, PROMPT[-length:], 4)
    for lookahead in (2, 0):
        monkeypatch.setattr(CpuDevice, "lookahead", lookahead)
        assert list(loop.tokens(PROMPT[:20], 100, Sampling())) == decoded(loop, PROMPT[:20], 8)[0]
    earlier = loop.tokens(PROMPT[:3], 5, Sampling())
    first = next(earlier)
    loop.begin(PROMPT[:4], Sampling())
    assert [first, *earlier] == decoded(loop, PROMPT[:3], 5)[0]
    with pytest.raises(InputError, match="1 to 27 tokens, not 30"):
        loop.begin(PROMPT, Sampling())
    with pytest.raises(InputError, match="tokens past the 257 known"):
        loop.begin([END + 1], Sampling())


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_gpu_streams_the_tokens_that_it_makes_step_by_step(checkpoint, weights):
    loop = loop_of(checkpoint("llama")[0], "cuda", weights=weights)
    assert list(loop.tokens(PROMPT[:20], 12, Sampling())) == decoded(loop, PROMPT[:20], 12)[0]


@pytest.mark.parametrize(("weights", "bits", "error"), [("int4", 4, 0.2), ("int8", 8, 0.02)])
def test_quantised_weights_are_small_and_stay_close(checkpoint, weights, bits, error):
    folder, model = checkpoint("llama")
    loop = loop_of(folder, weights=weights)
    count = sum(weight.numel() for weight in model.parameters() if weight.ndim == 2)
    assert loop.decoder.weight_bytes == count * (bits + 0.5) / 8
    assert list(loop.decoder.load())[-1] == 1
    _, (got,) = decoded(loop, PROMPT[:1], 1)
    (want,) = logits_of(model, PROMPT[:1])
    assert 0 < np.linalg.norm(got - want) < error * np.linalg.norm(want)


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_exported_decoder_matches_onnx_runtime_past_its_window(name):
    prompt, oracle = PROMPT[:11], Oracle(EXPORTED)
    tokens, got = decoded(loop_of(EXPORTED, name), prompt, 5)
    want = [oracle.begin(prompt, 32), *(oracle.step([token]) for token in tokens[:-1])]
    assert mismatch({"logits": got}, {"logits": np.stack(want)}) is None


def test_a_decode_layer_is_eight_kernels_at_most_and_copies_no_weight(checkpoint):
    chip = named_chip("sm_90")
    decoder = open_decoder(checkpoint("gpt_oss")[0], chip)
    plan = passes.plan(decode_graph(decoder, 64, {}), chip)
    uses = [{buffer.name for buffer in launch.arguments} for launch in plan.launches]
    starts = [
        next(n for n, names in enumerate(uses) if f"cache.{at}.keys" in names) for at in (0, 1)
    ]
    assert all(end - start <= 8 for start, end in pairwise(starts))
    assert {buffer.role for buffer in plan.inputs} == {Role.STATE}
    launches = (*plan.setup, *plan.launches)
    read = [b.data for launch in launches for b in launch.arguments if b.data is not None]
    for matrix in (decoder.weights.head.matrix, decoder.weights.layers[0].down.matrix):
        for array in matrix.arrays:
            assert not array.flags.writeable
            assert any(np.shares_memory(array, each) for each in read)
