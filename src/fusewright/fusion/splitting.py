"""Splitting axes until quotients and remainders vanish."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from fusewright.core.extents import greatest, likely
from fusewright.core.index import Axis, Division, Index, flatten, unflatten
from fusewright.core.strides import Stride, terms_of
from fusewright.fusion.expr import Expr, Loop, indices, substitute, walk


def periods(axis: Axis, among: Iterable[Index]) -> list[int]:
    """The sizes of an inner part of `axis` that would remove some division, smallest first."""
    own, whole = axis.index, Stride.of(axis.extent)
    found = {
        divisor.over(divisor.gcd(stride)): None
        for index in among
        if axis in index.free
        for atom in index.atoms()
        if isinstance(atom, Division) and axis in atom.free
        for core, stride in terms_of(atom.dividend)
        if core is own
        for divisor in [Stride.of(atom.divisor)]
    }
    parts = [p for p in found if p and p not in (Stride(1), whole) and whole.over(p)]
    parts.sort(key=lambda part: (likely(part.extent), len(part.factors)))
    return [part.extent.number for part in parts]


def split(value: Expr, axes: Sequence[Axis]) -> tuple[Expr, tuple[Axis, ...]]:
    """The same values in the same order, over the digits that the expression tells apart.

    Axes are first merged into one, so that reshapes with no common split need no special care.
    Loops choose their splits first: which digits a loop uses decides how often it runs.
    """
    shape = [axis.size for axis in axes]
    digits = [Axis.of("flat", math.prod(shape))]
    value = substitute(value, dict(zip(axes, unflatten(digits[0].index, shape), strict=True)))
    while found := _next_split(value, digits):
        place, period = found
        old = digits[place]
        new = [Axis.of(old.name + "h", old.size // period), Axis.of(old.name + "l", period)]
        value = substitute(value, {old: new[0].index * period + new[1].index})
        digits[place : place + 1] = new
    digits = [digit for digit in digits if greatest(digit.size) > 1]
    named = tuple(Axis.of(f"i{place}", digit.extent) for place, digit in enumerate(digits))
    return substitute(value, {a: b.index for a, b in zip(digits, named, strict=True)}), named


def _next_split(value: Expr, digits: Sequence[Axis]) -> tuple[int, int] | None:
    loops = [node for node in walk(value) if isinstance(node, Loop)]
    for roots in (loops, [value]):
        among = list(indices(*roots))
        for place, digit in enumerate(digits):
            if found := periods(digit, among):
                return place, found[-1]
    return None


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def position_of(axes: Sequence[Axis]) -> Index:
    """The row-major position of a point over these axes."""
    return flatten([axis.index for axis in axes], [axis.size for axis in axes])


def point_at(position: Index, axes: Sequence[Axis]) -> dict[Axis, Index]:
    """The point at a row-major position, which wraps around past a constant end."""
    return dict(zip(axes, unflatten(position, [axis.size for axis in axes]), strict=True))
