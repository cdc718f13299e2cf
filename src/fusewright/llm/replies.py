"""A request's tokens as text, for a reader who takes it in pieces or whole."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterator, Sequence
from copy import copy

from fusewright.core.system import forking
from fusewright.llm.chat.calls import FunctionCall
from fusewright.llm.chat.splitting import ReplySplitter
from fusewright.llm.engine import Engine
from fusewright.llm.records import (
    Completion,
    Delta,
    FinishReason,
    Statistics,
    TokenLogprob,
    ToolCall,
)
from fusewright.llm.requests import TextRequest
from fusewright.llm.stop_strings import StoppedText
from fusewright.llm.text import Text


class LatestStatistics:
    """Each thread's, and that of any thread for one that has none."""

    def __init__(self) -> None:
        self._any, self._thread = Statistics(), threading.local()

    def get(self) -> Statistics:
        return getattr(self._thread, "statistics", self._any)

    def set(self, statistics: Statistics) -> None:
        self._any = self._thread.statistics = statistics


class Transcript:
    """Turns a request's tokens into deltas, and keeps them."""

    def __init__(
        self, request: TextRequest, text: Text, stops: Sequence[str], splitter: ReplySplitter
    ) -> None:
        self.request, self.statistics = request, Statistics(request.prompt)
        self.deltas, self.length, self.is_done = list[Delta](), request.prompt, False
        self._text, self._splitter, self._calls = text, copy(splitter), 0
        self._shown = StoppedText(text, request.tokens, stops)
        if stops:  # the reader may lag, so the engine follows the text by itself
            request.until = StoppedText(text, request.tokens, stops).is_complete

    def read(self, most: int, start: float) -> Delta | None:
        """Of the tokens that have come, up to `most`. Another thread may be adding to them."""
        request, first = self.request, self.length
        end = min(len(request.tokens), first + most)
        is_over = request.is_over and end == len(request.tokens)
        if self.is_done or request.is_dropped:
            return None
        if is_over and request.error and end == first:
            self.is_done = True
            raise request.error
        last = is_over and not request.error
        if end == first and not last:
            return None
        has_stop_token = last and request.stopped
        text = self._shown.read(end - has_stop_token, last)
        has_stopped = has_stop_token or self._shown.has_stopped
        parts = self._splitter.feed(text, last or has_stopped)
        calls = [self._call(each) for each in parts.calls]
        reason: FinishReason | None = "length" if last else None
        if has_stopped:
            reason = "tool_calls" if self._calls else "stop"
        tokens, logprobs = request.tokens[first:end], self._logprobs(first, end)
        delta = Delta(text, parts.reasoning, parts.content, calls, tokens, logprobs, reason)
        self.statistics.record(request, end - request.prompt, start)
        self.length, self.is_done, self.statistics.stopped = end, bool(reason), has_stopped
        self.deltas.append(delta)
        return delta

    def _call(self, call: FunctionCall) -> ToolCall:
        """Its id differs from those of earlier turns, and is the same on every rank."""
        prompt, self._calls = self.request.tokens[: self.request.prompt], self._calls + 1
        digest = hashlib.sha256(repr((prompt, self._calls, call)).encode()).hexdigest()
        return ToolCall(f"call_{digest[:24]}", *call)

    def _logprobs(self, first: int, end: int) -> list[TokenLogprob] | None:
        request = self.request
        if request.sampling.logprobs is None:
            return None
        return [
            self._described(token, logprob, tuple(self._described(*each) for each in top))
            for token, logprob, top in request.logprobs[
                first - request.prompt : end - request.prompt
            ]
        ]

    def _described(
        self, token: int, logprob: float, top: tuple[TokenLogprob, ...] = ()
    ) -> TokenLogprob:
        raw = self._text.token_bytes(token)
        return TokenLogprob(token, raw.decode(errors="replace"), raw, logprob, top)


class Reply(Iterator[str]):
    """A reply's text, in pieces. Any thread may read it, or leave it unfinished.

    It joins the batch when it is first read.
    """

    def __init__(self, engine: Engine, transcript: Transcript, latest: LatestStatistics) -> None:
        self._engine, self._transcript, self._request = engine, transcript, transcript.request
        self.statistics, self._latest = transcript.statistics, latest
        self._lock = forking.lock()
        self._start: float | None = None
        latest.set(self.statistics)

    def __next__(self) -> str:
        while delta := self._read(1):
            if delta.text:
                return delta.text
        raise StopIteration

    def deltas(self) -> Iterator[Delta]:
        """In place of the text: its parts, tokens and logprobs, and at last the finish reason."""
        while delta := self._read(1):
            yield delta

    def completion(self) -> Completion:
        """Waits for the rest, and gives the whole, with what has been read before."""
        while self._read(self._request.end):
            pass
        return Completion.of(self._transcript.deltas, self.statistics)

    def start(self) -> None:
        """Joins the batch now, and is written to its end by any steps that are taken."""
        self._started()
        self._engine.submit(self._request)

    def ready(self) -> list[Delta]:
        """What has come since the last call. It neither waits for a token nor takes a step."""
        with self._lock:
            delta = self._transcript.read(self._request.end, self._started())
        return [delta] if delta else []

    def close(self) -> None:
        """Ends the reply, whose pages then go to others."""
        self._engine.drop(self._request)

    def __del__(self) -> None:
        self.close()

    def _started(self) -> float:
        if self._start is None:
            self._start = self._engine.plans.clock()
        return self._start

    def _read(self, most: int) -> Delta | None:
        self._latest.set(self.statistics)
        with self._lock:
            request, transcript, start = self._request, self._transcript, self._started()
            if not transcript.is_done:
                request.wanted = min(transcript.length + most, request.end)
                self._engine.wait_for([request])
            return transcript.read(most, start)


def completions(replies: Sequence[Reply]) -> list[Completion]:
    """Writes the replies together."""
    try:
        for each in replies:
            each.start()
        return [each.completion() for each in replies]
    finally:
        for each in replies:
            each.close()
