"""One thread steps the batch for all requests, and the event loop reads what it has made.

The thread never waits for the loop. A loop that falls behind finds several tokens at once, which
cost it little more than one.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from fusewright.errors import DeviceError, InputError
from fusewright.llm.generator import Generator
from fusewright.llm.records import Delta
from fusewright.llm.replies import Reply
from fusewright.tools.server.metrics import ServerMetrics
from fusewright.tools.server.refusals import HttpRefusal, refusal_for

_CHECK_SECONDS = 1.0  # how often an idle server asks after the other ranks


class ReplyGroup:
    """The replies to one request, and their deltas that have yet to be sent."""

    def __init__(self) -> None:
        self.arrival = time.perf_counter()
        self.places = 1  # in the batch or the queue
        self.going: dict[int, Reply] = {}
        self.silent: set[int] = set()  # with no token yet
        self.unsent: list[tuple[int, Delta]] = []
        self.failure: HttpRefusal | None = None
        self.has_news = asyncio.Event()

    async def take(self) -> list[tuple[int, Delta]]:
        """Each delta with the number of its reply. Nothing, once all have ended."""
        while self.going and not self.unsent:
            self.has_news.clear()
            await self.has_news.wait()
        if self.failure and not self.unsent:
            raise self.failure
        taken, self.unsent = self.unsent, []
        return taken


class BatchDriver:
    """All but `close` and the attributes are for the event loop's thread."""

    def __init__(self, generator: Generator, max_queue: int) -> None:
        self.generator, self.metrics = generator, ServerMetrics(generator)
        self.capacity = generator.max_sequences + max_queue
        self.is_draining = False  # whoever sets it turns new requests away
        self.breakage: Exception | None = None  # after which no step can be taken
        self._groups: dict[ReplyGroup, None] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._has_work, self._is_closed, self._is_told = threading.Event(), False, False
        self._thread = threading.Thread(target=self._drive, name="fusewright-batch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Returns when the step under way is done."""
        self._is_closed = True
        self._has_work.set()
        self._thread.join()

    def check_health(self) -> None:
        if self.breakage:
            raise HttpRefusal(503, "the engine has failed", "engine_failed")
        if self.is_draining:
            raise HttpRefusal(503, "the server is shutting down", "shutting_down")

    @contextmanager
    def admitted(self) -> Iterator[ReplyGroup]:
        """Holds a place for a request. Leaving ends its replies, whose pages go to others."""
        self.check_health()
        self._check_room(1)
        self._loop, group = asyncio.get_running_loop(), ReplyGroup()
        self._groups[group] = None
        try:
            yield group
        finally:
            self._end(group, "dropped")
            del self._groups[group]

    def start(self, group: ReplyGroup, replies: Sequence[Reply]) -> None:
        if self.breakage:
            self.check_health()
        self._check_room(len(replies) - group.places)
        group.places, group.going = len(replies), dict(enumerate(replies))
        group.silent = set(group.going)
        for reply in replies:
            reply.start()
        self._has_work.set()

    def _check_room(self, places: int) -> None:
        if sum(group.places for group in self._groups) + places > self.capacity:
            message = f"the server is busy: it holds at most {self.capacity:,} replies at once"
            raise HttpRefusal(429, message, "queue_full", headers={"retry-after": "1"})

    def _end(self, group: ReplyGroup, reason: str, failure: HttpRefusal | None = None) -> None:
        going, group.going, group.places, group.failure = group.going, {}, 0, failure
        group.has_news.set()
        for reply in going.values():
            self.metrics.replies.labels(reason).inc()
            reply.close()
            self._has_work.set()

    def _drive(self) -> None:
        has_failed = False
        while not self.breakage:
            try:
                self._has_work.clear()
                if self._is_closed:
                    return
                is_busy, has_failed = self.generator.step(), False
                if self._groups and not self._is_told:
                    self._is_told = True
                    self._tell(self._collect)
                while not (is_busy or self._has_work.wait(_CHECK_SECONDS)):
                    self.generator.check()
            except Exception as error:
                # The engine starts afresh at its next step. If that fails too, it always will.
                if has_failed or isinstance(error, DeviceError):
                    self.breakage = error
                has_failed, done = True, threading.Event()
                self._tell(self._abandon, refusal_for(error), done)
                done.wait(_CHECK_SECONDS)  # until all have left, since one may be the cause

    def _tell(self, callback: Callable[..., None], *arguments: object) -> None:
        if self._loop:
            with suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(callback, *arguments)

    def _abandon(self, failure: HttpRefusal, done: threading.Event) -> None:
        self._collect()
        for group in self._groups:
            if group.going:
                self._end(group, "error", failure)
        done.set()

    def _collect(self) -> None:
        self._is_told = False
        for group in self._groups:
            try:
                for number, reply in [*group.going.items()]:
                    while deltas := reply.ready():  # an error comes after its tokens
                        self._record(group, number, deltas)
            except InputError as error:  # such as a schema that turns out to be too hard
                self._end(group, "error", HttpRefusal(400, str(error), "invalid_value"))
            except Exception as error:
                self._end(group, "error", refusal_for(error))

    def _record(self, group: ReplyGroup, number: int, deltas: Sequence[Delta]) -> None:
        metrics, seconds = self.metrics, time.perf_counter() - group.arrival
        for delta in deltas:
            group.unsent.append((number, delta))
            metrics.tokens.inc(len(delta.tokens))
        if number in group.silent:
            group.silent.remove(number)
            metrics.first_token.observe(seconds)
        if reason := deltas[-1].finish_reason:
            group.places -= 1
            metrics.replies.labels(reason).inc()
            metrics.duration.observe(seconds)
            if speed := group.going.pop(number).statistics.tokens_per_second:
                metrics.per_token.observe(1 / speed)
        group.has_news.set()
