"""The angles of rotary position embeddings. transformers needs PyTorch to compute its own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.scalar import Op
from fusewright.errors import UnsupportedError
from fusewright.graph import builder as b

_TRAINED = "original_max_position_embeddings"

Options = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class _Growing:
    """Frequencies whose base grows with a text's length past the trained one."""

    plain: Array
    factor: float
    trained: int

    def __call__(self, lengths: b.Proxy) -> b.Proxy:
        growth = 1 + self.factor * b.maximum(lengths / self.trained - 1, 0)
        shares = np.linspace(0, 1, self.plain.size)
        return b.constant(self.plain) * b.exp(b.log(growth) * b.constant(-shares))


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Array  # radians for each position, of each pair
    context: int
    magnitude: float = 1.0
    # A text of more than `steady` tokens has the frequencies that `longer` gives for its length.
    steady: float = math.inf
    longer: _Growing | Array | None = None

    def turns(self, positions: b.Proxy, prompts: b.Proxy, most: int) -> tuple[b.Proxy, b.Proxy]:
        """The cosines and the sines, as float32 [..., pairs], for positions below `most`.

        A token is turned once, for the length of the text that it is read with.
        """
        places = b.unsqueeze(positions, -1).cast(DType.F64)
        frequencies = b.constant(self.frequencies)
        if self.longer is not None and most > self.steady:
            lengths = b.maximum(places + 1, b.unsqueeze(prompts, -1).cast(DType.F64))
            longer = self.longer(lengths) if callable(self.longer) else b.constant(self.longer)
            frequencies = b.where(lengths > self.steady, longer, frequencies)
        # Whole turns go first, since float32 has no digits to spare for them.
        turns = places * frequencies * (1 / math.tau)
        angles = ((turns - b.apply(Op.ROUND, turns)) * math.tau).cast(DType.F32)
        cos, sin = (b.apply(op, angles) * self.magnitude for op in (Op.COS, Op.SIN))
        return cos, sin

    def variant(self, prompt: int) -> int:
        """Equal for the lengths of prompt that give each position the same angles."""
        if prompt <= self.steady:
            return 0
        return prompt if callable(self.longer) else 1


def read_rotary(options: Options, head: int, context: int, partial: bool = False) -> Rotary:
    """`options` are a config's `rope_parameters`. Only a `partial` one may leave a head's end."""
    if (kind := options["rope_type"]) not in _KINDS:
        raise UnsupportedError(f"the rope_type {kind!r} is not supported, only {', '.join(_KINDS)}")
    share = options.get("partial_rotary_factor", 1)
    if partial and kind != "proportional":
        if not 0 < int(head * share) <= head or int(head * share) % 2:
            raise ValueError(f"partial_rotary_factor is {share}, for heads of {head}")
        head = int(head * share)
    elif kind not in ("default", "proportional") and int(head * share) != head:
        raise UnsupportedError(f"{kind} rope with partial_rotary_factor = {share} is not supported")
    with np.errstate(divide="raise", invalid="raise"):
        plain = float(options["rope_theta"]) ** -(np.arange(0, head, 2) / head)
        return _KINDS[kind](options, plain, context)


def _default(options: Options, plain: Array, context: int) -> Rotary:
    return Rotary(plain, context)


def _linear(options: Options, plain: Array, context: int) -> Rotary:
    return Rotary(plain / options["factor"], context)


def _proportional(options: Options, plain: Array, context: int) -> Rotary:
    turning = np.arange(plain.size) < int(options.get("partial_rotary_factor", 1) * plain.size)
    return Rotary(plain * turning / options.get("factor", 1), context)


def _dynamic(options: Options, plain: Array, context: int) -> Rotary:
    longer = _Growing(plain, max(float(options["factor"]), 0), context)
    return Rotary(plain, int(context * max(longer.factor, 1)), steady=context, longer=longer)


def _longrope(options: Options, plain: Array, context: int) -> Rotary:
    short, long = (plain / options[f"{kind}_factor"] for kind in ("short", "long"))
    if (magnitude := options.get("attention_factor")) is None:
        magnitude = math.sqrt(1 + math.log(max(_factor(options, context), 1), options[_TRAINED]))
    return Rotary(short, context, float(magnitude), options[_TRAINED], long)


def _llama3(options: Options, plain: Array, context: int) -> Rotary:
    low, high = options["low_freq_factor"], options["high_freq_factor"]
    turns = options[_TRAINED] * plain / math.tau
    between = (high - turns) / (high - low or 1)
    stretched = np.select([turns < low, turns > high], [1, 0], between)
    return Rotary(_slowed(plain, stretched, options["factor"]), context)


def _yarn(options: Options, plain: Array, context: int) -> Rotary:
    factor = _factor(options, context)

    def pair_with(turns: float) -> float:
        """The pair that turns this often over the trained length."""
        return plain.size * math.log(options[_TRAINED] / (turns * math.tau), options["rope_theta"])

    def gain(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    low, high = pair_with(options.get("beta_fast") or 32), pair_with(options.get("beta_slow") or 1)
    if options.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * plain.size - 1)
    stretched = np.clip((np.arange(plain.size) - low) / (high - low or 1e-3), 0, 1)
    if (magnitude := options.get("attention_factor")) is None:
        above, below = options.get("mscale"), options.get("mscale_all_dim")
        magnitude = gain(above) / gain(below) if above and below else gain(1)
    return Rotary(_slowed(plain, stretched, factor), context, float(magnitude))


def _factor(options: Options, context: int) -> float:
    given = options.get("factor")
    return float(context / options[_TRAINED] if given is None else given)


def _slowed(plain: Array, stretched: Array, factor: float) -> Array:
    """A pair that is `stretched` all the way, to 1, is slower by the whole factor."""
    return plain * (1 + stretched * (1 / factor - 1))


_KINDS = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "longrope": _longrope,
    "llama3": _llama3,
    "yarn": _yarn,
}
