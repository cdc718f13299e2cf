"""Chooses the next token on the device, in parallel passes over the logits and with no sort."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.nodes import Shape
from fusewright.llm import arguments

_ROW = 1024  # logits that one block folds, before a second stage folds the rows
_DIGIT_BITS = 4  # of a threshold, that one pass finds
_SIGN = 1 << 31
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

    def feeds(self) -> dict[str, Array]:
        """The run-time inputs of `choose`. Only which of them there are decides its kernels."""
        if (temperature := float(self.temperature)) < _COLDEST:
            return {}
        assert self.seed is not None
        feeds: dict[str, Array] = {
            "seed": np.array(divmod(self.seed, 2**32), np.uint32),
            "temperature": np.array([min(temperature, _HOTTEST)], np.float32),
        }
        if self.top_k:
            feeds["top_k"] = np.array([min(int(self.top_k), 2**31)], np.float32)
        if self.top_p < 1:
            feeds["top_p"] = np.array([max(float(self.top_p), _LEAST_SHARE)], np.float32)
        return feeds


def placeholders(shapes: Mapping[str, Shape]) -> dict[str, b.Proxy]:
    """For `Sampling.feeds` of these shapes."""
    types = {name: DType.U32 if name == "seed" else DType.F32 for name in shapes}
    return {name: b.placeholder(name, types[name], shape) for name, shape in shapes.items()}


def choose(logits: b.Proxy, counter: b.Proxy, settings: dict[str, b.Proxy]) -> b.Proxy:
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
        masses = b.exp(scaled)
        least = _threshold(keys, masses, settings["top_p"] * _fold(Op.ADD, masses))
        scaled = b.where(keys >= least, scaled, -math.inf)
    # With Gumbel noise added, the greatest is distributed as the softmax.
    return _arg_max(scaled - b.log(_exponential(rows, counter, settings["seed"])))


def _fold(op: Op, x: b.Proxy) -> b.Proxy:
    return b.reduce(op, b.reduce(op, x, -1), -1)


def _arg_max(rows: b.Proxy) -> b.Proxy:
    _, row = b.top_k(b.reduce(Op.MAX, rows, -1), 1)
    _, column = b.top_k(b.squeeze(b.gather(rows, row), 0), 1)
    return row * _ROW + column


def _in_order(x: b.Proxy) -> b.Proxy:
    """Unsigned integers that compare as the floats do."""
    bits = x.bitcast(DType.U32)
    return b.where(x < 0, ~bits, bits | _SIGN)


def _threshold(keys: b.Proxy, weights: b.Proxy, target: b.Proxy) -> b.Proxy:
    """The greatest key that weighs `target` together with all above it, found digit by digit."""
    digits = b.positions([1 << _DIGIT_BITS], 0).cast(DType.U32)
    found = b.constant(0, DType.U32)
    for shift in reversed(range(0, 32, _DIGIT_BITS)):
        candidates = found + digits * (1 << shift)
        above = b.where(keys >= b.unsqueeze(candidates, 1, 2), weights, 0)
        found = b.reduce(Op.MAX, b.where(_fold(Op.ADD, above) >= target, candidates, 0), 0)
    return found


def _exponential(like: b.Proxy, counter: b.Proxy, seed: b.Proxy) -> b.Proxy:
    """Draws of mean 1, which are finest near 0, where they decide a rare token's chance."""
    high, low = (b.slice_axis(seed, 0, place, place + 1) for place in (0, 1))
    outer = _mix(_mix(_mix(high) ^ low) + counter.cast(DType.U32))
    places = b.reshape(b.positions([like.size], 0), like.shape).cast(DType.U32)
    bits = _mix(_mix(places + outer) ^ _mix(_mix(~outer) + high))
    return -b.log1p(-b.minimum((bits.cast(DType.F32) + 0.5) * 2.0**-32, _BELOW_ONE))


def _mix(x: b.Proxy) -> b.Proxy:
    """MurmurHash3's finaliser: a bijection in which each bit of `x` flips half of the result."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
