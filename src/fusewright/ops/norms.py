"""Normalisations. Their statistics are at least float32, because squares overflow float16."""

from dataclasses import dataclass

from fusewright.core.scalar import Op
from fusewright.graph.builder.functions import power, sqrt
from fusewright.graph.builder.reductions import Axes, mean, reduce
from fusewright.graph.builder.tensor import Proxy, constant


@dataclass(frozen=True)
class Standardized:
    value: Proxy  # in the type of the input
    mean: Proxy  # these two are wide, and keep the reduced axes
    inverse_deviation: Proxy


def standardize(x: Proxy, axes: Axes, epsilon: float, centre: bool = True) -> Standardized:
    """Layer normalisation without scale and bias; or, if not centred, RMS normalisation."""
    wide = x.widened()
    average = mean(wide, axes, keep=True)
    centred = wide - average if centre else wide
    inverse = 1 / sqrt(mean(centred * centred, axes, keep=True) + epsilon)
    return Standardized((centred * inverse).cast(x.dtype), average, inverse)


def rms_norm(x: Proxy, gains: Proxy, epsilon: float) -> Proxy:
    """Over the last axis. It is rounded once, after the gains."""
    unit = standardize(x.widened(), -1, epsilon, centre=False).value
    return (unit * gains.cast(unit.dtype)).cast(x.dtype)


def lp_norm(x: Proxy, axes: Axes, p: int, keep: bool = False) -> Proxy:
    """The result is in the wide type of `x`."""
    wide = x.widened()
    total = reduce(Op.ADD, power(abs(wide) if p % 2 else wide, constant(p)), axes, keep)
    return sqrt(total) if p == 2 else power(total, constant(1 / p))
