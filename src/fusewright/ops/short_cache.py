"""Attention in a window, over a cache that holds only the latest tokens.

Counts of tokens are int64 [batch, 1], and positions in the text are int64 [batch, any].
"""

import math
from dataclasses import dataclass

from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy


@dataclass(frozen=True)
class RingCache:
    """A token keeps its row until it is overwritten, so a step writes only what is new."""

    capacity: int

    def rows(self, places: Proxy, count: Proxy) -> Proxy:
        return b.apply(Op.REM, places, self.capacity)

    def contents(self, count: Proxy) -> Proxy:
        """The position that each row holds, or a negative one."""
        last = count - 1
        return last - self.rows(last + self.capacity - b.positions((1, self.capacity), 1), count)


@dataclass(frozen=True)
class Queue:
    """Tokens lie in order from row 0. When it is full, all that are outside the window leave."""

    capacity: int
    window: int

    def _first(self, count: Proxy) -> Proxy:
        step = self.capacity - self.window + 1
        return (b.maximum(count - self.capacity, 0) + (step - 1)) / step * step

    def rows(self, places: Proxy, count: Proxy) -> Proxy:
        return places - self._first(count)

    def contents(self, count: Proxy) -> Proxy:
        places = self._first(count) + b.positions((1, self.capacity), 1)
        return b.where(places < count, places, -1)


def _taken(x: Proxy, rows: Proxy, axis: int = 2) -> Proxy:
    """Each batch entry's rows along an axis. One that is out of range gives the nearest."""
    shape = b.with_extent(x.shape, axis, rows.shape[1])
    return b.gather_elements(
        x, b.arrange(b.clip(rows, 0, x.shape[axis] - 1), shape, [0, axis]), axis
    )


def _by_row(test: Proxy) -> Proxy:
    return b.reshape(test, (test.shape[0], 1, test.shape[1], 1))


@dataclass(frozen=True)
class CacheStep:
    """Tokens enter a cache that had seen `before` of them. Any past `after` are padding."""

    layout: RingCache | Queue
    before: Proxy
    after: Proxy

    def _remembered(self, past: Proxy, places: Proxy) -> Proxy:
        return b.where(_by_row(places >= 0), _taken(past, self.layout.rows(places, self.before)), 0)

    def written(self, past: Proxy, new: Proxy) -> Proxy:
        """The cache after this step, as an update."""
        if isinstance(self.layout, RingCache) and new.shape[2] == 1:
            return b.update(past, new, 2, _by_row(self.layout.rows(self.before, self.before)))
        places = self.layout.contents(self.after)
        fresh = _taken(new, places - self.before)
        whole = b.where(_by_row(places >= self.before), fresh, self._remembered(past, places))
        return (
            b.update(past, whole, 2, b.constant(0)) if isinstance(self.layout, RingCache) else whole
        )

    def reach(self, window: int, tokens: int) -> Proxy:
        """The positions that some query sees: those of `extended`."""
        return self.before - (window - 1) + b.positions((1, window - 1 + tokens), 1)

    def extended(self, past: Proxy, new: Proxy, window: int) -> Proxy:
        """The new rows after the `window - 1` that precede them, which this step may evict."""
        return b.concat([self._remembered(past, self.reach(window, 0)), new], 2)


def bias_at(bias: Proxy, places: Proxy) -> Proxy:
    """The columns of a bias that has one for each position in the text."""
    return _taken(b.broadcast_to(bias, b.with_extent(bias.shape, 0, places.shape[0])), places, 3)


def from_position(scores: Proxy, places: Proxy, first: Proxy | int) -> Proxy:
    """Masks the keys whose positions are before `first`."""
    return b.where(b.arrange(places >= first, scores.shape, [0, 3]), scores, -math.inf)
