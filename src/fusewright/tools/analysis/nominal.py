"""Roofs to draw for a chip that is absent. They are round figures, and never part of a timing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.target.chip import Chip, Family
from fusewright.tools.analysis.operations import Unit
from fusewright.tools.analysis.roofline import Roofline


class _Card(NamedTuple):
    name: str
    terabytes: float  # a second, as are the dense TFLOPs that follow
    f64: float
    f32: float
    matrix16: float
    matrix8: float


_CARDS = {
    "sm_75": _Card("T4", 0.32, 0.25, 8, 65, 130),
    "sm_80": _Card("A100", 2.0, 10, 20, 310, 620),
    "sm_86": _Card("RTX 3090", 0.94, 0.56, 36, 71, 280),
    "sm_87": _Card("AGX Orin", 0.2, 0.08, 5.3, 43, 85),
    "sm_89": _Card("RTX 4090", 1.0, 1.3, 83, 165, 660),
    "sm_90": _Card("H100 SXM", 3.35, 34, 67, 990, 1980),
    "sm_100": _Card("B200", 8.0, 37, 75, 2250, 4500),
    "sm_120": _Card("RTX 5090", 1.8, 1.6, 105, 210, 840),
    "gfx942": _Card("MI300X", 5.3, 82, 163, 1300, 2600),
    "gfx950": _Card("MI355X", 8.0, 79, 157, 2500, 5000),
    "gfx1100": _Card("RX 7900 XTX", 0.96, 1, 61, 123, 123),
    "gfx1201": _Card("RX 9070 XT", 0.64, 0.76, 49, 195, 390),
}


def nominal_roofline(chip: Chip, units: Iterable[Unit]) -> Roofline:
    card = _CARDS.get(chip.name) or _CARDS["gfx950" if chip.family is Family.AMD else "sm_100"]

    def peak(unit: Unit) -> float:
        if unit.is_matrix and unit.dtype.bits < 32:
            return card.matrix8 if unit.dtype.bits == 8 else card.matrix16
        return card.f64 if unit.dtype is DType.F64 else card.f32

    return Roofline(card.terabytes * 1e12, {unit: peak(unit) * 1e12 for unit in units}, card.name)
