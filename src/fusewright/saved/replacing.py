"""Writes a file so that it appears whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fusewright.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Whoever has the old file mapped keeps it. A link stays, and so do the old permissions."""
    try:
        real = Path(os.path.realpath(path))
        if real.exists() and not real.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from error
    partial = real.with_name(f".fusewright-{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(real, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the name without its contents
        partial.replace(real)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
