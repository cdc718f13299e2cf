"""Replies that are written at the same time, by taking turns at each token."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from fusewright.core.system import forking
from fusewright.llm.loop import DecodeLoop
from fusewright.llm.sampling import Sampling
from fusewright.llm.text import Cursor, Text

MOST_CACHES = 8


@dataclass
class Statistics:
    """Of one prompt so far, by the wall clock and without compiling."""

    prompt_tokens: int = 0
    tokens: int = 0  # a stop token counts
    stopped: bool = False  # the model ended its text
    first_token_seconds: float = 0.0
    tokens_per_second: float = 0.0  # after the first


class ReplyTurns:
    """What a generator's replies share. None holds the lock while its reader has control."""

    def __init__(self, room: int) -> None:
        """Caches may take `room` bytes together, but there can always be one."""
        self.lock, self._room = forking.lock(), room
        self._holders: WeakKeyDictionary[Reply, int] = WeakKeyDictionary()  # the idlest first
        self._latest, self._thread = Statistics(), threading.local()

    @property
    def statistics(self) -> Statistics:
        return getattr(self._thread, "statistics", self._latest)

    def attend_to(self, statistics: Statistics) -> None:
        self._latest = self._thread.statistics = statistics

    def hold(self, reply: Reply, size: int) -> None:
        """Finds room for a reply's cache, if need be by taking those of the idlest replies."""
        if self._holders.pop(reply, None) is None:
            for other in list(self._holders):
                sizes = [size, *self._holders.values()]
                if len(sizes) <= MOST_CACHES and sum(sizes) <= self._room:
                    break
                other.evict()
        self._holders[reply] = size

    def release(self, reply: Reply) -> None:
        self._holders.pop(reply, None)


class Reply(Iterator[str]):
    """A reply's text, in pieces. Any thread may read it, or leave it unfinished.

    Its tokens follow from its prompt and its seed alone. So if it loses its cache, to another reply
    or to an interrupt, it makes them again and goes on.
    """

    def __init__(
        self,
        turns: ReplyTurns,
        loop: DecodeLoop,
        text: Text,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling,
    ) -> None:
        self.statistics = Statistics(len(prompt))
        self._turns, self._text, self._prompt = turns, text, prompt
        self._count, self._sampling = count, sampling
        self._loop: DecodeLoop | None = loop  # until the last token is made
        self._source: Iterator[int] | None = None  # it holds the cache
        self._made: list[int] = []  # which may be more than are read
        self._read, self._cursor = list(prompt), Cursor(0, len(prompt))
        self._ended, self._start = False, 0.0
        turns.attend_to(self.statistics)

    def __next__(self) -> str:
        self._turns.attend_to(self.statistics)
        self._start = self._start or time.perf_counter()
        while True:
            with self._turns.lock:
                if self._ended:
                    raise StopIteration
                if piece := self._read_token():
                    return piece

    def close(self) -> None:
        """Ends the reply, and frees its cache."""
        with self._turns.lock:
            self._ended = True
            self._finish()

    def evict(self) -> None:
        self._source = None
        if self._loop:
            self._loop.free_caches()
        self._turns.release(self)

    def _read_token(self) -> str:
        done = len(self._read) - len(self._prompt)
        if self._loop and done == len(self._made):
            self._make(self._loop)
        last = done == len(self._made) or self._made[done] in self._text.stop_tokens
        if not last:
            self._read.append(self._made[done])
        piece, cursor = self._text.piece(self._read, self._cursor, last)
        self._record(min(done + 1, len(self._made)))
        self.statistics.stopped = last and done < len(self._made)
        self._cursor, self._ended = cursor, last
        return piece

    def _make(self, loop: DecodeLoop) -> None:
        self._turns.hold(self, loop.cache_bytes)
        source, self._source = self._source, None  # an exception ends it
        place, wanted = len(self._made), len(self._made) + 1
        if source is None:
            # Going as far again keeps the work linear, however often its cache is taken.
            source = loop.tokens(self._prompt, self._count, self._sampling)
            place, wanted = 0, 2 * place + 1
        for token in source:
            if (place := place + 1) > len(self._made):
                self._made.append(token)
            if token in self._text.stop_tokens or place == self._count:
                break
            if place == wanted:
                self._source = source
                return
        self._finish()

    def _finish(self) -> None:
        self._source = self._loop = None
        self._turns.release(self)

    def _record(self, tokens: int) -> None:
        so_far, seconds = self.statistics, time.perf_counter() - self._start
        if tokens == so_far.tokens:
            return
        if so_far.tokens:
            so_far.tokens_per_second = (tokens - 1) / (seconds - so_far.first_token_seconds)
        else:
            so_far.first_token_seconds = seconds
        so_far.tokens = tokens
