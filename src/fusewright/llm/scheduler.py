"""Continuous batching: decides what each step reads and decodes, and who holds which pages."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from fusewright.llm.pages import SPARE, PagePool
from fusewright.llm.requests import TextRequest
from fusewright.llm.sizes import RECURRENT, Sizes

_OPENING = 8  # of a prompt's last tokens, which open a reply and may differ in a chat's next turn


@dataclass(eq=False)
class Running:
    """A request with its pages. It counts what steps will have done, once they have all run."""

    request: TextRequest
    tables: list[list[int]]  # for each pool, the page of each stretch of the text
    passed: list[int]  # for each pool, how many of those its window has left behind
    cached: int  # tokens whose keys and values are in its pages
    published: int  # pages
    known: int  # the tokens that it came with. The last of them starts the decoding.
    # Borders, in pages, at which later texts are likely to part from this one.
    forks: tuple[int, ...] = ()
    latest: bytes = b""  # the key of its last snapshot at any other border


@dataclass
class Work:
    """A prompt step, and then a decode step."""

    blocks: list[tuple[Running, int]] = field(default_factory=list)  # each with its first position
    rows: list[Running] = field(default_factory=list)  # each decodes its position `cached - 1`


class BatchScheduler:
    """First come, first served. When pages run out, the youngest gives its own up, and waits.

    Steps run in order, so a page may change hands while the steps that used it are still queued.

    A recurrent state changes in place. To leave a snapshot at a page's border, it goes on in a new
    slot, and the old one is published as a full page is. Only from there can a prefix be reused.
    """

    def __init__(self, sizes: Sizes) -> None:
        self._sizes, self._page = sizes, sizes.page
        self.pools = [PagePool(range(sizes.spare, each.pages)) for each in sizes.pools]
        is_recurrent = any(each.window == RECURRENT for each in sizes.pools)
        self.states = self.pools[-1] if is_recurrent else None
        self.running: list[Running] = []  # the oldest first
        self.waiting: deque[TextRequest] = deque()
        self._leaving: list[TextRequest] = []  # with no pages, but with tokens still on their way
        self._due: dict[TextRequest, int] = {}  # its length, once the steps so far have reported

    def add(self, request: TextRequest) -> None:
        if request not in self._due:
            self._due[request] = len(request.tokens)
            self.waiting.append(request)

    def __contains__(self, request: TextRequest) -> bool:
        return request in self._due

    def schedule(self) -> Work:
        """The caller must run it, and add each row's token to its request sooner or later."""
        self.tidy()
        work, place = Work(), 0
        while place < len(self.running) or self._admit():
            self._advance(self.running[place], work)
            place += 1
        return work

    def tidy(self) -> None:
        """Takes back the pages that are no longer needed."""
        for each in list(self.running):
            request = each.request
            self._publish(each)
            is_due = self._due[request] in (request.end, request.renewal)
            if request.is_over or request.is_neglected or is_due:
                self._evict(each)
                self._leaving.append(request)
            else:
                self._slide(each)
        leaving, self._leaving = self._leaving, []
        for request in leaving:
            if not request.is_over and self._due[request] > len(request.tokens):
                self._leaving.append(request)
            elif request.is_over or request.is_neglected:
                del self._due[request]
            elif len(request.tokens) == request.renewal:  # it keeps its turn
                self.waiting.appendleft(request)
            else:  # its reader has come back
                self.waiting.append(request)

    def purge(self) -> None:
        """Forgets those that ended as they waited. It looks through the queue, as no step does."""
        for request in [each for each in self.waiting if each.is_over]:
            del self._due[request]
        self.waiting = deque(each for each in self.waiting if each in self._due)

    def _advance(self, each: Running, work: Work) -> None:
        """Those that it takes pages from are younger, and so have no part in the work yet."""
        is_first = True
        while each.cached < each.known - 1:
            if len(work.blocks) == self._sizes.prompts[-1] or not self._grow(each, is_first):
                return
            work.blocks.append((each, each.cached))
            each.cached, is_first = min(each.cached + self._page, each.known - 1), False
            self._publish(each)
        if self._grow(each, is_first):
            each.cached += 1
            self._due[each.request] += 1
            work.rows.append(each)

    def _grow(self, each: Running, may_evict: bool) -> bool:
        """Whether it has pages for its next position, or could get them."""
        if not self.pools or each.cached < len(each.tables[0]) * self._page:
            return True
        kept = self.states if self._keeps_its_slot(each) else None
        while not all(pool.available or pool is kept for pool in self.pools):
            if not may_evict:
                return False
            self._evict(youngest := self.running[-1])
            self.waiting.appendleft(youngest.request)
            if youngest is each:
                return False
        for pool, table in zip(self.pools, each.tables, strict=True):
            table.append(pool.hold(table[-1]) if pool is kept else pool.take())
        return True

    def _keeps_its_slot(self, each: Running) -> bool:
        """At a border. A snapshot is never written to, and nobody is evicted to make one."""
        table = each.tables[-1]
        if not self.states or not table or self.states.is_published(table[-1]):
            return False
        is_wanted = len(table) in each.forks or len(table) >= (each.known - 1) // self._page
        return not (is_wanted and self.states.available)

    def _admit(self) -> bool:
        """Only once the prompts before it have all their pages, so that what is left is known."""
        while self.waiting and self.waiting[0].is_over:
            del self._due[self.waiting.popleft()]
        if not self.waiting or len(self.running) == self._sizes.sequences:
            return False
        request = self.waiting[0]
        is_reading = any(each.cached < each.known for each in self.running)
        if is_reading or self._due[request] > len(request.tokens):
            return False
        request.renew()
        count = self._reusable(request)
        passed = self._sizes.passed(count * self._page)
        keys = [[request.key(n, self._page) for n in range(first, count)] for first in passed]
        pages = -(-len(request.tokens) // self._page)
        for pool, shared, size in zip(self.pools, keys, self._sizes.pools, strict=True):
            # These will soon want one more, and would take it from this one.
            growing = sum(len(x.tables[0]) * self._page < x.request.end - 1 for x in self.running)
            needed = sum(map(pool.is_idle, shared)) + min(pages - count, size.held)
            if self.running and needed + growing * (pool is not self.states) > pool.available:
                return False
        tables = [
            [SPARE] * first + [*map(pool.share, shared)]
            for pool, first, shared in zip(self.pools, passed, keys, strict=True)
        ]
        self.waiting.popleft()
        each = Running(request, tables, passed, count * self._page, count, len(request.tokens))
        if self.states:
            common = self._found(request, self.pools[:-1])
            each.forks = common, (request.prompt - _OPENING) // self._page
        self.running.append(each)
        return True

    def _reusable(self, request: TextRequest) -> int:
        return self._found(request, self.pools)

    def _found(self, request: TextRequest, pools: list[PagePool]) -> int:
        """The most pages from the start after which the first pools have all that they look at."""
        best, found_from = 0, [0] * len(pools)
        for number in range((len(request.tokens) - 1) // self._page if pools else 0):
            key = request.key(number, self._page)
            for place, pool in enumerate(pools):
                if pool.find(key) is None:
                    found_from[place] = number + 1
            passed = self._sizes.passed((number + 1) * self._page)
            if all(found <= first for found, first in zip(found_from, passed, strict=False)):
                best = number + 1
        return best

    def _publish(self, each: Running) -> None:
        """Only the page after a state's slot can tell that the state has left it."""
        done = min(each.cached - 1 if self.states else each.cached, len(each.request.tokens))
        for number in range(each.published, done // self._page if self.pools else 0):
            key, each.published = each.request.key(number, self._page), number + 1
            for pool, table in zip(self.pools, each.tables, strict=True):
                if table[number] not in (SPARE, *table[number + 1 : number + 2]):
                    pool.publish(table[number], key)
                    if pool is self.states and each.published not in each.forks:
                        pool.forget(each.latest)  # lest one reply push out all others' snapshots
                        each.latest = key

    def _slide(self, each: Running) -> None:
        passed = self._sizes.passed(each.cached)
        if self.states:  # a snapshot's key waits for tokens that are on their way
            passed[-1] = min(passed[-1], each.published)
        if passed != each.passed:
            for pool, table, old, new in zip(
                self.pools, each.tables, each.passed, passed, strict=True
            ):
                for number in range(old, new):
                    pool.release(table[number])
                    table[number] = SPARE
            each.passed = passed

    def _evict(self, each: Running) -> None:
        """A text's last pages go first, since a prefix is of no use without its start."""
        self.running.remove(each)
        for pool, table, first in zip(self.pools, each.tables, each.passed, strict=True):
            for page in reversed(table[first:]):
                pool.release(page)
