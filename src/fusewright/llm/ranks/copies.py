"""Pairs the requests that a follower's program makes with those of rank 0's."""

from __future__ import annotations

import hashlib
import json
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

from fusewright.errors import InputError
from fusewright.llm.requests import TextRequest, TokenLogprobs
from fusewright.llm.sampling import Sampling


class Asked(NamedTuple):
    fingerprint: bytes
    is_main: bool  # the main thread asked, whose requests come in the same order on every rank

    @property
    def queue(self) -> bytes | None:
        """Requests of one queue pair up in order."""
        return None if self.is_main else self.fingerprint


class Announcement(NamedTuple):
    number: int
    asked: Asked
    sampling: Sampling  # with the seed that rank 0 drew


class News(NamedTuple):
    number: int
    tokens: list[int]
    logprobs: list[TokenLogprobs]
    is_over: bool
    error: Exception | None


def diverged(how: str) -> InputError:
    return InputError(
        f"the ranks have diverged: {how}; each must make the same calls, "
        "and with shard=False each has a generator of its own"
    )


class Fingerprints:
    """Of a request's tokens and of its options as they were given, and so with no drawn seed."""

    def __init__(self) -> None:
        self._options = WeakKeyDictionary[TextRequest, str]()

    def note(self, request: TextRequest, options: object) -> None:
        self._options[request] = spelled(options)

    def asked(self, request: TextRequest) -> Asked:
        text = f"{request.tokens}{request.end}{self._options.pop(request, '')}"
        return Asked(hashlib.sha256(text.encode()).digest(), _is_main())


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def spelled(value: object) -> str:
    """The same in every process, which neither a set's order nor an object's address is."""

    def plain(each: object) -> object:
        return sorted(map(spelled, each)) if isinstance(each, Set) else type(each).__name__

    return json.dumps(value, default=plain, skipkeys=True)


class RequestCopies:
    """Either side of a pair may come first, so news may wait for its request."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._known, self._ended = WeakSet[TextRequest](), WeakSet[TextRequest]()
        self._own: dict[bytes | None, deque[tuple[ref[TextRequest], Asked]]] = {}
        self._announced: dict[bytes | None, deque[Announcement]] = {}
        self._early: dict[int, list[News]] = {}  # for those that have no copy yet
        self._paired: dict[int, ref[TextRequest]] = {}

    def __contains__(self, request: TextRequest) -> bool:
        return request in self._known

    def add(self, request: TextRequest, asked: Asked) -> None:
        self._known.add(request)
        self._own.setdefault(asked.queue, deque()).append((ref(request), asked))
        self._pair(asked.queue)

    def hear(self, announcements: Iterable[Announcement], news: Iterable[News]) -> None:
        for each in announcements:
            self._early[each.number] = []
            self._announced.setdefault(each.asked.queue, deque()).append(each)
            self._pair(each.asked.queue)
        for item in news:
            self._deliver(item)

    def check_go_on(self, awaited: Sequence[TextRequest]) -> None:
        if any(each.is_awaited and each in awaited for each in self._ended):
            raise diverged("rank 0 has closed a reply that this rank still reads")

    def _pair(self, queue: bytes | None) -> None:
        if queue not in self._own or queue not in self._announced:
            return
        (weak, asked), first = self._own[queue].popleft(), self._announced[queue].popleft()
        for queues in self._own, self._announced:
            if not queues[queue]:
                del queues[queue]
        if asked != first.asked:
            raise diverged("this rank's prompt or options are not those of rank 0")
        if request := weak():
            request.sampling = first.sampling
        self._paired[first.number] = weak
        for item in self._early.pop(first.number):
            self._deliver(item)

    def _deliver(self, news: News) -> None:
        if news.number in self._early:
            self._early[news.number].append(news)
            return
        weak = self._paired.pop(news.number) if news.is_over else self._paired[news.number]
        if (request := weak()) is None:
            return
        for place, token in enumerate(news.tokens):
            request.add(token, self._clock(), *news.logprobs[place : place + 1])
        request.error = request.error or news.error
        if news.is_over and not request.is_over:
            self._ended.add(request)
