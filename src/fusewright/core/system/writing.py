"""Writes a file so that it appears whole or not at all, even if the process is killed.

Where the system allows, a file has no name until it is whole. While it has a partial one its writer
holds a lock on it, so any later writer can tell that it was abandoned.
"""

from __future__ import annotations

import fcntl
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fusewright.errors import InputError

_HIDDEN = ".fusewright-"
_DESCRIPTORS = "/proc/self/fd"


def destination(path: Path, spared: Iterable[str | os.PathLike[str]] = ()) -> Path:
    """The file that writing to `path` would replace, which may not be one of `spared`."""
    with _blaming(path):
        real = Path(os.path.realpath(path))
        if real.exists() and not real.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        real.parent.stat()
        if not os.access(real.parent, os.W_OK | os.X_OK):
            raise InputError(f"cannot write {path}: its folder is not writable")
    for each in spared:
        with suppress(OSError, ValueError):
            if real.samefile(each):
                raise InputError(
                    f"cannot write {path}: it would replace {each}, which is read; "
                    "name another file"
                )
    return real


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """For a file that a user names. A link stays, and so do the old permissions."""
    real = destination(path)
    sweep(real.parent, _HIDDEN)
    with _blaming(path), whole(real, _HIDDEN) as file:
        with suppress(OSError):
            os.fchmod(file.fileno(), stat.S_IMODE(real.stat().st_mode))
        yield file
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the name without its contents


@contextmanager
def whole(path: Path, prefix: str = "") -> Iterator[BinaryIO]:
    """`prefix` starts the partial name, for `sweep` to know it by."""
    partial = path.with_name(f"{prefix}{os.urandom(8).hex()}.partial")
    try:
        unnamed = _unnamed(path.parent)
        with unnamed or _named(partial) as file:
            yield file
            file.flush()
            if unnamed:  # a link cannot replace a file, so even this one needs the partial name
                number = file.fileno()  # as `src_dir_fd`, it only makes Python call `linkat`
                os.link(f"{_DESCRIPTORS}/{number}", partial, src_dir_fd=number)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def sweep(folder: Path, prefix: str = "") -> None:
    """Removes the partial files whose writers have died."""
    pattern = re.compile(re.escape(prefix) + r"[0-9a-f]{16}\.partial")
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if pattern.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(OSError), open(entry, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(entry)


def _unnamed(folder: Path) -> BinaryIO | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with suppress(OSError):  # not every file system has such files
            return _locked(os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb"))
    return None


def _named(partial: Path) -> BinaryIO:
    while True:
        file = _locked(partial.open("xb"))
        if partial.exists():  # or it was swept before it was locked
            return file
        file.close()


def _locked(file: BinaryIO) -> BinaryIO:
    with suppress(OSError):  # where there are no locks, nothing is swept
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot write {path}: {reason}") from error
