"""Stand-ins for the sums that a schedule computes its own way, so the rest can be an epilogue."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis
from fusewright.fusion import expr as e
from fusewright.fusion.splitting import position_of


@dataclass(frozen=True)
class Held:
    """A tensor that is never read from memory: the schedule supplies each load's value."""

    number: int
    dtype: DType
    size = 0
    is_constant = False

    def __str__(self) -> str:
        return f"held{self.number}"


def held(number: int, dtype: DType, axes: Iterable[Axis]) -> e.Element:
    """A stand-in that is a different node at each point of `axes`."""
    return e.load(Held(number, dtype), position_of(sorted(axes, key=str)))


def held_in(*values: e.Expr) -> dict[e.Element, int]:
    """The stand-ins within expressions, each with its number."""
    loads = (node for node in e.walk(*values) if isinstance(node, e.Element))
    return {load: load.tensor.number for load in loads if isinstance(load.tensor, Held)}
