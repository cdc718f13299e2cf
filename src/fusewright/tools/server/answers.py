"""Deltas as OpenAI's objects: a whole response, or the chunks of a stream."""

from __future__ import annotations

import codecs
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

from fusewright.llm.records import Completion, Delta, Statistics, TokenLogprob
from fusewright.tools.server.bodies import RequestBody

Json = dict[str, Any]
_Written = Delta | Completion

_IMPOSSIBLE = -9999.0  # OpenAI's logprob for that, since JSON has no infinity


class Answer:
    """For one request. Choices are numbered through all its prompts."""

    prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, body: RequestBody, model: str, prompt_tokens: int) -> None:
        self.is_streamed, self.prompt_tokens, self._tokens = body.stream, prompt_tokens, 0
        self._has_logprobs = body.alternatives is not None
        self._has_usage = body.stream_options.include_usage
        self._is_usage_continuous = self._has_usage and body.stream_options.continuous_usage_stats
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, deltas: Sequence[tuple[int, Delta]]) -> Json:
        grouped = defaultdict[int, list[Delta]](list)
        for number, delta in deltas:
            grouped[number].append(delta)
            self._tokens += len(delta.tokens)
        choices = [
            self._choice(n, Completion.of(grouped[n], Statistics())) for n in sorted(grouped)
        ]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunks(self, deltas: Sequence[tuple[int, Delta]]) -> list[Json]:
        chunks = []
        for number, delta in deltas:
            self._tokens += len(delta.tokens)
            for choice in self._pieces(number, delta):
                chunks.append({**self._head, "choices": [choice]})
                if self._has_usage:
                    chunks[-1]["usage"] = self._usage() if self._is_usage_continuous else None
        return chunks

    def last_chunks(self) -> list[Json]:
        return [{**self._head, "choices": [], "usage": self._usage()}] if self._has_usage else []

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self.prompt_tokens + self._tokens,
        }

    def _choice(self, number: int, delta: _Written) -> Json:
        raise NotImplementedError

    def _pieces(self, number: int, delta: Delta) -> list[Json]:
        raise NotImplementedError


class ChatAnswer(Answer):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: RequestBody, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._calls: dict[int, int] = {}  # so far, of each choice that has begun

    def _choice(self, number: int, delta: _Written) -> Json:
        message = {
            "role": "assistant",
            "content": None if delta.tool_calls else "",
            "refusal": None,
        }
        return _chat_choice(number, "message", message | _said(delta), self._logprobs(delta), delta)

    def _pieces(self, number: int, delta: Delta) -> list[Json]:
        pieces, said = [], _said(delta)
        if number not in self._calls:
            self._calls[number] = 0
            pieces.append(_chat_choice(number, "delta", {"role": "assistant", "content": ""}))
        for call in said.get("tool_calls", ()):
            call["index"] = self._calls[number]
            self._calls[number] += 1
        if said or delta.logprobs:
            pieces.append(_chat_choice(number, "delta", said, self._logprobs(delta)))
        if delta.finish_reason:  # by itself, since some clients read nothing else of its chunk
            pieces.append(_chat_choice(number, "delta", {}, None, delta))
        return pieces

    def _logprobs(self, delta: _Written) -> Json | None:
        if not self._has_logprobs:
            return None
        content = [
            _scored(each) | {"top_logprobs": [*map(_scored, each.top)]}
            for each in delta.logprobs or ()
        ]
        return {"content": content, "refusal": None}


class CompletionAnswer(Answer):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, body: RequestBody, model: str, prompt_tokens: int, echoes: Sequence[str]
    ) -> None:
        super().__init__(body, model, prompt_tokens)
        self._echoes = dict(enumerate(each for each in echoes for _ in range(body.n)))
        self._offsets = Counter[int]()
        self._decoders = defaultdict[int, codecs.IncrementalDecoder](
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )

    def _choice(self, number: int, delta: _Written) -> Json:
        return {
            "index": number,
            "text": self._echoes.pop(number, "") + delta.text,
            "logprobs": self._logprobs(number, delta.logprobs or ())
            if self._has_logprobs
            else None,
            "finish_reason": delta.finish_reason,
        }

    def _pieces(self, number: int, delta: Delta) -> list[Json]:
        choice = self._choice(number, delta)
        return [choice] if choice["text"] or delta.logprobs or delta.finish_reason else []

    def _logprobs(self, number: int, tokens: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for each in tokens:
            offsets.append(self._offsets[number])
            self._offsets[number] += len(self._decoders[number].decode(each.bytes))
        return {
            "tokens": [*map(_spelled, tokens)],
            "token_logprobs": [*map(_finite, tokens)],
            "top_logprobs": [{_spelled(x): _finite(x) for x in (*y.top, y)} for y in tokens],
            "text_offset": offsets,
        }


def _chat_choice(
    number: int, key: str, said: Json, logprobs: Json | None = None, last: _Written | None = None
) -> Json:
    reason = last.finish_reason if last else None
    return {"index": number, key: said, "logprobs": logprobs, "finish_reason": reason}


def _said(delta: _Written) -> Json:
    said: Json = {"content": delta.content} if delta.content else {}
    if delta.reasoning:  # vLLM's name, and llama.cpp's
        said["reasoning"] = said["reasoning_content"] = delta.reasoning
    if delta.tool_calls:
        said["tool_calls"] = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
            for x in delta.tool_calls
        ]
    return said


def _scored(token: TokenLogprob) -> Json:
    return {"token": _spelled(token), "logprob": _finite(token), "bytes": [*token.bytes]}


def _finite(token: TokenLogprob) -> float:
    return max(_IMPOSSIBLE, token.logprob)


def _spelled(token: TokenLogprob) -> str:
    """Parts of characters would all look alike."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
