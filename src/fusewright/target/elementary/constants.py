"""Constants to more bits than a float has, computed from series in fixed point."""

from __future__ import annotations

from fractions import Fraction

_BITS = 1280


def _inverse_tangent(denominator: int, *, hyperbolic: bool = False) -> Fraction:
    """atan or atanh of `1 / denominator`."""
    total, power, order, sign = 0, (1 << _BITS) // denominator, 1, 1
    while power:
        total += sign * (power // order)
        power, order, sign = power // denominator**2, order + 2, 1 if hyperbolic else -sign
    return Fraction(total, 1 << _BITS)


LN2 = 2 * _inverse_tangent(3, hyperbolic=True)
HALF_PI = 8 * _inverse_tangent(5) - 2 * _inverse_tangent(239)  # Machin's formula


def split(number: Fraction, *places: int) -> tuple[float, ...]:
    """Floats that sum to `number`, and end at these binary places; the last takes what is left.

    The short ones can be multiplied by a small integer without rounding.
    """
    parts = []
    for place in places:
        part = Fraction(round(number * 2**place), 2**place)
        parts.append(float(part))
        number -= part
    return (*parts, float(number))
