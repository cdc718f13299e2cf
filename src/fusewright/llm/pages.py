"""Hands out the pages of a KV cache, and keeps those of finished texts until they are needed."""

from __future__ import annotations

from collections import Counter, OrderedDict

SPARE = 0  # a page that no sequence owns, for table entries that stand for no keys


class PagePool:
    """A page is free, held by sequences, or idle: held by none, but still found by its key."""

    def __init__(self, pages: range) -> None:
        self.size = len(pages)
        self._free = list(reversed(pages))  # the low ones first: a host lends the rest for nothing
        self._holders = Counter[int]()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the first to be evicted comes first
        self._keys: dict[int, bytes] = {}
        self._found: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        """An empty page. One must be available."""
        if not self._free:
            self.forget(self._keys[next(iter(self._idle))])
        return self.hold(self._free.pop())

    def publish(self, page: int, key: bytes) -> None:
        """Lets others find a page that is full. Of two with the same contents, the first counts."""
        if key not in self._found:
            self._found[key], self._keys[page] = page, key

    def find(self, key: bytes) -> int | None:
        return self._found.get(key)

    def is_published(self, page: int) -> bool:
        return page in self._keys

    def share(self, key: bytes) -> int:
        return self.hold(self._found[key])

    def hold(self, page: int) -> int:
        """Once more, which takes one more release."""
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page

    def forget(self, key: bytes) -> None:
        """Frees the page with this key, if there is an idle one."""
        if key in self._found and self.is_idle(key):
            page = self._found.pop(key)
            del self._idle[page], self._keys[page]
            self._free.append(page)

    def is_idle(self, key: bytes) -> bool:
        return self._found[key] in self._idle

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._keys:
            self._idle[page] = None
        else:
            self._free.append(page)
