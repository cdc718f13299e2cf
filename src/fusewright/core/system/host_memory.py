"""How much memory the host has, within a container's limit."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from fusewright.core.system.control_groups import folders, read
from fusewright.errors import DeviceError

_WORTH_ASKING = 1 << 26  # bytes; finding what is available takes as long as copying a megabyte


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


def require(size: int) -> None:
    """Refuses to go on if so many more bytes could not be written."""
    if size >= _WORTH_ASKING and size > available_bytes():
        raise no_room(size)


def no_room(size: int) -> DeviceError:
    return DeviceError(
        f"the host has no room for {size:,} more bytes; use smaller shapes, or free some memory"
    )
