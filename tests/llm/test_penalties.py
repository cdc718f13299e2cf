"""The kernels that change logits and that report their logprobs, against plain formulas."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.llm import sizes
from fusewright.llm.graphs import StepJob, graph_of
from fusewright.llm.sampling import Sampling
from fusewright.ops.routines.logprobs import LEAST_LOGPROB, logprobs
from fusewright.ops.routines.penalties import TEXT, penalise
from fusewright.runtime.targets import find_target
from fusewright.session.compiler import Compiler
from fusewright.session.executable import Executable
from fusewright.target.amd.chips import ARCHITECTURES
from tests.support import amd_code
from tests.support.sweeps import AMD_CHIPS

GPU = pytest.mark.gpu
CASES = [
    ("cpu", 4101),
    ("cpu", 151936),
    ("sm_90", 4101),
    ("gfx942", 1100),
    ("gfx1100", 300),
    pytest.param("cuda", 151936, marks=GPU),
    pytest.param("cuda", 49155, marks=GPU),
]


@functools.cache
def _program(routine, target, *types):
    inputs = [b.placeholder(f"x{n}", *each) for n, each in enumerate(types)]
    found = find_target(target, simulate=target not in ("cpu", "cuda"))
    return Executable.from_graph(b.finish(inputs, {"y": routine(*inputs)}), found)


def run(routine, target, *arrays):
    types = ((DType.F32 if x.dtype == np.float32 else DType.I32, x.shape) for x in arrays)
    feeds = {f"x{n}": x for n, x in enumerate(arrays)}
    return _program(routine, target, *types).loaded.run(feeds)["y"]


def penalised(logits, sampling, text, prompt):
    """transformers' repetition penalty, and OpenAI's formula for the others."""
    scores = torch.tensor(logits)
    for token, bias in (sampling.logit_bias or {}).items():
        scores[token] += bias
    repetition = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    scores = repetition(torch.tensor([text]), scores[None])[0].numpy()
    counts = np.bincount(np.int64(text[prompt:]), minlength=len(logits))
    return scores - counts * sampling.frequency_penalty - (counts > 0) * sampling.presence_penalty


@pytest.mark.parametrize(("target", "size"), CASES)
def test_each_row_gets_its_own_biases_penalties_and_mask(target, size):
    rng, room, prompt, length = np.random.default_rng(0), 1100, 501, 1031
    biases = dict(zip([0, size - 1, *range(5, size, 7)], rng.uniform(-9, 9, 300), strict=False))
    samplings = [
        Sampling(repetition_penalty=1.3, presence_penalty=-0.5, frequency_penalty=0.25),
        Sampling(),
        Sampling(repetition_penalty=0.5, logit_bias=biases),
        Sampling(presence_penalty=2, logit_bias={3: -100}),
    ]
    is_masked, rows = [0, 0, 1, 0], len(samplings)
    logits = rng.normal(0, 3, (rows, size)).astype(np.float32)
    texts = rng.choice(
        [0, size - 1, min(4096, size - 2), *rng.integers(size, size=400)], (rows, room)
    )
    histories = np.int32(np.hstack([[each.bias_words() for each in samplings], texts]))
    masks = rng.integers(-(2**31), 2**31, (rows, -(-size // 32))).astype(np.int32)
    pairs = zip(samplings, is_masked, strict=True)
    options = np.int32([[*each.penalty_words(), flag, prompt, length] for each, flag in pairs])
    got = run(penalise, target, logits, options, histories, masks)
    for row, sampling in enumerate(samplings):
        want = penalised(logits[row], sampling, histories[row, TEXT:][:length].tolist(), prompt)
        if is_masked[row]:
            want[np.unpackbits(masks[row].view(np.uint8), bitorder="little")[:size] == 0] = -np.inf
        np.testing.assert_allclose(got[row], want, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(got[1], logits[1])


@pytest.mark.parametrize(("target", "size"), CASES)
def test_logprobs_are_the_log_softmax_s_and_ties_go_by_token(target, size):
    rng = np.random.default_rng(1)
    logits = rng.normal(0, 3, (6, size)).astype(np.float32)
    logits[1] = np.round(logits[1] / 4) + 1000  # many tie
    logits[2, 130:160] += 30  # the likeliest share a group
    logits[3, 2:] = -np.inf
    counts, tokens = [21, 21, 21, 4, 1, 0], [size - 1, 0, 7, 9, 200, 3]
    got = run(logprobs, target, logits, np.int32([*zip(tokens, counts, strict=True)]))
    wanted = torch.tensor(logits).double().log_softmax(-1).clamp(min=LEAST_LOGPROB).numpy()
    for row, (token, count) in enumerate(zip(tokens, counts, strict=True)):
        order = [token, *np.argsort(-logits[row], kind="stable")][:count]
        assert got[row, :count, 0].tolist() == order and not got[row, count:].any()
        values = got.view(np.float32)[row, :count, 1]
        np.testing.assert_allclose(values, wanted[row, order], rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("spoiler", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_give_real_tokens_and_finite_logprobs(spoiler):
    logits = np.zeros((6, 4101), np.float32)
    logits[0], logits[1, -1] = spoiler, spoiler
    got = run(logprobs, "cpu", logits, np.int32([[5, 21]] * 6))
    assert np.isfinite(got.view(np.float32)[..., 1]).all()
    assert 0 <= got[..., 0].min() <= got[..., 0].max() < 4101


@pytest.mark.parametrize("chip", ["sm_90", *AMD_CHIPS])
def test_the_plans_are_few_launches_and_copy_no_history(chip):
    decoder, target = SimpleNamespace(vocabulary=151936), find_target(chip)
    chosen = sizes.holding(sizes.tuning_for(target.chip), {None: 1}, 32768, 32768)
    for kind, launches in [("penalise", 3), ("logprobs", 3)]:
        compiled = Compiler(target).compile(graph_of(decoder, chosen, StepJob(kind, 64)))
        assert len(compiled.plan.launches) <= launches and compiled.arena.bytes < 1 << 20
        for code in compiled.code.values() if chip in ARCHITECTURES else ():
            used = amd_code.resources(code.binary)
            assert not used.spills and not used.scratch
