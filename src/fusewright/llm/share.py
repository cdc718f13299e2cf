"""A rank's part of a model whose heads and inner columns are spread over several."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.errors import UnsupportedError
from fusewright.graph import builder as b
from fusewright.ops.collectives import all_reduce


class Share(NamedTuple):
    rank: int = 0
    count: int = 1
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
