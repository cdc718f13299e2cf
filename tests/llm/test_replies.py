"""Replies that share a generator: each is what it would be alone."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import pytest

import fusewright as fw
from fusewright.llm import replies
from fusewright.llm.loop import DecodeStep

PROMPTS, COUNT = ["my pin is 1234", "where is Paris, then?", "x"], 24


def ask(generator, prompt):
    return generator.stream(prompt, chat=False, max_tokens=COUNT, temperature=3.0, seed=5)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def alone(checkpoint, request):
    """A generator, and its reply to each prompt when nothing else runs."""
    generator = fw.Generator(checkpoint("llama")[0], request.param)
    want = ["".join(ask(generator, prompt)) for prompt in PROMPTS]
    assert len(set(want)) == len(want)
    return generator, want


@pytest.fixture(params=[8, 1], ids=["caches for all", "one cache"])
def caches(request, monkeypatch):
    monkeypatch.setattr(replies, "MOST_CACHES", request.param)
    return request.param


@pytest.fixture
def steps(monkeypatch):
    """Has an entry for each decode step."""
    step, taken = DecodeStep.__call__, []
    monkeypatch.setattr(DecodeStep, "__call__", lambda self: taken.append(None) or step(self))
    return taken


def test_threads_get_their_own_replies_and_statistics(alone, caches):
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


def test_one_thread_may_interleave_replies_at_a_linear_cost(alone, caches, steps):
    generator, want = alone
    rows = zip_longest(*(ask(generator, prompt) for prompt in PROMPTS), fillvalue="")
    assert ["".join(column) for column in zip(*rows, strict=True)] == want
    assert len(steps) <= len(PROMPTS) * COUNT * (1 if caches > 1 else 3)


def test_a_reply_that_is_left_costs_others_nothing_and_can_go_on(alone, caches, steps):
    generator, want = alone
    left = ask(generator, PROMPTS[0])
    first = next(left)
    steps.clear()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit("".join, ask(generator, PROMPTS[1])).result(60) == want[1]
        assert len(steps) <= COUNT
        second = pool.submit(next, left).result(60)
    assert first + second + "".join(left) == want[0]


def test_caches_are_taken_from_the_idlest_when_memory_is_short(alone, monkeypatch):
    generator, _ = alone
    monkeypatch.setattr(generator._turns, "_room", 2 * generator._loop.cache_bytes)
    first, second, third = (ask(generator, prompt) for prompt in PROMPTS)
    for reply in (first, second, first, third):
        next(reply)
    assert [each._source is not None for each in (first, second, third)] == [True, False, True]
    first.close()
    assert (list(first), list(generator._turns._holders)) == ([], [third])


def test_an_interrupt_spoils_neither_its_reply_nor_the_next(alone, monkeypatch):
    (generator, want), step = alone, DecodeStep.__call__

    def interrupted(self):
        step(self)
        raise KeyboardInterrupt

    reply = ask(generator, PROMPTS[0])
    first = next(reply)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DecodeStep, "__call__", interrupted)
        next(reply)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit("".join, ask(generator, PROMPTS[1])).result(60) == want[1]
    assert first + "".join(reply) == want[0]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("alone", ["cpu"], indirect=True)
def test_a_child_forked_during_another_thread_s_turn_gets_its_reply(alone, caches, monkeypatch):
    (generator, want), step, parent = alone, DecodeStep.__call__, os.getpid()
    inside, forked = threading.Event(), threading.Event()

    def paused(self):
        if os.getpid() == parent:
            inside.set()
            forked.wait(60)
        return step(self)

    monkeypatch.setattr(DecodeStep, "__call__", paused)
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
