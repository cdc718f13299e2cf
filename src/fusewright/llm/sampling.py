"""Chooses each row's next token on the device, by its own options and with no sort."""

from __future__ import annotations

import math
import secrets
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.llm import arguments
from fusewright.ops.routines.thresholds import GROUP, thresholds

WORDS = 5  # of a row's options

_BELOW_ONE = 1 - 2.0**-24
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
        """A row of `draw`'s options. Zeros take the likeliest token."""
        if self.is_greedy:
            return np.zeros(WORDS, np.int32)
        assert self.seed is not None
        reals = min(float(self.temperature), _HOTTEST), max(float(self.top_p), _LEAST_SHARE)
        wholes = min(int(self.top_k), 2**31 - 1), *divmod(self.seed, 2**32)
        parts = np.array(reals, np.float32), np.array(wholes, np.uint32)
        return np.concatenate([each.view(np.int32) for each in parts])


def likeliest(logits: b.Proxy) -> b.Proxy:
    """The int64 [rows, 1] tokens for float32 [rows, vocabulary] logits."""
    return _arg_max(_in_groups(logits))


def draw(logits: b.Proxy, counters: b.Proxy, options: b.Proxy) -> b.Proxy:
    """As `likeliest`, by int32 [rows, WORDS] options. Each of [rows, 1] counters draws afresh."""
    columns = b.split(b.unsqueeze(options, -1), 1, WORDS)
    temperature, high, low = columns[0].bitcast(DType.F32), columns[3], columns[4]
    groups = _in_groups(logits)
    peak, least = (b.unsqueeze(each, 1, 2) for each in thresholds(groups, options))
    scaled = b.where(groups < least, -math.inf, (groups - peak) * (1 / temperature))
    # With Gumbel noise added, the greatest is distributed as the softmax.
    noisy = scaled - b.log(_exponential(groups, b.unsqueeze(counters, -1), high, low))
    chosen = _arg_max(b.where(temperature > 0, noisy, groups))
    return b.minimum(chosen, logits.shape[1] - 1)  # a NaN may have spread to the padding


def _in_groups(logits: b.Proxy) -> b.Proxy:
    padded = b.pad(logits, 1, 0, -logits.shape[1] % GROUP, fill=-math.inf)
    return b.reshape(padded, (logits.shape[0], -1, GROUP))


def _arg_max(groups: b.Proxy) -> b.Proxy:
    _, group = b.top_k(b.reduce(Op.MAX, groups, -1), 1)
    _, column = b.top_k(b.squeeze(b.take_along(groups, b.unsqueeze(group, -1), 1), 1), 1)
    return group * GROUP + column


def _exponential(like: b.Proxy, *words: b.Proxy) -> b.Proxy:
    """Draws of mean 1, which are finest near 0, where they decide a rare token's chance."""
    counter, high, low = (each.bitcast(DType.U32) for each in words)
    outer = _mix(_mix(_mix(high) ^ low) + counter)
    places = b.reshape(b.positions([math.prod(like.shape[1:])], 0), like.shape[1:]).cast(DType.U32)
    bits = _mix(_mix(places + outer) ^ _mix(_mix(~outer) + high))
    return -b.log1p(-b.minimum((bits.cast(DType.F32) + 0.5) * 2.0**-32, _BELOW_ONE))


def _mix(x: b.Proxy) -> b.Proxy:
    """MurmurHash3's finaliser: a bijection in which each bit of `x` flips half of the result."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
