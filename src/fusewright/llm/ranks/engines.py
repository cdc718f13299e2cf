"""Rank 0's engine, which alone schedules and samples, and that of the ranks that follow it.

Rank 0 names each plan of the model before it runs it, and ends each step with the new tokens. A
follower runs its own part of those plans, and gives the tokens to its own copies of the requests.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fusewright.core.system import forking
from fusewright.errors import DeviceError
from fusewright.llm.engine import Engine
from fusewright.llm.graphs import StepJob
from fusewright.llm.plans import Plans
from fusewright.llm.ranks.copies import Announcement, Fingerprints, News, RequestCopies, diverged
from fusewright.llm.ranks.group import FOR_EVER, PATIENCE, RankGroup
from fusewright.llm.requests import TextRequest
from fusewright.llm.runner import StepRunner
from fusewright.runtime.device import AnyArray

_SHARDED = "prompt", "decode"


class _Order(NamedTuple):
    announcements: list[Announcement]
    job: StepJob | None = None  # None ends a step
    news: Sequence[News] = ()
    is_resting: bool = False


class _RankEngine(Engine):
    """All ranks leave `wait_for` after the same step, whichever of their threads took it."""

    def __init__(self, plans: Plans, group: RankGroup, fingerprints: Fingerprints) -> None:
        super().__init__(plans)
        self._group, self._fingerprints = group, fingerprints
        self._thread, self._noting = threading.local(), forking.lock()

    def submit(self, request: TextRequest) -> None:
        self._note([request])
        super().submit(request)

    def wait_for(self, requests: Sequence[TextRequest]) -> None:
        self._note(requests)
        self._thread.awaited = requests
        try:
            super().wait_for(requests)
        finally:
            self._thread.awaited = ()

    def step(self) -> None:
        awaited = getattr(self._thread, "awaited", ())
        if not awaited or any(each.is_awaited for each in reversed(awaited)):
            self._step(awaited)

    def _note(self, requests: Sequence[TextRequest]) -> None:
        raise NotImplementedError

    def _step(self, awaited: Sequence[TextRequest]) -> None:
        raise NotImplementedError


class _Herald:
    """Tells the followers, and has what they are yet to be told of new requests."""

    def __init__(self, group: RankGroup) -> None:
        self.group, self.announcements = group, list[Announcement]()

    def tell(self, order: _Order) -> None:
        count = len(self.announcements)  # other threads add to them
        self.group.send(order._replace(announcements=self.announcements[:count]))
        del self.announcements[:count]


class _LeadingRunner(StepRunner):
    def __init__(self, plans: Plans, herald: _Herald) -> None:
        super().__init__(plans)
        self._herald = herald

    def run(self, job: StepJob, **feeds: AnyArray) -> dict[str, AnyArray]:
        if job.kind not in _SHARDED:
            return super().run(job, **feeds)
        with self._herald.group.failing_together():
            self._herald.tell(_Order([], job))
            return super().run(job, **feeds)


class LeadingEngine(_RankEngine):
    def __init__(self, plans: Plans, group: RankGroup, fingerprints: Fingerprints) -> None:
        super().__init__(plans, group, fingerprints)
        self._herald, self._count = _Herald(group), itertools.count()
        self.runner = _LeadingRunner(plans, self._herald)
        self._numbers = WeakKeyDictionary[TextRequest, int]()
        self._told: dict[TextRequest, int] = {}  # the lengths of those that have begun

    def warm(self) -> None:
        self.runner.warm()
        self._herald.tell(_Order([]))

    def _note(self, requests: Sequence[TextRequest]) -> None:
        with self._noting:
            for each in requests:
                if each not in self._numbers and not each.is_over:
                    number = self._numbers[each] = next(self._count)
                    asked = self._fingerprints.asked(each)
                    self._herald.announcements.append(Announcement(number, asked, each.sampling))

    def _step(self, awaited: Sequence[TextRequest]) -> None:
        Engine.step(self)
        with self._group.failing_together():
            self._herald.tell(_Order([], None, self._news_of_step(), self._is_resting))

    def _news_of_step(self) -> list[News]:
        for running in self.scheduler.running:
            self._told.setdefault(running.request, running.request.prompt)
        news = []
        for each, told in list(self._told.items()):
            is_over, tokens = each.is_over, each.tokens[told:]
            if is_over or tokens:
                logprobs = each.logprobs[told - each.prompt :]
                news.append(News(self._numbers[each], tokens, logprobs, is_over, each.error))
            if is_over:
                del self._told[each]
            else:
                self._told[each] += len(tokens)
        return news


class FollowingEngine(_RankEngine):
    def __init__(self, plans: Plans, group: RankGroup, fingerprints: Fingerprints) -> None:
        super().__init__(plans, group, fingerprints)
        self._copies = RequestCopies(plans.clock)
        self._inputs: dict[tuple[str, tuple[int, ...]], AnyArray] = {}

    def warm(self) -> None:
        self._step(())

    def follow(self) -> None:
        """Returns once rank 0 has ended in good order."""
        with self._turn, self._group.failing_together():
            while order := self._next_order(FOR_EVER):
                if order.job:
                    self._run(order.job)

    def _next_order(self, timeout: timedelta) -> _Order | None:
        try:
            order: _Order = self._group.receive(timeout)
        except DeviceError:
            if (ending := self._group.ending) and ending.leaver == 0:
                return None
            raise
        return order

    def _note(self, requests: Sequence[TextRequest]) -> None:
        with self._noting, self._group.failing_together():
            for each in requests:
                if each not in self._copies and not each.is_over:
                    self._copies.add(each, self._fingerprints.asked(each))

    def _step(self, awaited: Sequence[TextRequest]) -> None:
        self._arrivals.clear()
        with self._group.failing_together():
            with self._noting:
                self._copies.check_go_on(awaited)
            while True:
                order = self._next_order(PATIENCE)
                with self._noting:
                    if order is None:
                        raise diverged("rank 0 has ended, and this rank still wants a reply")
                    self._copies.hear(order.announcements, order.news)
                if order.job is None:
                    break
                self._run(order.job)
        self._is_resting = order.is_resting

    def _run(self, job: StepJob) -> None:
        """The plan takes rank 0's tokens and tables, so all inputs but the caches stay zero."""
        compiled, loaded = self.plans[job]
        feeds = {}
        for each in compiled.plan.inputs:
            if (key := (each.name, each.shape)) not in self._inputs:
                self._inputs[key] = self.plans.compiler.device.zeros(each.dtype, each.shape)
            feeds[each.name] = self._inputs[key]
        loaded.run(feeds)
