"""The folder that outlives a process. Losing an entry, or the folder, only costs time."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path


def folder(kind: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FUSEWRIGHT_CACHE") or Path(home, "fusewright"), kind)


def path(kind: str, key: str) -> Path:
    return folder(kind) / hashlib.sha256(key.encode()).hexdigest()[:32]


def read(entry: Path) -> bytes | None:
    try:
        return entry.read_bytes()
    except OSError:
        return None


def write(entry: Path, data: bytes) -> None:
    """A reader sees all of it or none."""
    with suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as file:
            try:
                file.write(data)
                file.flush()
                os.replace(file.name, entry)
            except OSError:
                os.unlink(file.name)


def trim(kind: str, most_bytes: int) -> None:
    """Removes the entries that were touched longest ago."""
    found = []
    with suppress(OSError), os.scandir(folder(kind)) as entries:
        for entry in entries:
            with suppress(OSError):  # another process may be trimming too
                found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, name in sorted(found, reverse=True):
        most_bytes -= size
        if most_bytes < 0:
            with suppress(OSError):
                os.unlink(name)
