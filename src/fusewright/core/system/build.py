"""Tells one build of the compiler from another, which a version number does not."""

from __future__ import annotations

import functools
import hashlib
from contextlib import suppress
from pathlib import Path

import llvmlite


@functools.cache
def this_build() -> str:
    package, digest = Path(__file__).parents[2], hashlib.sha256(llvmlite.__version__.encode())
    for source in sorted(package.rglob("*.py")):
        digest.update(f"\0{source.relative_to(package).as_posix()}\0".encode())
        with suppress(OSError):  # an editor's lock is a link to nothing
            digest.update(source.read_bytes())
    return digest.hexdigest()
