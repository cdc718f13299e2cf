"""What the hardware makes of a float32 that it takes for TF32."""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.kernel.atom import TF32_BITS

_STEP = 2**32 - TF32_BITS


def truncated(x: Array) -> Array:
    """As a matrix instruction reads it."""
    return np.asarray(x.view(np.uint32) & np.uint32(TF32_BITS)).view(x.dtype)


def rounded(x: Array) -> Array:
    """As TMA brings it: the nearest, and the even one of a tie."""
    bits = x.view(np.uint32)
    beyond = bits + np.uint32(_STEP // 2 - 1) + bits // np.uint32(_STEP) % np.uint32(2)
    quiet = np.float32("nan").view(np.uint32)
    return truncated(np.where(np.isnan(x.view(np.float32)), quiet, beyond)).view(x.dtype)
