"""Runs one batch for all readers. It has no thread: whoever waits for a token takes a step."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from fusewright.core.system import forking
from fusewright.llm.plans import Plans
from fusewright.llm.requests import TextRequest
from fusewright.llm.runner import StepRunner
from fusewright.llm.scheduler import BatchScheduler

_PATIENCE_SECONDS = 0.5  # in case an interrupt kept the thread that took a step from saying so


class Engine:
    def __init__(self, plans: Plans) -> None:
        self.plans, self.runner, self.scheduler = (
            plans,
            StepRunner(plans),
            BatchScheduler(plans.sizes),
        )
        self._turn, self._stepped, self._turns = forking.lock(), forking.lock(), 0
        self._news = threading.Condition(self._stepped)
        self._arrivals: deque[TextRequest] = deque()
        self._queued: deque[tuple[list[TextRequest], Callable[[], list[int]]]] = deque()
        self._is_torn = False  # by an exception or a fork, in the middle of a step
        self._resets = 0

    def wait_for(self, requests: Sequence[TextRequest]) -> None:
        """Returns once each has the length that is `wanted` of it, or is over."""
        left, resets = deque(requests), None
        while left:
            turns = self._turns
            if not left[0].is_awaited:
                left.popleft()
                continue
            if resets != self._resets or left[0] not in self.scheduler:
                resets = self._resets
                self._arrivals.extend(left)
            if not self._take_turn():
                with self._news:
                    if turns == self._turns:
                        self._news.wait(_PATIENCE_SECONDS)

    def _take_turn(self) -> bool:
        """False if another thread has it. None waits for that, as its token may come first."""
        is_mine = True
        try:
            if is_mine := self._turn.acquire(blocking=False):
                self.step()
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
        self._is_torn = True
        while self._arrivals:
            self.scheduler.add(self._arrivals.popleft())
        work = self.scheduler.schedule()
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
            for request, token in zip(requests, tokens, strict=True):
                request.add(token, now)

    def _start_afresh(self) -> None:
        """No page can be trusted. Readers ask again, and their texts so far are read anew."""
        self._queued.clear()
        self.runner.reset()
        self.scheduler = BatchScheduler(self.plans.sizes)
        self._resets += 1
