"""A request's options for choosing its tokens, and the words that tell them to the device."""

from __future__ import annotations

import secrets
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.llm import arguments

WORDS = 5  # of a row's options

_COLDEST = 1e-20  # logits divided by less may overflow
_HOTTEST, _LEAST_SHARE = 1e30, 1e-30  # float32 would make infinity and 0 of more extreme ones


@dataclass(frozen=True)
class Sampling:
    """Temperature applies first, then top-k, then top-p. Tokens that tie stay or go together."""

    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int | None = None  # drawn once if left out, so that a reply can be made again

    def __post_init__(self) -> None:
        if arguments.real("temperature", self.temperature) < 0:
            arguments.refuse("temperature", "0 or more", self.temperature)
        arguments.whole("top_k", self.top_k, 0)
        if not 0 < arguments.real("top_p", self.top_p) <= 1:
            arguments.refuse("top_p", "above 0 and at most 1", self.top_p)
        seed = secrets.randbits(64) if self.seed is None else self.seed
        object.__setattr__(self, "seed", arguments.whole("seed", seed, 0, 2**64 - 1))

    @property
    def is_greedy(self) -> bool:
        return float(self.temperature) < _COLDEST

    def words(self) -> Array:
        """A row of `draw`'s options, up to the counter. Zeros take the likeliest token."""
        if self.is_greedy:
            return np.zeros(WORDS, np.int32)
        assert self.seed is not None
        reals = min(float(self.temperature), _HOTTEST), max(float(self.top_p), _LEAST_SHARE)
        wholes = min(int(self.top_k), 2**31 - 1), *divmod(self.seed, 2**32)
        parts = np.array(reals, np.float32), np.array(wholes, np.uint32)
        return np.concatenate([each.view(np.int32) for each in parts])
