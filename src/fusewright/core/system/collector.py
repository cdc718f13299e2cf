"""Spares compiling most of Python's searches for garbage."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 100_000  # made between two searches; a few tens of megabytes


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """The setting is the whole process's, so a use that finds it made leaves it alone."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _YOUNG_OBJECTS:
        yield
        return
    gc.set_threshold(_YOUNG_OBJECTS, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
