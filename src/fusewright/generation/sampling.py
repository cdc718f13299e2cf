"""Chooses the next token on the device, in parallel passes over the logits and with no sort."""

from __future__ import annotations

import math
import secrets
from dataclasses import dataclass

import numpy as np

from fusewright.dtypes import Array, DType
from fusewright.errors import InputError
from fusewright.graph import builder as b
from fusewright.graph.builder.functions import exp, log, log1p
from fusewright.graph.builder.tensor import positions
from fusewright.scalar import Op

_ROW = 1024  # logits that one block folds, before a second stage folds the rows
_DIGIT_BITS = 4  # of a threshold, that one pass finds
_SIGN = 1 << 31
_BELOW_ONE = 1 - 2.0**-24
_COLDEST = 1e-20  # logits divided by less may overflow


@dataclass(frozen=True)
class Sampling:
    """Temperature applies first, then top-k, then top-p. Tokens that tie stay or go together."""

    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k < 0:
            raise InputError(f"top_k must be 0 or more, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise InputError(f"the seed must be from 0 to 2**64 - 1, not {self.seed}")

    def feeds(self) -> dict[str, Array]:
        """The run-time inputs of `choose`. Only which of them there are decides its kernels."""
        if self.temperature < _COLDEST:
            return {}
        seed = secrets.randbits(64) if self.seed is None else self.seed
        feeds: dict[str, Array] = {
            "seed": np.array(divmod(seed, 2**32), np.uint32),
            "temperature": np.array([self.temperature], np.float32),
        }
        if self.top_k:
            feeds["top_k"] = np.array([min(self.top_k, 2**31)], np.float32)
        if self.top_p < 1:
            feeds["top_p"] = np.array([self.top_p], np.float32)
        return feeds


def choose(logits: b.Tensor, counter: b.Tensor, settings: dict[str, b.Tensor]) -> b.Tensor:
    """The int64 [1] token for float32 [vocabulary] logits. Each `counter` gives a fresh draw."""
    rows = b.reshape(b.pad(logits, 0, 0, -logits.size % _ROW, fill=-math.inf), (-1, _ROW))
    if not settings:
        return _arg_max(rows)
    keys = _in_order(rows)
    scaled = (rows - _fold(Op.MAX, rows)) / settings["temperature"]
    if "top_k" in settings:
        least = _threshold(keys, b.full(rows.shape, 1, DType.F32), settings["top_k"])
        scaled = b.where(keys >= least, scaled, -math.inf)
    if "top_p" in settings:
        masses = exp(scaled)
        least = _threshold(keys, masses, settings["top_p"] * _fold(Op.ADD, masses))
        scaled = b.where(keys >= least, scaled, -math.inf)
    # With Gumbel noise added, the greatest is distributed as the softmax.
    return _arg_max(scaled - log(_exponential(rows, counter, settings["seed"])))


def _fold(op: Op, x: b.Tensor) -> b.Tensor:
    return b.reduce(op, b.reduce(op, x, -1), -1)


def _arg_max(rows: b.Tensor) -> b.Tensor:
    _, row = b.top_k(b.reduce(Op.MAX, rows, -1), 1)
    _, column = b.top_k(b.squeeze(b.gather(rows, row), 0), 1)
    return row * _ROW + column


def _in_order(x: b.Tensor) -> b.Tensor:
    """Unsigned integers that compare as the floats do."""
    bits = x.bitcast(DType.U32)
    return b.where(x < 0, ~bits, bits | _SIGN)


def _threshold(keys: b.Tensor, weights: b.Tensor, target: b.Tensor) -> b.Tensor:
    """The greatest key that weighs `target` together with all above it, found digit by digit."""
    digits = positions([1 << _DIGIT_BITS], 0).cast(DType.U32)
    found = b.constant(0, DType.U32)
    for shift in reversed(range(0, 32, _DIGIT_BITS)):
        candidates = found + digits * (1 << shift)
        above = b.where(keys >= b.unsqueeze(candidates, 1, 2), weights, 0)
        found = b.reduce(Op.MAX, b.where(_fold(Op.ADD, above) >= target, candidates, 0), 0)
    return found


def _exponential(like: b.Tensor, counter: b.Tensor, seed: b.Tensor) -> b.Tensor:
    """Draws of mean 1, which are finest near 0, where they decide a rare token's chance."""
    high, low = (b.slice_axis(seed, 0, place, place + 1) for place in (0, 1))
    outer = _mix(_mix(_mix(high) ^ low) + counter.cast(DType.U32))
    places = b.reshape(positions([like.size], 0), like.shape).cast(DType.U32)
    bits = _mix(_mix(places + outer) ^ _mix(_mix(~outer) + high))
    return -log1p(-b.minimum((bits.cast(DType.F32) + 0.5) * 2.0**-32, _BELOW_ONE))


def _mix(x: b.Tensor) -> b.Tensor:
    """MurmurHash3's finaliser: a bijection in which each bit of `x` flips half of the result."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
