"""The sampler draws from the distribution that transformers' filters leave."""

import functools

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fusewright.core.dtypes import DType
from fusewright.errors import InputError
from fusewright.graph import builder as b
from fusewright.llm.sampling import WORDS, Sampling
from fusewright.ops.routines.draw import draw
from fusewright.runtime.targets import find_target
from fusewright.session.executable import Executable

pytestmark = pytest.mark.usefixtures("reused_plans")

SIZE, DRAWS = 1500, 2000
LOGITS = np.random.default_rng(0).normal(-2, 3, SIZE).astype(np.float32)


@functools.cache
def _program(rows, size, target, simulate):
    logits = b.placeholder("logits", DType.F32, [rows, size])
    options = b.placeholder("options", DType.I32, [rows, WORDS + 1])
    graph = b.finish(
        [logits, options], {"tokens": draw(logits, options), "likeliest": draw(logits)}
    )
    return Executable.from_graph(graph, find_target(target, simulate=simulate))


def step(samplings, counter, logits, target="cpu", simulate=False):
    options = np.int32([[*each.words(), counter] for each in samplings])
    program = _program(*logits.shape, target, simulate)
    made = program.loaded.run({"logits": logits, "options": options})
    is_greedy = [each.is_greedy for each in samplings]
    np.testing.assert_array_equal(made["likeliest"][is_greedy], made["tokens"][is_greedy])
    return made["tokens"].tolist()


def draws(sampling, counters, logits=LOGITS, **target):
    return [step([sampling], n, logits[None], **target)[0] for n in counters]


def chances(sampling):
    scores = TemperatureLogitsWarper(sampling.temperature)(
        None, torch.tensor(LOGITS[None]).double()
    )
    scores = TopKLogitsWarper(sampling.top_k or SIZE)(None, scores)
    scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    return MinPLogitsWarper(sampling.min_p)(None, scores).softmax(-1)[0].numpy()


def check_distribution(tokens, wanted):
    """Pearson's test, with rare tokens pooled, at four standard deviations."""
    counts, expected = np.bincount(tokens, minlength=SIZE), wanted * len(tokens)
    common = expected >= 10
    assert not counts[wanted == 0].any()
    assert counts[common].all()
    counts, expected = (np.append(x[common], x[~common].sum()) for x in (counts, expected))
    freedom = np.count_nonzero(expected) - 1
    misfit = ((counts - expected) ** 2 / np.maximum(expected, 1e-9)).sum()
    assert misfit < freedom + 4 * np.sqrt(2 * freedom)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1.5, seed=1),
        Sampling(3.0, top_k=12, top_p=0.999, seed=2),
        Sampling(1.0, top_k=10**12, top_p=0.7, seed=3),
        Sampling(2.0, top_k=30, top_p=0.6, seed=2**63),
        Sampling(30.0, top_p=0.02, seed=4),  # most winners are turned down
        Sampling(2.0, min_p=0.2, seed=5),
        Sampling(3.0, top_k=200, top_p=0.5, min_p=0.3, seed=6),
    ],
)
def test_draws_follow_the_filtered_softmax(sampling):
    check_distribution(draws(sampling, range(DRAWS)), chances(sampling))


def test_tokens_of_one_group_and_of_many_get_their_shares():
    logits = np.full(SIZE, -np.inf, np.float32)
    logits[:128], logits[128::100] = np.linspace(-1, 1, 128), 2
    wanted = np.exp(logits.astype(np.float64))
    rows = np.tile(logits, (50, 1))
    samplings = [Sampling(1.0, seed=seed) for seed in range(len(rows))]
    tokens = [token for n in range(1000) for token in step(samplings, n, rows)]
    check_distribution(tokens, wanted / wanted.sum())


@pytest.mark.gpu
def test_a_gpu_draws_what_the_cpu_does_from_a_large_vocabulary():
    logits = np.random.default_rng(1).normal(0, 2, (64, 201088)).astype(np.float32)
    kinds = [(0, 0, 1), (0.8, 50, 0.9), (1, 0, 1), (0.7, 0, 0.9), (1, 5000, 1)]
    samplings = [Sampling(*kinds[n % len(kinds)], seed=n) for n in range(len(logits))]
    for counter in range(3):
        assert step(samplings, counter, logits, "cuda") == step(samplings, counter, logits)


def test_neighbouring_seeds_draw_independently_and_a_seed_repeats():
    first = [draws(Sampling(1.5, seed=seed), [0])[0] for seed in range(DRAWS)]
    check_distribution(first, chances(Sampling(1.5)))
    assert draws(Sampling(1.5, seed=7), range(30)) == draws(Sampling(1.5, seed=7), range(30))
    assert draws(Sampling(1.5), range(30)) != draws(Sampling(1.5), range(30))


def test_thresholds_part_neighbouring_floats_of_either_sign_and_keep_ties():
    for peak in np.float32([5, -5]):
        logits = np.full(SIZE, np.nextafter(peak, -np.inf, dtype=np.float32))
        logits[[3, 1400]] = peak
        assert set(draws(Sampling(1.0, 1, 0.9, seed=0), range(30), logits)) == {3, 1400}


@pytest.mark.parametrize("top_k", [2, 5, 100])
def test_top_k_keeps_to_the_few_tokens_that_a_mask_leaves(top_k):
    logits = np.full(SIZE, -np.inf, np.float32)
    logits[[3, 4, 1400]] = -1, -1.5, -0.5
    assert set(draws(Sampling(2.0, top_k, seed=0), range(60), logits)) == {*[1400, 3, 4][:top_k]}


def test_settings_beyond_float32_keep_their_meaning():
    assert draws(Sampling(1e300, 2, 1e-300), range(3)) == [LOGITS.argmax()] * 3
    assert draws(Sampling(1e300, min_p=1), range(3)) == [LOGITS.argmax()] * 3


def test_greedy_takes_the_first_of_the_greatest(target):
    logits = LOGITS.copy()
    logits[[1100, 1101, 1499]] = 50
    assert step([Sampling(top_k=3)], 0, logits[None], **target) == [1100]


def test_each_row_has_its_own_options_and_draws_as_it_would_alone():
    rows = [Sampling(2.0, 30, 0.6, 5), Sampling(), Sampling(3.0, seed=5), Sampling(3.0, seed=6)]
    logits = np.stack([np.roll(LOGITS, n) for n in range(len(rows))])
    for counter in range(20):
        alone = [draws(each, [counter], row)[0] for each, row in zip(rows, logits, strict=True)]
        assert step(rows, counter, logits) == alone


@pytest.mark.each_once
@pytest.mark.parametrize("spoiler", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_still_give_a_token(spoiler, target):
    for places in ([SIZE - 1], slice(None)):
        logits = LOGITS.copy()
        logits[places] = spoiler
        for sampling in (Sampling(), Sampling(1.0), Sampling(1.0, 5, 0.5), Sampling(1.0, 0, 0.5)):
            assert 0 <= step([sampling], 0, logits[None], **target)[0] < SIZE


def test_every_target_draws_the_same_tokens(target):
    sampling = Sampling(2.0, top_k=30, top_p=0.6, seed=5)
    tokens = draws(sampling, range(2), **target)
    assert tokens == draws(sampling, range(2))
    assert chances(sampling)[tokens].all()


@pytest.mark.parametrize(
    "options",
    [
        *({"temperature": np.nan}, {"top_k": -1}, {"top_p": 0}, {"seed": 2**64}, {"min_p": 1.1}),
        *({"repetition_penalty": 0}, {"presence_penalty": 2.5}, {"frequency_penalty": "1"}),
        *({"logprobs": 21}, {"logprobs": True}, {"ignore_eos": "no"}, {"logit_bias": [(1, 2)]}),
        *({"logit_bias": each} for each in ({-1: 1}, {"a": 1}, {"9" * 5000: 1}, {1: 101})),
        {"logit_bias": dict.fromkeys(range(1025), 1)},
    ],
)
def test_impossible_settings_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Sampling(**options)
