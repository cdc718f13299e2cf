"""A request's options for choosing its tokens, and the words that tell them to the device."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import InputError
from fusewright.llm import arguments
from fusewright.ops.routines.logprobs import MOST_LOGPROBS
from fusewright.ops.routines.penalties import MOST_BIASES

WORDS, PENALTY_WORDS = 6, 4  # of a row's options

_COLDEST = 1e-20  # logits divided by less may overflow
_HOTTEST, _LEAST_SHARE = 1e30, 1e-30  # float32 would make infinity and 0 of more extreme ones
_MOST_BIAS, _MOST_PENALTY = 100, 2  # as in OpenAI's protocol
_MOST_DIGITS = 10  # of a token's id


@dataclass(frozen=True)
class Sampling:
    """The order is transformers': biases, penalties, temperature, top-k, top-p and min-p.

    Tokens that tie stay or go together.
    """

    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int | None = None  # drawn once if left out, so that a reply can be made again
    min_p: float = 0.0  # of the likeliest token's probability
    repetition_penalty: float = 1.0  # for the tokens of the prompt and of the reply
    presence_penalty: float = 0.0  # these two are for those of the reply
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None  # ids may also be strings, as JSON has them
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if arguments.real("temperature", self.temperature) < 0:
            arguments.refuse("temperature", "0 or more", self.temperature)
        arguments.whole("top_k", self.top_k, 0)
        if not 0 < arguments.real("top_p", self.top_p) <= 1:
            arguments.refuse("top_p", "above 0 and at most 1", self.top_p)
        _between("min_p", self.min_p, 0, 1)
        if arguments.real("repetition_penalty", self.repetition_penalty) <= 0:
            arguments.refuse("repetition_penalty", "above 0", self.repetition_penalty)
        _between("presence_penalty", self.presence_penalty, -_MOST_PENALTY, _MOST_PENALTY)
        _between("frequency_penalty", self.frequency_penalty, -_MOST_PENALTY, _MOST_PENALTY)
        if self.logprobs is not None:
            arguments.whole("logprobs", self.logprobs, 0, MOST_LOGPROBS)
        arguments.flag("ignore_eos", self.ignore_eos)
        seed = secrets.randbits(64) if self.seed is None else self.seed
        object.__setattr__(self, "seed", arguments.whole("seed", seed, 0, 2**64 - 1))
        object.__setattr__(self, "logit_bias", _biases(self.logit_bias))

    @property
    def is_greedy(self) -> bool:
        return float(self.temperature) < _COLDEST

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def check_tokens(self, vocabulary: int) -> None:
        if (token := max(self.logit_bias or (), default=0)) >= vocabulary:
            raise InputError(
                f"logit_bias has the token {token:,}, past the {vocabulary:,} known to the model"
            )

    def words(self) -> Array:
        """A row of `draw`'s options, up to the counter. Zeros take the likeliest token."""
        if self.is_greedy:
            return np.zeros(WORDS, np.int32)
        assert self.seed is not None
        temperature = min(float(self.temperature), _HOTTEST)
        gap = -temperature * math.log(self.min_p) if self.min_p else math.inf
        reals = temperature, max(float(self.top_p), _LEAST_SHARE), gap
        wholes = min(int(self.top_k), 2**31 - 1), *divmod(self.seed, 2**32)
        return _words(reals, wholes)

    def penalty_words(self) -> Array:
        """A row of `penalise`'s options, up to the mask's. Zeros change nothing."""
        repetition = min(max(float(self.repetition_penalty), _LEAST_SHARE), _HOTTEST)
        reals = repetition, float(self.presence_penalty), float(self.frequency_penalty)
        return _words(reals if self.has_penalties else (0, 0, 0), [len(self.logit_bias or ())])

    def bias_words(self) -> Array:
        """The start of a history for `penalise`."""
        biases, words = self.logit_bias or {}, np.zeros((2, MOST_BIASES), np.int32)
        words[:, : len(biases)] = _words([*biases.values()], [*biases]).reshape(2, -1)[::-1]
        return words.reshape(-1)


def _words(reals: Sequence[float], wholes: Sequence[int]) -> Array:
    parts = np.array(reals, np.float32), np.array(wholes, np.uint32)
    return np.concatenate([each.view(np.int32) for each in parts])


def _between(name: str, value: object, least: float, most: float) -> float:
    if not least <= (number := arguments.real(name, value)) <= most:
        arguments.refuse(name, f"from {least} to {most}", value)
    return number


def _biases(given: object) -> dict[int, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        arguments.refuse("logit_bias", "a mapping from token ids to numbers", given)
    if len(given) > MOST_BIASES:
        raise InputError(f"logit_bias has {len(given):,} tokens, and may have {MOST_BIASES:,}")
    biases = {}
    for key, bias in given.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) <= _MOST_DIGITS
        token = arguments.whole("a key of logit_bias", int(key) if is_digits else key, 0, 2**31 - 1)
        biases[token] = _between(f"logit_bias[{token}]", bias, -_MOST_BIAS, _MOST_BIAS)
    return biases or None
