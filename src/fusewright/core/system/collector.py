"""Keeps Python's garbage collector from slowing compiling, and from freeing things too soon."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array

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


def hidden(thing: object) -> Array:
    """A holder, whose `item()` is the thing. That must not refer to whoever has the holder.

    The collector finalises all that only a dead cycle refers to, though a `__del__` there may
    still use some of it, or keep it. It cannot see into an array, so what one holds lasts until
    the cycle is really gone.
    """
    holder = np.empty((), object)
    holder[()] = thing
    return holder


def when_gone(owner: object, then: Callable[..., object], *given: Any, at_exit: bool) -> None:
    """As `weakref.finalize`, but not while any `__del__` could still reach the owner."""
    life = vars(owner).setdefault("_life", hidden(None))
    weakref.finalize(life, then, *given).atexit = at_exit
