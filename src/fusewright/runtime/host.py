"""The host's memory."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fusewright.control_groups import folders, read
from fusewright.dtypes import Array
from fusewright.errors import DeviceError, InputError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.runtime.arena import ALIGNMENT

_WORTH_ASKING = 1 << 26  # bytes; finding what is available takes as long as copying a megabyte


class HostBlock:
    def __init__(self, array: Array) -> None:
        self.array = array
        self.address: int = array.ctypes.data


def allocate(size: int) -> HostBlock:
    """Zeroed and aligned bytes."""
    require(size)
    try:
        padded = np.zeros(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise _no_room(size) from None
    start = -padded.ctypes.data % ALIGNMENT
    return HostBlock(padded[start : start + size])


def require(size: int) -> None:
    """Refuses to go on if so many more bytes could not be written."""
    if size >= _WORTH_ASKING and size > available_bytes():
        raise _no_room(size)


def _no_room(size: int) -> DeviceError:
    return DeviceError(
        f"the host has no room for {size:,} more bytes; use smaller shapes, or free some memory"
    )


def total_bytes(root: Path = Path("/")) -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for limit, _ in _rations(root))])


def available_bytes(root: Path = Path("/")) -> int:
    """What can still be written to, counting swap and the cached files that would make way."""
    system = _figures(root / "proc/meminfo")
    if "MemAvailable" not in system:
        return total_bytes(root)
    free = 1024 * (system["MemAvailable"] + system.get("SwapFree", 0))
    return min([free, *(max(limit - held, 0) for limit, held in _rations(root))])


def _rations(root: Path) -> Iterator[tuple[int, int]]:
    """The limit of each control group that has one, and what it holds that no file backs."""
    for group in folders("memory", root):
        limit = (read(group / "memory.max") or read(group / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            used = _figures(group / "memory.stat")
            yield int(limit), used.get("anon", used.get("total_rss", 0))


def _figures(path: Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"(?m)^(\w+):? +(\d+)", read(path))}


def argument(buffer: Buffer, feed: object) -> Array:
    """What a kernel is given for an input. State cannot be a copy, as its changes would be lost."""
    array = dense(np.asarray(feed))
    if buffer.role is Role.STATE and not (array is feed and array.flags.writeable):
        raise InputError(f"the state {buffer.name!r} must be a contiguous and writable array")
    return array


def front(array: Array, shape: tuple[int, ...]) -> Array:
    """A view of a dense array's first elements."""
    return array.reshape(-1)[: math.prod(shape)].reshape(shape)


def dense(array: Array) -> Array:
    """The array itself if a kernel can read it where it lies, or else a copy."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    require(array.nbytes)
    return array.astype(array.dtype.newbyteorder("="), order="C")
