"""Clients that leave, wait or stall, and engines that fail."""

import ctypes
import gc
import json
import mmap
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusewright.errors import DeviceError, InputError
from fusewright.llm.requests import TextRequest
from fusewright.tools.server.driver import ReplyGroup
from tests.tools.server.serving import CHAT, COMPLETIONS, ENDLESS, chunks_of, eventually, finish

IDLE = {"replies_running": 0, "replies_waiting": 0, "kv_cache_pages_held": 0}
SHORT = ENDLESS | {"max_tokens": 2}


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_free_their_pages_and_places(pace, start, stream):
    server, body = start(max_queue=1), ENDLESS | {"stream": stream}
    running = server.begin(CHAT, body | {"n": 2})
    server.until(replies_running=2)
    assert server.metrics()["kv_cache_pages_held"] > 0
    assert server.refusal(CHAT, body | {"n": 2})[0] == 429
    queued = server.begin(CHAT, body)
    server.until(replies_waiting=1)
    status, error = server.refusal(CHAT, body)
    assert (status, error["code"]) == (429, "queue_full")
    assert server.call(CHAT, body)[2]["retry-after"] and server.call("/health")[0] == 200
    queued.close()
    server.until(replies_running=2, replies_waiting=0)
    running.close()
    server.until(**IDLE, **{"replies_total dropped": 3, "replies_total length": 0})
    assert server.call(CHAT, SHORT | {"n": 3})[0] == 200


def test_nothing_is_left_of_requests_that_ended_in_any_way(server):
    def ask(number):
        body = ENDLESS | {"stream": number % 3 > 0, "max_tokens": number % 7}  # 0 is refused
        if number % 10:
            return server.call(CHAT, body)
        connection = server.begin(CHAT, body | {"max_tokens": None})
        if body["stream"]:
            connection.getresponse().readline()
        return connection.close()

    def remains():
        gc.collect()
        kinds = TextRequest, ReplyGroup
        return sum(type(each) in kinds for each in gc.get_objects())

    before = remains()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(200)))
    server.until(**IDLE)
    eventually(lambda: remains() <= before)


def test_the_cache_is_in_memory_from_the_start(generator):
    """Or the process would grow as kept prefixes fill it."""
    caches = [each for each in generator._engine.runner.state.values() if each.nbytes > 1 << 16]
    assert caches and "tokens" in vars(generator._grammars)
    for cache in caches:
        pages = ctypes.create_string_buffer(cache.nbytes // mmap.PAGESIZE)
        span = ctypes.c_void_p(cache.ctypes.data), ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mincore(*span, pages) == 0 and all(x & 1 for x in pages.raw)


def test_a_reader_that_stalls_holds_up_nobody(server):
    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = ENDLESS | {"stream": True, "n": 4, "logprobs": True, "top_logprobs": 20}
    stalled = server.begin(CHAT, body)
    server.until(**IDLE, **{"replies_total length": 4})
    assert any(each.flow.write_paused for each in [*server.server.server_state.connections])
    assert server.call(CHAT, SHORT)[0] == 200
    choices = [each["choices"][0] for each in chunks_of(finish(stalled)[1])]
    tokens = sum(len(each["logprobs"]["content"]) for each in choices if each["logprobs"])
    assert tokens == server.metrics()["generation_tokens_total"] - 2


def test_large_prompts_hold_up_only_each_other(server, generator, monkeypatch):
    begun, allowed, replies = threading.Event(), threading.Event(), generator.replies

    def slow(prompt, **options):
        if len(prompt) > 1000:
            begun.set()
            allowed.wait()
        return replies(prompt, **options)

    monkeypatch.setattr(generator, "replies", slow)
    try:
        large = [server.begin(COMPLETIONS, {"prompt": "a" * 300_000}) for _ in range(8)]
        assert begun.wait(120)
        assert server.call(CHAT, SHORT)[0] == 200
    finally:
        allowed.set()
    assert {finish(each)[0] for each in large} == {400}


@pytest.fixture
def lagging(server, generator, monkeypatch):
    """A server whose loop stands still while there are steps to take."""

    def all_steps(step=generator.step):
        looking = threading.Event()
        if not generator.load.waiting:
            return False
        server.driver._loop.call_soon_threadsafe(looking.wait)
        while step():
            pass
        looking.set()
        return False

    monkeypatch.setattr(generator, "step", all_steps)
    return server


def test_tokens_that_the_loop_finds_together_go_in_one_chunk(lagging):
    body = {"prompt": "a", "max_tokens": 50, "ignore_eos": True, "stream": True}
    assert len(chunks_of(lagging.call(COMPLETIONS, body)[1])) == 1


def test_a_replys_own_error_follows_its_tokens(lagging, monkeypatch):
    def add(request, *token, real=TextRequest.add):
        real(request, *token)
        request.error = InputError("too hard a schema") if len(request.times) == 3 else None

    monkeypatch.setattr(TextRequest, "add", add)
    body = {"prompt": "a", "logit_bias": {"40": 100}, "stream": True}
    text, last = chunks_of(lagging.call(COMPLETIONS, body)[1])
    assert (text["choices"][0]["text"], last["error"]["message"]) == ("III", "too hard a schema")
    assert lagging.refusal(COMPLETIONS, body | {"stream": False})[0] == 400


def test_a_failed_step_ends_its_replies_and_no_later_one(pace, server, generator, caplog):
    whole, streamed = (server.begin(CHAT, ENDLESS | {"stream": each}) for each in (False, True))
    eventually(lambda: sum(generator.load[:2]) == 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generator._engine.runner, "decode", lambda *_: {}["Hello"])
        pace.tokens = 1000
        status, data, _ = finish(whole)
        assert status == 500 and chunks_of(finish(streamed)[1])[-1] == json.loads(data)
    assert "KeyError" in caplog.text and "KeyError: " not in caplog.text
    assert server.call("/health")[0] == server.call(CHAT, SHORT)[0] == 200
    server.until(**IDLE, **{"replies_total error": 2})


@pytest.mark.parametrize("error", [DeviceError, ValueError])
def test_a_broken_engine_fails_health(start, generator, monkeypatch, error):
    def fail():
        raise error

    server = start()
    monkeypatch.setattr(server.server, "_driver", type("", (), {"breakage": None}))  # stays up
    assert server.call(CHAT, SHORT)[0] == 200
    monkeypatch.setattr(generator, "step", fail)
    assert server.refusal(CHAT, SHORT)[0] in (500, 503)
    eventually(lambda: server.call("/health")[0] == 503)
    assert server.refusal(CHAT, SHORT)[1]["code"] == "engine_failed"


def test_an_idle_server_ends_when_another_rank_has(server, generator, monkeypatch):
    def fail():
        raise DeviceError("rank 1 has ended")

    monkeypatch.setattr(generator, "check", fail)
    eventually(lambda: not server.is_listening())


def test_metrics_count_and_take_no_label_from_a_request(server):
    usage = json.loads(server.call(CHAT, SHORT | {"n": 2})[1])["usage"]
    for number in range(3):
        server.call(f"/{number}")
        server.call(f"/v1/models/{number}")
    found = server.metrics()
    assert found["prompt_tokens_total"] == usage["prompt_tokens"]
    assert found["generation_tokens_total"] == usage["completion_tokens"] == 4
    assert found["time_to_first_token_seconds_count"] == found["replies_total length"] == 2
    responses = {key: x for key, x in found.items() if key.startswith("http_responses_total")}
    assert responses == {
        "http_responses_total chat_completions 200": 1,
        "http_responses_total none 404": 3,
        "http_responses_total model 404": 3,
    }
