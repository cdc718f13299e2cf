"""The host's memory."""

from __future__ import annotations

import mmap
from contextlib import suppress

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.system import host_memory
from fusewright.errors import InputError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.plan.arena import ALIGNMENT


class HostBlock:
    """`address` is where the device sees the bytes that the host sees as `array`."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.address: int = array.ctypes.data


def allocate(size: int) -> HostBlock:
    """Zeroed and aligned bytes."""
    host_memory.require(size)
    try:
        padded = np.zeros(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise host_memory.no_room(size) from None
    start = -padded.ctypes.data % ALIGNMENT
    return HostBlock(padded[start : start + size])


def allocate_sparse(size: int) -> HostBlock:
    """As `allocate`, for what is written here and there, where huge pages would fill the gaps."""
    host_memory.require(size)
    try:
        mapped = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    except OSError:
        raise host_memory.no_room(size) from None
    with suppress(AttributeError, OSError):  # a system with no huge pages
        mapped.madvise(mmap.MADV_NOHUGEPAGE)
    return HostBlock(np.frombuffer(mapped, np.uint8, size))


def argument(buffer: Buffer, feed: object) -> Array:
    """What a kernel is given for an input. State cannot be a copy, as its changes would be lost."""
    array = dense(np.asarray(feed))
    if buffer.role is Role.STATE and not (array is feed and array.flags.writeable):
        raise InputError(f"the state {buffer.name!r} must be a contiguous and writable array")
    return array


def dense(array: Array) -> Array:
    """The array itself if a kernel can read it where it lies, or else a copy."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    host_memory.require(array.nbytes)
    return array.astype(array.dtype.newbyteorder("="), order="C")
