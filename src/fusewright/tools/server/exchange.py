"""One request for text, from its body's first byte to its answer's last."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.llm.arguments import ContextError
from fusewright.llm.replies import Reply
from fusewright.tools.server.answers import Answer, ChatAnswer, CompletionAnswer, Json
from fusewright.tools.server.bodies import CompletionBody, RequestBody
from fusewright.tools.server.driver import BatchDriver, ReplyGroup
from fusewright.tools.server.refusals import (
    HttpRefusal,
    invalid,
    json_response,
    refusal_for,
    to_json,
)
from fusewright.tools.server.settings import PATIENCE_SECONDS, ServerSettings

_LARGE_BYTES = 256 << 10  # such bodies take turns on a thread of their own
_SPARE_PARTS = 1 << 16  # beyond those that a prompt's own text may seem to have
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


class Exchanges:
    def __init__(self, driver: BatchDriver, settings: ServerSettings) -> None:
        self._driver, self._settings = driver, settings
        self._for_small = ThreadPoolExecutor(4, "fusewright-prompts")
        self._for_large = ThreadPoolExecutor(1, "fusewright-large-prompts")

    def response(self, kind: type[RequestBody]) -> Response:
        return _Deferred(partial(self._exchange, kind))

    def known(self, model: str) -> str:
        names = self._settings.names
        if model and model not in names:
            message = f"the model {model[:200]!r} is not served here, but {names[0]!r} is"
            raise HttpRefusal(404, message, "model_not_found", "model")
        return model or names[0]

    async def _exchange(
        self, kind: type[RequestBody], scope: Scope, receive: Receive, send: Send
    ) -> None:
        if (data := await self._awaited(self._body(scope, receive))) is None:
            return
        answering = asyncio.create_task(self._answer(kind, data, scope, receive, send))
        leaving = asyncio.create_task(_until_disconnected(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        if answering.done():
            answering.result()

    async def _awaited(self, body: Coroutine[None, None, bytes | None]) -> bytes | None:
        """A client that never sends it holds no memory for ever, and keeps no server running."""
        reading = asyncio.create_task(body)
        try:
            for _ in range(PATIENCE_SECONDS):
                if (await asyncio.wait([reading], timeout=1))[0]:
                    return reading.result()
                self._driver.check_health()
        finally:
            reading.cancel()
        reason = f"the body took more than {PATIENCE_SECONDS} s to come"
        raise HttpRefusal(408, reason, headers={"connection": "close"})

    async def _body(self, scope: Scope, receive: Receive) -> bytes | None:
        """None if the client has left."""
        limit, data = self._settings.max_body_bytes, bytearray()
        stated = Headers(scope=scope).get("content-length", "")
        while max(len(data), int(stated) if stated.isdecimal() else 0) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            data += message.get("body", b"")
            if not message.get("more_body") and len(data) <= limit:
                return bytes(data)
        reason = f"the body is larger than {limit:,} bytes; see --max-body-bytes"
        raise HttpRefusal(413, reason, "request_too_large")

    async def _answer(
        self, kind: type[RequestBody], data: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        driver, run = self._driver, asyncio.get_running_loop().run_in_executor
        with driver.admitted() as group:
            threads = self._for_small if len(data) < _LARGE_BYTES else self._for_large
            answer, replies = await run(threads, self._prepared, kind, data)
            driver.start(group, replies)
            driver.metrics.prompt_tokens.inc(answer.prompt_tokens)
            if answer.is_streamed:
                return await _stream(answer, group, send)
            deltas = []
            while taken := await group.take():
                deltas += taken
        response = await asyncio.to_thread(lambda: json_response(answer.whole(deltas)))
        return await response(scope, receive, send)

    def _prepared(self, kind: type[RequestBody], data: bytes) -> tuple[Answer, list[Reply]]:
        """Parsing, templates, tokenising and schemas can all be slow, so a thread does them."""
        generator = self._driver.generator
        _check_parts(data, _SPARE_PARTS + 2 * generator.context)
        body = kind.parse(data)
        model, prompts = self.known(body.model), body.prompts()
        if len(prompts) * body.n > self._driver.capacity:
            reason = f"times the prompts must be at most {self._driver.capacity:,}; see --max-queue"
            raise invalid("n", reason)
        options = {**generator.defaults, "max_tokens": generator.context, **body.options()}
        try:
            replies = [reply for each in prompts for reply in generator.replies(each, **options)]
        except ContextError as error:
            raise HttpRefusal(400, str(error), "context_length_exceeded", body.source) from None
        except (InputError, ModelError, UnsupportedError) as error:
            raise HttpRefusal(400, body.reworded(str(error)), "invalid_value") from None
        tokens = sum(reply.statistics.prompt_tokens for reply in replies[:: body.n])
        if not isinstance(body, CompletionBody):
            return ChatAnswer(body, model, tokens), replies
        echoes = [x if isinstance(x, str) else generator.decode(x) for x in prompts if body.echo]
        return CompletionAnswer(body, model, tokens, echoes), replies


class _Deferred(Response):
    """Its status is not known until the request has been read, and its client may leave first."""

    def __init__(self, respond: ASGIApp) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


def _check_parts(data: bytes, most: int) -> None:
    """The parser holds the GIL, and would take a second over millions."""
    if sum(map(data.count, (b"[", b"{", b'":'))) > most:
        reason = f"the body has more than {most:,} lists, objects and keys"
        raise HttpRefusal(400, reason, "invalid_json")


async def _stream(answer: Answer, group: ReplyGroup, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while deltas := await group.take():
            if events := _events(answer.chunks(deltas)):
                await send({"type": "http.response.body", "body": events, "more_body": True})
        last = answer.last_chunks()
    except Exception as error:
        last = [refusal_for(error).body]
    await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})


def _events(chunks: Iterable[Json]) -> bytes:
    return "".join([f"data: {to_json(each)}\n\n" for each in chunks]).encode()


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
