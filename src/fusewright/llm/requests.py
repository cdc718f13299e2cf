"""A reply in the making: what was asked for, its tokens so far, and how far it has been read."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from fusewright.core.dtypes import Array
from fusewright.errors import InputError
from fusewright.llm.grammars import Constraint, Grammar
from fusewright.llm.sampling import Sampling

MOST_UNREAD = 64  # tokens that are made ahead of a reader, who may never come back


class TokenLogprobs(NamedTuple):
    """Natural logarithms of the model's own probabilities, before any option applies."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens with theirs, in falling order


class TextRequest:
    """Its tokens follow from its prompt and its seed alone, so it can lose its pages and go on."""

    def __init__(
        self,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling,
        stops: Container[int] = (),
        variant: int = 0,
        grammar: Grammar | None = None,
        renewal: int = 0,
    ) -> None:
        """Equal tokens have equal keys and values only in requests of one `variant`.

        A text that grows to the length `renewal` is read again, as a prompt of the next variant.
        """
        self.tokens, self.prompt, self.end = list(prompt), len(prompt), len(prompt) + count
        self.sampling = sampling
        self._stops = () if sampling.ignore_eos and not grammar else stops  # a grammar must end
        self.constraint = Constraint(grammar, self.prompt) if grammar else None
        self.changes_logits = bool(grammar or sampling.has_penalties or sampling.logit_bias)
        self.logprobs: list[TokenLogprobs] = []  # of the tokens after the prompt, if asked for
        self.error: Exception | None = None  # which ended it, and is for its reader to raise
        # Asked after each token but a stop token, in the thread that takes the step.
        self.until: Callable[[], bool] | None = None
        self.is_cut = False  # `until` has said that it is complete
        self.times: list[float] = []  # at which the tokens after the prompt came
        self.wanted = 0  # the length that its reader waits for; any thread may set these two
        self.is_dropped = False
        self.renewal = renewal if renewal > self.prompt else 0
        self.read_as = self.prompt  # the length of prompt that its keys are made for
        self._variant, self._digests = variant, list[bytes]()

    @property
    def stopped(self) -> bool:
        return len(self.tokens) > self.prompt and self.tokens[-1] in self._stops

    @property
    def is_over(self) -> bool:
        is_ended = self.is_dropped or self.is_cut or self.error is not None
        return is_ended or len(self.tokens) == self.end or self.stopped

    @property
    def is_awaited(self) -> bool:
        return len(self.tokens) < self.wanted and not self.is_over

    @property
    def is_neglected(self) -> bool:
        return len(self.tokens) >= self.wanted + MOST_UNREAD

    def add(self, token: int, time: float, logprobs: TokenLogprobs | None = None) -> None:
        """A device that runs ahead makes a few tokens past the end."""
        if self.is_over:
            return
        place = len(self.tokens) - self.prompt
        self.times[place:] = [time]
        if logprobs:
            self.logprobs[place:] = [logprobs]
        self.tokens.append(token)  # last, since other threads go by it
        if self.until and not self.stopped:
            try:
                self.is_cut = self.until()
            except Exception as error:  # the thread may be another reply's
                self.error = error

    def allowed(self) -> Array | None:
        """The mask of its grammar for the next token, or None if it is over, as it then may be."""
        assert self.constraint
        try:
            return None if self.is_over else self.constraint.allowed(self.tokens)
        except InputError as error:
            self.error = error.with_traceback(None)
            return None

    def renew(self) -> None:
        """If it is due. It must hold no pages."""
        if len(self.tokens) == self.renewal:
            self._variant, self._digests = self._variant + 1, []
            self.read_as, self.renewal = self.renewal, 0

    def key(self, number: int, page: int) -> bytes:
        """Stands for all the tokens up to the end of a page."""
        while (done := len(self._digests)) <= number:
            before = self._digests[-1] if done else self._variant.to_bytes(32, "little")
            tokens = array("i", self.tokens[done * page : (done + 1) * page])
            self._digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return self._digests[number]
