"""How close an output must be to the right answer."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from fusewright.dtypes import Array

TOLERANCE = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}


def mismatch(got: Mapping[str, ArrayLike], want: Mapping[str, Array]) -> str | None:
    """Says how two sets of outputs differ, or returns None where they agree."""
    if set(got) != set(want):
        return f"outputs {sorted(got)}, expected {sorted(want)}"
    for name, right in want.items():
        if problem := _difference(np.asarray(got[name]), right):
            return f"{name}: {problem}"
    return None


def _difference(value: Array, right: Array) -> str | None:
    if (value.shape, value.dtype) != (right.shape, right.dtype):
        return f"{value.dtype}{value.shape}, expected {right.dtype}{right.shape}"
    tolerance = TOLERANCE.get(right.dtype.name)
    if tolerance is None:
        return None if np.array_equal(value, right) else "values differ"
    value, right = value.astype(np.float64), right.astype(np.float64)
    finite = np.isfinite(right)
    if not np.array_equal(value[~finite], right[~finite], equal_nan=True):
        return "NaN or infinity differs"
    gap, size = np.abs(value[finite] - right[finite]), np.abs(right[finite])
    whole = max(float(np.linalg.norm(size)), 1e-30)
    if not np.linalg.norm(gap) <= tolerance * whole:
        return f"relative error {np.linalg.norm(gap) / whole:.1e}"
    strays = np.count_nonzero(gap > 10 * tolerance * (size + whole / max(size.size, 1) ** 0.5))
    return f"{strays} elements are far off" if strays else None
