"""The angles of rotary position embeddings, with the scalings that checkpoints ask for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.dtypes import Array
from fusewright.errors import UnsupportedError

TRAINED = "original_max_position_embeddings"
_COMMON = {"rope_type", "type", "rope_theta", TRAINED}
_OPTIONS = {
    "default": set(),
    "dynamic": {"factor"},  # it differs from the default only past the context limit
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate"},
}


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Array  # radians for each position, of each pair
    magnitude: float = 1.0

    def tables(self, positions: int) -> tuple[Array, Array]:
        """The cosines and the sines, as float32 [positions, pairs]."""
        angles = np.outer(np.arange(positions), self.frequencies)
        cos, sin = ((wave(angles) * self.magnitude).astype(np.float32) for wave in (np.cos, np.sin))
        return cos, sin


def read_rotary(options: Mapping[str, Any], head: int) -> Rotary:
    kind = options.get("rope_type") or options.get("type") or "default"
    if kind not in _OPTIONS:
        raise UnsupportedError(
            f"the rope_type {kind!r} is not supported, only {', '.join(_OPTIONS)}"
        )
    if unknown := sorted(options.keys() - _COMMON - _OPTIONS[kind]):
        raise UnsupportedError(f"the {kind} rope option {unknown[0]!r} is not supported")
    plain = float(options["rope_theta"]) ** -(np.arange(0, head, 2) / head)
    if kind in ("default", "dynamic"):
        return Rotary(plain)
    factor, magnitude = float(options["factor"]), 1.0
    stretched = np.ones(plain.size)  # how far each pair is slowed down
    if kind == "llama3":
        low, high = options["low_freq_factor"], options["high_freq_factor"]
        stretched = (high - options[TRAINED] * plain / math.tau) / (high - low)
    elif kind == "yarn":
        stretched = _yarn_ramp(options, head)
        magnitude = options.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return Rotary(plain * (1 + np.clip(stretched, 0, 1) * (1 / factor - 1)), magnitude)


def _yarn_ramp(options: Mapping[str, Any], head: int) -> Array:
    def pair_with(turns: float) -> float:
        """The pair that turns this often over the trained length."""
        return head / 2 * math.log(options[TRAINED] / (turns * math.tau), options["rope_theta"])

    low, high = pair_with(options.get("beta_fast", 32)), pair_with(options.get("beta_slow", 1))
    if options.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head - 1)
    return (np.arange(head // 2) - low) / (high - low or 1e-3)
