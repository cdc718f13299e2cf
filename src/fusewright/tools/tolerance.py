"""How close an output must be to the right answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fusewright.core.dtypes import Array

TOLERANCE = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}


@dataclass(frozen=True)
class Comparison:
    problem: str | None  # how the arrays differ, if by too much
    error: float | None = None  # the norm of the difference, over that of the right answer
    tolerance: float | None = None  # None if they had to be equal


def mismatch(got: Mapping[str, ArrayLike], want: Mapping[str, Array]) -> str | None:
    """Says how two sets of outputs differ, or returns None where they agree."""
    if set(got) != set(want):
        return f"outputs {sorted(got)}, expected {sorted(want)}"
    for name, right in want.items():
        tolerance = TOLERANCE.get(right.dtype.name)
        if problem := compare(np.asarray(got[name]), right, tolerance).problem:
            return f"{name}: {problem}"
    return None


def compare(value: Array, right: Array, tolerance: float | None) -> Comparison:
    """Without a tolerance they must be equal. NaN equals NaN."""
    if (value.shape, value.dtype) != (right.shape, right.dtype):
        types = (f"{each.dtype}{list(each.shape)}" for each in (value, right))
        return Comparison(", expected ".join(types), None, tolerance)
    with np.errstate(all="ignore"):
        if tolerance is not None:
            return _within(value.astype(np.float64), right.astype(np.float64), tolerance)
        wrong = ~are_same(value, right)
    return Comparison(_where("values differ", wrong, value, right) if wrong.any() else None)


def are_same(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | ((a != a) & (b != b)))


def _within(value: Array, right: Array, tolerance: float) -> Comparison:
    finite = np.isfinite(right) & np.isfinite(value)
    if (wrong := ~(finite | are_same(value, right))).any():
        return Comparison(_where("NaN or infinity differs", wrong, value, right), None, tolerance)
    gap, size = (np.where(finite, np.abs(each), 0) for each in (value - right, right))
    scale = max(float(size.max(initial=0)), 1.0)  # so that no square overflows
    gap, size = gap / scale, size / scale
    whole = max(float(np.linalg.norm(size)), 1e-30)
    error, problem = float(np.linalg.norm(gap)) / whole, None
    if not error <= tolerance:
        problem = f"relative error {error:.1e}, worst {_element(int(gap.argmax()), value, right)}"
    elif (far := gap > 10 * tolerance * (size + whole / max(int(finite.sum()), 1) ** 0.5)).any():
        problem = _where("values are far off", far, value, right)
    return Comparison(problem, error, tolerance)


def _where(what: str, wrong: Array, value: Array, right: Array) -> str:
    count, first = np.count_nonzero(wrong), _element(int(wrong.argmax()), value, right)
    return f"{what} in {count:,} of {wrong.size:,} elements, first {first}"


def _element(offset: int, value: Array, right: Array) -> str:
    place = [int(each) for each in np.unravel_index(offset, right.shape)]
    numbers = (each.flat[offset].item() for each in (value, right))
    texts = (f"{each:.9g}" if isinstance(each, float) else str(each) for each in numbers)
    return f"at {place}: {', expected '.join(texts)}"
