"""The makers' figures for a well-known card of each kind of GPU."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.target.chip import Chip, Family


class Card(NamedTuple):
    name: str
    gigahertz: float
    terabytes: float  # a second, as are the dense TFLOPs that follow
    f64: float
    f32: float
    matrix16: float
    matrix8: float


_CARDS = {
    "sm_75": Card("T4", 1.59, 0.32, 0.25, 8, 65, 130),
    "sm_80": Card("A100", 1.41, 2.0, 10, 20, 310, 620),
    "sm_86": Card("RTX 3090", 1.7, 0.94, 0.56, 36, 71, 280),
    "sm_87": Card("AGX Orin", 1.3, 0.2, 0.08, 5.3, 43, 85),
    "sm_89": Card("RTX 4090", 2.52, 1.0, 1.3, 83, 165, 660),
    "sm_90": Card("H100 SXM", 1.98, 3.35, 34, 67, 990, 1980),
    "sm_100": Card("B200", 1.97, 8.0, 37, 75, 2250, 4500),
    "sm_120": Card("RTX 5090", 2.41, 1.8, 1.6, 105, 210, 840),
    "sm_121": Card("DGX Spark", 2.42, 0.27, 0.46, 30, 120, 240),
    "gfx90a": Card("half an MI250X", 1.7, 1.64, 24, 48, 192, 192),
    "gfx942": Card("MI300X", 2.1, 5.3, 82, 163, 1300, 2600),
    "gfx950": Card("MI355X", 2.4, 8.0, 79, 157, 2500, 5000),
    "gfx1030": Card("RX 6900 XT", 2.25, 0.51, 1.44, 23, 46, 92),
    "gfx1100": Card("RX 7900 XTX", 2.5, 0.96, 1, 61, 123, 123),
    "gfx1101": Card("RX 7800 XT", 2.43, 0.62, 0.58, 37, 75, 75),
    "gfx1102": Card("RX 7600", 2.66, 0.29, 0.34, 22, 44, 44),
    "gfx1150": Card("Radeon 890M", 2.9, 0.12, 0.19, 12, 24, 24),
    "gfx1151": Card("Radeon 8060S", 2.9, 0.26, 0.46, 30, 59, 59),
    "gfx1200": Card("RX 9060 XT", 3.13, 0.32, 0.4, 26, 103, 205),
    "gfx1201": Card("RX 9070 XT", 2.97, 0.64, 0.76, 49, 195, 390),
}


def card_of(chip: Chip) -> Card:
    """A chip that has none gets its maker's largest."""
    return _CARDS.get(chip.name) or _CARDS["gfx950" if chip.family is Family.AMD else "sm_100"]
