"""Bad requests, strangers and web pages."""

import gc
import json
import logging
import weakref

import pytest

from fusewright.errors import InputError
from fusewright.tools.server import exchange
from fusewright.tools.server.settings import ServerSettings
from tests.tools.server.serving import CHAT, COMPLETIONS, HELLO, eventually, finish

SHORT = {"messages": HELLO, "max_tokens": 1}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "thing"}}}

# With what the message must name.
BAD_CHATS = [
    *(({name: value}, name) for name, value in [
        ("messages", None), ("messages", []), ("messages", "Hello"), ("messages", [1] * 9),
        ("temperature", -1), ("temperature", "1"), ("temperature", 10**400), ("top_p", 1.5),
        ("top_k", -2), ("min_p", 2), ("n", 0), ("n", 129), ("n", True), ("max_tokens", 0),
        ("max_completion_tokens", 1.5), ("seed", 2**64), ("stream", "yes"), ("stream_options", 1),
        ("presence_penalty", 3), ("repetition_penalty", 0), ("stop", [1]), ("stop", ["a"] * 999),
        ("logit_bias", {"a": 1}), ("logit_bias", {"1": 101}), ("logit_bias", {"999": 1}),
        ("top_logprobs", 21), ("top_logprobs", 2), ("tools", [{"type": "custom"}]), ("model", 1),
        ("tool_choice", "required"), ("tool_choice", "any"),
        ("tool_choice", {"type": "allowed_tools"}),
        ("response_format", {"type": "xml"}), ("response_format", {"type": "json_schema"}),
        ("audio", {"voice": "x"}), ("modalities", ["audio"]), ("web_search_options", {}),
        ("functions", [{"name": "f"}]), ("best_of", 2), ("min_tokens", 4), ("guided_regex", "a"),
        ("stop_token_ids", [1]), ("chat_template", "x"), ("grammar", "x"), ("mirostat", 2),
        ("reasoning_effort", "some"),
    ]),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0]"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
    ({"response_format": SCHEMA}, "response_format"),
]  # fmt: skip
BAD_COMPLETIONS = [
    *(({"prompt": each}, "prompt") for each in (None, "", [], [[]], 1, [1.5], [999], [-1], HELLO)),
    ({"prompt": ["a", HELLO]}, "prompt"),
    ({"prompt": ["a"] * 600}, "--max-queue"),
    ({"suffix": "b"}, "suffix"),
    ({"echo": True, "logprobs": 0}, "echo"),
    ({"logprobs": True}, "logprobs"),
]


def test_a_bad_parameter_is_refused_by_name_before_a_stream_begins(server):
    for path, usual, cases in (
        (CHAT, SHORT, BAD_CHATS),
        (COMPLETIONS, {"prompt": "a"}, BAD_COMPLETIONS),
    ):
        for change, name in cases:
            status, error = server.refusal(path, usual | {"stream": True} | change)
            assert (status, error["type"]) == (400, "invalid_request_error"), change
            assert name in error["message"], (change, error)
    assert server.call(CHAT, SHORT)[0] == 200


def test_a_body_must_be_an_object_in_json(server):
    bodies = b"", b"{", b"[]", b"\xff", b"[" * 10**4, b'{"n": NaN}', b'{"prompt": "\\ud800"}'
    for body in bodies:
        status, error = server.refusal(COMPLETIONS, body)
        assert (status, error["code"]) == (400, "invalid_json"), body[:20]


@pytest.mark.parametrize("prompt", ["a" * 256, "a" * 10**6, [1] * 256], ids=len)
def test_a_prompt_past_the_context_has_openais_code(server, prompt):
    status, error = server.refusal(COMPLETIONS, {"prompt": prompt})
    assert (status, error["code"], error["param"]) == (400, "context_length_exceeded", "prompt")


def test_unknown_paths_and_methods_are_errors_of_the_same_form(server):
    for path in ("/", "/docs", "/openapi.json", "/v1/embeddings", f"{CHAT}/"):
        assert server.refusal(path)[0] == 404
    assert server.refusal(CHAT)[0] == server.refusal("/health", {})[0] == 405
    assert server.call(CHAT)[2]["allow"] == "POST"


def test_a_large_body_is_refused_whether_or_not_it_states_its_length(start):
    server, body = start(max_body_bytes=1000), json.dumps(SHORT).encode()
    assert server.call(CHAT, body.ljust(1000))[0] == 200
    assert server.call(CHAT, iter([body, b" " * (1000 - len(body))]))[0] == 200
    for large in (body.ljust(1001), body.ljust(1 << 24), iter([body, *[b" " * 100] * 10])):
        status, error = server.refusal(CHAT, large, {"connection": "close"})  # as urllib says
        assert status == 413 and "1,000 bytes" in error["message"]
    assert finish(server.begin(CHAT, b"", {"content-length": "1001"}))[0] == 413  # unread


def test_a_refused_body_is_freed_with_no_search_for_garbage(server, generator, monkeypatch):
    def refuse(prompt, **options):
        held = set(prompt)
        left.append(weakref.ref(held))
        raise InputError("no")

    left = []
    monkeypatch.setattr(generator, "replies", refuse)
    gc.disable()
    try:
        assert server.refusal(COMPLETIONS, {"prompt": "a"})[0] == 400
        eventually(lambda: left[0]() is None)
    finally:
        gc.enable()


def test_a_body_of_too_many_parts_is_not_parsed(server):
    status, error = server.refusal(CHAT, SHORT | {"metadata": [[]] * 70_000})
    assert status == 400 and "66,048 lists" in error["message"]


def test_a_body_that_never_comes_is_given_up(server, monkeypatch):
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 1)
    assert server.refusal(CHAT, b"{", {"content-length": "9"})[0] == 408


def test_a_key_guards_all_but_health(start):
    server = start(api_key="sesame")
    for wrong in ("", "sesame", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame"):
        for request in ((CHAT, SHORT), ("/v1/models", None), ("/metrics", None), ("/x", None)):
            status, error = server.refusal(*request, {"authorization": wrong})
            assert (status, error["code"]) == (401, "invalid_api_key")
            assert "sesam" not in error["message"]
    assert server.call("/health")[0] == 200
    behind_a_proxy = {"host": "llm.example.com", "origin": "https://llm.example.com"}
    assert server.call(CHAT, SHORT, {"authorization": "bearer sesame", **behind_a_proxy})[0] == 200


@pytest.mark.parametrize("key", ["", " ", "a\n", "é"])
def test_a_key_that_no_client_could_send_is_refused(key):
    with pytest.raises(InputError, match="API key"):
        ServerSettings(["tiny"], key)


def test_a_page_cannot_post_across_sites(server):
    for origin in ("https://page.example", "http://localhost:3000", "null"):
        headers = {"origin": origin, "content-type": "text/plain"}
        status, error = server.refusal(CHAT, SHORT, headers)
        assert status == 403 and "--allow-origin" in error["message"]
    assert server.metrics()["prompt_tokens_total"] == 0
    assert server.call(CHAT, SHORT, {"origin": "app://desktop"})[0] == 200


@pytest.mark.parametrize("key", [None, "sesame"])
def test_an_allowed_page_can_call_and_read_errors(start, key):
    page = "http://localhost:3000"
    server = start(origins=[page], api_key=key)
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
    for origin in (page, "https://page.example"):
        for body, headers, method in ((None, asks, "OPTIONS"), (b"{", {}, "POST")):
            _, _, found = server.call(CHAT, body, {"origin": origin, **headers}, method)
            assert found["access-control-allow-origin"] == (page if origin == page else None)
    assert server.call(CHAT, SHORT, {"origin": page, "authorization": "Bearer sesame"})[0] == 200


def test_a_page_cannot_rebind_its_name_but_clients_and_proxies_get_in(start):
    server, proxy = start(hosts=["Mine.example"]), {"x-forwarded-for": "192.0.2.1"}

    def status(host, **more):
        return server.call("/v1/models", headers={"host": host, **more})[0]

    for name in ("localhost", "127.0.0.1", "[::1]", "llm", "host.docker.internal", "mine.example"):
        assert status(f"{name}:{server.port}") == status(name) == 200
    for name in ("page.example", "127.0.0.1.page.example", "localhost.page.example."):
        assert status(name) == status(f"{name}:{server.port}", **proxy) == 403
    assert status("llm.example.com", **proxy) == 200
    assert status("[:") == 400


def test_a_failure_is_logged_without_the_prompt(server, generator, monkeypatch, caplog):
    def fail(prompt, **options):
        raise ValueError(prompt)

    monkeypatch.setattr(generator, "replies", fail)
    with caplog.at_level(logging.DEBUG):
        status, error = server.refusal(COMPLETIONS, {"prompt": "a secret"})
    assert (status, error["type"]) == (500, "server_error")
    assert "ValueError" in caplog.text and "in fail" in caplog.text
    assert "secret" not in caplog.text + error["message"]
