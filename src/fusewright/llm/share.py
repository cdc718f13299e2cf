"""A rank's part of a model whose heads and inner columns are spread over several."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.errors import UnsupportedError
from fusewright.graph import builder as b
from fusewright.ops.collectives import all_gather, all_reduce

_ROWS = 128  # of a block of scales, and of a tile


class Share(NamedTuple):
    rank: int = 0
    count: int = 1  # type: ignore[assignment]
    in_group: bool = False  # a group of one rank still runs its collectives

    def of(self, things: int, step: int, what: str) -> range:
        """As even a part as whole steps allow. The first rank's is the largest."""
        if (steps := -(-things // step)) < self.count:
            together = f", which go in groups of {step}" if step > 1 else ""
            raise UnsupportedError(f"{self.count} ranks cannot share {things} {what}{together}")
        least, more = divmod(steps, self.count)
        start, stop = (step * (n * least + min(n, more)) for n in (self.rank, self.rank + 1))
        return range(start, min(stop, things))

    def summed(self, x: b.Proxy) -> b.Proxy:
        return all_reduce(x) if self.in_group else x

    def tokens(self, vocabulary: int) -> range:
        """Its rows of the embedding and of the head. Only the last rank may have fewer."""
        most = self._most_tokens(vocabulary)
        if most * (self.count - 1) >= vocabulary:
            raise UnsupportedError(f"{self.count} ranks cannot share {vocabulary} tokens")
        return range(vocabulary)[self.rank * most :][:most]

    def gathered(self, logits: b.Proxy, vocabulary: int) -> b.Proxy:
        """Those of all ranks' `tokens`, side by side."""
        if not self.in_group:
            return logits
        rows, own = logits.shape
        every = all_gather(b.pad(logits, 1, 0, self._most_tokens(vocabulary) - own), self.count)
        return b.slice_axis(b.reshape(b.transpose(every, (1, 0, 2)), [rows, -1]), 1, 0, vocabulary)

    def _most_tokens(self, vocabulary: int) -> int:
        step = _ROWS if vocabulary >= _ROWS * self.count**2 else 1
        return min(-(-vocabulary // (self.count * step)) * step, vocabulary)
