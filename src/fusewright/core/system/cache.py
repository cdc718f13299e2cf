"""The folder that outlives a process. Losing an entry, or the folder, only costs time."""

from __future__ import annotations

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from fusewright.core.system import writing

MOST_BYTES = {
    "code": 512 << 20,
    "plans": 512 << 20,
    "tuning": 64 << 20,
    "roofline": 1 << 20,
    "weights": 64 << 30,
}

_SEAL_BYTES = 32
_LEAST_BYTES = 4096  # that a file takes on disk
_OURS = re.compile(r"[0-9a-f]{32}")  # the folder may be one of the user's
_TRIMS_TO_FILL = 64  # a process trims at its first write, and then as it writes this share

_allowances: dict[Path, int] = {}  # what may still be written to a folder before it is trimmed


def folder(kind: str) -> Path:
    if chosen := os.environ.get("FUSEWRIGHT_CACHE"):
        return Path(os.path.expanduser(chosen), kind)
    homes = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
    # A user with no home gets no cache, and not one in whichever folder is current.
    return Path(next(filter(os.path.isabs, homes), os.devnull), "fusewright", kind)


def path(kind: str, key: str) -> Path:
    return folder(kind) / hashlib.sha256(key.encode()).hexdigest()[:32]


def read(entry: Path) -> bytes | None:
    try:
        data = entry.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(entry)
    return data


def write(entry: Path, *parts: bytes | memoryview) -> None:
    """A reader sees all of it or none."""
    home = entry.parent
    with suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with writing.whole(entry) as file:
            file.writelines(parts)
    most_bytes = MOST_BYTES[home.name]
    _allowances[home] = _allowances.get(home, 0) - max(sum(map(len, parts)), _LEAST_BYTES)
    if _allowances[home] < 0:
        _allowances[home] = most_bytes // _TRIMS_TO_FILL
        _trim(home, most_bytes - _allowances[home])


def read_sealed(entry: Path) -> bytes | None:
    """What `write_sealed` was given, unless the entry is damaged."""
    data = read(entry) or b""
    seal, body = data[:_SEAL_BYTES], data[_SEAL_BYTES:]
    return body if _seal(entry, body) == seal else None


def write_sealed(entry: Path, body: bytes) -> None:
    write(entry, _seal(entry, body) + body)


def _seal(entry: Path, body: bytes) -> bytes:
    """Covers the name too, so that one entry is never taken for another."""
    return hashlib.sha256(entry.name.encode() + body).digest()


def _trim(home: Path, room: int) -> None:
    """Removes the entries that were used longest ago, and what killed processes have left."""
    writing.sweep(home)
    found = []
    with suppress(OSError), os.scandir(home) as entries:
        for entry in entries:
            if _OURS.fullmatch(entry.name):
                with suppress(OSError):  # another process may be trimming too
                    found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, name in sorted(found, reverse=True):
        room -= max(size, _LEAST_BYTES)
        if room < 0:
            with suppress(OSError):
                os.unlink(name)
