"""The host's memory."""

from __future__ import annotations

import numpy as np

from fusewright.dtypes import Array
from fusewright.errors import DeviceError
from fusewright.runtime.arena import ALIGNMENT


class HostBlock:
    def __init__(self, array: Array) -> None:
        self.array = array
        self.address: int = array.ctypes.data


def allocate(size: int) -> HostBlock:
    """Zeroed and aligned bytes."""
    try:
        padded = np.zeros(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise DeviceError(f"the host has no room for {size:,} more bytes") from None
    start = -padded.ctypes.data % ALIGNMENT
    return HostBlock(padded[start : start + size])


def dense(array: Array) -> Array:
    """The array itself if a kernel can read it where it lies, or else a copy."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")
