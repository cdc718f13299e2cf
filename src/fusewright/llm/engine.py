"""Runs one batch for all readers. It has no thread: whoever waits for a token takes a step."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fusewright.core.system import forking
from fusewright.llm.plans import Plans
from fusewright.llm.requests import TextRequest
from fusewright.llm.runner import Arrival, StepRunner
from fusewright.llm.scheduler import BatchScheduler

_PATIENCE_SECONDS = 0.5  # in case an interrupt kept the thread that took a step from saying so


class EngineLoad(NamedTuple):
    running: int  # requests
    waiting: int
    pages_held: int  # without those that only keep a prefix
    pages: int  # for all windows; recurrent states are none


class Engine:
    def __init__(self, plans: Plans) -> None:
        self.plans, self.runner = plans, StepRunner(plans)
        self.scheduler = BatchScheduler(plans.sizes)
        self._turn, self._stepped, self._turns = forking.lock(), forking.lock(), 0
        self._news = threading.Condition(self._stepped)
        self._arrivals: deque[TextRequest] = deque()
        self._queued: deque[tuple[list[TextRequest], Arrival]] = deque()
        self._is_torn = False  # by an exception or a fork, in the middle of a step
        self._submitted = WeakKeyDictionary[TextRequest, None]()  # in order, for a fresh start
        self._has_dropped, self._is_resting = False, True

    @property
    def load(self) -> EngineLoad:
        """Any thread may ask."""
        scheduler = self.scheduler
        coming = {each for each in self._arrivals.copy() if each not in scheduler}
        waiting = sum(not each.is_over for each in coming.union(scheduler.waiting.copy()))
        pools = [pool for pool in scheduler.pools if pool is not scheduler.states]
        pages, free = sum(pool.size for pool in pools), sum(pool.available for pool in pools)
        return EngineLoad(len(scheduler.running), waiting, pages - free, pages)

    def submit(self, request: TextRequest) -> None:
        """Any thread may call, and does not wait. Steps then take the request to its end."""
        request.wanted, self._submitted[request] = request.end, None
        self._arrivals.append(request)

    def drop(self, request: TextRequest) -> None:
        """Ends a request and takes its pages back, now or when the step under way is done."""
        request.is_dropped = True
        if request in self.scheduler:
            self._has_dropped = True
            self._sweep()

    def advance(self) -> bool:
        """Takes a step, or waits for another thread's. False once no request is left in it."""
        self._advance(self._turns)
        return not self._is_resting or bool(self._arrivals)

    def wait_for(self, requests: Sequence[TextRequest]) -> None:
        """Returns once each has the length that is `wanted` of it, or is over."""
        left, is_first = deque(requests), True
        while left:
            turns = self._turns
            if not left[0].is_awaited:
                left.popleft()
                continue
            if is_first or left[0] not in self.scheduler:
                is_first = False
                self._arrivals.extend(left)
            self._advance(turns)

    def _advance(self, turns: int) -> None:
        if self._take_turn(self.step):
            self._sweep()
            return
        with self._news:
            if turns == self._turns:
                self._news.wait(_PATIENCE_SECONDS)

    def _sweep(self) -> None:
        """A reply may be collected, and so dropped, in the middle of its own thread's step."""
        while self._has_dropped and not self._is_torn and self._take_turn(self._tidy):
            pass

    def _tidy(self) -> None:
        if not self._is_torn:
            self._is_torn, self._has_dropped = True, False
            self.scheduler.tidy()
            self.scheduler.purge()
            self._is_torn = False

    def _take_turn(self, work: Callable[[], None]) -> bool:
        """False if another thread has it. None waits for that, as its token may come first."""
        is_mine = True
        try:
            if is_mine := self._turn.acquire(blocking=False):
                work()
        finally:
            if is_mine:
                with suppress(RuntimeError):  # an interrupt came before it was taken
                    self._turn.release()
                with self._news:
                    self._turns += 1
                    self._news.notify_all()
        return is_mine

    def step(self) -> None:
        """Queues more work, and waits for as little as keeps the device `lookahead` steps ahead."""
        if self._is_torn:
            self._start_afresh()
        self._is_torn, self._is_resting = True, False
        while self._arrivals:
            if not (request := self._arrivals[0]).is_over:
                self.scheduler.add(request)
            self._arrivals.popleft()  # only now, so that an interrupt does not lose it
        work = self.scheduler.schedule()
        self._is_resting = not (work.blocks or work.rows or self._queued)
        if self._is_resting:
            self.runner.rest()
        self.runner.read(work.blocks)
        if work.rows:
            arrival = self.runner.decode(work.rows, self._collect)
            self._queued.append(([each.request for each in work.rows], arrival))
        ahead = self.plans.compiler.device.lookahead
        self._collect(ahead if work.rows else max(len(self._queued) - 1, 0))
        self._is_torn = False

    def _collect(self, leaving: int = 0) -> None:
        while len(self._queued) > leaving:
            requests, arrival = self._queued.popleft()
            tokens, now = arrival(), self.plans.clock()
            for request, (token, logprobs) in zip(requests, tokens, strict=True):
                request.add(token, now, logprobs)

    def _start_afresh(self) -> None:
        """No page can be trusted. Readers ask again, and the texts so far are read anew."""
        self._queued.clear()
        self.runner.reset()
        submitted = [each() for each in self._submitted.keyrefs()]  # other threads may add to it
        self._arrivals.extendleft(filter(None, reversed(submitted)))
        self.scheduler = BatchScheduler(self.plans.sizes)
