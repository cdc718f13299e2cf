"""What a reply consists of, in pieces or whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fusewright.llm.requests import TextRequest

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass
class Statistics:
    """Of one prompt so far, by the wall clock and without compiling."""

    prompt_tokens: int = 0
    tokens: int = 0  # a stop token counts
    stopped: bool = False  # the model ended its text, or wrote a stop string
    first_token_seconds: float = 0.0
    tokens_per_second: float = 0.0  # after the first

    def record(self, request: TextRequest, tokens: int, start: float) -> None:
        first, last = request.times[0], request.times[tokens - 1]
        self.tokens, self.first_token_seconds = tokens, first - start
        self.tokens_per_second = (tokens - 1) / (last - first) if last > first else 0.0


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # the JSON of an object


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token: int
    text: str  # with U+FFFD for a part of a character
    bytes: bytes
    logprob: float
    top: tuple[TokenLogprob, ...] = ()  # the likeliest tokens at its place, in falling order


@dataclass(frozen=True, slots=True)
class Delta:
    """What some tokens add to a reply. Their text may come with later ones."""

    text: str = ""  # as the model wrote it; the next three are its parts
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None  # one for each token, if they were asked for
    finish_reason: FinishReason | None = None  # in the last


@dataclass(frozen=True)
class Completion:
    """A whole reply."""

    text: str
    tokens: list[int]  # up to the stop token or the end of a stop string, which the text lacks
    finish_reason: FinishReason
    statistics: Statistics
    reasoning: str
    content: str
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprob] | None

    @staticmethod
    def of(deltas: Sequence[Delta], statistics: Statistics) -> Completion:
        """Of a reply that was closed before its end, the reason is "length"."""
        has_logprobs = any(each.logprobs is not None for each in deltas)
        return Completion(
            "".join(each.text for each in deltas),
            [token for each in deltas for token in each.tokens],
            (deltas[-1].finish_reason if deltas else None) or "length",
            statistics,
            "".join(each.reasoning for each in deltas),
            "".join(each.content for each in deltas),
            [call for each in deltas for call in each.tool_calls],
            [x for each in deltas for x in each.logprobs or ()] if has_logprobs else None,
        )

    @property
    def message(self) -> dict[str, Any]:
        """For the history of the next prompt, in OpenAI's form."""
        calls = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
            for x in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {
            key: value for key, value in extras.items() if value
        }
