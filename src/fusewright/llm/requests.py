"""A reply in the making: what was asked for, its tokens so far, and how far it has been read."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Container, Sequence

from fusewright.llm.sampling import Sampling

MOST_UNREAD = 64  # tokens that are made ahead of a reader, who may never come back


class TextRequest:
    """Its tokens follow from its prompt and its seed alone, so it can lose its pages and go on."""

    def __init__(
        self,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling,
        stops: Container[int] = (),
        variant: int = 0,
    ) -> None:
        """Equal tokens have equal keys and values only in requests of one `variant`."""
        self.tokens, self.prompt, self.end = list(prompt), len(prompt), len(prompt) + count
        self.sampling, self._stops = sampling, stops
        self.times: list[float] = []  # at which the tokens after the prompt came
        self.wanted = 0  # the length that its reader waits for; any thread may set these two
        self.is_dropped = False
        self._digests = [variant.to_bytes(32, "little")]

    @property
    def stopped(self) -> bool:
        return len(self.tokens) > self.prompt and self.tokens[-1] in self._stops

    @property
    def is_over(self) -> bool:
        return self.is_dropped or len(self.tokens) == self.end or self.stopped

    @property
    def is_awaited(self) -> bool:
        return len(self.tokens) < self.wanted and not self.is_over

    @property
    def is_neglected(self) -> bool:
        return len(self.tokens) >= self.wanted + MOST_UNREAD

    def add(self, token: int, time: float) -> None:
        """A device that runs ahead makes a few tokens past the end."""
        if not self.is_over:
            self.times[len(self.tokens) - self.prompt :] = [time]
            self.tokens.append(token)

    def key(self, number: int, page: int) -> bytes:
        """Stands for all the tokens up to the end of a page."""
        while (done := len(self._digests) - 1) <= number:
            tokens = array("i", self.tokens[done * page : (done + 1) * page])
            self._digests.append(hashlib.sha256(self._digests[-1] + tokens.tobytes()).digest())
        return self._digests[number + 1]
