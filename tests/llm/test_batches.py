"""In float32, a reply is the same alone and in any batch, also when pages run out."""

import random

import numpy as np
import pytest

from fusewright.llm.sampling import Sampling
from fusewright.llm.scheduler import BatchScheduler
from tests.llm.stepping import engine_of, in_float32, request_for
from tests.llm.tiny_checkpoints import END, WINDOW, greedy, spoil

pytestmark = pytest.mark.usefixtures("reused_plans")

CPU, GPU = "cpu", pytest.param("cuda", marks=pytest.mark.gpu)
SMALL = {"page": 4, "sequences": 4, "prompts": (1, 4), "overhead": 1}


def orders(rng, count):
    """Most prompts start as the one before does."""
    prompts = [[0]]
    for _ in range(count):
        start = prompts[-1][: rng.choice([0, 9, 30])]
        prompts.append((start + rng.choices(range(END), k=rng.randint(1, 14)))[:40])
        options = rng.choice([(0,), (2.0,), (3.0, 20, 0.9), (1.5, 0, 0.8)])
        yield prompts[-1], rng.randint(1, 20), Sampling(*options, seed=rng.getrandbits(64))


@pytest.fixture(scope="module", params=[CPU, GPU])
def engine(checkpoint, request):
    """Its pages do not hold two of the longest texts, and its window passes many of them."""
    with pytest.MonkeyPatch.context() as patch:
        in_float32(patch)
        return engine_of(checkpoint("gpt_oss")[0], request.param, tokens=64, **SMALL)


def alone(engine, order):
    engine.scheduler = BatchScheduler(engine.plans.sizes)  # with no prefix to reuse
    engine.wait_for([request := request_for(engine, *order)])
    return request.tokens


@pytest.mark.each_once
@pytest.mark.parametrize("lookahead", [0, 2])
@pytest.mark.parametrize("seed", range(3))
def test_arrivals_drops_and_prefixes_change_no_reply(engine, seed, lookahead, monkeypatch):
    rng, running, reused = random.Random(seed), set(), []
    monkeypatch.setattr(engine.plans.compiler.device, "lookahead", lookahead)
    given = list(orders(rng, 40))
    want = [alone(engine, order) for order in given]
    scheduler = engine.scheduler = BatchScheduler(engine.plans.sizes)
    reusable = scheduler._reusable
    scheduler._reusable = lambda request: reused.append(reusable(request)) or reused[-1]
    asked = []
    while len(asked) < len(given) or not all(each.is_over for each in asked):
        if len(asked) < len(given) and rng.random() < 0.4:
            asked.append(request_for(engine, *given[len(asked)]))
            scheduler.add(asked[-1])
        if scheduler.running and rng.random() < 0.04:
            rng.choice(scheduler.running).request.is_dropped = True
        engine.step()
        running.update(scheduler.running)
    for request, tokens in zip(asked, want, strict=True):
        assert request.tokens == tokens[: len(request.tokens) if request.is_dropped else None]
    scheduler.tidy()
    assert all(pool.available == pool.size for pool in scheduler.pools)
    assert any(each.is_dropped for each in asked) and max(reused) * SMALL["page"] > WINDOW
    assert len(running) > len({each.request for each in running}), "none lost its pages"


def test_a_crowded_batch_gives_transformers_greedy_tokens(engine, checkpoint):
    prompts = [prompt for prompt, _, _ in orders(random.Random(9), 6)]
    engine.wait_for(asked := [request_for(engine, prompt, 16) for prompt in prompts])
    for prompt, request in zip(prompts, asked, strict=True):
        want = greedy(checkpoint("gpt_oss")[1], prompt, 16)
        assert request.tokens[len(prompt) :][: len(want)] == want


@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_sequence_of_nans_changes_neither_its_neighbours_nor_its_heirs(
    checkpoint, device, monkeypatch
):
    in_float32(monkeypatch)
    engine = engine_of(checkpoint("gpt_oss")[0], device, tokens=64, page=4, sequences=2)
    spoil(engine, {END: np.nan})
    given = [([5, n, 7], 10, Sampling()) for n in range(5)]
    want = [alone(engine, order) for order in given]
    asked = [request_for(engine, *order) for order in given]
    engine.wait_for([request_for(engine, [END] * 30, 14, Sampling(1.0, 5, 0.5)), *asked])
    assert np.isnan(np.asarray(engine.runner.state["cache.1.keys"])).any()
    assert [request.tokens for request in asked] == want
