"""A request's tokens as text, for a reader who takes it in pieces or whole."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fusewright.core.system import forking
from fusewright.llm.engine import Engine
from fusewright.llm.requests import TextRequest
from fusewright.llm.text import Cursor, Text


@dataclass
class Statistics:
    """Of one prompt so far, by the wall clock and without compiling."""

    prompt_tokens: int = 0
    tokens: int = 0  # a stop token counts
    stopped: bool = False  # the model ended its text
    first_token_seconds: float = 0.0
    tokens_per_second: float = 0.0  # after the first

    def record(self, request: TextRequest, tokens: int, start: float) -> None:
        first, last = request.times[0], request.times[tokens - 1]
        self.tokens, self.first_token_seconds = tokens, first - start
        self.tokens_per_second = (tokens - 1) / (last - first) if last > first else 0.0
        self.stopped = request.stopped and request.prompt + tokens == len(request.tokens)


class LatestStatistics:
    """Each thread's, and that of any thread for one that has none."""

    def __init__(self) -> None:
        self._any, self._thread = Statistics(), threading.local()

    def get(self) -> Statistics:
        return getattr(self._thread, "statistics", self._any)

    def set(self, statistics: Statistics) -> None:
        self._any = self._thread.statistics = statistics


@dataclass(frozen=True)
class Completion:
    """A whole reply."""

    text: str
    tokens: list[int]  # with the stop token, which is no part of the text
    finish_reason: Literal["stop", "length"]
    statistics: Statistics

    @staticmethod
    def of(request: TextRequest, text: Text, start: float) -> Completion:
        statistics, tokens = Statistics(request.prompt), request.tokens[request.prompt :]
        statistics.record(request, len(tokens), start)
        shown = request.tokens[:-1] if request.stopped else request.tokens
        whole, _ = text.piece(shown, Cursor(0, request.prompt), last=True)
        return Completion(whole, tokens, "stop" if request.stopped else "length", statistics)


class Reply(Iterator[str]):
    """A reply's text, in pieces. Any thread may read it, or leave it unfinished.

    It joins the batch when it is first read.
    """

    def __init__(
        self, engine: Engine, request: TextRequest, text: Text, latest: LatestStatistics
    ) -> None:
        self.statistics = Statistics(request.prompt)
        self._engine, self._request, self._text, self._latest = engine, request, text, latest
        self._lock = forking.lock()
        self._start: float | None = None
        # The tokens that have been read, the text that has been given, and whether that is all.
        self._progress = request.prompt, Cursor(0, request.prompt), False
        latest.set(self.statistics)

    def __next__(self) -> str:
        self._latest.set(self.statistics)
        with self._lock:
            while not self._progress[-1]:
                if piece := self._read_token():
                    return piece
        raise StopIteration

    def close(self) -> None:
        """Ends the reply, whose pages then go to others."""
        self._request.is_dropped = True

    def __del__(self) -> None:
        self.close()

    def _read_token(self) -> str:
        request, (read, cursor, _) = self._request, self._progress
        if self._start is None:
            self._start = self._engine.plans.clock()
        request.wanted = read + 1
        self._engine.wait_for([request])
        if request.is_dropped:
            raise StopIteration
        last = read == len(request.tokens) or request.tokens[read] in self._text.stop_tokens
        if read < len(request.tokens):
            self.statistics.record(request, read + 1 - request.prompt, self._start)
        read += not last
        piece, cursor = self._text.piece(request.tokens, cursor, last, read)
        self._progress = read, cursor, last
        return piece
