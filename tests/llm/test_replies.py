"""Replies that share a generator: each is what it would be alone."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import pytest

import fusewright as fw
from fusewright.llm import requests
from fusewright.llm.runner import StepRunner
from tests.llm.stepping import in_float32

pytestmark = pytest.mark.usefixtures("reused_plans")

PROMPTS, COUNT = ["my pin is 1234", "where is Paris, then?", "x"], 24


def ask(generator, prompt):
    return generator.stream(prompt, chat=False, max_tokens=COUNT, temperature=3.0, seed=5)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module", params=[3, 1], ids=["seats for all", "one seat"])
def alone(checkpoint, device, request):
    """A generator, and its reply to each prompt when nothing else runs."""
    with pytest.MonkeyPatch.context() as patch:
        in_float32(patch)
        generator = fw.Generator(checkpoint("llama")[0], device, max_sequences=request.param)
    want = ["".join(ask(generator, prompt)) for prompt in PROMPTS]
    assert len(set(want)) == len(want)
    return generator, want


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(requests, "MOST_UNREAD", 4)


@pytest.fixture
def steps(monkeypatch):
    """Has each decode step's number of sequences."""
    decode, taken = StepRunner.decode, []

    def counted(self, rows, settle):
        taken.append(len(rows))
        return decode(self, rows, settle)

    monkeypatch.setattr(StepRunner, "decode", counted)
    return taken


def seats_of(generator):
    return generator._engine.plans.sizes.sequences


def test_generate_gives_what_stream_does_in_one_batch(alone, steps):
    generator, want = alone
    replies = generator.generate(PROMPTS, chat=False, max_tokens=COUNT, temperature=3.0, seed=5)
    assert [reply.text for reply in replies] == want
    assert max(steps) == seats_of(generator)


def test_without_a_seed_equal_prompts_get_different_replies(alone):
    one, other = alone[0].generate(["x", "x"], chat=False, max_tokens=COUNT, temperature=9.0)
    assert one.tokens != other.tokens


def test_threads_join_one_batch(alone, steps, monkeypatch):
    (generator, want), decode = alone, StepRunner.decode
    monkeypatch.setattr(StepRunner, "decode", lambda *given: time.sleep(0.02) or decode(*given))
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(lambda prompt: "".join(ask(generator, prompt)), PROMPTS)) == want
    assert max(steps) == seats_of(generator)


def test_threads_get_their_own_replies_and_statistics(alone):
    (generator, want), together = alone, threading.Barrier(len(PROMPTS), timeout=60)

    def work(prompt):
        reply = ask(generator, prompt)
        first = next(reply)
        together.wait()
        text = first + "".join(reply)
        together.wait()
        return text, generator.statistics.prompt_tokens

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        for _ in range(3):
            assert list(pool.map(work, PROMPTS)) == list(zip(want, map(len, PROMPTS), strict=True))


def test_a_thread_with_no_reply_sees_the_latest_statistics(alone):
    generator, _ = alone
    list(reply := ask(generator, PROMPTS[0]))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: generator.statistics).result() is reply.statistics


def test_one_thread_may_interleave_replies_at_a_linear_cost(alone, steps):
    generator, want = alone
    rows = zip_longest(*(ask(generator, prompt) for prompt in PROMPTS), fillvalue="")
    assert ["".join(column) for column in zip(*rows, strict=True)] == want
    assert sum(steps) <= len(PROMPTS) * COUNT


def test_a_reply_that_is_left_costs_others_nothing_and_can_go_on(alone, steps):
    generator, want = alone
    left = ask(generator, PROMPTS[0])
    first = next(left)
    steps.clear()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit("".join, ask(generator, PROMPTS[1])).result(60) == want[1]
        assert sum(steps) <= COUNT + requests.MOST_UNREAD + 2  # a GPU is two steps ahead
        second = pool.submit(next, left).result(60)
    assert first + second + "".join(left) == want[0]


def test_a_reply_that_is_closed_or_dropped_gives_its_pages_back(alone):
    generator, _ = alone
    closed, dropped = (ask(generator, prompt) for prompt in PROMPTS[:2])
    next(closed), next(dropped)
    scheduler = generator._engine.scheduler
    assert scheduler.running
    closed.close()
    del dropped
    scheduler.tidy()
    assert list(closed) == [] and all(pool.available == pool.size for pool in scheduler.pools)


def test_an_interrupt_spoils_neither_its_reply_nor_the_next(alone, monkeypatch):
    (generator, want), step = alone, StepRunner.decode

    def interrupted(*given):
        step(*given)
        raise KeyboardInterrupt

    reply = ask(generator, PROMPTS[0])
    first = next(reply)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StepRunner, "decode", interrupted)
        for piece in reply:
            first += piece
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit("".join, ask(generator, PROMPTS[1])).result(60) == want[1]
    assert first + "".join(reply) == want[0]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_child_forked_during_another_thread_s_turn_gets_its_reply(alone, monkeypatch):
    (generator, want), step, parent = alone, StepRunner.decode, os.getpid()
    inside, forked = threading.Event(), threading.Event()

    def paused(*given):
        if os.getpid() == parent:
            inside.set()
            forked.wait(60)
        return step(*given)

    monkeypatch.setattr(StepRunner, "decode", paused)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit("".join, ask(generator, PROMPTS[0]))
        assert inside.wait(60)
        if not (child := os.fork()):
            try:
                signal.alarm(60)
                os._exit("".join(ask(generator, PROMPTS[1])) != want[1])
            finally:
                os._exit(2)
        forked.set()
        assert (os.waitpid(child, 0)[1], other.result(60)) == (0, want[0])
